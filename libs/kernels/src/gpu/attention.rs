//! Attention within windows, on (group, token, head, feature). It keeps no matrix of scores: the
//! backward pass makes them again from each query's log-sum.

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable, parts};
use crate::{ACROSS_REGIONS, Kernels, ScoreBias, plain};

/// A thread keeps one token's features in registers.
const MOST_FEATURES: usize = 64;
/// Beyond a window of 7x7x7, products of matrices on tensor cores should be faster.
const MOST_KEYS: usize = 512;
/// Kernels index with 32 bits. Tests have few, so that they reach the limit.
const MOST_SCORES: usize = if cfg!(feature = "wgpu") { 1 << 20 } else { 1 << 30 };
/// Below any score.
const FLOOR: f32 = -1e30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Sizes {
    queries: usize,
    keys: usize,
    heads: usize,
    features: usize,
    has_table: bool,
    /// The tokens after which their regions repeat.
    regions: usize,
}

pub fn attention(inputs: [Burn<4>; 3], bias: ScoreBias) -> Burn<4> {
    let (dims @ [groups, queries, heads, features], keys, device) =
        (inputs[0].dims(), inputs[1].dims()[1], inputs[0].device());
    if features > MOST_FEATURES || keys > MOST_KEYS {
        return by_products(inputs, bias);
    }
    let regions =
        bias.regions.map_or(vec![0.0], |own| own.iter().map(|&region| region.into()).collect());
    let sizes = Sizes {
        queries,
        keys,
        heads,
        features,
        has_table: bias.table.is_some(),
        regions: regions.len(),
    };
    let ([q, k, v], table) = (
        inputs.map(Burn::into_dispatch),
        bias.table.unwrap_or_else(|| Burn::empty([1; 3], &device)),
    );
    differentiable(&device, [q, k, v, table.into_dispatch()], dims, move |[q, k, v, table]| {
        let (regions, y, logs) =
            (q.constant(&regions), q.fresh(q.len()), q.fresh_f32(groups * heads * queries));
        launch!(
            forward,
            q,
            logs.len(),
            q.arg(),
            k.arg(),
            v.arg(),
            table.arg(),
            regions.arg(),
            y.arg(),
            logs.arg(),
            sizes
        );
        (y.clone(), move |dy: Buffer| {
            let (means, [dq, dk, dv]) =
                (q.fresh_f32(logs.len()), [&q, &k, &v].map(|own| own.fresh(own.len())));
            launch!(
                query_gradient,
                q,
                logs.len(),
                q.arg(),
                k.arg(),
                v.arg(),
                table.arg(),
                regions.arg(),
                logs.arg(),
                dy.arg(),
                y.arg(),
                means.arg(),
                dq.arg(),
                sizes
            );
            launch!(
                key_gradient,
                q,
                groups * heads * keys,
                q.arg(),
                k.arg(),
                v.arg(),
                table.arg(),
                regions.arg(),
                logs.arg(),
                dy.arg(),
                means.arg(),
                dk.arg(),
                dv.arg(),
                sizes
            );
            if !sizes.has_table {
                return [dq, dk, dv, table];
            }
            let dtable = q.fresh_f32(parts(groups, table.len()) * table.len());
            launch!(
                table_gradient,
                q,
                dtable.len(),
                q.arg(),
                k.arg(),
                v.arg(),
                table.arg(),
                regions.arg(),
                logs.arg(),
                dy.arg(),
                means.arg(),
                dtable.arg(),
                groups,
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
    Burn::cat((0..groups).step_by(at_once).map(part).collect(), 0)
}

/// A query and a key of one group and head.
#[derive(CubeType)]
struct Pair {
    group: usize,
    head: usize,
    query: usize,
    key: usize,
}

/// The index of the query's first feature.
#[cube]
fn at_query(pair: &Pair, #[comptime] sizes: Sizes) -> usize {
    ((pair.group * sizes.queries + pair.query) * sizes.heads + pair.head) * sizes.features
}

#[cube]
fn at_key(pair: &Pair, #[comptime] sizes: Sizes) -> usize {
    ((pair.group * sizes.keys + pair.key) * sizes.heads + pair.head) * sizes.features
}

/// The index of the query's log-sum.
#[cube]
fn at_row(pair: &Pair, #[comptime] sizes: Sizes) -> usize {
    (pair.group * sizes.heads + pair.head) * sizes.queries + pair.query
}

#[cube]
fn dot<F: Float>(
    a: &[F],
    a_start: usize,
    b: &[F],
    b_start: usize,
    #[comptime] sizes: Sizes,
) -> f32 {
    let mut sum = 0f32;
    for feature in 0..sizes.features {
        sum += f32::cast_from(a[a_start + feature]) * f32::cast_from(b[b_start + feature]);
    }
    sum
}

#[cube]
fn scaled(value: f32, #[comptime] sizes: Sizes) -> f32 {
    value * comptime![(sizes.features as f32).sqrt().recip()]
}

#[cube]
fn score<F: Float>(
    q: &[F],
    k: &[F],
    table: &[f32],
    regions: &[f32],
    pair: &Pair,
    #[comptime] sizes: Sizes,
) -> f32 {
    let mut sum = scaled(dot::<F>(q, at_query(pair, sizes), k, at_key(pair, sizes), sizes), sizes);
    if comptime![sizes.has_table] {
        sum += table[(pair.head * sizes.queries + pair.query) * sizes.keys + pair.key];
    }
    if comptime![sizes.regions > 1] {
        let window = pair.group * sizes.keys % sizes.regions;
        sum += select(
            regions[window + pair.query] == regions[window + pair.key],
            0f32,
            ACROSS_REGIONS,
        );
    }
    sum
}

#[cube]
fn zeros(#[comptime] sizes: Sizes) -> Array<f32> {
    let mut sums = Array::<f32>::new(sizes.features);
    for feature in 0..sizes.features {
        sums[feature] = 0f32;
    }
    sums
}

/// A thread for each group, head and query, so that neighbours read the same keys.
#[cube(launch, create_dummy_kernel)]
fn forward<F: Float>(
    threads: usize,
    q: &[F],
    k: &[F],
    v: &[F],
    table: &[f32],
    regions: &[f32],
    y: &mut [F],
    logs: &mut [f32],
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let query = ABSOLUTE_POS % sizes.queries;
        let head = ABSOLUTE_POS / sizes.queries % sizes.heads;
        let group = ABSOLUTE_POS / sizes.queries / sizes.heads;
        let mut sums = zeros(sizes);
        let mut largest = FLOOR.runtime();
        let mut total = 0f32;
        for key in 0..sizes.keys {
            let pair = Pair { group, head, query, key };
            let own = score::<F>(q, k, table, regions, &pair, sizes);
            let fading = (largest - largest.max(own)).exp();
            largest = largest.max(own);
            let weight = (own - largest).exp();
            total = total * fading + weight;
            for feature in 0..sizes.features {
                sums[feature] = sums[feature] * fading
                    + weight * f32::cast_from(v[at_key(&pair, sizes) + feature]);
            }
        }
        let start = at_query(&Pair { group, head, query, key: query }, sizes);
        for feature in 0..sizes.features {
            y[start + feature] = F::cast_from(sums[feature] / total);
        }
        logs[ABSOLUTE_POS] = largest + total.ln();
    }
}

/// Also leaves each query's mean gradient of its weights, for the other two kernels.
#[cube(launch, create_dummy_kernel)]
fn query_gradient<F: Float>(
    threads: usize,
    q: &[F],
    k: &[F],
    v: &[F],
    table: &[f32],
    regions: &[f32],
    logs: &[f32],
    dy: &[F],
    y: &[F],
    means: &mut [f32],
    dq: &mut [F],
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let query = ABSOLUTE_POS % sizes.queries;
        let head = ABSOLUTE_POS / sizes.queries % sizes.heads;
        let group = ABSOLUTE_POS / sizes.queries / sizes.heads;
        let start = at_query(&Pair { group, head, query, key: query }, sizes);
        let mean = dot::<F>(dy, start, y, start, sizes);
        let mut sums = zeros(sizes);
        for key in 0..sizes.keys {
            let pair = Pair { group, head, query, key };
            let weight =
                (score::<F>(q, k, table, regions, &pair, sizes) - logs[ABSOLUTE_POS]).exp();
            let gradient = weight * (dot::<F>(dy, start, v, at_key(&pair, sizes), sizes) - mean);
            for feature in 0..sizes.features {
                sums[feature] += gradient * f32::cast_from(k[at_key(&pair, sizes) + feature]);
            }
        }
        for feature in 0..sizes.features {
            dq[start + feature] = F::cast_from(scaled(sums[feature], sizes));
        }
        means[ABSOLUTE_POS] = mean;
    }
}

/// A thread for each group, head and key. It makes the gradient of the value too.
#[cube(launch, create_dummy_kernel)]
fn key_gradient<F: Float>(
    threads: usize,
    q: &[F],
    k: &[F],
    v: &[F],
    table: &[f32],
    regions: &[f32],
    logs: &[f32],
    dy: &[F],
    means: &[f32],
    dk: &mut [F],
    dv: &mut [F],
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let key = ABSOLUTE_POS % sizes.keys;
        let head = ABSOLUTE_POS / sizes.keys % sizes.heads;
        let group = ABSOLUTE_POS / sizes.keys / sizes.heads;
        let start = at_key(&Pair { group, head, query: key, key }, sizes);
        let mut key_sums = zeros(sizes);
        let mut value_sums = zeros(sizes);
        for query in 0..sizes.queries {
            let pair = Pair { group, head, query, key };
            let weight =
                (score::<F>(q, k, table, regions, &pair, sizes) - logs[at_row(&pair, sizes)]).exp();
            let gradient = weight
                * (dot::<F>(dy, at_query(&pair, sizes), v, start, sizes)
                    - means[at_row(&pair, sizes)]);
            for feature in 0..sizes.features {
                key_sums[feature] += gradient * f32::cast_from(q[at_query(&pair, sizes) + feature]);
                value_sums[feature] +=
                    weight * f32::cast_from(dy[at_query(&pair, sizes) + feature]);
            }
        }
        for feature in 0..sizes.features {
            dk[start + feature] = F::cast_from(scaled(key_sums[feature], sizes));
            dv[start + feature] = F::cast_from(value_sums[feature]);
        }
    }
}

/// By part of the groups, head, query and key.
#[cube(launch, create_dummy_kernel)]
fn table_gradient<F: Float>(
    threads: usize,
    q: &[F],
    k: &[F],
    v: &[F],
    table: &[f32],
    regions: &[f32],
    logs: &[f32],
    dy: &[F],
    means: &[f32],
    dtable: &mut [f32],
    groups: usize,
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let entries = comptime![sizes.heads * sizes.queries * sizes.keys];
        let key = ABSOLUTE_POS % sizes.keys;
        let query = ABSOLUTE_POS / sizes.keys % sizes.queries;
        let head = ABSOLUTE_POS / sizes.keys / sizes.queries % sizes.heads;
        let mut sum = 0f32;
        for group in range_stepped(ABSOLUTE_POS / entries, groups, threads / entries) {
            let pair = Pair { group, head, query, key };
            let weight =
                (score::<F>(q, k, table, regions, &pair, sizes) - logs[at_row(&pair, sizes)]).exp();
            sum += weight
                * (dot::<F>(dy, at_query(&pair, sizes), v, at_key(&pair, sizes), sizes)
                    - means[at_row(&pair, sizes)]);
        }
        dtable[ABSOLUTE_POS] = sum;
    }
}
