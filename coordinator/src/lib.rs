//! The coordinator: it deals cases and runs to workers, commits what they store, and scores their
//! predictions. It is never part of a training step, and does not depend on Burn.
//!
//! [`serve`] is the service that a lab shares. [`LocalCluster`] is the same for one study, with
//! workers of its own, and [`BatchJob`] with those of Slurm or Kubernetes.

mod batch;
mod cohort;
mod conduct;
mod ensemble;
mod evaluation;
mod findings;
mod folders;
mod local;
mod monitoring;
mod pictures;
mod pool;
mod preparation;
mod records;
mod report;
mod run;
mod schedule;
mod server;
mod service;
mod tracker;

pub use self::batch::BatchJob;
pub use self::folders::{FolderScores, Scoring, score_folders};
pub use self::local::{Interrupted, LocalCluster, WorkerLaunch};
pub use self::monitoring::{Http, Mlflow, Monitoring};
pub use self::records::latest_findings;
pub use self::report::{EnsembleReport, MasksReport, Report, RunReport};
pub use self::service::{MatchPretrained, ServiceOptions, serve};
