//! Volumes, their geometry, label masks and the NIfTI format.
//!
//! A *shape* is in file order: its first axis varies fastest. An *extent* is in row-major order, as
//! networks and nnU-Net have it: its last axis varies fastest. Errors do not know file names;
//! callers add them.

mod cleaning;
mod distance;
mod grid;
mod labelling;
mod labels;
mod nifti;
mod orientation;
mod plane;
mod region;
mod regrid;
pub mod resample;
mod sparse;

pub use self::cleaning::{Cleaning, Keep};
pub use self::distance::distances;
pub use self::grid::{Grid, GridError};
pub use self::labelling::{IGNORED, Label, Labelling, MAX_LABELS, OUTSIDE};
pub use self::labels::{LabelError, Labels};
pub use self::nifti::{Geometry, NiftiError, Runs, Scan, join_pair, nifti_stem};
pub use self::orientation::Orientation;
pub use self::plane::{Plane, Slice};
pub use self::region::{Connectivity, Region};
pub use self::sparse::SparseMask;

/// Turns a shape into an extent, or an extent into a shape.
pub fn reversed<T>([first, second, third]: [T; 3]) -> [T; 3] {
    [third, second, first]
}

/// As NumPy's: linear between the two nearest of one or more values.
pub fn percentile(values: impl IntoIterator<Item = f64>, percent: f64) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_unstable_by(f64::total_cmp);
    let place = percent / 100.0 * (values.len() - 1) as f64;
    let (below, above) = (values[place as usize], values[place.ceil() as usize]);
    below + (above - below) * place.fract()
}
