//! The gradient of a convolution's weights: tiles of a few output channels by a panel of a
//! weight row's (tap, input channel) columns, summed over pixels.

use std::ops::Range;

use pulp::Simd;
use pulp::bytemuck::{self, Zeroable};
use rayon::prelude::*;

use super::add_splits;
use crate::cpu::gather::Gather;
use crate::cpu::tile::{Tile, copy_short, multiply_add, pieces};
use crate::cpu::{Uninitialised, vectorised};
use crate::window::ConvShape;

/// Vectors in a panel. Three divide the columns of every 3x3 kernel.
const VECTORS: usize = 3;
/// Pixels summed at a time: a panel of their patches stays in the L1 cache.
const BLOCK_PIXELS: usize = 128;
/// The most output channels and columns in a task, whose sums stay in the L2 cache.
const TASK_SIDES: [usize; 2] = [128, 576];
/// A small weight is also split over pixels, to give at least this many tasks...
const WANTED_TASKS: usize = 64;
/// ...of at least this many pixels, which repay the adding up of their results.
const MIN_TASK_PIXELS: usize = 2048;

pub fn weight_gradient<S: Simd>(
    simd: S,
    shape: &ConvShape,
    input: &[f32],
    output: &[f32],
) -> Vec<f32> {
    let job = WeightGradient {
        shape,
        gather: Gather::forward(shape),
        input,
        output,
        zeros: vec![0.0; shape.input.channels],
    };
    if S::REGISTER_COUNT < 32 { job.run::<S, 4>(simd) } else { job.run::<S, 8>(simd) }
}

struct WeightGradient<'a> {
    shape: &'a ConvShape,
    gather: Gather,
    input: &'a [f32],
    output: &'a [f32],
    zeros: Vec<f32>,
}

/// A rectangle of the weight, summed over some pixels.
struct Task {
    outputs: Range<usize>,
    columns: Range<usize>,
    pixels: Range<usize>,
}

impl WeightGradient<'_> {
    fn run<S: Simd, const ROWS: usize>(&self, simd: S) -> Vec<f32> {
        let (outputs, columns) = (self.shape.output.channels, self.shape.weights_per_output());
        let (weights, pixels) = (outputs * columns, self.gather.pixels());
        let rectangles = outputs.div_ceil(TASK_SIDES[0]) * columns.div_ceil(TASK_SIDES[1]);
        let splits = WANTED_TASKS.div_ceil(rectangles).min(pixels.div_ceil(MIN_TASK_PIXELS));
        let pixel_ranges: Vec<_> = pieces(pixels, pixels.div_ceil(splits)).collect();
        let mut tasks = Vec::new();
        for (split, pixels) in pixel_ranges.iter().enumerate() {
            for columns in pieces(columns, TASK_SIDES[1]) {
                for outputs in pieces(outputs, TASK_SIDES[0]) {
                    tasks.push((
                        split,
                        Task { outputs, columns: columns.clone(), pixels: pixels.clone() },
                    ));
                }
            }
        }

        let partial = Uninitialised::new(pixel_ranges.len() * weights);
        tasks.into_par_iter().for_each(|(split, task)| {
            vectorised(
                simd,
                #[inline(always)]
                || {
                    let sums = self.compute::<S, ROWS>(simd, &task);
                    let panels = pieces(task.columns.len(), VECTORS * S::F32_LANES);
                    for (panel, tiles) in
                        panels.zip(sums.chunks_exact(task.outputs.len().div_ceil(ROWS)))
                    {
                        for (output, row) in task.outputs.clone().zip(tiles.as_flattened()) {
                            let index = split * weights
                                + output * columns
                                + task.columns.start
                                + panel.start;
                            // SAFETY: these columns of this row lie in the task's own rectangle.
                            unsafe {
                                copy_short::<S>(
                                    row.as_ptr().cast(),
                                    partial.at(index),
                                    panel.len(),
                                    VECTORS,
                                )
                            };
                        }
                    }
                },
            );
        });
        // SAFETY: the rectangles cover the weight once for each split.
        add_splits(unsafe { partial.finish() }, weights)
    }

    /// The task's tiles, by panel and then by output channel.
    #[inline(always)]
    fn compute<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        task: &Task,
    ) -> Vec<Tile<S, ROWS, VECTORS>> {
        let (width, depth) = (VECTORS * S::F32_LANES, self.shape.input.channels);
        let tile_count = task.outputs.len().div_ceil(ROWS);
        let zero = [S::f32s::zeroed(); VECTORS];
        let mut sums = vec![[zero; ROWS]; task.columns.len().div_ceil(width) * tile_count];
        // Places beyond the last channel or column keep stale values, whose sums are never used.
        let mut strips = vec![[[0.0; ROWS]; BLOCK_PIXELS]; tile_count];
        let mut patches = [zero; BLOCK_PIXELS];
        let mut table = Vec::new();
        let taps = task.columns.start / depth..task.columns.end.div_ceil(depth);

        for block in pieces(task.pixels.len(), BLOCK_PIXELS) {
            let pixels = task.pixels.start + block.start..task.pixels.start + block.end;
            self.pack_outputs(&task.outputs, pixels.clone(), &mut strips);
            let maps = [self.input, &self.zeros];
            self.gather.source_table(
                maps,
                &self.gather.taps[taps.clone()],
                pixels,
                block.len(),
                &mut table,
            );
            let patches = &mut patches[..block.len()];
            for (panel, tiles) in
                pieces(task.columns.len(), width).zip(sums.chunks_exact_mut(tile_count))
            {
                // A panel's columns may come from several taps.
                let mut filled = 0;
                while filled < panel.len() {
                    let column = task.columns.start + panel.start + filled;
                    let (tap, channel) = (column / depth - taps.start, column % depth);
                    let len = (depth - channel).min(panel.len() - filled);
                    for (patch, pixel) in patches.iter_mut().zip(&table[tap * block.len()..]) {
                        let to: &mut [f32] = &mut bytemuck::cast_slice_mut(patch)[filled..];
                        // SAFETY: a pointer of the table is to `depth` values, and `len` fits both.
                        unsafe {
                            copy_short::<S>(pixel.add(channel), to.as_mut_ptr(), len, VECTORS)
                        };
                    }
                    filled += len;
                }
                for (sum, strip) in tiles.iter_mut().zip(&strips) {
                    let rows =
                        std::array::from_fn(|row| strip.as_ptr().cast::<f32>().wrapping_add(row));
                    let mut tile = *sum;
                    // SAFETY: a strip has `ROWS` values for each of `BLOCK_PIXELS` pixels.
                    unsafe { multiply_add(simd, &mut tile, rows, ROWS, patches) };
                    *sum = tile;
                }
            }
        }
        sums
    }

    /// Copies some channels of the output map into strips of `ROWS` channels each.
    #[inline(always)]
    fn pack_outputs<const ROWS: usize>(
        &self,
        outputs: &Range<usize>,
        pixels: Range<usize>,
        strips: &mut [[[f32; ROWS]; BLOCK_PIXELS]],
    ) {
        for (place, pixel) in pixels.enumerate() {
            let values = &self.output[pixel * self.shape.output.channels..][outputs.clone()];
            let (whole, rest) = values.as_chunks::<ROWS>();
            for (strip, values) in strips.iter_mut().zip(whole) {
                strip[place] = *values;
            }
            if !rest.is_empty() {
                strips[whole.len()][place][..rest.len()].copy_from_slice(rest);
            }
        }
    }
}
