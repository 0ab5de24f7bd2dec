//! Dense convolution as a matrix product whose patches are never written out: a table of pointers
//! tells each register tile where its pixels' neighbours lie. Most 3x3 kernels go through
//! Winograd's transform, which needs a quarter of the multiplications.
//!
//! Weights are (output channel, tap, input channel) in both directions.

#![expect(clippy::needless_range_loop, reason = "one index picks a vector in many arrays")]

mod block;
mod pack;
mod product;
mod transpose;
mod weight_gradient;
mod winograd;

use pulp::Arch;
use rayon::prelude::*;

use self::pack::Weights;
use super::with_simd;
use crate::window::{ConvShape, Direction};

/// Returns the target map. `bias` has a value per target channel.
pub fn convolve(
    arch: Arch,
    shape: &ConvShape,
    direction: Direction,
    source: &[f32],
    weight: &[f32],
    bias: &[f32],
) -> Vec<f32> {
    assert_eq!(weight.len(), shape.output.channels * shape.weights_per_output());
    assert_eq!(bias.len(), shape.source_and_target(direction).1.channels);
    let weights = Weights { values: weight, shape, direction };
    with_simd!(arch, |simd| match winograd::suits(shape) {
        true => winograd::convolve(simd, weights, source, bias),
        false => product::convolve(simd, weights, source, bias),
    })
}

/// One of the two maps is the layer's input and the other its output's gradient, depending on the
/// layer's direction.
pub fn weight_gradient(arch: Arch, shape: &ConvShape, input: &[f32], output: &[f32]) -> Vec<f32> {
    assert_eq!(output.len(), shape.samples * shape.output.values());
    with_simd!(arch, |simd| match winograd::suits(shape) {
        true => winograd::weight_gradient(simd, shape, input, output),
        false => weight_gradient::weight_gradient(simd, shape, input, output),
    })
}

/// Adds up consecutive partial results of this length, in their order.
fn add_splits(partial: Vec<f32>, len: usize) -> Vec<f32> {
    const TASK_VALUES: usize = 4096;
    if partial.len() == len {
        return partial;
    }
    let mut total = partial[..len].to_vec();
    total.par_chunks_mut(TASK_VALUES).enumerate().for_each(|(task, sums)| {
        for split in partial.chunks_exact(len).skip(1) {
            sums.iter_mut().zip(&split[task * TASK_VALUES..]).for_each(|(sum, term)| *sum += term);
        }
    });
    total
}
