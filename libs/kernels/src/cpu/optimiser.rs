//! The optimiser step as one pass over flat buffers.

use pulp::Arch;
use rayon::prelude::*;

use super::vectorised_for;
use crate::update::{ADAM_BETA_2, ADAM_EPSILON};
use crate::{Rule, Update};

const TASK_VALUES: usize = 1 << 15;

pub fn apply(
    arch: Arch,
    update: Update,
    weights: &mut [f32],
    mut moments: Vec<&mut [f32]>,
    gradient: &[f32],
) {
    assert!(weights.len() == gradient.len() && moments.iter().all(|m| m.len() == gradient.len()));
    let tasks = weights.par_chunks_mut(TASK_VALUES).zip(gradient.par_chunks(TASK_VALUES));
    let tasks = tasks.zip(moments.remove(0).par_chunks_mut(TASK_VALUES));
    match update.rule {
        Rule::Sgd | Rule::Nesterov => tasks.for_each(|((weights, gradient), velocity)| {
            vectorised_for(
                arch,
                #[inline(always)]
                || sgd(update, weights, gradient, velocity),
            );
        }),
        Rule::AdamW => {
            let tasks = tasks.zip(moments[0].par_chunks_mut(TASK_VALUES));
            tasks.for_each(|(((weights, gradient), first), second)| {
                vectorised_for(
                    arch,
                    #[inline(always)]
                    || adamw(update, weights, gradient, first, second),
                );
            });
        }
    }
}

#[inline(always)]
fn sgd(update: Update, weights: &mut [f32], gradient: &[f32], velocity: &mut [f32]) {
    let Update { rule, rate, momentum, weight_decay, gradient_scale, .. } = update;
    for ((weight, gradient), velocity) in weights.iter_mut().zip(gradient).zip(velocity) {
        let gradient = gradient * gradient_scale + *weight * weight_decay;
        *velocity = *velocity * momentum + gradient;
        let ahead = gradient + *velocity * momentum;
        *weight -= rate * if rule == Rule::Nesterov { ahead } else { *velocity };
    }
}

#[inline(always)]
fn adamw(
    update: Update,
    weights: &mut [f32],
    gradient: &[f32],
    first: &mut [f32],
    second: &mut [f32],
) {
    let Update { rate, momentum, weight_decay, gradient_scale, .. } = update;
    let [unbias_first, unbias_second] = update.adam_corrections();
    for (((weight, gradient), first), second) in
        weights.iter_mut().zip(gradient).zip(first).zip(second)
    {
        let gradient = gradient * gradient_scale;
        *first = *first * momentum + gradient * (1.0 - momentum);
        *second = *second * ADAM_BETA_2 + gradient * gradient * (1.0 - ADAM_BETA_2);
        let root = (*second * unbias_second).sqrt() + ADAM_EPSILON;
        *weight = *weight * (1.0 - rate * weight_decay) - *first * (rate * unbias_first) / root;
    }
}
