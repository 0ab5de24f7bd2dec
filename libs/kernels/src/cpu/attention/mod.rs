//! Attention that never stores its scores: they are computed for a few keys and a *panel* of
//! queries at a time, and again in the backward pass. Vectors run over the queries, so the softmax
//! adds whole vectors, and keys and values are read where they lie.
//!
//! Inputs are queries, keys, values and the bias table.

mod backward;
mod forward;
mod matrix;

use std::ops::Range;
use std::sync::Arc;

use pulp::Simd;
use rayon::prelude::*;

use self::matrix::{Effect, View, multiply};
use super::tile::{Row, pieces};
use crate::ACROSS_REGIONS;

/// The keys whose scores with one panel stay in the L1 cache. A whole number of tiles.
const BLOCK_KEYS: usize = 64;
/// The queries that share one pass over the keys. A whole number of panels.
const BLOCK_QUERIES: usize = 384;

pub struct Layer {
    pub query_count: usize,
    pub key_count: usize,
    pub heads: usize,
    pub features: usize,
    pub has_table: bool,
    pub regions: Option<Arc<[u8]>>,
}

/// One head of one group.
#[derive(Clone, Copy)]
struct Head {
    group: usize,
    index: usize,
}

/// What the scores of some queries with any key are made from.
struct Panel<'a, S: Simd, const VECTORS: usize> {
    places: Range<usize>,
    /// By feature, times the scale.
    queries: Vec<Row<S, VECTORS>>,
    /// By key.
    table: Option<&'a [Row<S, VECTORS>]>,
    /// Those of the queries and of each key, unless all are the same.
    regions: Option<(Row<S, VECTORS>, &'a [u8])>,
}

/// By head, panel and key; empty without a table.
type PackedTable<S, const VECTORS: usize> = [Vec<Row<S, VECTORS>>];

impl Layer {
    fn scale(&self) -> f32 {
        (self.features as f32).sqrt().recip()
    }

    fn groups(&self, queries: &[f32]) -> usize {
        queries.len() / (self.query_count * self.heads * self.features)
    }

    /// By token and feature, in a tensor that has `count` tokens in a group.
    fn tokens(&self, head: Head, count: usize) -> View {
        View {
            start: (head.group * count * self.heads + head.index) * self.features,
            size: [count, self.features],
            strides: [self.heads * self.features, 1],
        }
    }

    /// Each panel's part of the table, by head and panel.
    fn table_views(&self, width: usize) -> Vec<View> {
        let (queries, keys) = (self.query_count, self.key_count);
        let of_head = |head| {
            let all =
                View { start: head * queries * keys, size: [keys, queries], strides: [1, keys] };
            pieces(queries, width).map(move |places| all.columns(places))
        };
        (0..if self.has_table { self.heads } else { 0 }).flat_map(of_head).collect()
    }

    fn pack_table<S: Simd, const VECTORS: usize>(
        &self,
        table: &[f32],
    ) -> Vec<Vec<Row<S, VECTORS>>> {
        let views = self.table_views(VECTORS * S::F32_LANES);
        views.into_par_iter().map(|view| view.pack::<S, VECTORS>(table, 1.0)).collect()
    }

    fn panels<'a, S: Simd, const VECTORS: usize>(
        &'a self,
        head: Head,
        block: Range<usize>,
        queries: &[f32],
        table: &'a PackedTable<S, VECTORS>,
    ) -> Vec<Panel<'a, S, VECTORS>> {
        let (width, count) = (VECTORS * S::F32_LANES, self.query_count);
        let regions = (self.regions.as_ref())
            .map(|all| &all[head.group * count % all.len()..][..count])
            .filter(|regions| regions.iter().any(|&region| region != regions[0]));
        let panel = |start: usize| {
            let places = start..block.end.min(start + width);
            let view = self.tokens(head, count).rows(places.clone()).transposed();
            Panel {
                queries: view.pack::<S, VECTORS>(queries, self.scale()),
                table: (table.get(head.index * count.div_ceil(width) + start / width))
                    .map(Vec::as_slice),
                regions: regions.map(|all| {
                    (
                        matrix::row::<S, VECTORS>(
                            all[places.clone()].iter().map(|&own| own.into()),
                        ),
                        all,
                    )
                }),
                places,
            }
        };
        block.clone().step_by(width).map(panel).collect()
    }
}

impl<S: Simd, const VECTORS: usize> Panel<'_, S, VECTORS> {
    /// Fills the start of `scores` with those of some of a head's keys.
    #[inline(always)]
    fn score(
        &self,
        simd: S,
        (keys, view): (&[f32], View),
        places: Range<usize>,
        scores: &mut [Row<S, VECTORS>],
    ) {
        let effect = self.table.map_or(Effect::Replace, |table| {
            scores[..places.len()].copy_from_slice(&table[places.clone()]);
            Effect::Add
        });
        multiply(simd, (scores, effect), (keys, view.rows(places.clone())), &self.queries);
        let Some((own, regions)) = self.regions else { return };
        for (row, &region) in scores.iter_mut().zip(&regions[places]) {
            for v in 0..VECTORS {
                let is_same = simd.equal_f32s(own[v], simd.splat_f32s(region.into()));
                let lowered = simd.add_f32s(row[v], simd.splat_f32s(ACROSS_REGIONS));
                row[v] = simd.select_f32s(is_same, row[v], lowered);
            }
        }
    }
}
