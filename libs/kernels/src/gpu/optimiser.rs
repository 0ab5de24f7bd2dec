//! The optimiser step as one launch over flat buffers.

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::Buffer;
use super::columns::Terms;
use crate::update::{ADAM_BETA_2, ADAM_EPSILON};
use crate::{Rule, Update};

/// One value, added up in a fixed order, so that all replicas clip by the same factor.
pub fn sum_of_squares(values: Burn<1>) -> Burn<1> {
    Buffer::read(values).totals(1, 1, Terms::Squares).into_tensor([1])
}

pub fn update(
    update: Update,
    weights: Burn<1>,
    moments: Vec<Burn<1>>,
    gradient: Burn<1>,
) -> (Burn<1>, Vec<Burn<1>>) {
    let Update { rule, rate, momentum, weight_decay, gradient_scale, .. } = update;
    let (gradient, weights) = (Buffer::read(gradient), Buffer::read(weights).writable());
    let (moments, len) = (
        Vec::from_iter(moments.into_iter().map(|own| Buffer::read(own).writable())),
        weights.len(),
    );
    if rule == Rule::AdamW {
        let [unbias_first, unbias_second] = update.adam_corrections();
        launch!(
            adamw,
            gradient,
            len,
            gradient.arg(),
            weights.arg(),
            moments[0].arg(),
            moments[1].arg(),
            gradient_scale,
            momentum,
            1.0 - rate * weight_decay,
            rate * unbias_first,
            unbias_second
        );
    } else {
        launch!(
            sgd,
            gradient,
            len,
            gradient.arg(),
            weights.arg(),
            moments[0].arg(),
            gradient_scale,
            momentum,
            weight_decay,
            rate,
            rule == Rule::Nesterov
        );
    }
    (weights.into_tensor([len]), moments.into_iter().map(|own| own.into_tensor([len])).collect())
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn sgd<F: Float>(
    threads: usize,
    gradients: &[F],
    weights: &mut [f32],
    velocities: &mut [f32],
    scale: f32,
    momentum: f32,
    decay: f32,
    rate: f32,
    #[comptime] looks_ahead: bool,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let gradient =
            f32::cast_from(gradients[ABSOLUTE_POS]) * scale + weights[ABSOLUTE_POS] * decay;
        let velocity = velocities[ABSOLUTE_POS] * momentum + gradient;
        velocities[ABSOLUTE_POS] = velocity;
        let direction =
            if comptime![looks_ahead] { gradient + velocity * momentum } else { velocity };
        weights[ABSOLUTE_POS] -= rate * direction;
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn adamw<F: Float>(
    threads: usize,
    gradients: &[F],
    weights: &mut [f32],
    firsts: &mut [f32],
    seconds: &mut [f32],
    scale: f32,
    momentum: f32,
    kept: f32,
    unbiased_rate: f32,
    unbias_second: f32,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let gradient = f32::cast_from(gradients[ABSOLUTE_POS]) * scale;
        let first = firsts[ABSOLUTE_POS] * momentum + gradient * (1f32 - momentum);
        let second = seconds[ABSOLUTE_POS] * ADAM_BETA_2
            + gradient * gradient * comptime![1.0 - ADAM_BETA_2];
        firsts[ABSOLUTE_POS] = first;
        seconds[ABSOLUTE_POS] = second;
        let root = (second * unbias_second).sqrt() + ADAM_EPSILON;
        weights[ABSOLUTE_POS] = weights[ABSOLUTE_POS] * kept - first * unbiased_rate / root;
    }
}
