//! The one training step and the one predictor.

mod bench;
mod buckets;
mod check;
mod device;
mod imported;
mod libraries;
mod loss;
mod memory;
mod predictor;
mod pretrained;
mod state;
mod trained;
mod trainer;

pub use willis_kernels::Difference;
pub use willis_models::Network;

pub use self::bench::{StepTiming, time_step};
pub use self::device::{Compute, DeviceError, Hardware};
pub use self::libraries::{Library, cuda_libraries};
pub use self::predictor::{Predictor, Segmentation};
pub use self::pretrained::{load_pretrained, match_pretrained};
pub use self::state::State;
pub use self::trained::Trained;
pub use self::trainer::{Role, Share, StepError, Summed, Trainer};
