//! What a study tells whoever watches it.

use std::sync::Arc;

use willis_study::RunId;

/// Receives a study's progress. It is called often and must not block.
pub type Observer = Arc<dyn Fn(Progress<'_>) + Send + Sync>;

/// Something that has just happened.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Progress<'a> {
    /// Another case has been through a stage, such as "preparing".
    Dealt { stage: &'static str, done: usize, total: usize },
    /// A gang has restored a run at `step` of `steps`, with `batch` samples in each.
    Started { run: &'a RunId, step: u64, steps: u64, batch: usize },
    /// It has now taken `step` steps.
    Stepped { run: &'a RunId, step: u64, loss: f64 },
    /// Another of its validation cases is scored.
    Scored { run: &'a RunId, done: usize, total: usize },
    /// Its gang has dissolved, for whatever reason.
    Ended { run: &'a RunId },
}
