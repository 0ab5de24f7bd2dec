//! Dense convolution as a matrix product whose patches are never written out: a table of pointers
//! tells each register tile where its pixels' neighbours lie.

mod product;
mod tile;
mod weight_gradient;

pub use self::product::convolve;
pub use self::weight_gradient::weight_gradient;
