//! Functions of single values: activations with their slopes, and masks.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use pulp::{Arch, Simd};
use rayon::prelude::*;

use super::lanes::{Place, for_vectors, task_len};
use super::{vectorised, vectorised_for, written};
use crate::Activation;

/// With the highest power's coefficient first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(simd: S, coefficients: [f32; N], x: S::f32s) -> S::f32s {
    let mut sum = simd.splat_f32s(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = simd.mul_add_e_f32s(sum, x, simd.splat_f32s(coefficient));
    }
    sum
}

/// `e^x` for `x <= 0`, to about 2e-7 of its value. Results below 1e-26 become 0, so that no later
/// product is a slow subnormal number.
#[inline(always)]
pub fn exp_of_negative<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    // Adding this rounds to a whole number, which then stands in the lowest bits as an exponent.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    // ln 2 in two parts, of which the first multiplies exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let rounded = polynomial(simd, [LOG2_E, ROUNDER], x);
    let (twos, mut rest) = (simd.sub_f32s(rounded, simd.splat_f32s(ROUNDER)), x);
    for part in LN_2 {
        rest = simd.mul_add_e_f32s(twos, simd.splat_f32s(-part), rest);
    }
    let power = simd.wrapping_dyn_shl_u32s(simd.transmute_u32s_f32s(rounded), simd.splat_u32s(23));
    let is_tiny = simd.less_than_f32s(x, simd.splat_f32s(-60.0));
    let value = simd.mul_f32s(polynomial(simd, SERIES, rest), simd.transmute_f32s_u32s(power));
    simd.select_f32s(is_tiny, simd.splat_f32s(0.0), value)
}

/// The value and the slope.
#[inline(always)]
fn relu<S: Simd>(simd: S, x: S::f32s) -> [S::f32s; 2] {
    // Written so that NaN stays NaN.
    let (zero, one) = (simd.splat_f32s(0.0), simd.splat_f32s(1.0));
    let is_off = simd.less_than_or_equal_f32s(x, zero);
    [simd.select_f32s(is_off, zero, x), simd.select_f32s(is_off, zero, one)]
}

/// With erfc from Abramowitz and Stegun, formula 7.1.26, which is within 1.5e-7.
#[inline(always)]
fn gelu<S: Simd>(simd: S, x: S::f32s) -> [S::f32s; 2] {
    const SERIES: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let (one, half) = (simd.splat_f32s(1.0), simd.splat_f32s(0.5));
    let t = polynomial(simd, [0.327_591_1 * FRAC_1_SQRT_2, 1.0], simd.abs_f32s(x));
    let t = simd.div_f32s(one, t);
    let bell = exp_of_negative(simd, simd.mul_f32s(simd.mul_f32s(x, simd.splat_f32s(-0.5)), x));
    let erfc = simd.mul_f32s(simd.mul_f32s(bell, t), polynomial(simd, SERIES, t));
    let (tail, is_negative) =
        (simd.mul_f32s(half, erfc), simd.less_than_f32s(x, simd.splat_f32s(0.0)));
    let below = simd.select_f32s(is_negative, tail, simd.sub_f32s(one, tail));
    let density = simd.mul_f32s(bell, simd.splat_f32s(0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI));
    [simd.mul_f32s(x, below), simd.mul_add_e_f32s(x, density, below)]
}

#[inline(always)]
fn silu<S: Simd>(simd: S, x: S::f32s) -> [S::f32s; 2] {
    let (one, small) =
        (simd.splat_f32s(1.0), exp_of_negative(simd, simd.neg_f32s(simd.abs_f32s(x))));
    let above = simd.select_f32s(simd.less_than_f32s(x, simd.splat_f32s(0.0)), small, one);
    let sigmoid = simd.div_f32s(above, simd.add_f32s(one, small));
    let gain = simd.mul_add_e_f32s(x, simd.sub_f32s(one, sigmoid), one);
    [simd.mul_f32s(x, sigmoid), simd.mul_f32s(sigmoid, gain)]
}

/// Calls `visit` for each vector of `targets`, with the values and slopes at its `x`.
fn for_each<S: Simd, T: Send>(
    simd: S,
    function: Activation,
    x: &[f32],
    targets: &mut [T],
    visit: impl Fn(Place<S>, &mut [T], [S::f32s; 2]) + Sync,
) {
    x.par_chunks(task_len(1)).zip_eq(targets.par_chunks_mut(task_len(1))).for_each(
        |(x, targets)| {
            vectorised(
                simd,
                #[inline(always)]
                || {
                    macro_rules! all {
                        ($function:ident) => {
                            for_vectors(
                                simd,
                                x.len(),
                                #[inline(always)]
                                |at| visit(at, targets, $function(simd, at.load(x))),
                            )
                        };
                    }
                    match function {
                        Activation::Relu => all!(relu),
                        Activation::Gelu => all!(gelu),
                        Activation::Silu => all!(silu),
                    }
                },
            );
        },
    );
}

pub fn forward<S: Simd>(simd: S, function: Activation, x: &[f32]) -> Vec<f32> {
    let fill = |y: &mut [_]| {
        for_each(
            simd,
            function,
            x,
            y,
            #[inline(always)]
            |at, y, [value, _]| at.write(y, value),
        );
    };
    // SAFETY: `for_each` visits every vector.
    unsafe { written(x.len(), fill) }
}

/// Turns `gradient` from the output's into the input's.
pub fn backward<S: Simd>(simd: S, function: Activation, x: &[f32], gradient: &mut [f32]) {
    for_each(
        simd,
        function,
        x,
        gradient,
        #[inline(always)]
        |at, gradient, [_, slope]| at.store(gradient, simd.mul_f32s(at.load(gradient), slope)),
    );
}

/// Multiplies by `gain` where a value stays, and elsewhere by 0.
pub fn mask(arch: Arch, x: &mut [f32], stays: &[bool], gain: f32) {
    x.par_chunks_mut(task_len(1)).zip_eq(stays.par_chunks(task_len(1))).for_each(|(x, stays)| {
        vectorised_for(
            arch,
            #[inline(always)]
            || x.iter_mut().zip(stays).for_each(|(x, &stays)| *x *= f32::from(stays) * gain),
        );
    });
}
