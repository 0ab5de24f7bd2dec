//! Functions of single values.

use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable, vector_len};
use crate::{Activation, Map};

const INVERSE_ROOT_OF_TWO: f32 = std::f32::consts::FRAC_1_SQRT_2;
const NORMAL_DENSITY_AT_ZERO: f32 = 0.398_942_3;

pub fn activate(x: Map, activation: Activation) -> Map {
    differentiable(&x.device(), [x.clone().into_dispatch()], x.dims(), move |[x]| {
        let (y, vector) = (x.fresh(x.len()), vector_len(x.len()));
        let threads = x.len() / vector;
        launch_on!(
            activation_forward,
            x,
            x.grid(threads),
            vector,
            x.arg(),
            y.arg(),
            threads,
            activation
        );
        (y, move |dy: Buffer| {
            let dx = x.fresh(x.len());
            launch_on!(
                activation_backward,
                x,
                x.grid(threads),
                vector,
                x.arg(),
                dy.arg(),
                dx.arg(),
                threads,
                activation
            );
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

#[cube]
fn derivative(x: f32, #[comptime] activation: Activation) -> f32 {
    let open = gate(x, activation);
    if comptime![activation == Activation::Relu] {
        open
    } else if comptime![activation == Activation::Gelu] {
        open + x * NORMAL_DENSITY_AT_ZERO * (-0.5f32 * x * x).exp()
    } else {
        open + x * open * (1f32 - open)
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn activation_forward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    y: &mut [Vector<F, N>],
    threads: usize,
    #[comptime] activation: Activation,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let mut values = Vector::<f32, N>::cast_from(x[ABSOLUTE_POS]);
        #[unroll]
        for index in 0..N::value() {
            values.insert(index, values.extract(index) * gate(values.extract(index), activation));
        }
        y[ABSOLUTE_POS] = Vector::cast_from(values);
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn activation_backward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    dy: &[Vector<F, N>],
    dx: &mut [Vector<F, N>],
    threads: usize,
    #[comptime] activation: Activation,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let mut values = Vector::<f32, N>::cast_from(x[ABSOLUTE_POS]);
        let gradients = Vector::<f32, N>::cast_from(dy[ABSOLUTE_POS]);
        #[unroll]
        for index in 0..N::value() {
            values.insert(index, derivative(values.extract(index), activation));
        }
        dx[ABSOLUTE_POS] = Vector::cast_from(gradients * values);
    }
}
