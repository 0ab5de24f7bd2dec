//! Segmentation metrics, and the statistics that compare models by them. Pure functions: this crate
//! does no I/O.
//!
//! [`Overlap::count`] reduces a case to its figures, [`Scores::new`] gathers those of all cases, and
//! [`statistics`] says what they show. An undefined figure is `None` or a [`Figure`], never a number.

mod figure;
mod lesions;
mod metric;
mod overlap;
mod post_processing;
mod scores;
mod slices;
pub mod statistics;
mod surface;

pub use self::figure::{Figure, Spread};
pub use self::lesions::Lesions;
pub use self::metric::Metric;
pub use self::overlap::{Counts, Overlap, Pair, Rules, mean_class_dice, mean_foreground_dice};
pub use self::post_processing::choose_post_processing;
pub use self::scores::{CaseFigures, CaseScores, DatasetFigures, Scores};
pub use self::slices::SliceDice;
pub use self::surface::SurfaceDistances;
