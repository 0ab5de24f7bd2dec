//! Volumes, their geometry, label masks and the NIfTI format.
//!
//! Voxels are always in file order: the first axis varies fastest. Errors do not know file names;
//! callers add them.

mod components;
mod grid;
mod labels;
mod nifti;
mod orientation;

pub use self::components::count_components;
pub use self::grid::{Grid, GridError};
pub use self::labels::{LabelError, Labels};
pub use self::nifti::{Geometry, NiftiError, Scan, nifti_stem};
pub use self::orientation::Orientation;
