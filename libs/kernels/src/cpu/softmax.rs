//! The softmax of rows, in place.

use pulp::Simd;
use rayon::prelude::*;

use super::activation::exp_of_negative;
use super::lanes::{for_vectors, sum, sum_of_products, task_len};
use super::vectorised;

#[inline(always)]
fn forward_row<S: Simd>(simd: S, row: &mut [f32]) {
    let (vectors, rest) = S::as_simd_f32s(row);
    let mut largest = simd.splat_f32s(f32::NEG_INFINITY);
    for &vector in vectors {
        largest = simd.max_f32s(largest, vector);
    }
    let largest =
        rest.iter().fold(simd.reduce_max_f32s(largest), |largest, &value| largest.max(value));
    for_vectors(
        simd,
        row.len(),
        #[inline(always)]
        |at| {
            let below = simd.sub_f32s(at.load(row), simd.splat_f32s(largest));
            at.store(row, exp_of_negative(simd, below));
        },
    );
    let inverse = simd.splat_f32s(sum(simd, row).recip());
    for_vectors(
        simd,
        row.len(),
        #[inline(always)]
        |at| at.store(row, simd.mul_f32s(at.load(row), inverse)),
    );
}

/// Turns `gradient` from that of the softmax `y` into that of its input.
#[inline(always)]
fn backward_row<S: Simd>(simd: S, y: &[f32], gradient: &mut [f32]) {
    let mean = simd.splat_f32s(sum_of_products(
        simd,
        y.len(),
        #[inline(always)]
        |at| [at.load(y), at.load(gradient)],
    ));
    for_vectors(
        simd,
        y.len(),
        #[inline(always)]
        |at| {
            at.store(gradient, simd.mul_f32s(at.load(y), simd.sub_f32s(at.load(gradient), mean)));
        },
    );
}

pub fn forward<S: Simd>(simd: S, x: &mut [f32], len: usize) {
    x.par_chunks_mut(task_len(len)).for_each(|rows| {
        vectorised(
            simd,
            #[inline(always)]
            || {
                for row in rows.chunks_exact_mut(len) {
                    forward_row(simd, row);
                }
            },
        );
    });
}

pub fn backward<S: Simd>(simd: S, y: &[f32], gradient: &mut [f32], len: usize) {
    y.par_chunks(task_len(len)).zip(gradient.par_chunks_mut(task_len(len))).for_each(
        |(y, gradient)| {
            vectorised(
                simd,
                #[inline(always)]
                || {
                    for (y, gradient) in y.chunks_exact(len).zip(gradient.chunks_exact_mut(len)) {
                        backward_row(simd, y, gradient);
                    }
                },
            );
        },
    );
}
