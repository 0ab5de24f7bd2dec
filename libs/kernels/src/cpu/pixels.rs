//! Operations that move or choose whole pixels.

use std::mem::MaybeUninit;

use pulp::Arch;
use rayon::prelude::*;

use super::lanes::task_len;
use super::{vectorised_for, written};
use crate::Rearrangement;

pub fn rearrange(plan: &Rearrangement, x: &[f32], channels: usize) -> Vec<f32> {
    let (old_len, new_len) =
        (plan.from.iter().product::<usize>() * channels, plan.sources.len() * channels);
    let (zeros, len) = (vec![0.0; channels], x.len() / old_len * new_len);
    let fill = |y: &mut [MaybeUninit<f32>]| {
        x.par_chunks(old_len).zip_eq(y.par_chunks_mut(new_len)).for_each(|(x, y)| {
            let pixels = y
                .par_chunks_mut(channels)
                .zip_eq(&*plan.sources)
                .with_min_len(task_len(channels) / channels);
            pixels.for_each(|(y, &source)| {
                y.write_copy_of_slice(
                    x[source as usize * channels..].get(..channels).unwrap_or(&zeros),
                );
            });
        })
    };
    // SAFETY: `fill` writes every pixel.
    unsafe { written(len, fill) }
}

/// The adjoint of [`rearrange`]. A pixel may be copied many times, so a sample is one task.
pub fn add_back(plan: &Rearrangement, dy: &[f32], channels: usize) -> Vec<f32> {
    let (old_len, new_len) =
        (plan.from.iter().product::<usize>() * channels, plan.sources.len() * channels);
    let mut dx = vec![0.0; dy.len() / new_len * old_len];
    dx.par_chunks_mut(old_len).zip(dy.par_chunks(new_len)).for_each(|(dx, dy)| {
        for (dy, &source) in dy.chunks_exact(channels).zip(&*plan.sources) {
            dx[source as usize * channels..]
                .iter_mut()
                .zip(dy)
                .for_each(|(sum, term)| *sum += term);
        }
    });
    dx
}

/// The maxima, and each one's place in its run.
pub fn max_of_runs(arch: Arch, x: &[f32], run: usize, channels: usize) -> (Vec<f32>, Vec<u8>) {
    let (mut y, mut winners, len) =
        (vec![0.0; x.len() / run], vec![0; x.len() / run], task_len(channels));
    y.par_chunks_mut(len).zip(winners.par_chunks_mut(len)).zip(x.par_chunks(len * run)).for_each(
        |((y, winners), x)| {
            vectorised_for(
                arch,
                #[inline(always)]
                || {
                    let outputs =
                        y.chunks_exact_mut(channels).zip(winners.chunks_exact_mut(channels));
                    for ((y, winners), x) in outputs.zip(x.chunks_exact(run * channels)) {
                        y.copy_from_slice(&x[..channels]);
                        for (place, x) in x.chunks_exact(channels).enumerate().skip(1) {
                            for ((y, winner), &x) in y.iter_mut().zip(&mut *winners).zip(x) {
                                // NaN must win, or a diverged run would go unnoticed.
                                (*y, *winner) = if (x > *y) | x.is_nan() {
                                    (x, place as u8)
                                } else {
                                    (*y, *winner)
                                };
                            }
                        }
                    }
                },
            );
        },
    );
    (y, winners)
}

pub fn give_to_winners(
    arch: Arch,
    dy: &[f32],
    winners: &[u8],
    run: usize,
    channels: usize,
) -> Vec<f32> {
    let (mut dx, len) = (vec![0.0; dy.len() * run], task_len(channels));
    dy.par_chunks(len).zip(winners.par_chunks(len)).zip(dx.par_chunks_mut(len * run)).for_each(
        |((dy, winners), dx)| {
            vectorised_for(
                arch,
                #[inline(always)]
                || {
                    let outputs = dy.chunks_exact(channels).zip(winners.chunks_exact(channels));
                    for ((dy, winners), dx) in outputs.zip(dx.chunks_exact_mut(run * channels)) {
                        for (place, dx) in dx.chunks_exact_mut(channels).enumerate() {
                            for ((dx, &winner), &dy) in dx.iter_mut().zip(winners).zip(dy) {
                                *dx = if winner == place as u8 { dy } else { 0.0 };
                            }
                        }
                    }
                },
            );
        },
    );
    dx
}
