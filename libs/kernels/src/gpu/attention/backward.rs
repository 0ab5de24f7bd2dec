//! Attention's backward pass.

use cubecl::prelude::*;

use super::scores::{
    Seat, Sizes, add_weighted, advance, at_query, dot_products, held_token, hold, room, score,
    seat, stream, streamed, streamed_token, view, write_held,
};
use crate::gpu::cores::{BLOCK, Factors, Sums, await_fetches, power_of_two, zero_sums};

/// A query's log-sum, and the mean gradient of its weights.
type Note = Vector<f32, Const<2>>;

/// Between the held tokens and a stretch of the others.
#[derive(CubeType)]
struct Pairs {
    weights: Array<Sums>,
    /// Of the scores.
    gradients: Array<Sums>,
}

/// Held are the queries and their results' gradients, or else the keys and their values.
#[cube]
fn pairs<F: Float>(
    held: &Array<Factors>,
    shared: &[F],
    table: &[f32],
    regions: &[f32],
    notes: &[Note],
    seat: &Seat,
    stretch: usize,
    #[comptime] holds_queries: bool,
    #[comptime] sizes: Sizes,
) -> Pairs {
    let mut weights = dot_products::<F>(held, shared, stretch, 0usize, sizes);
    let mut gradients = dot_products::<F>(held, shared, stretch, 1usize, sizes);
    let streamed = streamed::<F>();
    #[unroll]
    for eighth in 0..comptime![streamed / 8] {
        let mut weight = weights[eighth];
        let mut mean = Sums::empty();
        #[unroll]
        for index in 0..4usize {
            let (own, other) =
                (held_token(seat, index), streamed_token::<F>(stretch, eighth, index));
            let query = if comptime![holds_queries] { own } else { other };
            let key = if comptime![holds_queries] { other } else { own };
            let note = notes[at_query(seat, query, sizes)];
            let score = score(weight.extract(index), table, regions, seat, query, key, sizes);
            weight.insert(index, power_of_two::<F>(score - note.extract(0usize)));
            mean.insert(index, note.extract(1usize));
        }
        weights[eighth] = weight;
        gradients[eighth] = weight * (gradients[eighth] - mean);
    }
    Pairs { weights, gradients }
}

/// By group, head and query.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn attention_notes<F: Float>(
    threads: usize,
    y: &[Vector<F, Const<8>>],
    dy: &[Vector<F, Const<8>>],
    logs: &[f32],
    notes: &mut [Vector<f32, Const<2>>],
    queries: usize,
    heads: usize,
    #[comptime] pieces: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let mut products = Vector::<f32, Const<8>>::new(0f32);
        for index in ABSOLUTE_POS * pieces..(ABSOLUTE_POS + 1) * pieces {
            products += Vector::<f32, Const<8>>::cast_from(y[index]) * Vector::cast_from(dy[index]);
        }
        let mut mean = 0f32;
        #[unroll]
        for index in 0..8usize {
            mean += products.extract(index);
        }
        let token = ABSOLUTE_POS / heads;
        let at = (token / queries * heads + ABSOLUTE_POS % heads) * queries + token % queries;
        let mut note = Note::new(logs[at]);
        note.insert(1usize, mean);
        notes[at] = note;
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
pub fn attention_query_gradient<F: Float>(
    q: &[F],
    k: &[F],
    v: &[F],
    table: &[f32],
    regions: &[f32],
    dy: &[F],
    notes: &[Vector<f32, Const<2>>],
    dq: &mut [Vector<F, Const<2>>],
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    let seat = seat(sizes.queries, sizes);
    let streamed = streamed::<F>();
    let keys = view(&seat, sizes.keys, sizes);
    let mut shared = room::<F>(sizes);
    let held = hold::<F>(q, dy, &seat, sizes.queries, &mut shared, 2usize, sizes);
    let mut sums = zero_sums(comptime![sizes.blocks()]);
    stream::<F>(k, v, &keys, 0, &mut shared, sizes);
    for stretch in 0..comptime![sizes.keys.div_ceil(streamed)] {
        advance::<F>(k, v, &keys, stretch, &mut shared, sizes);
        let pairs = pairs::<F>(&held, &shared, table, regions, notes, &seat, stretch, true, sizes);
        add_weighted::<F>(&mut sums, &pairs.gradients, &shared, stretch, 0usize, sizes);
    }
    write_held::<F>(dq, &sums, Sums::new(comptime![sizes.scale()]), &seat, sizes.queries, sizes);
}

/// It makes the gradient of the values too.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn attention_key_gradient<F: Float>(
    q: &[F],
    k: &[F],
    v: &[F],
    table: &[f32],
    regions: &[f32],
    dy: &[F],
    notes: &[Vector<f32, Const<2>>],
    dk: &mut [Vector<F, Const<2>>],
    dv: &mut [Vector<F, Const<2>>],
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    let seat = seat(sizes.keys, sizes);
    let streamed = streamed::<F>();
    let queries = view(&seat, sizes.queries, sizes);
    let mut shared = room::<F>(sizes);
    let held = hold::<F>(k, v, &seat, sizes.keys, &mut shared, 2usize, sizes);
    let mut key_sums = zero_sums(comptime![sizes.blocks()]);
    let mut value_sums = zero_sums(comptime![sizes.blocks()]);
    stream::<F>(q, dy, &queries, 0, &mut shared, sizes);
    for stretch in 0..comptime![sizes.queries.div_ceil(streamed)] {
        advance::<F>(q, dy, &queries, stretch, &mut shared, sizes);
        let pairs = pairs::<F>(&held, &shared, table, regions, notes, &seat, stretch, false, sizes);
        add_weighted::<F>(&mut key_sums, &pairs.gradients, &shared, stretch, 0usize, sizes);
        add_weighted::<F>(&mut value_sums, &pairs.weights, &shared, stretch, 1usize, sizes);
    }
    write_held::<F>(dk, &key_sums, Sums::new(comptime![sizes.scale()]), &seat, sizes.keys, sizes);
    write_held::<F>(dv, &value_sums, Sums::new(1f32), &seat, sizes.keys, sizes);
}

/// By part of the groups, head, query and key. A cube keeps to one stretch of keys.
#[cube(launch_unchecked, create_dummy_kernel)]
pub fn attention_table_gradient<F: Float>(
    q: &[F],
    k: &[F],
    v: &[F],
    table: &[f32],
    regions: &[f32],
    dy: &[F],
    notes: &[Vector<f32, Const<2>>],
    dtable: &mut [f32],
    groups: usize,
    parts: usize,
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    let (part, stretch) = (seat(sizes.queries, sizes), CUBE_POS_Y as usize);
    let streamed = streamed::<F>();
    let mut shared = room::<F>(sizes);
    let mut sums = zero_sums(comptime![streamed / BLOCK]);
    for group in range_stepped(part.group, groups, parts) {
        let seat = Seat { group, head: part.head, first: part.first };
        let held = hold::<F>(q, dy, &seat, sizes.queries, &mut shared, 2usize, sizes);
        stream::<F>(k, v, &view(&seat, sizes.keys, sizes), stretch, &mut shared, sizes);
        await_fetches::<F>();
        let pairs = pairs::<F>(&held, &shared, table, regions, notes, &seat, stretch, true, sizes);
        #[unroll]
        for eighth in 0..comptime![streamed / 8] {
            sums[eighth] += pairs.gradients[eighth];
        }
        sync_cube();
    }
    #[unroll]
    for eighth in 0..comptime![streamed / 8] {
        #[unroll]
        for index in 0..4usize {
            let (query, key) =
                (held_token(&part, index), streamed_token::<F>(stretch, eighth, index));
            if query < sizes.queries && key < sizes.keys {
                dtable[at_query(&part, query, sizes) * sizes.keys + key] =
                    sums[eighth].extract(index);
            }
        }
    }
}
