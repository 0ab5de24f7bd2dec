//! Normalising the channels of each pixel. A pixel stays in cache, so the backward pass finds its
//! statistics again instead of keeping them.

use std::mem::MaybeUninit;

use pulp::Simd;
use rayon::prelude::*;

use super::lanes::{for_vectors, sum, sum_of_products, task_len};
use super::{total, vectorised, written};

/// The mean and the inverse deviation, in every lane.
#[inline(always)]
fn statistics<S: Simd>(simd: S, x: &[f32], epsilon: f32) -> [S::f32s; 2] {
    let share = (x.len() as f32).recip();
    let mean = simd.splat_f32s(sum(simd, x) * share);
    let squares = sum_of_products(
        simd,
        x.len(),
        #[inline(always)]
        |at| [at.clip(x.len(), simd.sub_f32s(at.load(x), mean)); 2],
    );
    [mean, simd.splat_f32s((squares * share + epsilon).sqrt().recip())]
}

pub fn forward<S: Simd>(
    simd: S,
    x: &[f32],
    scale: &[f32],
    shift: &[f32],
    epsilon: f32,
) -> Vec<f32> {
    let len = scale.len();
    let task = |(x, y): (&[f32], &mut [MaybeUninit<f32>])| {
        vectorised(
            simd,
            #[inline(always)]
            || {
                for (x, y) in x.chunks_exact(len).zip(y.chunks_exact_mut(len)) {
                    let [mean, inverse] = statistics(simd, x, epsilon);
                    for_vectors(
                        simd,
                        len,
                        #[inline(always)]
                        |at| {
                            let standard = simd.mul_f32s(simd.sub_f32s(at.load(x), mean), inverse);
                            at.write(
                                y,
                                simd.mul_add_e_f32s(standard, at.load(scale), at.load(shift)),
                            );
                        },
                    );
                }
            },
        );
    };
    assert!(x.len().is_multiple_of(len));
    let fill = |y: &mut [_]| {
        x.par_chunks(task_len(len)).zip(y.par_chunks_mut(task_len(len))).for_each(task);
    };
    // SAFETY: the tasks cover every pixel.
    unsafe { written(x.len(), fill) }
}

/// Turns `gradient` from the output's into the input's. Returns those of scale and shift.
pub fn backward<S: Simd>(
    simd: S,
    x: &[f32],
    scale: &[f32],
    epsilon: f32,
    gradient: &mut [f32],
) -> [Vec<f32>; 2] {
    let len = scale.len();
    let task = |(x, gradient): (&[f32], &mut [f32])| {
        let (mut dscale, mut dshift) = (vec![0.0; len], vec![0.0; len]);
        vectorised(
            simd,
            #[inline(always)]
            || {
                for (x, gradient) in x.chunks_exact(len).zip(gradient.chunks_exact_mut(len)) {
                    backward_pixel(simd, [x, scale], epsilon, [gradient, &mut dscale, &mut dshift]);
                }
            },
        );
        (dscale, dshift)
    };
    let tasks = x.par_chunks(task_len(len)).zip(gradient.par_chunks_mut(task_len(len)));
    let (dscale, dshift): (Vec<_>, Vec<_>) = tasks.map(task).unzip();
    [total(dscale), total(dshift)]
}

#[inline(always)]
fn backward_pixel<S: Simd>(
    simd: S,
    [x, scale]: [&[f32]; 2],
    epsilon: f32,
    [gradient, dscale, dshift]: [&mut [f32]; 3],
) {
    let [mean, inverse] = statistics(simd, x, epsilon);
    // Besides its own output, every channel moves the mean and the variance.
    let [mut through_mean, mut through_variance] = [simd.splat_f32s(0.0); 2];
    for_vectors(
        simd,
        x.len(),
        #[inline(always)]
        |at| {
            let (standard, dy) =
                (simd.mul_f32s(simd.sub_f32s(at.load(x), mean), inverse), at.load(gradient));
            at.add_product(dscale, dy, standard);
            at.add_product(dshift, dy, simd.splat_f32s(1.0));
            let scaled = simd.mul_f32s(dy, at.load(scale));
            through_mean = simd.add_f32s(through_mean, scaled);
            through_variance = simd.mul_add_e_f32s(scaled, standard, through_variance);
        },
    );
    let through_mean = simd.splat_f32s(simd.reduce_sum_f32s(through_mean) / x.len() as f32);
    let through_variance = simd.splat_f32s(simd.reduce_sum_f32s(through_variance) / x.len() as f32);
    for_vectors(
        simd,
        x.len(),
        #[inline(always)]
        |at| {
            let standard = simd.mul_f32s(simd.sub_f32s(at.load(x), mean), inverse);
            let shared = simd.mul_add_e_f32s(standard, through_variance, through_mean);
            let own = simd.mul_f32s(at.load(gradient), at.load(scale));
            at.store(gradient, simd.mul_f32s(simd.sub_f32s(own, shared), inverse));
        },
    );
}
