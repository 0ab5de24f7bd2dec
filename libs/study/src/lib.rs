//! From a study file to a validated plan.
//!
//! [`StudyFile`] is what the user wrote, [`Study`] is that resolved against a dataset and the
//! recipes' defaults, and [`RunSpec`] is all that a gang needs to carry out one run.

mod architecture;
mod file;
mod preview;
mod recipe;
mod run;
mod schedule;
mod settings;
mod study;

pub use self::architecture::{Architecture, NetworkSpec, unet_stages};
pub use self::file::StudyFile;
pub use self::preview::PlannedRun;
pub use self::recipe::Recipe;
pub use self::run::{Budget, RunId, RunSpec, Samples};
pub use self::settings::{Length, Optimiser, Precision, Schedule, Settings};
pub use self::study::{Departure, Model, Study};
