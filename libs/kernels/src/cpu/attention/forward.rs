//! The forward pass, with a softmax that is rescaled whenever a larger score turns up.

use std::ops::Range;

use pulp::{Simd, bytemuck};
use rayon::prelude::*;

use super::matrix::{Effect, multiply, zeros};
use super::{BLOCK_KEYS, BLOCK_QUERIES, Head, Layer, PackedTable};
use crate::cpu::activation::exp_of_negative;
use crate::cpu::tile::{Row, pieces};
use crate::cpu::{Uninitialised, vectorised};

/// Of a panel's queries, over the keys so far.
struct Running<S: Simd, const VECTORS: usize> {
    largest: Row<S, VECTORS>,
    /// Of the weights, which are relative to the largest.
    total: Row<S, VECTORS>,
    /// Of the weighted values, by feature.
    sums: Vec<Row<S, VECTORS>>,
}

impl<S: Simd, const VECTORS: usize> Running<S, VECTORS> {
    /// Turns further scores into weights.
    #[inline(always)]
    fn weigh(&mut self, simd: S, scores: &mut [Row<S, VECTORS>]) {
        let (mut largest, mut total) = (self.largest, self.total);
        for row in &*scores {
            for v in 0..VECTORS {
                largest[v] = simd.max_f32s(largest[v], row[v]);
            }
        }
        for v in 0..VECTORS {
            let factor = exp_of_negative(simd, simd.sub_f32s(self.largest[v], largest[v]));
            total[v] = simd.mul_f32s(total[v], factor);
            for row in &mut self.sums {
                row[v] = simd.mul_f32s(row[v], factor);
            }
        }
        for v in 0..VECTORS {
            // Summed apart first, which keeps more digits where keys are many.
            let mut sum = simd.splat_f32s(0.0);
            for row in &mut *scores {
                row[v] = exp_of_negative(simd, simd.sub_f32s(row[v], largest[v]));
                sum = simd.add_f32s(sum, row[v]);
            }
            total[v] = simd.add_f32s(total[v], sum);
        }
        (self.largest, self.total) = (largest, total);
    }
}

impl Layer {
    /// The output, and the logarithm of each softmax's divisor by group, head and query.
    pub fn forward<S: Simd>(&self, simd: S, inputs: [&[f32]; 4]) -> [Vec<f32>; 2] {
        match const { S::REGISTER_COUNT < 32 } {
            true => self.forward_with::<S, 2>(simd, inputs),
            false => self.forward_with::<S, 4>(simd, inputs),
        }
    }

    fn forward_with<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        inputs: [&[f32]; 4],
    ) -> [Vec<f32>; 2] {
        let (y, table) =
            (Uninitialised::new(inputs[0].len()), self.pack_table::<S, VECTORS>(inputs[3]));
        let tasks = (0..self.groups(inputs[0]) * self.heads).flat_map(|index| {
            let head = Head { group: index / self.heads, index: index % self.heads };
            pieces(self.query_count, BLOCK_QUERIES).map(move |block| (head, block))
        });
        let of_task = |(head, block)| {
            let mut divisors = Vec::new();
            vectorised(
                simd,
                #[inline(always)]
                || divisors = self.forward_block(simd, inputs, &table, (head, block), &y),
            );
            divisors
        };
        let divisors: Vec<_> = Vec::from_iter(tasks).into_par_iter().map(of_task).collect();
        // SAFETY: the blocks cover every query of every head.
        [unsafe { y.finish() }, divisors.concat()]
    }

    #[inline(always)]
    fn forward_block<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        [queries, keys, values, _]: [&[f32]; 4],
        table: &PackedTable<S, VECTORS>,
        (head, block): (Head, Range<usize>),
        y: &Uninitialised,
    ) -> Vec<f32> {
        let panels = self.panels::<S, VECTORS>(head, block.clone(), queries, table);
        let [largest, total] =
            [[simd.splat_f32s(f32::MIN); VECTORS], [simd.splat_f32s(0.0); VECTORS]];
        let start = |_| Running { largest, total, sums: zeros::<S, VECTORS>(self.features) };
        let mut running: Vec<Running<S, VECTORS>> = panels.iter().map(start).collect();
        let (view, mut scores) =
            (self.tokens(head, self.key_count), zeros::<S, VECTORS>(BLOCK_KEYS));
        for places in pieces(self.key_count, BLOCK_KEYS) {
            for (panel, running) in panels.iter().zip(&mut running) {
                panel.score(simd, (keys, view), places.clone(), &mut scores);
                running.weigh(simd, &mut scores[..places.len()]);
                let values = (values, view.rows(places.clone()).transposed());
                multiply(simd, (&mut running.sums, Effect::Add), values, &scores);
            }
        }

        let mut divisors = Vec::with_capacity(block.len());
        for (panel, Running { largest, total, mut sums }) in panels.into_iter().zip(running) {
            for v in 0..VECTORS {
                let inverse = simd.div_f32s(simd.splat_f32s(1.0), total[v]);
                for row in &mut sums {
                    row[v] = simd.mul_f32s(row[v], inverse);
                }
            }
            let [largest, total]: [&[f32]; 2] =
                [bytemuck::cast_slice(&largest), bytemuck::cast_slice(&total)];
            divisors.extend((0..panel.places.len()).map(|lane| largest[lane] + total[lane].ln()));
            let view = self.tokens(head, self.query_count).rows(panel.places).transposed();
            // SAFETY: these queries of this head are this task's.
            unsafe { view.unpack::<S, VECTORS>(&sums, 1.0, y) };
        }
        divisors
    }
}
