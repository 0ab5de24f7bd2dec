//! All that a report is made from. It needs neither the scans nor the rest of the store.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use willis_imaging::{Connectivity, Label};
use willis_scoring::CaseScores;

use crate::Picture;

/// The points of a loss curve.
const CURVE_POINTS: u64 = 200;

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

/// How a run went, over all its gangs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// For equal stretches of its steps: the sum of the losses, and their number.
    losses: Vec<(f64, u64)>,
    /// What its last gang computed on.
    pub device: String,
    /// The time that it took, times its workers.
    pub device_seconds: f64,
    /// The most that one worker held.
    pub peak_memory_mib: u64,
}

impl History {
    /// Takes the loss of a step, counted from 1, of a run of `steps`.
    pub fn record(&mut self, step: u64, steps: u64, loss: f64) {
        let points = CURVE_POINTS.min(steps);
        self.losses.resize(points as usize, (0.0, 0));
        let (sum, count) = &mut self.losses[((step - 1) * points / steps) as usize];
        (*sum, *count) = (*sum + loss, *count + 1);
    }

    /// Takes a worker's peak.
    pub fn observe_memory(&mut self, peak_mib: u64) {
        self.peak_memory_mib = self.peak_memory_mib.max(peak_mib);
    }

    /// The share of the run that was done, and the mean loss there.
    pub(crate) fn curve(&self) -> impl Iterator<Item = [f64; 2]> {
        let recorded = (1..).zip(&self.losses).filter(|(_, (_, count))| *count > 0);
        recorded.map(|(end, (sum, count))| {
            [f64::from(end) / self.losses.len() as f64, sum / *count as f64]
        })
    }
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
