//! What a finished study hands to its user. Field names are the keys of the JSON output.

use serde::Serialize;
use willis_dataset::Label;
use willis_scoring::Scores;
use willis_store::Folder;
use willis_study::{Model, RunId, Study};

use crate::preparation::PreparedData;
use crate::records::RunResult;

/// A finished study.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Its name.
    pub study: String,
    /// The path or URL of this report.
    pub report: String,
    /// What was scored.
    pub labels: Vec<Label>,
    /// The cases that this invocation had to prepare.
    pub prepared_cases: usize,
    /// Those that the store already held.
    pub reused_cases: usize,
    /// With every setting resolved.
    pub models: Vec<Model>,
    /// By model, fold and seed.
    pub runs: Vec<RunReport>,
}

/// A finished run.
#[derive(Clone, Debug, Serialize)]
pub struct RunReport {
    /// Which run.
    #[serde(flatten)]
    pub id: RunId,
    /// Always "finished".
    pub state: &'static str,
    /// Updates in all.
    pub steps: u64,
    /// The checkpoint that its last gang started from.
    pub resumed_from: Option<u64>,
    /// The step after which its weights were kept: the last, unless validation chose another.
    pub weights_step: u64,
    /// How its last gang divided the batch.
    pub slots_per_worker: Vec<usize>,
    /// The folder of the trained model.
    pub bundle: String,
    /// The safetensors file in it.
    pub weights: String,
    /// The folder of the scored cases' masks.
    pub predictions: String,
    /// Their scores.
    #[serde(flatten)]
    pub scores: Scores,
}

impl Report {
    /// `results` are in the order of [`Study::runs`].
    pub(crate) fn new(
        study: &Study,
        store: &Folder,
        name: &str,
        data: &PreparedData,
        results: Vec<RunResult>,
    ) -> Self {
        let run = |((id, _), result): ((RunId, _), RunResult)| RunReport {
            id,
            state: "finished",
            steps: result.steps,
            resumed_from: result.resumed_from,
            weights_step: result.weights_step,
            slots_per_worker: result.slots_per_worker,
            bundle: store.address(&result.bundle),
            weights: store.address(&result.weights.name),
            predictions: store.address(&result.predictions),
            scores: result.scores,
        };
        Self {
            study: study.name.clone(),
            report: store.address(name),
            labels: study.scored_labels.clone(),
            prepared_cases: data.fresh,
            reused_cases: data.reused,
            models: study.models.clone(),
            runs: study.runs().zip(results).map(run).collect(),
        }
    }
}
