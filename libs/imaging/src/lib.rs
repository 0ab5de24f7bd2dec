//! Volumes, their geometry, label masks and the NIfTI format.
//!
//! A *shape* is in file order: its first axis varies fastest. An *extent* is in row-major order, as
//! networks and nnU-Net have it: its last axis varies fastest. Errors do not know file names;
//! callers add them.

mod cleaning;
mod grid;
mod labelling;
mod labels;
mod nifti;
mod orientation;
mod region;
pub mod resample;
mod sparse;

pub use self::cleaning::{Cleaning, Keep};
pub use self::grid::{Grid, GridError};
pub use self::labelling::{IGNORED, Label, Labelling, MAX_LABELS, OUTSIDE};
pub use self::labels::{LabelError, Labels};
pub use self::nifti::{Geometry, NiftiError, Scan, nifti_stem};
pub use self::orientation::Orientation;
pub use self::region::{Connectivity, Region};
pub use self::sparse::SparseMask;

/// Turns a shape into an extent, or an extent into a shape.
pub fn reversed<T>([first, second, third]: [T; 3]) -> [T; 3] {
    [third, second, first]
}
