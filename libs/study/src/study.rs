//! Resolving a study file against its dataset and the recipes.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use willis_dataset::split::{self, Fold};
use willis_dataset::{Dataset, Label};

use crate::checks::is_set;
use crate::file::Split;
use crate::{Model, RunId, StudyFile};

const DEFAULT_FOLDS: usize = 5;
const MAX_NAME_LENGTH: usize = 100;
const MAX_RUNS: usize = 10_000;

/// A study that can be run. Its scans have been listed but not read.
#[derive(Clone)]
pub struct Study {
    /// Names its folder in the store.
    pub name: String,
    /// Without the excluded cases.
    pub dataset: Dataset,
    /// Those of the dataset's labels that are scored. All are trained on.
    pub scored_labels: Vec<Label>,
    /// The whole split.
    pub folds: Vec<Fold>,
    /// The folds that are trained.
    pub folds_to_run: Vec<usize>,
    /// In the file's order.
    pub models: Vec<Model>,
}

impl Study {
    /// Lists the data, reads the split and checks every value.
    pub async fn resolve(file: &StudyFile) -> anyhow::Result<Self> {
        check_name(&file.name)?;
        let mut dataset = Dataset::open(&file.data.path).await.context("[data] path")?;
        let excluded = dataset.exclude(&file.data.exclude).context("[data] exclude")?;
        if let Some(channels) = &file.data.channels {
            dataset.default_channels =
                dataset.find_channels(channels).context("[data] channels")?;
        }
        // Otherwise these would show as an obscure fault of the split.
        dataset.layout_problems().into_result().map_err(Self::unusable)?;
        let models = resolve_models(file, &dataset)?;

        let mut scored_labels = dataset.labels.clone();
        if let Some(values) = &file.score.labels {
            scored_labels.retain(|label| values.contains(&label.value));
            let known = dataset.label_values();
            ensure!(
                is_set(values) && values.len() == scored_labels.len(),
                "[score] labels = {values:?}, but it must be some of {known:?}"
            );
        }

        let mut folds = read_split(&file.split, &dataset, &excluded).await.context("[split]")?;
        let unscored = dataset.clone().exclude(&file.score.exclude).context("[score] exclude")?;
        let folds_to_run = file.split.run.clone().unwrap_or_else(|| (0..folds.len()).collect());
        ensure!(
            is_set(&folds_to_run) && folds_to_run.iter().all(|&fold| fold < folds.len()),
            "[split] run = {folds_to_run:?}, but it must name folds from 0 to {}, each once",
            folds.len() - 1
        );
        for (index, fold) in folds.iter_mut().enumerate() {
            for side in [&mut fold.val, &mut fold.test].into_iter().filter(|side| !side.is_empty())
            {
                side.retain(|id| !unscored.contains(id));
                ensure!(!side.is_empty(), "[score] exclude leaves fold {index} nothing to score");
            }
        }
        let runs = folds_to_run.len() * models.iter().map(|model| model.seeds.len()).sum::<usize>();
        ensure!(runs <= MAX_RUNS, "it has {runs} runs; the limit is {MAX_RUNS}");
        Ok(Self { name: file.name.clone(), dataset, scored_labels, folds, folds_to_run, models })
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

    /// The values of [`Self::scored_labels`].
    pub fn scored_values(&self) -> Vec<u16> {
        self.scored_labels.iter().map(|label| label.value).collect()
    }

    /// The error for a dataset with these problems.
    pub fn unusable(problems: willis_dataset::Problems) -> anyhow::Error {
        anyhow::anyhow!("fix these files, or name their cases in [data] exclude:{problems}")
    }
}

fn resolve_models(file: &StudyFile, dataset: &Dataset) -> anyhow::Result<Vec<Model>> {
    ensure!(!file.models.is_empty(), "it has no [[model]]");
    ensure!(file.train.name.is_none(), "[train] cannot have a name; name each [[model]]");
    let (mut models, mut unused): (Vec<Model>, Vec<Vec<_>>) = Default::default();
    for (index, keys) in file.models.iter().enumerate() {
        let (model, own_unused) = Model::resolve(&file.train, keys, dataset)
            .with_context(|| format!("[[model]] number {}", index + 1))?;
        // Some file systems ignore case.
        if models.iter().any(|other| other.name.eq_ignore_ascii_case(&model.name)) {
            bail!("two models are named {:?}; give each [[model]] its own name", model.name);
        }
        models.push(model);
        unused.push(own_unused);
    }
    if let Some(key) = unused[0].iter().find(|key| unused.iter().all(|keys| keys.contains(key))) {
        bail!("[train] sets {key}, which none of the models has");
    }
    ensure!(
        file.train.init_part.is_none() || models.iter().any(|model| model.pretrained.is_some()),
        "[train] sets init_part, but no model has an init"
    );
    Ok(models)
}

async fn read_split(
    split: &Split,
    dataset: &Dataset,
    excluded: &BTreeSet<String>,
) -> anyhow::Result<Vec<Fold>> {
    match (split.folds, split.counts, &split.file) {
        (folds, None, None) => split::by_subject(&dataset.cases, folds.unwrap_or(DEFAULT_FOLDS)),
        (None, Some(counts), None) => Ok(vec![split::by_counts(&dataset.cases, counts)?]),
        (None, None, Some(address)) => {
            let json = willis_store::read_file(address).await?;
            split::from_json(&json, &dataset.cases, excluded).with_context(|| address.clone())
        }
        _ => bail!("give only one of folds, counts and file"),
    }
}

/// Names become folders and keys, so they keep to what every store takes.
pub(crate) fn check_name(name: &str) -> anyhow::Result<()> {
    ensure!(
        name.len() <= MAX_NAME_LENGTH
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
        "name = {name:?}, but a name has 1 to {MAX_NAME_LENGTH} of a-z, A-Z, 0-9, '-', '_' and '.', \
         and starts with a letter or digit"
    );
    Ok(())
}
