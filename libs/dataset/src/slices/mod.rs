//! Whole 2D slices as samples: which one a slot draws, and how it is augmented and resized.

mod augment;
mod plane;
mod resize;
mod sampler;

pub use self::augment::{Augmentation, Warp};
pub(crate) use self::plane::foreground_slices;
pub use self::plane::{Plane, Slice};
pub use self::resize::{Bilinear, Sample, sample};
pub use self::sampler::{Draw, Sampler, Selection};
