//! Depthwise convolution, with vectors over channels. Weights are (tap, channel).

use std::ops::Range;

use pulp::Simd;
use rayon::prelude::*;

use super::gather::Gather;
use super::lanes::{for_vectors, task_len};
use super::{Uninitialised, total, vectorised};
use crate::window::{ConvShape, Direction};

/// The pixels of each task.
fn blocks(gather: &Gather) -> impl IndexedParallelIterator<Item = Range<usize>> {
    let (pixels, channels) = (gather.pixels(), gather.source.channels);
    let len = (task_len(channels) / channels).clamp(128, 1024);
    (0..pixels.div_ceil(len))
        .into_par_iter()
        .map(move |block| block * len..pixels.min((block + 1) * len))
}

/// The source channels that each pixel of a block reads, by tap and then pixel.
#[inline(always)]
fn neighbours<'a>(gather: &Gather, maps: [&'a [f32]; 2], pixels: Range<usize>) -> Vec<&'a [f32]> {
    let mut table = Vec::new();
    gather.source_table(maps, &gather.taps, pixels.clone(), pixels.len(), &mut table);
    // SAFETY: every pointer of the table is to that many values of one of the two maps.
    table
        .into_iter()
        .map(|start| unsafe { std::slice::from_raw_parts(start, gather.source.channels) })
        .collect()
}

pub fn convolve<S: Simd>(
    simd: S,
    shape: &ConvShape,
    direction: Direction,
    source: &[f32],
    weight: &[f32],
    bias: &[f32],
) -> Vec<f32> {
    let channels = shape.input.channels;
    let result = Uninitialised::new(shape.target_dims(direction).iter().product());
    let zeros = vec![0.0; channels];
    for gather in Gather::all(shape, direction) {
        let weights: Vec<_> =
            gather.taps.iter().map(|tap| &weight[tap.index * channels..][..channels]).collect();
        blocks(&gather).for_each(|pixels| {
            vectorised(
                simd,
                #[inline(always)]
                || {
                    let (mut targets, mut sums) = (Vec::new(), vec![0.0; channels]);
                    gather.target_indices(pixels.clone(), &mut targets);
                    let neighbours = neighbours(&gather, [source, &zeros], pixels.clone());
                    for (pixel, &target) in targets.iter().enumerate() {
                        for_vectors(
                            simd,
                            channels,
                            #[inline(always)]
                            |at| {
                                let mut sum = at.load(bias);
                                for (tap, weights) in weights.iter().enumerate() {
                                    let values = at.load(neighbours[tap * pixels.len() + pixel]);
                                    sum = simd.mul_add_e_f32s(values, at.load(weights), sum);
                                }
                                at.store(&mut sums, sum);
                            },
                        );
                        // SAFETY: the pixel lies in the result, and no other task has it.
                        unsafe {
                            result.at(target).copy_from_nonoverlapping(sums.as_ptr(), channels)
                        };
                    }
                },
            );
        });
    }
    // SAFETY: the lattices hold every pixel.
    unsafe { result.finish() }
}

pub fn weight_gradient<S: Simd>(simd: S, shape: &ConvShape, x: &[f32], dy: &[f32]) -> Vec<f32> {
    let (gather, channels) = (Gather::forward(shape), shape.input.channels);
    let zeros = vec![0.0; channels];
    let of_block = |pixels: Range<usize>| {
        let mut sums = vec![0.0; shape.taps() * channels];
        vectorised(
            simd,
            #[inline(always)]
            || {
                let neighbours = neighbours(&gather, [x, &zeros], pixels.clone());
                let dy = &dy[pixels.start * channels..pixels.end * channels];
                for (pixel, dy) in dy.chunks_exact(channels).enumerate() {
                    for (tap, sums) in sums.chunks_exact_mut(channels).enumerate() {
                        let x = neighbours[tap * pixels.len() + pixel];
                        for_vectors(
                            simd,
                            channels,
                            #[inline(always)]
                            |at| at.add_product(sums, at.load(x), at.load(dy)),
                        );
                    }
                }
            },
        );
        sums
    };
    total(blocks(&gather).map(of_block).collect::<Vec<_>>())
}
