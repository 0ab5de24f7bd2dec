//! Whole 2D slices as samples: which are trained on, and how each is augmented and resized.

mod augment;
mod components;
mod resize;
mod selection;

pub use self::augment::{Augmentation, Warp};
pub(crate) use self::components::components_per_slice;
pub use self::resize::{Bilinear, sample};
pub use self::selection::Selection;
pub use willis_imaging::{Plane, Slice};
