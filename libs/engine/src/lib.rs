//! The one training step and the one predictor.

mod awake;
mod batch;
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
#[cfg(feature = "gpu")]
mod replay;
mod state;
mod step;
mod summing;
mod trained;
mod trainer;

pub use willis_kernels::{Difference, peak_gflops};
pub use willis_models::Network;

pub use self::batch::Batch;
pub use self::bench::{StepTiming, Work, time_step};
pub use self::device::{Compute, DeviceError, Hardware};
pub use self::libraries::{Library, cuda_libraries, nccl_library};
pub use self::predictor::{Predictor, Segmentation};
pub use self::pretrained::{load_pretrained, match_pretrained};
pub use self::state::State;
pub use self::step::{Share, StepError};
pub use self::summing::Summed;
pub use self::trained::Trained;
pub use self::trainer::{Role, Trainer};
