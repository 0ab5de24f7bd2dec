//! What a finished study hands to its user. Field names are the keys of the JSON output.

use serde::Serialize;
use willis_imaging::{Cleaning, Connectivity, Label};
use willis_report::{History, PAGE};
use willis_scoring::Scores;
use willis_study::{Model, RunId, Study};

use crate::ensemble::{Combined, Masks};
use crate::preparation::PreparedData;
use crate::records::{RunResult, Term};

/// A finished study.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Its name.
    pub study: String,
    /// The path or URL of its HTML report, beside which lie the other formats.
    pub report: String,
    /// That of its split, as nnU-Net's `splits_final.json`.
    pub split: String,
    /// What was scored.
    pub labels: Vec<Label>,
    /// What counts as one lesion.
    pub connectivity: Connectivity,
    /// The cases that this invocation had to prepare.
    pub prepared_cases: usize,
    /// Those that the store already held.
    pub reused_cases: usize,
    /// With every setting resolved.
    pub models: Vec<Model>,
    /// By model, fold and seed.
    pub runs: Vec<RunReport>,
    /// By model and seed.
    pub ensembles: Vec<EnsembleReport>,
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
    /// The checkpoint that it last started from.
    pub resumed_from: Option<u64>,
    /// The step after which its weights were kept: the last, unless validation chose another.
    pub weights_step: u64,
    /// The time that it took, times its workers.
    pub device_hours: f64,
    /// The most that one worker held.
    pub peak_memory_mib: u64,
    #[serde(rename = "generations", serialize_with = "stretches")]
    pub(crate) history: History,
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
    /// The same cases after the post-processing that the other folds chose, unless that is off.
    pub post_processed: Option<MasksReport>,
}

fn stretches<S: serde::Serializer>(history: &History, serializer: S) -> Result<S::Ok, S::Error> {
    history.stretches.serialize(serializer)
}

/// The finished folds of a model with one seed.
#[derive(Clone, Debug, Serialize)]
pub struct EnsembleReport {
    /// The model's name.
    pub model: String,
    /// The seed.
    pub seed: u64,
    /// Which folds.
    pub folds: Vec<usize>,
    /// The folder that `predict` and `export` take.
    pub bundle: String,
    /// What they do to its masks.
    pub post_processing: Vec<Cleaning>,
    /// Its predictions of the test set, if there is one.
    pub test: Option<MasksReport>,
    /// The same after post-processing, unless that is off.
    pub test_post_processed: Option<MasksReport>,
}

/// Predictions with their scores.
#[derive(Clone, Debug, Serialize)]
pub struct MasksReport {
    /// What was done to them.
    pub post_processing: Vec<Cleaning>,
    /// Their folder.
    pub predictions: String,
    /// Their scores.
    #[serde(flatten)]
    pub scores: Scores,
}

impl Report {
    /// `results` are in the order of [`Study::runs`].
    pub(crate) fn new(
        study: &Study,
        term: &Term,
        data: &PreparedData,
        results: Vec<RunResult>,
        combined: Vec<Combined>,
    ) -> Self {
        let store = &term.store;
        let masks = |masks: &Masks| {
            let Masks { steps, folder, scores } = masks.clone();
            MasksReport { post_processing: steps, predictions: store.address(&folder), scores }
        };
        let post_processed = |id: &RunId| {
            let own = combined.iter().find(|own| own.model == id.model && own.seed == id.seed)?;
            own.post_processing.as_ref()?.folds.get(&id.fold).map(masks)
        };
        let ensemble = |own: &Combined| EnsembleReport {
            model: own.model.clone(),
            seed: own.seed,
            folds: own.folds.clone(),
            bundle: store.address(&own.folder),
            post_processing: own
                .post_processing
                .iter()
                .flat_map(|chosen| chosen.steps.clone())
                .collect(),
            test: own.test.as_ref().map(|test| masks(&test.plain)),
            test_post_processed: own
                .test
                .as_ref()
                .and_then(|test| test.post_processed.as_ref())
                .map(masks),
        };
        let run = |((id, _), result): ((RunId, _), RunResult)| RunReport {
            post_processed: post_processed(&id),
            id,
            state: "finished",
            steps: result.history.steps(),
            resumed_from: result.history.resumed_from,
            weights_step: result.weights_step,
            slots_per_worker: result
                .history
                .stretches
                .last()
                .map(|last| last.slots.clone())
                .unwrap_or_default(),
            bundle: store.address(&result.bundle),
            weights: store.address(&result.weights.name),
            predictions: store.address(&result.predictions),
            scores: result.scores,
            device_hours: result.history.device_seconds / 3600.0,
            peak_memory_mib: result.history.peak_memory_mib,
            history: result.history,
        };
        Self {
            study: study.name.clone(),
            report: store.address(&term.report_name(PAGE)),
            split: store.address(&term.split_name()),
            connectivity: study.dataset.layout.connectivity(),
            ensembles: combined.iter().map(ensemble).collect(),
            labels: study.scored_labels.clone(),
            prepared_cases: data.fresh,
            reused_cases: data.reused,
            models: study.models.clone(),
            runs: study.runs().zip(results).map(run).collect(),
        }
    }
}
