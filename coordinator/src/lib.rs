//! The coordinator: it deals cases and runs to workers, commits what they store, and scores their
//! predictions. It is never part of a training step, and does not depend on Burn.

mod cohort;
mod conduct;
mod deck;
mod ensemble;
mod evaluation;
mod findings;
mod folders;
mod gang;
mod halt;
mod local;
mod pictures;
mod preparation;
mod progress;
mod records;
mod report;
mod schedule;
mod server;

pub use self::folders::{FolderScores, Scoring, score_folders};
pub use self::halt::Interrupted;
pub use self::local::{LocalCluster, WorkerLaunch};
pub use self::progress::{Observer, Progress};
pub use self::records::latest_findings;
pub use self::report::{EnsembleReport, MasksReport, Report, RunReport};

/// A value that nobody else can guess.
fn secret() -> anyhow::Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| anyhow::anyhow!("no randomness: {error}"))?;
    Ok(willis_store::Digest::of(&bytes).to_string())
}
