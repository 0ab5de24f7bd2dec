//! The backward pass. The gradients of keys and values have vectors over features, `WIDE` at a time.

use std::ops::Range;

use pulp::{Simd, bytemuck};
use rayon::prelude::*;

use super::matrix::{Effect, View, multiply, row, zeros};
use super::{BLOCK_KEYS, BLOCK_QUERIES, Head, Layer, PackedTable};
use crate::cpu::activation::exp_of_negative;
use crate::cpu::lanes::sum_of_products;
use crate::cpu::tile::{Row, pieces, shifted};
use crate::cpu::{Uninitialised, vectorised};

/// The groups are split into at most this many tasks per head, each with its own bias gradient.
const GROUP_SPLITS: usize = 16;
/// The queries of one head are split into at most this many, each with its own sums by key.
const QUERY_SPLITS: usize = 8;
/// A whole number of blocks, which repays the adding up of those sums.
const MIN_SPLIT_QUERIES: usize = 4 * BLOCK_QUERIES;

struct Backward<'a, S: Simd, const VECTORS: usize> {
    simd: S,
    layer: &'a Layer,
    inputs: [&'a [f32]; 4],
    outputs: [&'a [f32]; 2],
    dy: &'a [f32],
    table: &'a PackedTable<S, VECTORS>,
    /// Of queries, keys and values.
    gradients: [Uninitialised; 3],
}

/// What belongs to a panel of queries.
struct Flow<S: Simd, const VECTORS: usize, const WIDE: usize> {
    /// The logarithms of the softmax's divisors.
    divisors: Row<S, VECTORS>,
    /// The mean gradient of the weights, under those weights.
    means: Row<S, VECTORS>,
    /// By feature.
    dy: Vec<Row<S, VECTORS>>,
    /// By feature, before the scale.
    dqueries: Vec<Row<S, VECTORS>>,
    /// The scaled queries and `dy`, by stretch of features and query.
    by_query: Vec<[Vec<Row<S, WIDE>>; 2]>,
}

impl Layer {
    /// The gradients of the inputs, given what [`Self::forward`] returned.
    pub fn backward<S: Simd>(
        &self,
        simd: S,
        inputs: [&[f32]; 4],
        outputs: [&[f32]; 2],
        dy: &[f32],
    ) -> [Option<Vec<f32>>; 4] {
        match const { S::REGISTER_COUNT < 32 } {
            true => self.backward_with::<S, 2>(simd, inputs, outputs, dy),
            false => self.backward_with::<S, 4>(simd, inputs, outputs, dy),
        }
    }

    fn backward_with<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        inputs: [&[f32]; 4],
        outputs: [&[f32]; 2],
        dy: &[f32],
    ) -> [Option<Vec<f32>>; 4] {
        let (table, groups) = (&self.pack_table::<S, VECTORS>(inputs[3]), self.groups(inputs[0]));
        let gradients = [0, 1, 2].map(|input| Uninitialised::new(inputs[input].len()));
        let job = Backward { simd, layer: self, inputs, outputs, dy, table, gradients };
        let (dtable, views) =
            (Uninitialised::new(inputs[3].len()), self.table_views(VECTORS * S::F32_LANES));
        let splits = if self.has_table { groups.min(GROUP_SPLITS) } else { groups };
        (0..self.heads).into_par_iter().for_each(|index| {
            let views = &views[index * views.len() / self.heads..][..views.len() / self.heads];
            let of_split = |split| {
                let mut dtable = zeros::<S, VECTORS>(views.len() * self.key_count);
                for group in (split..groups).step_by(splits) {
                    match self.features <= S::F32_LANES {
                        true => job.head::<1>(Head { group, index }, &mut dtable),
                        false => job.head::<2>(Head { group, index }, &mut dtable),
                    }
                }
                dtable
            };
            let parts: Vec<_> = (0..splits).into_par_iter().map(of_split).collect();
            let add = |mut sums: Vec<_>, part: Vec<_>| {
                vectorised(
                    simd,
                    #[inline(always)]
                    || add_rows::<S, VECTORS>(simd, &mut sums, &part),
                );
                sums
            };
            let sums = parts.into_iter().reduce(add).expect("there is a group");
            for (view, sums) in views.iter().zip(sums.chunks(self.key_count)) {
                // SAFETY: this head's part of the table is this task's.
                unsafe { view.unpack::<S, VECTORS>(sums, 1.0, &dtable) };
            }
        });
        // SAFETY: every head of every group has written its queries, keys and values.
        let [dqueries, dkeys, dvalues] = job.gradients.map(|own| Some(unsafe { own.finish() }));
        // SAFETY: the views cover a table.
        [dqueries, dkeys, dvalues, self.has_table.then(|| unsafe { dtable.finish() })]
    }
}

#[inline(always)]
fn add_rows<S: Simd, const VECTORS: usize>(
    simd: S,
    sums: &mut [Row<S, VECTORS>],
    terms: &[Row<S, VECTORS>],
) {
    for (sum, &term) in sums.as_flattened_mut().iter_mut().zip(terms.as_flattened()) {
        *sum = simd.add_f32s(*sum, term);
    }
}

impl<S: Simd, const VECTORS: usize> Backward<'_, S, VECTORS> {
    /// Adds to `dtable`, which is by panel and key.
    fn head<const WIDE: usize>(&self, head: Head, dtable: &mut [Row<S, VECTORS>]) {
        let layer = self.layer;
        let stretches = pieces(layer.features, WIDE * S::F32_LANES);
        let of_queries = |queries: Range<usize>, dtable: &mut [Row<S, VECTORS>]| {
            let start = |_| [(); 2].map(|()| zeros::<S, WIDE>(layer.key_count));
            let mut by_key = Vec::from_iter(stretches.clone().map(start));
            vectorised(
                self.simd,
                #[inline(always)]
                || {
                    for block in pieces(queries.len(), BLOCK_QUERIES) {
                        let block = shifted(block, queries.start);
                        self.block::<WIDE>(head, block, &mut by_key, dtable);
                    }
                },
            );
            by_key
        };
        let mut parts = match layer.has_table {
            // Windows are small and many, and keep the threads busy as they are.
            true => vec![of_queries(0..layer.query_count, dtable)],
            false => {
                let len = layer.query_count.div_ceil(QUERY_SPLITS).next_multiple_of(BLOCK_QUERIES);
                let splits = Vec::from_iter(pieces(layer.query_count, len.max(MIN_SPLIT_QUERIES)));
                splits.into_par_iter().map(|own| of_queries(own, &mut [])).collect()
            }
        };
        let (by_key, later) = parts.split_first_mut().expect("there is a query");
        vectorised(
            self.simd,
            #[inline(always)]
            || {
                for part in later {
                    for (sums, terms) in by_key.iter_mut().flatten().zip(part.iter().flatten()) {
                        add_rows::<S, WIDE>(self.simd, sums, terms);
                    }
                }
                for (features, sums) in stretches.zip(&*by_key) {
                    let view = layer.tokens(head, layer.key_count).columns(features);
                    for (sums, gradient) in sums.iter().zip(&self.gradients[1..]) {
                        // SAFETY: this head of this group is this task's.
                        unsafe { view.unpack::<S, WIDE>(sums, 1.0, gradient) };
                    }
                }
            },
        );
    }

    /// `by_key` has the gradients of keys and values, by stretch of features and key.
    #[inline(always)]
    fn block<const WIDE: usize>(
        &self,
        head: Head,
        block: Range<usize>,
        by_key: &mut [[Vec<Row<S, WIDE>>; 2]],
        dtable: &mut [Row<S, VECTORS>],
    ) {
        let Self { simd, layer, inputs: [queries, keys, values, _], .. } = *self;
        let (width, view) = (VECTORS * S::F32_LANES, layer.tokens(head, layer.key_count));
        let (panels, mut flows) =
            (layer.panels::<S, VECTORS>(head, block, queries, self.table), Vec::new());
        for panel in &panels {
            flows.push(self.flow::<WIDE>(head, panel.places.clone()));
        }
        let [mut weights, mut dscores] = [(); 2].map(|()| zeros::<S, VECTORS>(BLOCK_KEYS));
        for places in pieces(layer.key_count, BLOCK_KEYS) {
            let (count, part) = (places.len(), view.rows(places.clone()));
            for (panel, flow) in panels.iter().zip(&mut flows) {
                panel.score(simd, (keys, view), places.clone(), &mut weights);
                multiply(simd, (&mut dscores, Effect::Replace), (values, part), &flow.dy);
                for v in 0..VECTORS {
                    let (divisor, mean) = (flow.divisors[v], flow.means[v]);
                    for (weight, dscore) in weights[..count].iter_mut().zip(&mut dscores) {
                        weight[v] = exp_of_negative(simd, simd.sub_f32s(weight[v], divisor));
                        dscore[v] = simd.mul_f32s(weight[v], simd.sub_f32s(dscore[v], mean));
                    }
                }
                if layer.has_table {
                    let start = panel.places.start / width * layer.key_count + places.start;
                    add_rows::<S, VECTORS>(simd, &mut dtable[start..], &dscores[..count]);
                }
                let dqueries = (&mut flow.dqueries[..], Effect::Add);
                multiply(simd, dqueries, (keys, part.transposed()), &dscores);
                let scores =
                    View { start: 0, size: [count, panel.places.len()], strides: [width, 1] };
                for (side, left) in [&dscores, &weights].into_iter().enumerate() {
                    let left = (bytemuck::cast_slice(left.as_flattened()), scores);
                    for (sums, right) in by_key.iter_mut().zip(&flow.by_query) {
                        let sums = &mut sums[side][places.start..];
                        multiply(simd, (sums, Effect::Add), left, &right[side]);
                    }
                }
            }
        }
        for (panel, flow) in panels.into_iter().zip(flows) {
            let view = layer.tokens(head, layer.query_count).rows(panel.places).transposed();
            // SAFETY: this head of this group is this task's.
            unsafe { view.unpack::<S, VECTORS>(&flow.dqueries, layer.scale(), &self.gradients[0]) };
        }
    }

    #[inline(always)]
    fn flow<const WIDE: usize>(&self, head: Head, places: Range<usize>) -> Flow<S, VECTORS, WIDE> {
        let Self { simd, layer, inputs: [queries, ..], outputs: [y, divisors], dy, .. } = *self;
        let view = layer.tokens(head, layer.query_count).rows(places.clone());
        let divisors = &divisors[(head.group * layer.heads + head.index) * layer.query_count..];
        let (mut means, mut by_query) = (Vec::with_capacity(places.len()), Vec::new());
        for query in 0..places.len() {
            let start = view.start + query * view.strides[0];
            let [y, dy] = [&y[start..][..layer.features], &dy[start..][..layer.features]];
            means.push(sum_of_products(
                simd,
                layer.features,
                #[inline(always)]
                |at| [at.load(y), at.load(dy)],
            ));
        }
        for features in pieces(layer.features, WIDE * S::F32_LANES) {
            let view = view.columns(features);
            by_query.push([
                view.pack::<S, WIDE>(queries, layer.scale()),
                view.pack::<S, WIDE>(dy, 1.0),
            ]);
        }
        Flow {
            divisors: row::<S, VECTORS>(divisors[places].iter().copied()),
            means: row::<S, VECTORS>(means.into_iter()),
            dy: view.transposed().pack::<S, VECTORS>(dy, 1.0),
            dqueries: zeros::<S, VECTORS>(layer.features),
            by_query,
        }
    }
}
