//! Laying out weights for the register tiles.

use std::mem::MaybeUninit;

use pulp::Simd;
use pulp::bytemuck::{self, Zeroable};
use rayon::prelude::*;

use crate::window::{ConvShape, Direction};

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
    let fill = |(index, entries): (usize, &mut [MaybeUninit<[S::f32s; VECTORS]>])| {
        let (first, tap) = (index / taps * width, index % taps);
        let count = width.min(target.channels - first);
        let weights = &weight[first * target_stride + tap * shape.input.channels..];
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
    packed.spare_capacity_mut()[..len].par_chunks_mut(source.channels).enumerate().for_each(fill);
    // SAFETY: every entry was just written.
    unsafe { packed.set_len(len) };
    packed
}
