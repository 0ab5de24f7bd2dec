//! All that a report is made from. It needs neither the scans nor the rest of the store.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use willis_imaging::{Connectivity, Label};
use willis_scoring::CaseScores;

use crate::{History, Picture};

/// What a study measured.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Findings {
    /// Its name.
    pub study: String,
    /// Of Willis.
    pub version: String,
    /// The dataset, in words.
    pub data: String,
    /// Of its cases' names, masks and the channels that were used.
    pub data_digest: String,
    /// The split, in words.
    pub split: String,
    /// What was scored.
    pub labels: Vec<Label>,
    /// What counts as one lesion.
    pub connectivity: Connectivity,
    /// Entry `k` is the number of axial slices whose true mask has `k` pieces.
    pub slice_components: Vec<usize>,
    /// Those that Willis trained.
    pub models: Vec<TrainedModel>,
    /// The sets of cases that were scored.
    pub evaluations: Vec<Evaluation>,
}

/// How a model was trained.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct TrainedModel {
    pub name: String,
    pub architecture: String,
    pub recipe: String,
    pub channels: Vec<String>,
    pub size: Vec<usize>,
    pub batch: usize,
    pub seeds: Vec<u64>,
    pub is_pretrained: bool,
    pub is_post_processed: bool,
    /// The folds that predicted the test set together, under any of the seeds.
    pub test_folds: BTreeSet<Vec<usize>>,
    /// The settings that are not the recipe's, by key.
    pub departures: BTreeMap<String, serde_json::Value>,
    pub runs: Vec<Run>,
}

/// One fold with one seed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Run {
    pub fold: usize,
    pub seed: u64,
    pub steps: u64,
    pub history: History,
}

/// Every model on the same cases.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evaluation {
    /// Such as "Test set".
    pub title: String,
    /// A case that several folds score is listed for each.
    pub cases: Vec<ScoredCase>,
    /// The last predicts nothing.
    pub rows: Vec<Row>,
    /// Of each model's best, median and worst case.
    pub pictures: Vec<Picture>,
}

/// Whose scan a case is.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct ScoredCase {
    pub id: String,
    pub subject: String,
    pub site: Option<String>,
    /// The fold that scored it; none if all did together.
    pub fold: Option<usize>,
}

/// One source of predictions.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    /// As in tables.
    pub name: String,
    /// Why it is there.
    pub role: Role,
    /// One for each seed.
    pub trials: Vec<Trial>,
}

/// What kind of row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// A model that Willis trained.
    Trained,
    /// Another tool's predictions.
    External,
    /// Shown for reference, and given no verdict.
    Reference,
}

/// The scores under one seed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    /// Unless Willis did not train it.
    pub seed: Option<u64>,
    /// In the order of the evaluation's cases.
    pub cases: Vec<CaseScores>,
}
