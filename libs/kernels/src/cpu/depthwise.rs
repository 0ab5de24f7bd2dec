//! Depthwise convolution, with vectors over channels. Weights are (tap, channel).

use std::ops::Range;

use pulp::Simd;
use rayon::prelude::*;

use super::gather::Gather;
use super::lanes::{Place, for_stretches, task_len};
use super::tile::pieces;
use super::{Uninitialised, total, vectorised};
use crate::window::{ConvShape, Direction};

/// The pixels, or for the weights' gradient the taps, whose sums stay in registers.
const ROWS: usize = 3;
/// The pixels that stay in the L1 cache while the taps of the weights' gradient pass over them.
const PASS_PIXELS: usize = 16;

/// The pixels of each task.
fn blocks(gather: &Gather) -> impl IndexedParallelIterator<Item = Range<usize>> {
    let (pixels, channels) = (gather.pixels(), gather.source.channels);
    let len = (task_len(channels) / channels).clamp(128, 1024);
    (0..pixels.div_ceil(len))
        .into_par_iter()
        .map(move |block| block * len..pixels.min((block + 1) * len))
}

/// Writes to each of `sums` its start, plus the products of its own rows with rows that all share.
///
/// # Safety
/// Every pointer is to `len` values, and `places` are of such rows.
#[inline(always)]
unsafe fn add_products<S: Simd, const VECTORS: usize>(
    simd: S,
    places: [Place<S>; VECTORS],
    [starts, sums]: [[*mut f32; ROWS]; 2],
    len: usize,
    terms: impl Iterator<Item = ([*const f32; ROWS], *const f32)>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut tile = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
        for r in 0..ROWS {
            for v in 0..VECTORS {
                tile[r][v] = places[v].read(starts[r], len);
            }
        }
        for (own, shared) in terms {
            for v in 0..VECTORS {
                let factor = places[v].read(shared, len);
                for r in 0..ROWS {
                    tile[r][v] =
                        simd.mul_add_e_f32s(places[v].read(own[r], len), factor, tile[r][v]);
                }
            }
        }
        for r in 0..ROWS {
            for v in 0..VECTORS {
                places[v].write(std::slice::from_raw_parts_mut(sums[r].cast(), len), tile[r][v]);
            }
        }
    }
}

/// `ROWS` indices from `first` on. Beyond `count`, the last one is repeated, with the same result.
#[inline(always)]
fn rows(first: usize, count: usize) -> [usize; ROWS] {
    std::array::from_fn(|row| (first + row).min(count - 1))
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
    assert_eq!(bias.len(), channels);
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
                    let (mut targets, mut table) = (Vec::new(), Vec::new());
                    let row_len = pixels.len().next_multiple_of(ROWS);
                    gather.target_table(&result, pixels.clone(), 0, &mut targets);
                    gather.source_table(
                        [source, &zeros],
                        &gather.taps,
                        pixels,
                        row_len,
                        &mut table,
                    );
                    // Rows beyond the last pixel go here.
                    let mut spare = zeros.clone();
                    for (tile, targets) in targets.chunks(ROWS).enumerate() {
                        let mut sums = [spare.as_mut_ptr(); ROWS];
                        sums[..targets.len()].copy_from_slice(targets);
                        let sums = [[bias.as_ptr().cast_mut(); ROWS], sums];
                        for_stretches!(simd, channels, |places| {
                            let terms = weights.iter().enumerate().map(|(tap, weights)| {
                                (table[tap * row_len..].as_chunks().0[tile], weights.as_ptr())
                            });
                            // SAFETY: each row is a pixel's or a tap's channels, and no other task has these pixels.
                            unsafe { add_products(simd, places, sums, channels, terms) }
                        });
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
        let (mut sums, mut table) = (vec![0.0; shape.taps() * channels], Vec::new());
        vectorised(
            simd,
            #[inline(always)]
            || {
                let (count, dy) = (pixels.len(), &dy[pixels.start * channels..]);
                gather.source_table([x, &zeros], &gather.taps, pixels, count, &mut table);
                for part in pieces(count, PASS_PIXELS) {
                    let dy = &dy[part.start * channels..part.end * channels];
                    for first in (0..shape.taps()).step_by(ROWS) {
                        let taps = rows(first, shape.taps());
                        let start = sums.as_mut_ptr();
                        let sums = [taps.map(|tap| start.wrapping_add(tap * channels)); 2];
                        let table = taps.map(|tap| &table[tap * count..][part.clone()]);
                        for_stretches!(simd, channels, |places| {
                            let terms = (0..part.len()).map(|pixel| {
                                (
                                    table.map(|own| own[pixel]),
                                    dy.as_ptr().wrapping_add(pixel * channels),
                                )
                            });
                            // SAFETY: each row is a pixel's or a tap's channels.
                            unsafe { add_products(simd, places, sums, channels, terms) }
                        });
                    }
                }
            },
        );
        sums
    };
    total(blocks(&gather).map(of_block).collect::<Vec<_>>())
}
