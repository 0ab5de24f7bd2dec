//! Resolving a study file against its dataset and the recipes.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use serde::Serialize;
use serde_json::Value;
use willis_dataset::Dataset;
use willis_dataset::slices::Plane;
use willis_dataset::split::{self, Fold};
use willis_store::Folder;

use crate::settings::{Keys, is_set};
use crate::{RunId, Settings, StudyFile};

const DEFAULT_FOLDS: usize = 5;
const DEFAULT_SEED: u64 = 1;
const MAX_NAME_LENGTH: usize = 100;
const MAX_RUNS: usize = 10_000;

/// A study that can be run. Its scans have been listed but not read.
#[derive(Clone)]
pub struct Study {
    /// Names its folder in the store.
    pub name: String,
    /// Without the excluded cases.
    pub dataset: Dataset,
    /// The whole split.
    pub folds: Vec<Fold>,
    /// The folds that are trained.
    pub folds_to_run: Vec<usize>,
    /// In the file's order.
    pub models: Vec<Model>,
}

/// A named pair of an architecture and a recipe.
#[derive(Clone, Debug, Serialize)]
pub struct Model {
    /// Names its folder in the study's.
    pub name: String,
    /// What it learns from, and how.
    pub settings: Settings,
    /// Where those differ from the recipe's.
    pub departures: Vec<Departure>,
    /// One run each, per fold.
    pub seeds: Vec<u64>,
    /// Steps between checkpoints; by default they follow the clock.
    pub checkpoint_every: Option<u64>,
}

/// A setting whose value differs from a reference.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Departure {
    /// As in a study file.
    pub key: String,
    /// The value in use.
    pub value: Value,
    /// The reference's; null if it has no such key.
    pub reference: Value,
}

impl Settings {
    /// Every setting under its key.
    pub fn by_key(&self) -> serde_json::Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(keys)) => keys,
            _ => unreachable!("settings serialise as a map"),
        }
    }

    /// The settings that `reference` has otherwise.
    pub fn departures_from(&self, reference: &Self) -> Vec<Departure> {
        let references = reference.by_key();
        let departure = |(key, value): (String, Value)| {
            let reference = references.get(&key).cloned().unwrap_or_default();
            (value != reference).then_some(Departure { key, value, reference })
        };
        self.by_key().into_iter().filter_map(departure).collect()
    }
}

impl Study {
    /// Lists the data, reads the split and checks every value.
    pub async fn resolve(file: &StudyFile) -> anyhow::Result<Self> {
        check_name(&file.name)?;
        ensure!(!file.models.is_empty(), "it has no [[model]]");
        ensure!(file.train.name.is_none(), "[train] cannot have a name; name each [[model]]");

        let mut dataset = Dataset::open(&file.data.path).await.context("[data] path")?;
        let excluded = dataset.exclude(&file.data.exclude).context("[data] exclude")?;
        if let Some(channels) = &file.data.channels {
            dataset.default_channels =
                dataset.find_channels(channels).context("[data] channels")?;
        }
        // Otherwise these would show as an obscure fault of the split.
        dataset.layout_problems().into_result().map_err(Self::unusable)?;

        let mut models: Vec<Model> = Vec::new();
        for (index, keys) in file.models.iter().enumerate() {
            let model = Model::resolve(&file.train, keys, &dataset)
                .with_context(|| format!("[[model]] number {}", index + 1))?;
            // Some file systems ignore case.
            if models.iter().any(|other| other.name.eq_ignore_ascii_case(&model.name)) {
                bail!("two models are named {:?}; give each [[model]] its own name", model.name);
            }
            models.push(model);
        }

        let folds = read_split(file, &dataset, &excluded).await.context("[split]")?;
        let folds_to_run = file.split.run.clone().unwrap_or_else(|| (0..folds.len()).collect());
        ensure!(
            is_set(&folds_to_run) && folds_to_run.iter().all(|&fold| fold < folds.len()),
            "[split] run = {folds_to_run:?}, but it must name folds from 0 to {}, each once",
            folds.len() - 1
        );
        let runs = folds_to_run.len() * models.iter().map(|model| model.seeds.len()).sum::<usize>();
        ensure!(runs <= MAX_RUNS, "it has {runs} runs; the limit is {MAX_RUNS}");
        Ok(Self { name: file.name.clone(), dataset, folds, folds_to_run, models })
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

    /// The error for a dataset with these problems.
    pub fn unusable(problems: willis_dataset::Problems) -> anyhow::Error {
        anyhow::anyhow!("fix these files, or name their cases in [data] exclude:{problems}")
    }
}

impl Model {
    fn resolve(train: &Keys, own: &Keys, dataset: &Dataset) -> anyhow::Result<Self> {
        let architecture = (own.architecture.or(train.architecture))
            .context("it needs an architecture: add architecture = \"unet-2d\"")?;
        let recipe =
            own.recipe.or(train.recipe).context("it needs a recipe: add recipe = \"slices\"")?;
        let name = own.name.clone().unwrap_or_else(|| architecture.to_string());
        check_name(&name)?;

        let channels = dataset.default_channels.clone();
        let defaults = recipe.defaults(architecture, channels, dataset.layout.default_planes());
        let mut settings = defaults.clone();
        train.apply(&mut settings).context("[train]")?;
        own.apply(&mut settings)?;
        settings.channels = dataset.find_channels(&settings.channels)?;
        let planes_are_named = own.prediction_planes.is_some() || train.prediction_planes.is_some();
        if !planes_are_named && !settings.planes.contains(&Plane::Axial) {
            settings.prediction_planes = settings.planes.clone();
        }
        settings.planes.sort();
        settings.prediction_planes.sort();
        settings.check()?;
        settings.network(dataset.labels.len()).check()?;

        let seeds = own.seeds.clone().or(train.seeds.clone()).unwrap_or(vec![DEFAULT_SEED]);
        ensure!(is_set(&seeds), "seeds = {seeds:?}, but it must be one or more seeds, each once");
        let checkpoint_every = own.checkpoint_every.or(train.checkpoint_every);
        ensure!(checkpoint_every != Some(0), "checkpoint_every = 0, but it must be 1 or more");
        let departures = settings.departures_from(&defaults);
        Ok(Self { name, settings, departures, seeds, checkpoint_every })
    }
}

async fn read_split(
    file: &StudyFile,
    dataset: &Dataset,
    excluded: &BTreeSet<String>,
) -> anyhow::Result<Vec<Fold>> {
    let Some(address) = &file.split.file else {
        return split::by_subject(&dataset.cases, file.split.folds.unwrap_or(DEFAULT_FOLDS));
    };
    ensure!(file.split.folds.is_none(), "give folds or file, not both");
    let (folder, name) = address.rsplit_once('/').unwrap_or((".", address));
    let json = Folder::open(&format!("{folder}/"))?.read(name).await?;
    split::from_json(&json, &dataset.cases, excluded).with_context(|| address.clone())
}

/// Names become folders and keys, so they keep to what every store takes.
fn check_name(name: &str) -> anyhow::Result<()> {
    ensure!(
        name.len() <= MAX_NAME_LENGTH
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
        "name = {name:?}, but a name has 1 to {MAX_NAME_LENGTH} of a-z, A-Z, 0-9, '-', '_' and '.', \
         and starts with a letter or digit"
    );
    Ok(())
}
