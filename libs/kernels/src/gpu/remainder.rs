//! A way round a fault in CubeCL's optimiser.

use cubecl::prelude::*;

/// Kernels use this for every divisor that is compiled in and can be 1: CubeCL 0.11.4 may turn
/// `x % 1` into `x`. The GPU's own compiler makes the same instructions of both.
#[cube]
pub fn remainder(dividend: usize, divisor: usize) -> usize {
    dividend - dividend / divisor * divisor
}
