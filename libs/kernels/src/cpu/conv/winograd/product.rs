//! A convolution in either direction: for a block of squares, transform the inputs, multiply at
//! each point, and transform back.

use std::mem::MaybeUninit;
use std::ops::Range;

use pulp::Simd;
use pulp::bytemuck::{self, Zeroable};
use rayon::prelude::*;

use super::transform::{INPUT, OUTPUT, WEIGHT, transform, transform_pixels};
use super::{POINTS, SPAN, SQUARE, squares};
use crate::cpu::conv::pack::Weights;
use crate::cpu::gather::Gather;
use crate::cpu::tile::{Row, Tile, multiply_add, pieces, shifted, with_tile};
use crate::cpu::{Uninitialised, vectorised, written};
use crate::window::{Direction, Side};

/// The most squares in a task. With few channels a smaller block stays in the L2 cache; with many
/// a larger one repays fetching the weights.
const BLOCK_SQUARES: [usize; 2] = [24, 48];
/// The transformed weights, in bytes, up to which channels count as few.
const FEW_WEIGHT_BYTES: usize = 320 << 10;
/// The most target channels in a task.
const TASK_CHANNELS: usize = 192;

pub fn convolve<S: Simd>(simd: S, weights: Weights, source: &[f32], bias: &[f32]) -> Vec<f32> {
    let shape = weights.shape;
    let (from, target) = shape.source_and_target(weights.direction);
    let gather = squares(shape.samples, from, shape.kernel[0], SPAN);
    let result = Uninitialised::new(shape.samples * target.values());
    let product = Product { gather, target, source, bias, zeros: vec![0.0; from.channels], result };
    with_tile!(S, bias.len(), |ROWS, VECTORS| product
        .run::<S, ROWS, VECTORS>(simd, &transformed(simd, weights)));
    // SAFETY: the squares cover every pixel, and the panels every channel.
    unsafe { product.result.finish() }
}

/// By panel, point, layer and source channel.
fn transformed<S: Simd, const VECTORS: usize>(simd: S, weights: Weights) -> Vec<Row<S, VECTORS>> {
    /// The source channels that are packed at a time, so that their taps stay in the L1 cache.
    const PACKED: usize = 16;
    let Weights { shape, direction, .. } = weights;
    let ((source, target), width) = (shape.source_and_target(direction), VECTORS * S::F32_LANES);
    let depth = shape.kernel[0] * source.channels;
    // The adjoint is a convolution with the mirrored kernel.
    let mirrored = |tap| if direction == Direction::Forward { tap } else { shape.taps() - 1 - tap };
    let fill = |(panel, rows): (usize, &mut [MaybeUninit<Row<S, VECTORS>>])| {
        let (targets, mut packed) = (panel * width..(panel + 1) * width, Vec::new());
        vectorised(
            simd,
            #[inline(always)]
            || {
                for first in (0..depth).step_by(PACKED) {
                    let (layer, sources) =
                        (first / source.channels, shifted(0..PACKED, first % source.channels));
                    packed.clear();
                    for tap in 9 * layer..9 * (layer + 1) {
                        weights.pack::<S, VECTORS>(
                            simd,
                            mirrored(tap),
                            [&sources, &targets],
                            &mut packed,
                        );
                    }
                    for k in 0..PACKED {
                        let mut points = [[S::f32s::zeroed(); VECTORS]; POINTS];
                        for v in 0..VECTORS {
                            transform(
                                simd,
                                WEIGHT,
                                #[inline(always)]
                                |tap| packed[tap * PACKED + k][v],
                                #[inline(always)]
                                |point, value| points[point][v] = value,
                            );
                        }
                        for (point, values) in points.into_iter().enumerate() {
                            rows[point * depth + first + k].write(values);
                        }
                    }
                }
            },
        );
    };
    assert!(source.channels.is_multiple_of(PACKED) && target.channels.is_multiple_of(width));
    let len = target.channels / width * POINTS * depth;
    // SAFETY: `fill` writes every row of its panel.
    unsafe { written(len, |all| all.par_chunks_mut(POINTS * depth).enumerate().for_each(fill)) }
}

struct Product<'a> {
    gather: Gather,
    target: Side,
    source: &'a [f32],
    bias: &'a [f32],
    zeros: Vec<f32>,
    result: Uninitialised,
}

/// Reused from task to task.
struct Scratch<S: Simd, const VECTORS: usize> {
    table: Vec<*const f32>,
    /// By point, square, layer and source channel.
    inputs: Vec<S::f32s>,
    /// By point and square, for one panel.
    outputs: Vec<[S::f32s; VECTORS]>,
}

impl Product<'_> {
    /// Layers times source channels.
    fn depth(&self) -> usize {
        self.gather.taps.len() / POINTS * self.gather.source.channels
    }

    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        weights: &[[S::f32s; VECTORS]],
    ) {
        let (count, width) = (self.gather.pixels(), VECTORS * S::F32_LANES);
        assert!(
            self.target.channels.is_multiple_of(width)
                && self.gather.source.channels.is_multiple_of(S::F32_LANES)
        );
        let most = BLOCK_SQUARES[usize::from(size_of_val(weights) > FEW_WEIGHT_BYTES)];
        let block_len = count.div_ceil(count.div_ceil(most)).next_multiple_of(ROWS);
        let panels = self.target.channels / width;
        let groups = pieces(panels, panels.div_ceil(self.target.channels.div_ceil(TASK_CHANNELS)));
        let tasks: Vec<_> = pieces(count, block_len)
            .flat_map(|block| groups.clone().map(move |group| (block.clone(), group)))
            .collect();
        // The odd strides keep the 36 points from falling into one set of the cache.
        let scratch = || Scratch::<S, VECTORS> {
            table: Vec::new(),
            inputs: vec![S::f32s::zeroed(); POINTS * (block_len * self.depth() / S::F32_LANES + 1)],
            outputs: vec![[S::f32s::zeroed(); VECTORS]; POINTS * (block_len + 1)],
        };
        let at_once = tasks.len().div_ceil(8 * rayon::current_num_threads());
        tasks.into_par_iter().with_min_len(at_once).for_each_init(
            scratch,
            |scratch, (block, panels)| {
                vectorised(
                    simd,
                    #[inline(always)]
                    || {
                        self.transform_inputs(simd, block.clone(), scratch);
                        for panel in panels {
                            let len = POINTS * self.depth();
                            self.multiply::<S, ROWS, VECTORS>(
                                simd,
                                block.len(),
                                &weights[panel * len..][..len],
                                scratch,
                            );
                            self.write_outputs(
                                simd,
                                block.clone(),
                                panel * width,
                                &scratch.outputs,
                            );
                        }
                    },
                );
            },
        );
    }

    #[inline(always)]
    fn transform_inputs<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        block: Range<usize>,
        scratch: &mut Scratch<S, VECTORS>,
    ) {
        let (Scratch { table, inputs, .. }, count) = (scratch, block.len());
        self.gather.source_table(
            [self.source, &self.zeros],
            &self.gather.taps,
            block,
            count,
            table,
        );
        let (vectors, layers) =
            (self.gather.source.channels / S::F32_LANES, self.gather.taps.len() / POINTS);
        let (stride, inputs) = (inputs.len() / POINTS, inputs.as_mut_slice());
        for square in 0..count {
            for (layer, table) in table.chunks_exact(POINTS * count).enumerate() {
                let start = (square * layers + layer) * vectors;
                // SAFETY: every pointer of the table is to all of a pixel's channels.
                unsafe {
                    transform_pixels(
                        simd,
                        INPUT,
                        #[inline(always)]
                        |tap| table[tap * count + square],
                        vectors,
                        #[inline(always)]
                        |point, v, value| inputs[point * stride + start + v] = value,
                    );
                }
            }
        }
    }

    #[inline(always)]
    fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        count: usize,
        weights: &[[S::f32s; VECTORS]],
        scratch: &mut Scratch<S, VECTORS>,
    ) {
        let (Scratch { inputs, outputs, .. }, depth) = (scratch, self.depth());
        let (inputs, output_stride) =
            (inputs.chunks_exact(inputs.len() / POINTS), outputs.len() / POINTS);
        for ((inputs, weights), outputs) in
            inputs.zip(weights.chunks_exact(depth)).zip(outputs.chunks_exact_mut(output_stride))
        {
            // Rows beyond the block's last square hold stale values, whose products are never used.
            let tiles = outputs.as_chunks_mut::<ROWS>().0.iter_mut().take(count.div_ceil(ROWS));
            for (output, inputs) in
                tiles.zip(bytemuck::cast_slice::<_, f32>(inputs).chunks_exact(ROWS * depth))
            {
                let mut tile: Tile<S, ROWS, VECTORS> = [[S::f32s::zeroed(); VECTORS]; ROWS];
                let rows = std::array::from_fn(|row| inputs.as_ptr().wrapping_add(row * depth));
                // SAFETY: each row has `depth` values, as many as there are weights.
                unsafe { multiply_add(simd, &mut tile, rows, 1, weights) };
                *output = tile;
            }
        }
    }

    #[inline(always)]
    fn write_outputs<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        block: Range<usize>,
        first_channel: usize,
        outputs: &[[S::f32s; VECTORS]],
    ) {
        let (Side { size: [_, rows, columns], channels }, stride) =
            (self.target, outputs.len() / POINTS);
        let (down, across) = (rows.div_ceil(SQUARE), columns.div_ceil(SQUARE));
        for (place, square) in block.enumerate() {
            let (layer, row, column) =
                (square / across / down, square / across % down * SQUARE, square % across * SQUARE);
            let corner = self
                .result
                .at(((layer * rows + row) * columns + column) * channels + first_channel);
            for v in 0..VECTORS {
                let bias = simd.partial_load_f32s(&self.bias[first_channel + v * S::F32_LANES..]);
                transform(
                    simd,
                    OUTPUT,
                    #[inline(always)]
                    |point| outputs[point * stride + place][v],
                    #[inline(always)]
                    |pixel, value| {
                        let [below, right] = [pixel / SQUARE, pixel % SQUARE];
                        if row + below < rows && column + right < columns {
                            // SAFETY: the pixel lies in the map, and these channels of it are this task's.
                            unsafe {
                                corner
                                    .add((below * columns + right) * channels)
                                    .cast::<S::f32s>()
                                    .add(v)
                                    .write_unaligned(simd.add_f32s(value, bias))
                            };
                        }
                    },
                );
            }
        }
    }
}
