//! From a study file to a validated plan.
//!
//! [`StudyFile`] is what the user wrote, and [`Study`] is that resolved against a dataset and the
//! recipes' defaults. Once the scans are surveyed, the [`plan`] settles the rest. [`RunSpec`] is all
//! that a gang needs to carry out one run, and a [`Bundle`] all that is needed to apply its result.

mod architecture;
mod bundle;
mod checks;
mod division;
mod external;
mod file;
mod fit;
mod job;
mod model;
mod needs;
mod pipeline;
pub mod plan;
mod recipe;
mod run;
mod samples;
mod schedule;
mod settings;
mod settle;
mod spelling;
mod study;
mod unet;

pub use self::architecture::{Architecture, NetworkSpec, PatchMerging, Traits};
pub use self::bundle::{Bundle, Member, Training};
pub use self::external::External;
pub use self::file::{Origin, StudyFile};
pub use self::job::Job;
pub use self::model::{Departure, Matched, Model, Part, Pretrained};
pub use self::needs::{DeviceKind, Needs};
pub use self::pipeline::{Inference, Pipeline};
pub use self::recipe::Recipe;
pub use self::run::{PreparedCase, RunHome, RunId, RunSpec};
pub use self::samples::{Budget, Samples};
pub use self::settings::{
    Length, Optimiser, PatchSettings, Precision, Sampling, Schedule, Settings, SliceSettings,
};
pub use self::settle::{PlannedRun, Settled, Surveys, SurveysByChannels};
pub use self::study::{Study, check_name};
pub use self::unet::{Encoder, UnetStage, in_3d};
