//! Attention on (group, token, head, feature), on tensor cores. It keeps no matrix of scores: the
//! backward pass makes them again from each query's log-sum, in separate kernels for the queries, the
//! keys and the table, so that all sums have a fixed order.

mod backward;
mod forward;
mod scores;
mod view;

use burn::tensor::Tensor as Burn;

use self::backward::{
    attention_key_gradient, attention_notes, attention_query_gradient, attention_table_gradient,
};
use self::forward::attention_forward;
use self::scores::{HELD, Sizes};
use super::buffer::{Buffer, Grid, differentiable};
use super::channels::beside;
use super::cores::{PIECE, THREADS};
use crate::{Kernels, ScoreBias, plain};

/// A warp keeps its tokens' features in registers.
const MOST_FEATURES: usize = 64;
/// Kernels index with 32 bits. Tests have few, so that they reach the limit.
const MOST_SCORES: usize = if cfg!(feature = "wgpu") { 1 << 16 } else { 1 << 30 };
/// For the table's gradient, of which each cube makes a part.
const ENOUGH_CUBES: usize = 1024;

pub fn attention(inputs: [Burn<4>; 3], bias: ScoreBias) -> Burn<4> {
    let (dims @ [groups, queries, heads, features], keys, device) =
        (inputs[0].dims(), inputs[1].dims()[1], inputs[0].device());
    if features > MOST_FEATURES {
        return by_products(inputs, bias);
    }
    let regions =
        bias.regions.map_or(vec![0.0], |own| own.iter().map(|&region| region.into()).collect());
    let (width, has_table) = (features.next_multiple_of(PIECE), bias.table.is_some());
    let sizes = Sizes { queries, keys, heads, features, width, has_table, regions: regions.len() };
    let grid =
        move |tokens: usize| Grid::new([groups * heads * tokens.div_ceil(HELD), 1, 1], THREADS);
    let cut = move |values: Buffer| values.clone().resized(width, features, values.dtype());
    let ([q, k, v], table) = (
        inputs.map(Burn::into_dispatch),
        bias.table.unwrap_or_else(|| Burn::empty([1; 3], &device)),
    );
    differentiable(&device, [q, k, v, table.into_dispatch()], dims, move |[q, k, v, table]| {
        let [q, k, v] = [q, k, v].map(|own| own.in_pieces(features));
        let (regions, y, logs) =
            (q.constant(&regions), q.fresh(q.len()), q.fresh_f32(groups * heads * queries));
        launch_on!(
            attention_forward,
            q,
            grid(queries),
            q.arg(),
            k.arg(),
            v.arg(),
            table.arg(),
            regions.arg(),
            y.arg(),
            logs.arg(),
            sizes
        );
        (cut(y.clone()), move |dy: Buffer| {
            let (dy, notes) = (dy.in_pieces(features), q.fresh_f32(2 * logs.len()));
            let [dq, dk, dv] = [&q, &k, &v].map(|own| own.fresh(own.len()));
            launch!(
                attention_notes,
                q,
                logs.len(),
                y.arg(),
                dy.arg(),
                logs.arg(),
                notes.arg(),
                queries,
                heads,
                width / PIECE
            );
            launch_on!(
                attention_query_gradient,
                q,
                grid(queries),
                q.arg(),
                k.arg(),
                v.arg(),
                table.arg(),
                regions.arg(),
                dy.arg(),
                notes.arg(),
                dq.arg(),
                sizes
            );
            launch_on!(
                attention_key_gradient,
                q,
                grid(keys),
                q.arg(),
                k.arg(),
                v.arg(),
                table.arg(),
                regions.arg(),
                dy.arg(),
                notes.arg(),
                dk.arg(),
                dv.arg(),
                sizes
            );
            let [dq, dk, dv] = [dq, dk, dv].map(cut);
            if !has_table {
                return [dq, dk, dv, table];
            }
            let cubes = heads * queries.div_ceil(HELD);
            let parts = (ENOUGH_CUBES / cubes / keys.div_ceil(HELD)).clamp(1, groups);
            let (dtable, stretches) = (
                q.fresh_f32(parts * table.len()),
                keys.div_ceil(scores::streamed_for(q.dtype().size())),
            );
            launch_on!(
                attention_table_gradient,
                q,
                Grid::new([parts * cubes, stretches, 1], THREADS),
                q.arg(),
                k.arg(),
                v.arg(),
                table.arg(),
                regions.arg(),
                dy.arg(),
                notes.arg(),
                dtable.arg(),
                groups,
                parts,
                sizes
            );
            [dq, dk, dv, dtable.total(table.len())]
        })
    })
}

/// With matrices of scores, for so many groups at a time as those have room for.
fn by_products(inputs: [Burn<4>; 3], bias: ScoreBias) -> Burn<4> {
    let ([groups, queries, heads, _], keys) = (inputs[0].dims(), inputs[1].dims()[1]);
    let period = bias.regions.as_ref().map_or(1, |own| own.len() / keys);
    let at_once = period * (MOST_SCORES / (period * heads * queries * keys)).max(1);
    let part = |start: usize| {
        let inputs = inputs.clone().map(|all| all.narrow(0, start, at_once.min(groups - start)));
        plain::attention_by_products(Kernels::Gpu, inputs, bias.clone())
    };
    if groups <= at_once {
        return plain::attention_by_products(Kernels::Gpu, inputs, bias);
    }
    // Burn's own joining would forget the failure of any part but the last.
    let parts =
        (0..groups).step_by(at_once).map(|start| part(start).flatten::<1>(0, 3).unsqueeze());
    parts
        .reduce(|first, next| beside([first, next]))
        .expect("there are groups")
        .reshape(inputs[0].dims())
}
