//! A convolution in either direction: tiles of a few pixels by a panel of target channels.

use std::mem::MaybeUninit;
use std::ops::Range;

use pulp::bytemuck::{self, Zeroable};
use pulp::{Arch, Simd};
use rayon::prelude::*;

use super::tile::{Tile, copy_short, multiply_add};
use crate::cpu::gather::Gather;
use crate::cpu::{Uninitialised, vectorised, with_simd};
use crate::window::{ConvShape, Direction};

/// The most pixels in a task. Each panel of weights is fetched once for all of them.
const BLOCK_PIXELS: usize = 240;
/// The most weights, in bytes, that a block's tiles pass over in turn; they stay in the L2 cache.
const PASS_BYTES: usize = 160 << 10;

/// Returns the target map. `weight` is (output channel, tap, input channel) in both directions,
/// and `bias` has a value per target channel.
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
    let job = Product { shape, direction, source, weight, bias };
    with_simd!(arch, |simd| job.with_tile(simd))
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
    /// Picks the largest tile that the registers hold and the channels fill.
    fn with_tile<S: Simd>(&self, simd: S) -> Vec<f32> {
        match self.bias.len().div_ceil(S::F32_LANES) {
            1 => self.run::<S, 8, 1>(simd),
            _ if S::REGISTER_COUNT < 32 => self.run::<S, 6, 2>(simd),
            vectors if vectors % 4 == 0 => self.run::<S, 6, 4>(simd),
            vectors if vectors % 3 == 0 => self.run::<S, 8, 3>(simd),
            _ => self.run::<S, 8, 2>(simd),
        }
    }

    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) -> Vec<f32> {
        let (source, target) = self.shape.source_and_target(self.direction);
        let width = VECTORS * S::F32_LANES;
        let packed = self.pack::<S, VECTORS>();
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

    /// The weights in the order that tiles read them: by panel, tap and source channel, with the
    /// panel's target channels side by side and zeros after the last.
    fn pack<S: Simd, const VECTORS: usize>(&self) -> Vec<[S::f32s; VECTORS]> {
        let (source, target) = self.shape.source_and_target(self.direction);
        let (width, per_output) = (VECTORS * S::F32_LANES, self.shape.weights_per_output());
        let taps = per_output / self.shape.input.channels;
        let (source_stride, target_stride) = match self.direction {
            Direction::Forward => (1, per_output),
            Direction::Transposed => (per_output, 1),
        };
        let fill = |(index, entries): (usize, &mut [MaybeUninit<[S::f32s; VECTORS]>])| {
            let (first, tap) = (index / taps * width, index % taps);
            let count = width.min(target.channels - first);
            let weights = &self.weight[first * target_stride + tap * self.shape.input.channels..];
            for (channel, entry) in entries.iter_mut().enumerate() {
                let entry = entry.write([S::f32s::zeroed(); VECTORS]);
                let values: &mut [f32] = &mut bytemuck::cast_slice_mut(entry)[..count];
                let weights = &weights[channel * source_stride..];
                if target_stride == 1 {
                    values.copy_from_slice(&weights[..count]);
                } else {
                    values
                        .iter_mut()
                        .enumerate()
                        .for_each(|(i, value)| *value = weights[i * target_stride]);
                }
            }
        };
        let len = target.channels.div_ceil(width) * taps * source.channels;
        let mut packed = Vec::with_capacity(len);
        packed.spare_capacity_mut()[..len]
            .par_chunks_mut(source.channels)
            .enumerate()
            .for_each(fill);
        // SAFETY: every entry was just written.
        unsafe { packed.set_len(len) };
        packed
    }
}
