//! Functions of single values.

use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable};
use crate::{Activation, Map};

const INVERSE_ROOT_OF_TWO: f32 = std::f32::consts::FRAC_1_SQRT_2;
const NORMAL_DENSITY_AT_ZERO: f32 = 0.398_942_3;

pub fn activate(x: Map, activation: Activation) -> Map {
    differentiable(&x.device(), [x.clone().into_dispatch()], x.dims(), move |[x]| {
        let y = x.fresh(x.len());
        launch!(forward, x, x.len(), x.arg(), y.arg(), activation);
        (y, move |dy: Buffer| {
            let dx = x.fresh(x.len());
            launch!(backward, x, x.len(), x.arg(), dy.arg(), dx.arg(), activation);
            [dx]
        })
    })
}

/// Each function is its argument times this.
#[cube]
fn gate(x: f32, #[comptime] activation: Activation) -> f32 {
    if comptime![activation == Activation::Relu] {
        select(x > 0f32, 1f32, 0f32)
    } else if comptime![activation == Activation::Gelu] {
        0.5f32 + 0.5f32 * Erf::erf(x * INVERSE_ROOT_OF_TWO)
    } else {
        1f32 / (1f32 + (0f32 - x).exp())
    }
}

#[cube(launch, create_dummy_kernel)]
fn forward<F: Float>(
    threads: usize,
    x: &[F],
    y: &mut [F],
    #[comptime] activation: Activation,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let value = f32::cast_from(x[ABSOLUTE_POS]);
        y[ABSOLUTE_POS] = F::cast_from(value * gate(value, activation));
    }
}

#[cube(launch, create_dummy_kernel)]
fn backward<F: Float>(
    threads: usize,
    x: &[F],
    dy: &[F],
    dx: &mut [F],
    #[comptime] activation: Activation,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let value = f32::cast_from(x[ABSOLUTE_POS]);
        let open = gate(value, activation);
        let mut slope = open;
        if comptime![activation == Activation::Gelu] {
            slope += value * NORMAL_DENSITY_AT_ZERO * (-0.5f32 * value * value).exp();
        } else if comptime![activation == Activation::Silu] {
            slope += value * open * (1f32 - open);
        }
        dx[ABSOLUTE_POS] = F::cast_from(f32::cast_from(dy[ABSOLUTE_POS]) * slope);
    }
}
