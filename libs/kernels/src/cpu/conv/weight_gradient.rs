//! The gradient of a convolution's weights. The product's rows are output channels, its terms are
//! pixels, and its columns are taps and input channels.

use std::ops::Range;

use pulp::Simd;
use pulp::bytemuck::Zeroable;
use rayon::prelude::*;

use super::add_splits;
use super::block::{BLOCK_ROWS, Block, Cutting, FAR_CHANNELS, PASS_TERMS, Panels, rectangles};
use crate::cpu::ahead::Ahead;
use crate::cpu::gather::Gather;
use crate::cpu::tile::{Row, copy_short, even_pieces, pieces, shifted, with_tile};
use crate::cpu::{Uninitialised, vectorised};
use crate::window::ConvShape;

/// The most output channels in a task, which packs its patches once for all of them.
const TASK_OUTPUTS: usize = 528;
/// A small weight is also split over pixels, until the partial results have this many values...
const SPLIT_VALUES: usize = 1 << 20;
/// ...or the splits this few pixels, which repay the adding up of their results.
const MIN_SPLIT_PIXELS: usize = 1600;
const MAX_SPLITS: usize = 64;

pub fn weight_gradient<S: Simd>(
    simd: S,
    shape: &ConvShape,
    input: &[f32],
    output: &[f32],
) -> Vec<f32> {
    let (gather, zeros) = (Gather::forward(shape), vec![0.0; shape.input.channels]);
    let job = WeightGradient { shape, gather, input, output, zeros };
    with_tile!(S, shape.weights_per_output(), |ROWS, VECTORS| job.run::<S, ROWS, VECTORS>(simd))
}

struct WeightGradient<'a> {
    shape: &'a ConvShape,
    gather: Gather,
    input: &'a [f32],
    output: &'a [f32],
    zeros: Vec<f32>,
}

/// A rectangle of the weight, summed over some pixels.
struct Task<'a> {
    outputs: Range<usize>,
    columns: Range<usize>,
    pixels: Range<usize>,
    /// Holds one weight after another.
    partial: &'a Uninitialised,
    split: usize,
}

impl WeightGradient<'_> {
    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) -> Vec<f32> {
        let sides = [self.shape.output.channels, self.shape.weights_per_output()];
        let (weights, pixels) = (sides[0] * sides[1], self.gather.pixels());
        let count = SPLIT_VALUES.div_ceil(weights).min(pixels.div_ceil(MIN_SPLIT_PIXELS));
        let splits = Vec::from_iter(pieces(pixels, pixels.div_ceil(count.min(MAX_SPLITS))));
        let result = Uninitialised::new(splits.len() * weights);
        let (panel_width, peers) = (VECTORS * S::F32_LANES, splits.len());
        let cutting = Cutting { most_rows: TASK_OUTPUTS, panel_width, aspect: 1, peers };
        let mut tasks = Vec::new();
        for (split, pixels) in splits.iter().enumerate() {
            let task = |[outputs, columns]: [_; 2]| Task {
                outputs,
                columns,
                pixels: pixels.clone(),
                partial: &result,
                split,
            };
            tasks.extend(rectangles(sides, &cutting).map(task));
        }
        tasks.into_par_iter().with_max_len(1).for_each(|task| {
            vectorised(
                simd,
                #[inline(always)]
                || self.compute::<S, ROWS, VECTORS>(simd, &task),
            );
        });
        // SAFETY: the rectangles cover the weight once for each split.
        add_splits(unsafe { result.finish() }, weights)
    }

    #[inline(always)]
    fn compute<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S, task: &Task) {
        let passes = even_pieces(task.pixels.len(), PASS_TERMS, 1);
        let passes = Vec::from_iter(passes.map(|own| shifted(own, task.pixels.start)));
        let blocks = pieces(task.outputs.len(), BLOCK_ROWS);
        let blocks = Vec::from_iter(blocks.map(|own| shifted(own, task.outputs.start)));
        let columns = task.columns.len();
        let zeros = vec![[S::f32s::zeroed(); VECTORS]; columns.div_ceil(VECTORS * S::F32_LANES)];
        // Places beyond the last channel or column keep stale values, whose sums are never used.
        let mut patches = zeros.repeat(passes[0].len());
        let mut strips = vec![[0.0; ROWS]; blocks[0].len().div_ceil(ROWS) * passes[0].len()];
        let (mut block, mut table) = (Block::default(), Vec::new());
        let [mut ahead, mut next_patches] = <[Ahead; 2]>::default();
        self.locate_patches(task, &passes[0], &mut table, &mut next_patches);

        for (number, pixels) in passes.iter().enumerate() {
            self.pack_patches::<S, VECTORS>(task, pixels.len(), &table, &mut patches);
            next_patches.clear();
            if let Some(next) = passes.get(number + 1) {
                self.locate_patches(task, next, &mut table, &mut next_patches);
            }
            let panels =
                Panels { values: &patches, columns, starts: (number == 0).then_some(&zeros[..]) };
            for (index, outputs) in blocks.iter().enumerate() {
                self.pack_outputs(outputs, pixels, &mut strips, &mut block);
                block.targets.clear();
                block.targets.extend(self.targets(task, outputs));
                ahead.clear();
                if let Some(pixels) = passes.get(number + (index + 1) / blocks.len()) {
                    let next = &blocks[(index + 1) % blocks.len()];
                    ahead.add(
                        pixels.clone().map(|own| self.outputs(own, next).as_ptr()),
                        next.len(),
                    );
                    ahead.add(self.targets(task, next).map(<*mut f32>::cast_const), columns);
                }
                ahead.add_share(&next_patches, index, blocks.len());
                // SAFETY: a strip has `ROWS` values for each pixel, and the targets are the task's rectangle.
                unsafe { block.multiply::<S, ROWS, VECTORS, ROWS>(simd, &panels, &ahead) };
            }
        }
    }

    #[inline(always)]
    fn outputs(&self, pixel: usize, channels: &Range<usize>) -> &[f32] {
        &self.output[pixel * self.shape.output.channels..][channels.clone()]
    }

    fn targets(
        &self,
        task: &Task,
        outputs: &Range<usize>,
    ) -> impl Iterator<Item = *mut f32> + Clone {
        let (first, len) =
            (task.split * self.shape.output.channels, self.shape.weights_per_output());
        outputs.clone().map(move |own| task.partial.at((first + own) * len + task.columns.start))
    }

    /// Cuts some columns where taps end. Gives the tap, counted from the task's first, and its channels.
    fn runs(
        &self,
        task: &Task,
        columns: Range<usize>,
    ) -> impl Iterator<Item = (usize, Range<usize>)> {
        let depth = self.shape.input.channels;
        (columns.start / depth..columns.end.div_ceil(depth)).map(move |tap| {
            let channels =
                columns.start.saturating_sub(tap * depth)..depth.min(columns.end - tap * depth);
            (tap - task.columns.start / depth, channels)
        })
    }

    /// Fills `table` by tap and pixel, and notes the task's part of that memory in `ahead`.
    #[inline(always)]
    fn locate_patches(
        &self,
        task: &Task,
        pixels: &Range<usize>,
        table: &mut Vec<*const f32>,
        ahead: &mut Ahead,
    ) {
        let (depth, count) = (self.shape.input.channels, pixels.len());
        let taps = &self.gather.taps[task.columns.start / depth..task.columns.end.div_ceil(depth)];
        self.gather.source_table([self.input, &self.zeros], taps, pixels.clone(), count, table);
        for (tap, channels) in
            self.runs(task, task.columns.clone()).filter(|_| depth >= FAR_CHANNELS)
        {
            let starts = table[tap * count..][..count].iter();
            ahead.add(starts.map(|own| own.wrapping_add(channels.start)), channels.len());
        }
    }

    /// Copies what `table` points to, by panel and pixel.
    #[inline(always)]
    fn pack_patches<S: Simd, const VECTORS: usize>(
        &self,
        task: &Task,
        count: usize,
        table: &[*const f32],
        patches: &mut [Row<S, VECTORS>],
    ) {
        let panels = pieces(task.columns.len(), VECTORS * S::F32_LANES);
        for (panel, patches) in panels.zip(patches.chunks_exact_mut(count)) {
            let mut filled = 0;
            for (tap, channels) in self.runs(task, shifted(panel, task.columns.start)) {
                for (patch, pixel) in patches.iter_mut().zip(&table[tap * count..]) {
                    // SAFETY: a pointer of the table is to all channels, and the runs fit the panel.
                    unsafe {
                        let to = patch.as_mut_ptr().cast::<f32>().add(filled);
                        copy_short::<S>(pixel.add(channels.start), to, channels.len(), VECTORS);
                    }
                }
                filled += channels.len();
            }
        }
    }

    /// Copies some channels of the output map, by strip of `ROWS` channels and pixel, and points `block` there.
    #[inline(always)]
    fn pack_outputs<const ROWS: usize>(
        &self,
        channels: &Range<usize>,
        pixels: &Range<usize>,
        strips: &mut [[f32; ROWS]],
        block: &mut Block,
    ) {
        let count = pixels.len();
        for (place, pixel) in pixels.clone().enumerate() {
            let (whole, rest) = self.outputs(pixel, channels).as_chunks::<ROWS>();
            for (strip, values) in whole.iter().enumerate() {
                strips[strip * count + place] = *values;
            }
            if !rest.is_empty() {
                strips[whole.len() * count + place][..rest.len()].copy_from_slice(rest);
            }
        }
        let (values, rows) = (strips.as_flattened(), 0..channels.len().next_multiple_of(ROWS));
        block.run_len = count;
        block.sources.clear();
        block
            .sources
            .extend(rows.map(|row| values[row / ROWS * ROWS * count + row % ROWS..].as_ptr()));
    }
}
