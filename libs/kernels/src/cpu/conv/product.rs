//! Any convolution, in either direction. The product's rows are pixels, its terms are taps and source
//! channels, and its columns are target channels.

use std::ops::Range;

use pulp::Simd;
use pulp::bytemuck::{self, Zeroable};
use rayon::prelude::*;

use super::block::{BLOCK_ROWS, Block, Cutting, FAR_CHANNELS, PASS_TERMS, Panels, rectangles};
use super::pack::Weights;
use crate::cpu::ahead::{Ahead, LINE};
use crate::cpu::gather::Gather;
use crate::cpu::tile::{even_pieces, pieces, shifted, with_tile};
use crate::cpu::{Uninitialised, vectorised};

/// The most pixels in a task, which packs its weights once for all of them.
const TASK_PIXELS: usize = 1200;

pub fn convolve<S: Simd>(simd: S, weights: Weights, source: &[f32], bias: &[f32]) -> Vec<f32> {
    let (from, target) = weights.shape.source_and_target(weights.direction);
    let result = Uninitialised::new(weights.shape.samples * target.values());
    let product = Product { weights, source, bias, zeros: vec![0.0; from.channels], result };
    with_tile!(S, bias.len(), |ROWS, VECTORS| product.run::<S, ROWS, VECTORS>(simd));
    // SAFETY: the lattices hold every pixel, and the rectangles cover each lattice.
    unsafe { product.result.finish() }
}

struct Product<'a> {
    weights: Weights<'a>,
    source: &'a [f32],
    bias: &'a [f32],
    zeros: Vec<f32>,
    result: Uninitialised,
}

/// Some target channels of some pixels of one lattice.
struct Task<'a> {
    gather: &'a Gather,
    pixels: Range<usize>,
    channels: Range<usize>,
}

/// The terms that are packed at a time: some source channels of some of the lattice's taps.
struct Pass {
    taps: Range<usize>,
    channels: Range<usize>,
}

/// A lattice that no tap lands on still takes a pass, to write the bias.
fn passes(gather: &Gather) -> Vec<Pass> {
    let (taps, depth) = (gather.taps.len(), gather.source.channels);
    let of_taps = |own: Range<usize>| {
        even_pieces(depth, PASS_TERMS, LINE)
            .map(move |channels| Pass { taps: own.start..own.end.min(taps), channels })
    };
    even_pieces(taps.max(1), (PASS_TERMS / depth).max(1), 1).flat_map(of_taps).collect()
}

impl Product<'_> {
    fn run<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S) {
        let gathers = Gather::all(self.weights.shape, self.weights.direction);
        let (panel_width, peers) = (VECTORS * S::F32_LANES, gathers.len());
        let cutting = Cutting { most_rows: TASK_PIXELS, panel_width, aspect: 4, peers };
        let of_lattice = |gather| {
            rectangles([Gather::pixels(gather), self.bias.len()], &cutting)
                .map(move |[pixels, channels]| Task { gather, pixels, channels })
        };
        let mut tasks = Vec::from_iter(gathers.iter().flat_map(of_lattice));
        // Neighbouring tasks read the same source pixels, which are then still in cache.
        tasks.sort_by_key(|task| task.pixels.start);
        tasks.into_par_iter().with_max_len(1).for_each(|task| {
            vectorised(
                simd,
                #[inline(always)]
                || self.compute::<S, ROWS, VECTORS>(simd, &task),
            );
        });
    }

    #[inline(always)]
    fn compute<S: Simd, const ROWS: usize, const VECTORS: usize>(&self, simd: S, task: &Task) {
        let (columns, width) = (task.channels.len(), VECTORS * S::F32_LANES);
        let mut bias = vec![[S::f32s::zeroed(); VECTORS]; columns.div_ceil(width)];
        bytemuck::cast_slice_mut(bias.as_flattened_mut())[..columns]
            .copy_from_slice(&self.bias[task.channels.clone()]);
        let (passes, blocks) = (passes(task.gather), task.pixels.len().div_ceil(BLOCK_ROWS));
        let mut packed =
            Vec::with_capacity(bias.len() * passes[0].taps.len() * passes[0].channels.len());
        let [mut block, mut next] = <[Block; 2]>::default();
        let [mut ahead, mut next_weights] = <[Ahead; 2]>::default();
        self.locate::<ROWS>(task, &passes[0], 0, &mut next, &mut ahead);

        for (number, pass) in passes.iter().enumerate() {
            packed.clear();
            for panel in pieces(columns, width) {
                let channels = [&pass.channels, &shifted(panel, task.channels.start)];
                for tap in &task.gather.taps[pass.taps.clone()] {
                    self.weights.pack(simd, tap.index, channels, &mut packed);
                }
            }
            next_weights.clear();
            if let Some(Pass { taps, channels }) = passes.get(number + 1) {
                for tap in &task.gather.taps[taps.clone()] {
                    self.weights.foresee(tap.index, [channels, &task.channels], &mut next_weights);
                }
            }
            let panels =
                Panels { values: &packed, columns, starts: (number == 0).then_some(&bias[..]) };
            for index in 0..blocks {
                std::mem::swap(&mut block, &mut next);
                ahead.clear();
                if let Some(pass) = passes.get(number + (index + 1) / blocks) {
                    self.locate::<ROWS>(task, pass, (index + 1) % blocks, &mut next, &mut ahead);
                }
                ahead.add_share(&next_weights, index, blocks);
                // SAFETY: the sources are to the pass's channels of a pixel, and the targets to the task's.
                unsafe { block.multiply::<S, ROWS, VECTORS, 1>(simd, &panels, &ahead) };
            }
        }
    }

    /// Points `block` at the task's block with this index, and notes its memory in `ahead`.
    #[inline(always)]
    fn locate<const ROWS: usize>(
        &self,
        Task { gather, pixels, channels }: &Task,
        pass: &Pass,
        index: usize,
        block: &mut Block,
        ahead: &mut Ahead,
    ) {
        let first = pixels.start + index * BLOCK_ROWS;
        let (pixels, taps) = (first..pixels.end.min(first + BLOCK_ROWS), pass.taps.clone());
        let (maps, rows) = ([self.source, &self.zeros], pixels.len().next_multiple_of(ROWS));
        gather.source_table(maps, &gather.taps[taps], pixels.clone(), rows, &mut block.sources);
        block.sources.iter_mut().for_each(|own| *own = own.wrapping_add(pass.channels.start));
        block.run_len = pass.channels.len();
        gather.target_table(&self.result, pixels, channels.start, &mut block.targets);
        if block.run_len >= FAR_CHANNELS {
            ahead.add(block.sources.iter().copied(), block.run_len);
        }
        if channels.len() >= FAR_CHANNELS {
            ahead.add(block.targets.iter().map(|own| own.cast_const()), channels.len());
        }
    }
}
