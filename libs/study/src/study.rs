//! Resolving a study file against its dataset and the recipes.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use willis_dataset::split::Fold;
use willis_dataset::{Dataset, Sites};
use willis_imaging::Label;
use willis_store::Roots;

use crate::checks::is_set;
use crate::division::Division;
use crate::file::Folds;
use crate::{External, Model, RunId, StudyFile};

const MAX_NAME_LENGTH: usize = 100;
const MAX_RUNS: usize = 10_000;

/// A study that can be run. Its scans have been listed but not read.
#[derive(Clone)]
pub struct Study {
    /// Names its folder in the store.
    pub name: String,
    /// What it may read.
    pub roots: Roots,
    /// Without the excluded cases.
    pub dataset: Dataset,
    /// The held-out cases that each model's folds are scored on together.
    pub test: Option<Dataset>,
    /// Those of the dataset's labels that are scored. All are trained on.
    pub scored_labels: Vec<Label>,
    /// Of the dataset's subjects.
    pub sites: Sites,
    /// Of the test set's.
    pub test_sites: Sites,
    /// The number of cases that `[data] exclude` took from the dataset.
    pub excluded: usize,
    pub(crate) division: Division,
    /// The whole split. It is final once the study is settled.
    pub folds: Vec<Fold>,
    /// The folds that are trained.
    pub folds_to_run: Vec<usize>,
    /// In the file's order.
    pub models: Vec<Model>,
    /// Likewise.
    pub externals: Vec<External>,
}

impl Study {
    /// Lists the data, reads the split and checks every value.
    pub async fn resolve(file: &StudyFile, roots: &Roots) -> anyhow::Result<Self> {
        check_name(&file.name)?;
        let mut dataset = Dataset::open(&file.data.path, roots).await.context("[data] path")?;
        let mut test = match &file.data.test {
            Some(address) => Some(Dataset::open(address, roots).await.context("[data] test")?),
            None => None,
        };
        let mut names = file.data.exclude.clone();
        if let Some(test) = &mut test {
            let own: Vec<_> =
                names.iter().filter(|name| !test.ids_named(name).is_empty()).cloned().collect();
            // Such as nnU-Net's imagesTs, which training sees without their masks.
            dataset.unlabelled.retain(|case| test.case(&case.id).is_none());
            test.exclude(&own)?;
            names.retain(|name| !own.contains(name) || !dataset.ids_named(name).is_empty());
        }
        let excluded = dataset.exclude(&names).context("[data] exclude")?;
        if let Some(channels) = &file.data.channels {
            dataset.default_channels =
                dataset.find_channels(channels).context("[data] channels")?;
        }
        // Otherwise these would show as an obscure fault of the split.
        dataset.layout_problems().into_result().map_err(Self::unusable)?;
        let (models, externals) = resolve_models(file, &dataset)?;

        ensure!(!dataset.cases.is_empty(), "[data] path: {} has no labelled cases", dataset.folder);
        if let Some(test) = &test {
            check_test_set(test, &dataset, &models).context("[data] test")?;
        }

        let mut scored_labels = dataset.labelling.labels.clone();
        if let Some(values) = &file.score.labels {
            scored_labels.retain(|label| values.contains(&label.value));
            let known: Vec<_> = dataset.labelling.labels.iter().map(|label| label.value).collect();
            ensure!(
                is_set(values) && values.len() == scored_labels.len(),
                "[score] labels = {values:?}, but it must be some of {known:?}"
            );
        }

        let (column, split) = (file.data.site.as_deref(), &file.split);
        let are_needed = column.is_some()
            || split.hold_out.is_some()
            || matches!(split.folds, Some(Folds::Sites));
        let sites = match dataset.sites(column).await {
            Err(error) if are_needed => return Err(error.context("[data] site")),
            sites => or_none(sites),
        };
        let test_sites = match &test {
            Some(test) => or_none(test.sites(column).await),
            None => Sites::new(),
        };
        let unscored = dataset.clone().exclude(&file.score.exclude).context("[score] exclude")?;
        let division = Division::read(&file.split, &dataset, &sites, &excluded, unscored, roots)
            .await
            .context("[split]")?;
        let folds = division.folds(&dataset, None)?;
        let folds_to_run = file.split.run.clone().unwrap_or_else(|| (0..folds.len()).collect());
        ensure!(
            is_set(&folds_to_run) && folds_to_run.iter().all(|&fold| fold < folds.len()),
            "[split] run = {folds_to_run:?}, but it must name folds from 0 to {}, each once",
            folds.len() - 1
        );
        if let Some(idle) =
            externals.iter().find(|own| own.predictions.is_some() && folds[0].scored().is_empty())
        {
            bail!(
                "{} has predictions, but no fold is scored; those of [data] test go in test_predictions",
                idle.name
            );
        }
        let predictions =
            externals.iter().flat_map(|own| [&own.predictions, &own.test_predictions]);
        for address in predictions.flatten() {
            roots.open(address).context("predictions")?;
        }
        let runs = folds_to_run.len() * models.iter().map(|model| model.seeds.len()).sum::<usize>();
        ensure!(runs <= MAX_RUNS, "it has {runs} runs; the limit is {MAX_RUNS}");
        Ok(Self {
            name: file.name.clone(),
            roots: roots.clone(),
            dataset,
            test,
            scored_labels,
            folds,
            folds_to_run,
            models,
            externals,
            sites,
            test_sites,
            excluded: excluded.len(),
            division,
        })
    }

    /// Every run with its model, by model, fold and seed.
    pub fn runs(&self) -> impl Iterator<Item = (RunId, &Model)> {
        self.models.iter().flat_map(|model| {
            self.folds_to_run.iter().flat_map(move |&fold| {
                let id = move |&seed| RunId { model: model.name.clone(), fold, seed };
                model.seeds.iter().map(id).map(move |id| (id, model))
            })
        })
    }

    /// The split, in words that follow those for the dataset.
    pub fn describe_split(&self) -> String {
        let (words, run) = (&self.division.words, &self.folds_to_run);
        if run.len() == self.folds.len() {
            words.clone()
        } else {
            format!(
                "{words}, running only fold {}",
                Vec::from_iter(run.iter().map(usize::to_string)).join(", ")
            )
        }
    }

    /// The values of [`Self::scored_labels`].
    pub fn scored_values(&self) -> Vec<u16> {
        self.scored_labels.iter().map(|label| label.value).collect()
    }

    /// The error for a dataset with these problems.
    pub fn unusable(problems: willis_dataset::Problems) -> anyhow::Error {
        anyhow::anyhow!("fix these files, or name their cases in [data] exclude:{problems}")
    }
}

/// Sites that only a breakdown would use are no reason to refuse a study.
fn or_none(sites: anyhow::Result<Sites>) -> Sites {
    sites.inspect_err(|error| tracing::warn!("no breakdown by site: {error:#}")).unwrap_or_default()
}

fn resolve_models(
    file: &StudyFile,
    dataset: &Dataset,
) -> anyhow::Result<(Vec<Model>, Vec<External>)> {
    let train = &file.train;
    ensure!(!file.models.is_empty(), "it has no [[model]]");
    ensure!(train.name.is_none(), "[train] cannot have a name; name each [[model]]");
    ensure!(
        train.predictions.is_none() && train.test_predictions.is_none(),
        "[train] cannot have predictions; give them a [[model]]"
    );
    let (mut models, mut externals, mut unused): (Vec<Model>, Vec<_>, Vec<Vec<_>>) =
        Default::default();
    for (index, keys) in file.models.iter().enumerate() {
        let context = || format!("[[model]] number {}", index + 1);
        if let Some(external) =
            External::resolve(keys, file.data.test.is_some()).with_context(context)?
        {
            externals.push(external);
            continue;
        }
        let (model, own_unused) = Model::resolve(train, keys, dataset).with_context(context)?;
        models.push(model);
        unused.push(own_unused);
    }
    // Some file systems ignore case.
    let (mut names, mut seen) = (
        models.iter().map(|own| &own.name).chain(externals.iter().map(|own| &own.name)),
        BTreeSet::new(),
    );
    if let Some(name) = names.find(|name| !seen.insert(name.to_ascii_lowercase())) {
        bail!("two models are named {name:?}; give each [[model]] its own name");
    }
    if let Some(key) =
        unused.iter().flatten().find(|key| unused.iter().all(|keys| keys.contains(key)))
    {
        bail!("[train] sets {key}, which none of the models has");
    }
    ensure!(
        file.train.init_part.is_none() || models.iter().any(|model| model.pretrained.is_some()),
        "[train] sets init_part, but no model has an init"
    );
    Ok((models, externals))
}

fn check_test_set(test: &Dataset, dataset: &Dataset, models: &[Model]) -> anyhow::Result<()> {
    test.layout_problems().into_result().map_err(Study::unusable)?;
    ensure!(
        !test.cases.is_empty(),
        "{} has no labelled cases; `willis predict` takes scans without masks",
        test.folder
    );
    let (own, trained) = (test.labelling.values(), dataset.labelling.values());
    ensure!(own == trained, "its labels are {own:?}, but those of [data] path {trained:?}");
    let names = |own: &Dataset| {
        Vec::from_iter(own.labelling.labels.iter().map(|label| label.name.to_lowercase()))
    };
    if names(test) != names(dataset) {
        tracing::warn!(
            "[data] test calls the labels {:?}, and [data] path {:?}",
            names(test),
            names(dataset)
        );
    }
    if let Some(subject) = dataset.subject_shared_with(test) {
        tracing::warn!(
            "[data] test and [data] path both have a subject {subject}; if that is one person, exclude it"
        );
    }
    models.iter().try_for_each(|model| test.find_channels(&model.settings.channels).map(drop))
}

/// Names become folders and keys, so they keep to what every store takes.
pub fn check_name(name: &str) -> anyhow::Result<()> {
    ensure!(
        name.len() <= MAX_NAME_LENGTH
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
        "name = {name:?}, but a name has 1 to {MAX_NAME_LENGTH} of a-z, A-Z, 0-9, '-', '_' and '.', \
         and starts with a letter or digit"
    );
    Ok(())
}
