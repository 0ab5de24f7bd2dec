//! Attention's forward pass. The softmax keeps up with the keys as they come.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::scores::{
    Sizes, add_weighted, advance, at_query, dot_products, held_token, hold, room, score, seat,
    stream, streamed, streamed_token, view, write_held,
};
use crate::gpu::cores::{Sums, power_of_two, zero_sums};
use crate::gpu::rows::{Fold, fold_neighbours};
use crate::gpu::softmax::FLOOR;

/// Over all columns of each of a thread's two rows.
#[cube]
fn fold_rows(own: Sums, #[comptime] fold: Fold) -> Sums {
    let mut result = Sums::empty();
    #[unroll]
    for row in 0..2usize {
        let (a, b) = (own.extract(comptime![2 * row]), own.extract(comptime![2 * row + 1]));
        let all = fold_neighbours(
            if comptime![fold == Fold::Sum] { a + b } else { a.max(b) },
            4usize,
            fold,
        );
        result.insert(comptime![2 * row], all);
        result.insert(comptime![2 * row + 1], all);
    }
    result
}

#[cube]
fn powers<F: Float>(exponents: Sums) -> Sums {
    let mut result = Sums::empty();
    #[unroll]
    for index in 0..4usize {
        result.insert(index, power_of_two::<F>(exponents.extract(index)));
    }
    result
}

/// Also leaves each query's log-sum, to the base two.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn attention_forward<F: Float>(
    q: &[F],
    k: &[F],
    v: &[F],
    table: &[f32],
    regions: &[f32],
    y: &mut [Vector<F, Const<2>>],
    logs: &mut [f32],
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    let seat = seat(sizes.queries, sizes);
    let streamed = streamed::<F>();
    let keys = view(&seat, sizes.keys, sizes);
    let mut shared = room::<F>(sizes);
    let held = hold::<F>(q, q, &seat, sizes.queries, &mut shared, 1usize, sizes);
    let mut features = zero_sums(comptime![sizes.blocks()]);
    let mut largest = Sums::new(FLOOR);
    let mut total = Sums::new(0f32);
    stream::<F>(k, v, &keys, 0, &mut shared, sizes);
    for stretch in 0..comptime![sizes.keys.div_ceil(streamed)] {
        advance::<F>(k, v, &keys, stretch, &mut shared, sizes);
        let mut weights = dot_products::<F>(&held, &shared, stretch, 0usize, sizes);
        let mut raised = largest;
        #[unroll]
        for eighth in 0..comptime![streamed / 8] {
            let mut scores = weights[eighth];
            #[unroll]
            for index in 0..4usize {
                let (query, key) =
                    (held_token(&seat, index), streamed_token::<F>(stretch, eighth, index));
                scores.insert(
                    index,
                    score(scores.extract(index), table, regions, &seat, query, key, sizes),
                );
            }
            weights[eighth] = scores;
            raised = raised.max(scores);
        }
        let raised = fold_rows(raised, Fold::Largest);
        let fading = powers::<F>(largest - raised);
        largest = raised;
        total *= fading;
        #[unroll]
        for eighth in 0..comptime![streamed / 8] {
            weights[eighth] = powers::<F>(weights[eighth] - raised);
            total += weights[eighth];
        }
        #[unroll]
        for eighth in 0..comptime![2 * sizes.blocks()] {
            features[eighth] *= fading;
        }
        add_weighted::<F>(&mut features, &weights, &shared, stretch, 1usize, sizes);
    }
    let total = fold_rows(total, Fold::Sum);
    write_held::<F>(y, &features, Sums::new(1f32) / total, &seat, sizes.queries, sizes);
    #[unroll]
    for row in 0..2usize {
        let index = comptime![2 * row];
        let query = held_token(&seat, index);
        if query < sizes.queries {
            logs[at_query(&seat, query, sizes)] =
                largest.extract(index) + total.extract(index).ln() * LOG2_E;
        }
    }
}
