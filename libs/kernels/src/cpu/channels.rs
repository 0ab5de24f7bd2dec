//! Operations that treat each channel alike over all pixels, or put maps' channels side by side.

use std::mem::MaybeUninit;

use pulp::Arch;
use rayon::prelude::*;

use super::lanes::task_len;
use super::strips::{Strips, channel_totals};
use super::written;

/// By sample and channel.
pub fn means(arch: Arch, x: &[f32], sample_len: usize, channels: usize) -> Vec<f32> {
    let totals = x.par_chunks(sample_len).flat_map_iter(|x| channel_totals(arch, x, channels));
    totals.map(|total| total / (sample_len / channels) as f32).collect()
}

/// The adjoint of [`means`].
pub fn spread(dy: &[f32], sample_len: usize, channels: usize) -> Vec<f32> {
    let pixels = sample_len / channels;
    let fill = |dx: &mut [MaybeUninit<f32>]| {
        dx.par_chunks_mut(sample_len).zip_eq(dy.par_chunks(channels)).for_each(|(dx, dy)| {
            let share = Vec::from_iter(dy.iter().map(|own| own / pixels as f32));
            for pixel in dx.chunks_mut(channels) {
                pixel.write_copy_of_slice(&share);
            }
        });
    };
    // SAFETY: every pixel of every sample is written.
    unsafe { written(dy.len() * pixels, fill) }
}

/// `factors` has a row of channels for each of some equal parts of `x`.
pub fn scale(arch: Arch, x: &[f32], factors: &[f32], channels: usize) -> Vec<f32> {
    let (strips, part_len) = (Strips::new(arch, channels), x.len() / factors.len() * channels);
    let fill = |y: &mut [MaybeUninit<f32>]| {
        let parts = x.par_chunks(part_len).zip(y.par_chunks_mut(part_len));
        parts.zip_eq(factors.par_chunks(channels)).for_each(|((x, y), factors)| {
            let factors = strips.repeat(|c| factors[c]);
            strips.for_each(
                x,
                y,
                #[inline(always)]
                |x, y| {
                    for ((x, y), factor) in x.iter().zip(y).zip(&factors) {
                        y.write(x * factor);
                    }
                },
            );
        });
    };
    // SAFETY: the parts cover the buffer, and no strip is longer than its factors.
    unsafe { written(x.len(), fill) }
}

/// The sums of `x * dy`, by part and channel: the gradient of the factors of [`scale`].
pub fn products(arch: Arch, [x, dy]: [&[f32]; 2], part_len: usize, channels: usize) -> Vec<f32> {
    let of_part = |(x, dy): (&[f32], &[f32])| {
        Strips::new(arch, channels).sums(
            x.len(),
            #[inline(always)]
            |strip, [sums]| {
                for ((sum, x), dy) in sums.iter_mut().zip(&x[strip.clone()]).zip(&dy[strip]) {
                    *sum += x * dy;
                }
            },
        )
    };
    let sums = x.par_chunks(part_len).zip(dy.par_chunks(part_len)).flat_map_iter(of_part);
    sums.map(|[sum]| sum as f32).collect()
}

/// Some channels of each pixel of a map.
#[derive(Clone, Copy)]
pub struct Part<'a> {
    pub map: &'a [f32],
    /// All of the map's.
    pub channels: usize,
    pub first: usize,
    pub count: usize,
}

/// A map whose pixels have the channels of one part after another.
pub fn side_by_side(parts: &[Part]) -> Vec<f32> {
    let channels: usize = parts.iter().map(|part| part.count).sum();
    let fill = |y: &mut [MaybeUninit<f32>]| {
        let pixels = y.par_chunks_mut(channels).with_min_len(task_len(channels) / channels);
        pixels.enumerate().for_each(|(pixel, mut y)| {
            for &Part { map, channels, first, count } in parts {
                let own = y.split_off_mut(..count).expect("the counts add up");
                own.write_copy_of_slice(&map[pixel * channels + first..][..count]);
            }
        });
    };
    // SAFETY: the parts fill every pixel.
    unsafe { written(parts[0].map.len() / parts[0].channels * channels, fill) }
}
