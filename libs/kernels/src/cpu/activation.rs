//! Activations and their slopes, written without branches or calls so that loops vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use pulp::Arch;
use rayon::prelude::*;

use super::lanes::task_len;
use super::vectorised_for;
use crate::Activation;

/// `e^x` for `x <= 0`, to about 2e-7 of its value. Results below 1e-26 become 0, so that no later
/// product is a slow subnormal number.
#[inline(always)]
pub fn exp_of_negative(x: f32) -> f32 {
    // Adding this rounds to a whole number, which then stands in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // ln 2 in two parts, of which the first multiplies exactly.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let rounded = x * LOG2_E + ROUNDER;
    let twos = rounded - ROUNDER;
    let r = x - twos * LN_2[0] - twos * LN_2[1];
    let series = 1.0
        + r * (1.0
            + r * (0.5
                + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    let power_of_two = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { series * power_of_two }
}

/// The value and the slope.
#[inline(always)]
fn relu(x: f32) -> [f32; 2] {
    // Written so that NaN stays NaN.
    if x <= 0.0 { [0.0, 0.0] } else { [x, 1.0] }
}

/// With erfc from Abramowitz and Stegun, formula 7.1.26, which is within 1.5e-7.
#[inline(always)]
fn gelu(x: f32) -> [f32; 2] {
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let bell = exp_of_negative(-0.5 * x * x);
    let erfc = bell
        * t
        * (0.254_829_6
            + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let below = if x < 0.0 { 0.5 * erfc } else { 1.0 - 0.5 * erfc };
    [x * below, below + x * bell * (0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI)]
}

#[inline(always)]
fn silu(x: f32) -> [f32; 2] {
    let small = exp_of_negative(-x.abs());
    let sigmoid = if x < 0.0 { small } else { 1.0 } / (1.0 + small);
    [x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid))]
}

/// Calls `visit` with each target, and the value and slope at its `x`.
fn for_each<T: Send>(
    arch: Arch,
    function: Activation,
    x: &[f32],
    targets: &mut [T],
    visit: impl Fn(&mut T, [f32; 2]) + Sync,
) {
    x.par_chunks(task_len(1)).zip_eq(targets.par_chunks_mut(task_len(1))).for_each(
        |(x, targets)| {
            vectorised_for(
                arch,
                #[inline(always)]
                || {
                    macro_rules! all {
                        ($function:ident) => {
                            for (&x, target) in x.iter().zip(targets) {
                                visit(target, $function(x));
                            }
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

pub fn forward(arch: Arch, function: Activation, x: &[f32]) -> Vec<f32> {
    let mut y = Vec::with_capacity(x.len());
    for_each(
        arch,
        function,
        x,
        &mut y.spare_capacity_mut()[..x.len()],
        #[inline(always)]
        |y, [value, _]| {
            y.write(value);
        },
    );
    // SAFETY: every value was just written.
    unsafe { y.set_len(x.len()) };
    y
}

/// Turns `gradient` from the output's into the input's.
pub fn backward(arch: Arch, function: Activation, x: &[f32], gradient: &mut [f32]) {
    for_each(
        arch,
        function,
        x,
        gradient,
        #[inline(always)]
        |gradient, [_, slope]| *gradient *= slope,
    );
}
