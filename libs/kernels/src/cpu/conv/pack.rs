//! Laying out weights for the register tiles.

use std::mem::MaybeUninit;

use pulp::Simd;
use pulp::bytemuck::{self, Zeroable};
use rayon::prelude::*;

use crate::cpu::written;
use crate::window::{ConvShape, Direction};

/// Source channels that are laid out at a time, so that a transposition stays in the L1 cache.
const BLOCK_CHANNELS: usize = 32;

/// The weights in the order that tiles read them: by panel, tap and source channel, with the
/// panel's target channels side by side and zeros after the last.
pub fn pack<S: Simd, const VECTORS: usize>(
    shape: &ConvShape,
    direction: Direction,
    weight: &[f32],
) -> Vec<[S::f32s; VECTORS]> {
    let (source, target) = shape.source_and_target(direction);
    let (width, per_output) = (VECTORS * S::F32_LANES, shape.weights_per_output());
    let taps = per_output / shape.input.channels;
    let (source_stride, target_stride) = match direction {
        Direction::Forward => (1, per_output),
        Direction::Transposed => (per_output, 1),
    };
    let zeros = [[S::f32s::zeroed(); VECTORS]; BLOCK_CHANNELS];
    let fill = |(index, entries): (usize, &mut [MaybeUninit<[S::f32s; VECTORS]>])| {
        let (first, tap) = (index / taps * width, index % taps);
        let count = width.min(target.channels - first);
        let weights = &weight[first * target_stride + tap * shape.input.channels..];
        for (block, entries) in entries.chunks_mut(BLOCK_CHANNELS).enumerate() {
            let entries = entries.write_copy_of_slice(&zeros[..entries.len()]);
            let values: &mut [f32] = bytemuck::cast_slice_mut(entries.as_flattened_mut());
            let weights = &weights[block * BLOCK_CHANNELS * source_stride..];
            if target_stride == 1 {
                for (channel, entry) in values.chunks_exact_mut(width).enumerate() {
                    entry[..count].copy_from_slice(&weights[channel * source_stride..][..count]);
                }
            } else {
                for lane in 0..count {
                    let entries = values.chunks_exact_mut(width);
                    entries
                        .zip(&weights[lane * target_stride..])
                        .for_each(|(own, &weight)| own[lane] = weight);
                }
            }
        }
    };
    let len = target.channels.div_ceil(width) * taps * source.channels;
    // SAFETY: `fill` writes every entry of its part.
    unsafe { written(len, |all| all.par_chunks_mut(source.channels).enumerate().for_each(fill)) }
}
