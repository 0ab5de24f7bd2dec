//! Any convolution, in either direction: tiles of a few pixels by a panel of target channels.

use std::ops::Range;

use pulp::Simd;
use pulp::bytemuck::{self, Zeroable};
use rayon::prelude::*;

use super::pack::pack;
use crate::cpu::gather::Gather;
use crate::cpu::tile::{Tile, copy_short, multiply_add, with_tile};
use crate::cpu::{Uninitialised, vectorised};
use crate::window::{ConvShape, Direction};

/// The most pixels in a task. Each panel of weights is fetched once for all of them.
const BLOCK_PIXELS: usize = 240;
/// The most weights, in bytes, that a block's tiles pass over in turn; they stay in the L2 cache.
const PASS_BYTES: usize = 160 << 10;

pub fn convolve<S: Simd>(
    simd: S,
    shape: &ConvShape,
    direction: Direction,
    [source, weight, bias]: [&[f32]; 3],
) -> Vec<f32> {
    let product = Product { shape, direction, source, weight, bias };
    with_tile!(S, bias.len(), |ROWS, VECTORS| product.run::<S, ROWS, VECTORS>(simd))
}

struct Product<'a> {
    shape: &'a ConvShape,
    direction: Direction,
    source: &'a [f32],
    weight: &'a [f32],
    bias: &'a [f32],
}

/// Reused from task to task.
#[derive(Default)]
struct Scratch {
    sources: Vec<*const f32>,
    targets: Vec<usize>,
}

/// One panel of target channels, for some pixels of one lattice.
struct Task<'a, V> {
    gather: &'a Gather,
    pixels: Range<usize>,
    channels: Range<usize>,
    /// By tap and source channel.
    panel: &'a [V],
}

impl Product<'_> {
    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) -> Vec<f32> {
        let (source, target) = self.shape.source_and_target(self.direction);
        let width = VECTORS * S::F32_LANES;
        let packed = pack::<S, VECTORS>(self.shape, self.direction, self.weight);
        let panels: Vec<_> = packed.chunks_exact(self.weight.len() / target.channels).collect();
        let gathers = Gather::all(self.shape, self.direction);

        // Neighbouring tasks read the same source pixels, which are then still in cache.
        let blocks = gathers[0].pixels().div_ceil(BLOCK_PIXELS);
        let block_len = gathers[0].pixels().div_ceil(blocks).next_multiple_of(ROWS);
        let task = |index: usize| {
            let (rest, panel) = (index / panels.len(), index % panels.len());
            let (block, gather) = (rest / gathers.len(), &gathers[rest % gathers.len()]);
            Task {
                gather,
                pixels: block * block_len..gather.pixels().min((block + 1) * block_len),
                channels: panel * width..target.channels.min((panel + 1) * width),
                panel: panels[panel],
            }
        };
        let result = Uninitialised::new(self.shape.samples * target.values());
        let zeros = vec![0.0; source.channels];
        let tasks = (0..blocks * gathers.len() * panels.len()).into_par_iter().map(task);
        tasks.filter(|task| !task.pixels.is_empty()).for_each_init(
            Scratch::default,
            |scratch, task| {
                vectorised(
                    simd,
                    #[inline(always)]
                    || {
                        self.compute::<S, ROWS, VECTORS>(simd, &task, &zeros, scratch, &result);
                    },
                );
            },
        );
        // SAFETY: the lattices hold every pixel, the first is the largest so that the blocks cover
        // each, and the panels hold every channel.
        unsafe { result.finish() }
    }

    #[inline(always)]
    fn compute<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        simd: S,
        task: &Task<[S::f32s; VECTORS]>,
        zeros: &[f32],
        scratch: &mut Scratch,
        result: &Uninitialised,
    ) {
        let Task { gather, pixels, channels, panel } = task;
        let depth = gather.source.channels;
        let row_len = pixels.len().next_multiple_of(ROWS);
        let Scratch { sources, targets } = scratch;
        gather.source_table([self.source, zeros], &gather.taps, pixels.clone(), row_len, sources);
        gather.target_indices(pixels.clone(), targets);
        let mut bias = [S::f32s::zeroed(); VECTORS];
        bytemuck::cast_slice_mut(&mut bias)[..channels.len()]
            .copy_from_slice(&self.bias[channels.clone()]);

        // A lattice that no tap lands on still takes one pass, to write the bias.
        let taps_per_pass = (PASS_BYTES / size_of_val(&panel[..depth])).max(1);
        for first_tap in (0..gather.taps.len().max(1)).step_by(taps_per_pass) {
            let taps = first_tap..gather.taps.len().min(first_tap + taps_per_pass);
            for (tile_index, targets) in targets.chunks(ROWS).enumerate() {
                let mut sums: Tile<S, ROWS, VECTORS> = [bias; ROWS];
                if first_tap > 0 {
                    for (row, &index) in sums.iter_mut().zip(targets) {
                        let (from, to) =
                            (result.at(index + channels.start), row.as_mut_ptr().cast());
                        // SAFETY: the first pass wrote these channels, and a row has room for them.
                        unsafe { copy_short::<S>(from, to, channels.len(), VECTORS) };
                    }
                }
                // A copy that nothing points to, so that the compiler keeps it in registers.
                let mut tile = sums;
                for tap in taps.clone() {
                    let rows = sources[tap * row_len + tile_index * ROWS..].first_chunk();
                    let weights = &panel[gather.taps[tap].index * depth..][..depth];
                    // SAFETY: every pointer of the table is to `depth` values.
                    unsafe {
                        multiply_add(simd, &mut tile, *rows.expect("rows are padded"), 1, weights)
                    };
                }
                sums = tile;
                for (row, &index) in sums.iter().zip(targets) {
                    let (from, to) = (row.as_ptr().cast(), result.at(index + channels.start));
                    // SAFETY: these channels of this pixel lie in the result, and are this task's.
                    unsafe { copy_short::<S>(from, to, channels.len(), VECTORS) };
                }
            }
        }
    }
}
