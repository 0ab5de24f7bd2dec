//! From a study file to a validated plan.
//!
//! [`StudyFile`] is what the user wrote, [`Study`] is that resolved against a dataset and the
//! recipes' defaults, and [`RunSpec`] is all that a gang needs to carry out one run.

mod architecture;
mod checks;
mod file;
mod model;
mod recipe;
mod run;
mod samples;
mod schedule;
mod settings;
mod settle;
mod study;

pub use self::architecture::{Architecture, NetworkSpec, PatchMerging, Traits, UnetStage};
pub use self::file::StudyFile;
pub use self::model::{Departure, Matched, Model, Part, Pretrained};
pub use self::recipe::Recipe;
pub use self::run::{RunId, RunSpec};
pub use self::samples::{Budget, Samples};
pub use self::settings::{
    Length, Optimiser, PatchSettings, Precision, Sampling, Schedule, Settings, SliceSettings,
};
pub use self::settle::{PlannedRun, Summaries};
pub use self::study::Study;
