//! Attention that never stores its scores: they are computed for a block of queries at a time,
//! and again in the backward pass. Inputs are queries, keys, values and the bias table.

use std::ops::Range;
use std::sync::Arc;

use pulp::Simd;
use rayon::prelude::*;

use super::lanes::for_vectors;
use super::{Uninitialised, softmax, total, vectorised};
use crate::ACROSS_REGIONS;

/// The most scores in a block of queries, which with their gradient stay in the L2 cache...
const BLOCK_SCORES: usize = 1 << 16;
/// ...unless that leaves fewer queries than repay a pass over the keys.
const MIN_BLOCK_QUERIES: usize = 32;
/// The groups are split into at most this many tasks per head, each with its own bias gradient.
const GROUP_SPLITS: usize = 16;

pub struct Layer {
    pub query_count: usize,
    pub key_count: usize,
    pub heads: usize,
    pub features: usize,
    pub has_table: bool,
    pub regions: Option<Arc<[u8]>>,
}

/// A strided view of values.
#[derive(Clone, Copy)]
struct Matrix {
    start: *mut f32,
    size: [usize; 2],
    strides: [usize; 2],
}

impl Matrix {
    fn dense(values: &mut [f32], columns: usize) -> Self {
        Self {
            start: values.as_mut_ptr(),
            size: [values.len() / columns, columns],
            strides: [columns, 1],
        }
    }

    fn transposed(self) -> Self {
        Self {
            size: [self.size[1], self.size[0]],
            strides: [self.strides[1], self.strides[0]],
            ..self
        }
    }
}

/// `target = factor * a * b`, plus what it held if `add`.
///
/// # Safety
/// `a` and `b` can be read, and `target` written and, if `add`, read. Nothing else uses `target`.
unsafe fn multiply(target: Matrix, add: bool, factor: f32, a: Matrix, b: Matrix) {
    assert!([a.size[0], b.size[1]] == target.size && a.size[1] == b.size[0]);
    let [t_strides, a_strides, b_strides] =
        [target, a, b].map(|matrix| matrix.strides.map(|s| s as isize));
    // SAFETY: the caller's promise, and the sizes agree.
    unsafe {
        #[rustfmt::skip]
        gemm::gemm(
            target.size[0], target.size[1], a.size[1],
            target.start, t_strides[1], t_strides[0], add,
            a.start, a_strides[1], a_strides[0],
            b.start, b_strides[1], b_strides[0],
            1.0, factor, false, false, false, gemm::Parallelism::None,
        );
    }
}

/// Some queries of one head of one group.
struct Block {
    group: usize,
    head: usize,
    queries: Range<usize>,
}

impl Layer {
    fn scale(&self) -> f32 {
        (self.features as f32).sqrt().recip()
    }

    fn groups(&self, [queries, keys, values, _]: [&[f32]; 4]) -> usize {
        let groups = queries.len() / (self.query_count * self.heads * self.features);
        assert_eq!(
            [keys.len(), values.len()],
            [groups * self.key_count * self.heads * self.features; 2]
        );
        groups
    }

    fn blocks(&self, group: usize, head: usize) -> impl Iterator<Item = Block> {
        let most = (BLOCK_SCORES / self.key_count).max(MIN_BLOCK_QUERIES);
        let len = self.query_count.div_ceil(self.query_count.div_ceil(most));
        let queries = move |start| start..self.query_count.min(start + len);
        (0..self.query_count).step_by(len).map(move |start| Block {
            group,
            head,
            queries: queries(start),
        })
    }

    /// The block's rows of a tensor that is shaped like the queries.
    fn query_rows(&self, tensor: *const f32, block: &Block) -> Matrix {
        self.rows(
            tensor,
            block,
            block.group * self.query_count + block.queries.start,
            block.queries.len(),
        )
    }

    /// The group's rows of a tensor that is shaped like the keys.
    fn key_rows(&self, tensor: *const f32, block: &Block) -> Matrix {
        self.rows(tensor, block, block.group * self.key_count, self.key_count)
    }

    fn rows(&self, tensor: *const f32, block: &Block, first: usize, count: usize) -> Matrix {
        let start =
            tensor.cast_mut().wrapping_add((first * self.heads + block.head) * self.features);
        Matrix { start, size: [count, self.features], strides: [self.heads * self.features, 1] }
    }

    /// Fills `weights` with the softmax of the block's scores, by query and key.
    fn attend<S: Simd>(
        &self,
        simd: S,
        [queries, keys, _, table]: [&[f32]; 4],
        block: &Block,
        weights: &mut Vec<f32>,
    ) -> Matrix {
        let len = self.key_count;
        weights.resize(block.queries.len() * len, 0.0);
        if self.has_table {
            let count = weights.len();
            weights.copy_from_slice(
                &table[(block.head * self.query_count + block.queries.start) * len..][..count],
            );
        }
        let (queries, keys) =
            (self.query_rows(queries.as_ptr(), block), self.key_rows(keys.as_ptr(), block));
        // SAFETY: the block lies in the inputs, whose sizes `groups` has checked.
        unsafe {
            multiply(
                Matrix::dense(weights, len),
                self.has_table,
                self.scale(),
                queries,
                keys.transposed(),
            )
        };
        let regions = self.regions.as_ref().map(|all| &all[block.group * len % all.len()..][..len]);
        let regions = regions.filter(|regions| regions.iter().any(|&region| region != regions[0]));
        vectorised(
            simd,
            #[inline(always)]
            || {
                for (query, row) in block.queries.clone().zip(weights.chunks_exact_mut(len)) {
                    if let Some(regions) = regions {
                        let own = regions[query];
                        for (score, &region) in row.iter_mut().zip(regions) {
                            *score += if region == own { 0.0 } else { ACROSS_REGIONS };
                        }
                    }
                    softmax::forward_row(simd, row);
                }
            },
        );
        Matrix::dense(weights, len)
    }

    pub fn forward<S: Simd>(&self, simd: S, inputs: [&[f32]; 4]) -> Vec<f32> {
        let y = Uninitialised::new(inputs[0].len());
        let heads = 0..self.groups(inputs) * self.heads;
        let blocks: Vec<_> =
            heads.flat_map(|index| self.blocks(index / self.heads, index % self.heads)).collect();
        blocks.par_iter().for_each_init(Vec::new, |weights, block| {
            let weights = self.attend(simd, inputs, block, weights);
            let values = self.key_rows(inputs[2].as_ptr(), block);
            // SAFETY: the block lies in the tensors, and its rows of the output are its own.
            unsafe { multiply(self.query_rows(y.at(0), block), false, 1.0, weights, values) };
        });
        // SAFETY: the blocks cover every query of every head.
        unsafe { y.finish() }
    }

    pub fn backward<S: Simd>(
        &self,
        simd: S,
        inputs: [&[f32]; 4],
        dy: &[f32],
    ) -> [Option<Vec<f32>>; 4] {
        assert_eq!(dy.len(), inputs[0].len());
        let gradients = [0, 1, 2].map(|input| Uninitialised::new(inputs[input].len()));
        let groups = self.groups(inputs);
        let splits = if self.has_table { groups.min(GROUP_SPLITS) } else { groups };
        let task = |head: usize, split: usize| {
            let mut dtable =
                vec![0.0; if self.has_table { self.query_count * self.key_count } else { 0 }];
            let mut scratch = [Vec::new(), Vec::new()];
            for block in (split..groups).step_by(splits).flat_map(|group| self.blocks(group, head))
            {
                self.backward_block(simd, inputs, dy, &block, &mut scratch, &gradients);
                if self.has_table {
                    let dtable =
                        &mut dtable[block.queries.start * self.key_count..][..scratch[1].len()];
                    vectorised(
                        simd,
                        #[inline(always)]
                        || {
                            for_vectors(
                                simd,
                                dtable.len(),
                                #[inline(always)]
                                |at| {
                                    at.add_product(
                                        dtable,
                                        at.load(&scratch[1]),
                                        simd.splat_f32s(1.0),
                                    );
                                },
                            );
                        },
                    );
                }
            }
            dtable
        };
        let of_head = |head| {
            total((0..splits).into_par_iter().map(|split| task(head, split)).collect::<Vec<_>>())
        };
        let dtable = (0..self.heads).into_par_iter().map(of_head).collect::<Vec<_>>().concat();
        // SAFETY: the blocks cover every query, and each group's first block wrote all of its keys.
        let [dqueries, dkeys, dvalues] =
            gradients.map(|gradient| Some(unsafe { gradient.finish() }));
        [dqueries, dkeys, dvalues, self.has_table.then_some(dtable)]
    }

    /// Leaves the gradient of the block's scores in the second scratch buffer. The blocks of one
    /// head of one group must come in order, on one thread.
    fn backward_block<S: Simd>(
        &self,
        simd: S,
        inputs: [&[f32]; 4],
        dy: &[f32],
        block: &Block,
        [weights, dscores]: &mut [Vec<f32>; 2],
        [dqueries, dkeys, dvalues]: &[Uninitialised; 3],
    ) {
        let (len, add) = (self.key_count, block.queries.start > 0);
        let [queries, dy, dqueries] =
            [inputs[0].as_ptr(), dy.as_ptr(), dqueries.at(0)].map(|t| self.query_rows(t, block));
        let [keys, values, dkeys, dvalues] =
            [inputs[1].as_ptr(), inputs[2].as_ptr(), dkeys.at(0), dvalues.at(0)]
                .map(|t| self.key_rows(t, block));
        let attention = self.attend(simd, inputs, block, weights);
        dscores.resize(block.queries.len() * len, 0.0);
        // SAFETY: the block lies in the tensors, and this head of this group is this thread's.
        unsafe {
            multiply(dvalues, add, 1.0, attention.transposed(), dy);
            multiply(Matrix::dense(dscores, len), false, 1.0, dy, values.transposed());
        }
        vectorised(
            simd,
            #[inline(always)]
            || {
                for (weights, gradient) in
                    weights.chunks_exact(len).zip(dscores.chunks_exact_mut(len))
                {
                    softmax::backward_row(simd, weights, gradient);
                }
            },
        );
        let dscores = Matrix::dense(dscores, len);
        // SAFETY: as above.
        unsafe {
            multiply(dqueries, false, self.scale(), dscores, keys);
            multiply(dkeys, add, self.scale(), dscores.transposed(), queries);
        }
    }
}
