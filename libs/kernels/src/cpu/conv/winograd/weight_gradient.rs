//! The gradient of the weights: at each point, the products of transformed inputs and transformed
//! output gradients are summed over squares, and only the sums are transformed back.

use std::ops::Range;

use pulp::Simd;
use pulp::bytemuck::{self, Zeroable};
use rayon::prelude::*;

use super::transform::{INPUT, OUTPUT_GRADIENT, WEIGHT_GRADIENT, transform, transform_pixels};
use super::{POINTS, SPAN, SQUARE, squares};
use crate::cpu::conv::add_splits;
use crate::cpu::gather::Gather;
use crate::cpu::tile::{Tile, multiply_add, pieces, with_tile};
use crate::cpu::{Uninitialised, vectorised};
use crate::window::ConvShape;

/// Squares summed at a time.
const BLOCK_SQUARES: usize = 32;
/// The most output channels in a task. It has one panel of input channels.
const TASK_OUTPUTS: usize = 64;
/// A small weight is also split over squares, to give at least this many tasks...
const WANTED_TASKS: usize = 32;
/// ...of at least this many squares, which repay transforming their sums.
const MIN_TASK_SQUARES: usize = 256;

pub fn weight_gradient<S: Simd>(
    simd: S,
    shape: &ConvShape,
    input: &[f32],
    output: &[f32],
) -> Vec<f32> {
    let job = WeightGradient {
        shape,
        inputs: squares(shape.samples, shape.input, shape.kernel[0], SPAN),
        outputs: squares(shape.samples, shape.output, 1, SQUARE),
        input,
        output,
        zeros: vec![0.0; shape.input.channels.max(shape.output.channels)],
    };
    with_tile!(S, shape.input.channels, |ROWS, VECTORS| job.run::<S, ROWS, VECTORS>(simd))
}

struct WeightGradient<'a> {
    shape: &'a ConvShape,
    inputs: Gather,
    outputs: Gather,
    input: &'a [f32],
    output: &'a [f32],
    zeros: Vec<f32>,
}

/// Some output channels by a panel of input channels, at one depth of the kernel, summed over some
/// squares.
struct Task {
    split: usize,
    squares: Range<usize>,
    outputs: Range<usize>,
    layer: usize,
    first_input: usize,
}

impl WeightGradient<'_> {
    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) -> Vec<f32> {
        let ConvShape { input, output, kernel: [layers, ..], .. } = *self.shape;
        let (count, width) = (self.inputs.pixels(), VECTORS * S::F32_LANES);
        assert!(
            input.channels.is_multiple_of(width) && output.channels.is_multiple_of(S::F32_LANES)
        );
        let outputs_at_once = output
            .channels
            .div_ceil(output.channels.div_ceil(TASK_OUTPUTS))
            .next_multiple_of(S::F32_LANES);
        let parts = output.channels.div_ceil(outputs_at_once) * layers * input.channels / width;
        let splits = pieces(
            count,
            count.div_ceil(WANTED_TASKS.div_ceil(parts).min(count.div_ceil(MIN_TASK_SQUARES))),
        );
        let mut tasks = Vec::new();
        for (split, squares) in splits.clone().enumerate() {
            for (outputs, layer) in pieces(output.channels, outputs_at_once)
                .flat_map(|outputs| (0..layers).map(move |layer| (outputs.clone(), layer)))
            {
                let task = |first_input| Task {
                    split,
                    squares: squares.clone(),
                    outputs: outputs.clone(),
                    layer,
                    first_input,
                };
                tasks.extend((0..input.channels).step_by(width).map(task));
            }
        }

        let (per_output, weights) =
            (self.shape.weights_per_output(), output.channels * self.shape.weights_per_output());
        let partial = Uninitialised::new(splits.count() * weights);
        tasks.into_par_iter().for_each(|task| {
            vectorised(
                simd,
                #[inline(always)]
                || {
                    let sums = self.sums::<S, ROWS, VECTORS>(simd, &task);
                    let stride = sums.len() / POINTS;
                    for (row, channel) in task.outputs.clone().enumerate() {
                        let start = partial.at(task.split * weights
                            + channel * per_output
                            + task.layer * 9 * input.channels
                            + task.first_input);
                        for v in 0..VECTORS {
                            transform(
                                simd,
                                WEIGHT_GRADIENT,
                                #[inline(always)]
                                |point| sums[point * stride + row][v],
                                #[inline(always)]
                                |tap, value| {
                                    // SAFETY: these channels of this tap lie in the task's own part.
                                    unsafe {
                                        start
                                            .add(tap * input.channels)
                                            .cast::<S::f32s>()
                                            .add(v)
                                            .write_unaligned(value)
                                    };
                                },
                            );
                        }
                    }
                },
            );
        });
        // SAFETY: the parts cover the weight once for each split.
        add_splits(unsafe { partial.finish() }, weights)
    }

    /// By point and output channel.
    #[inline(always)]
    fn sums<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        task: &Task,
    ) -> Vec<[S::f32s; VECTORS]> {
        let (zero, channels) = ([S::f32s::zeroed(); VECTORS], task.outputs.len());
        // The odd strides keep the 36 points from falling into one set of the cache. They also leave
        // room for the last tile's rows beyond the last channel, whose sums are never used.
        let vectors = channels / S::F32_LANES;
        let (sum_stride, input_stride, output_stride) = (
            channels.next_multiple_of(ROWS) + 1,
            BLOCK_SQUARES + 1,
            BLOCK_SQUARES * vectors + (ROWS | 1),
        );
        let (mut sums, mut inputs) =
            (vec![zero; POINTS * sum_stride], vec![zero; POINTS * input_stride]);
        let (mut outputs, mut table) =
            (vec![S::f32s::zeroed(); POINTS * output_stride], Vec::new());
        let (inputs, outputs) = (inputs.as_mut_slice(), outputs.as_mut_slice());

        for block in pieces(task.squares.len(), BLOCK_SQUARES) {
            let (count, block) =
                (block.len(), task.squares.start + block.start..task.squares.start + block.end);
            let taps = &self.inputs.taps[task.layer * POINTS..][..POINTS];
            self.inputs.source_table(
                [self.input, &self.zeros],
                taps,
                block.clone(),
                count,
                &mut table,
            );
            for square in 0..count {
                // SAFETY: the panel lies within the channels that each pointer is to.
                unsafe {
                    transform_pixels(
                        simd,
                        INPUT,
                        #[inline(always)]
                        |tap| table[tap * count + square].add(task.first_input),
                        VECTORS,
                        #[inline(always)]
                        |point, v, value| inputs[point * input_stride + square][v] = value,
                    );
                }
            }
            self.outputs.source_table(
                [self.output, &self.zeros],
                &self.outputs.taps,
                block,
                count,
                &mut table,
            );
            for square in 0..count {
                // SAFETY: likewise for the task's output channels.
                unsafe {
                    transform_pixels(
                        simd,
                        OUTPUT_GRADIENT,
                        #[inline(always)]
                        |tap| table[tap * count + square].add(task.outputs.start),
                        vectors,
                        #[inline(always)]
                        |point, v, value| {
                            outputs[point * output_stride + square * vectors + v] = value
                        },
                    );
                }
            }

            let points = inputs.chunks_exact(input_stride).zip(outputs.chunks_exact(output_stride));
            for ((inputs, outputs), sums) in points.zip(sums.chunks_exact_mut(sum_stride)) {
                let outputs: &[f32] = bytemuck::cast_slice(outputs);
                for (index, sum) in sums.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
                    let rows = std::array::from_fn(|row| {
                        outputs.as_ptr().wrapping_add(index * ROWS + row)
                    });
                    let mut tile: Tile<S, ROWS, VECTORS> = *sum;
                    // SAFETY: a point has `channels` values for each square, and `ROWS` to spare.
                    unsafe { multiply_add(simd, &mut tile, rows, channels, &inputs[..count]) };
                    *sum = tile;
                }
            }
        }
        sums
    }
}
