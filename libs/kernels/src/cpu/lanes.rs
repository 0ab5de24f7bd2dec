//! Vector loops over rows of any length.

use pulp::{Simd, bytemuck};

/// Where a vector lies in a row. The last one may be partial: it reads zeros beyond the end, and
/// writes nothing there.
#[derive(Clone, Copy)]
pub struct Place<S> {
    simd: S,
    start: usize,
    whole: bool,
}

impl<S: Simd> Place<S> {
    #[inline(always)]
    pub fn load(self, row: &[f32]) -> S::f32s {
        match self.whole {
            true => bytemuck::pod_read_unaligned(bytemuck::cast_slice(
                &row[self.start..][..S::F32_LANES],
            )),
            false => self.simd.partial_load_f32s(&row[self.start..]),
        }
    }

    #[inline(always)]
    pub fn store(self, row: &mut [f32], vector: S::f32s) {
        match self.whole {
            true => {
                row[self.start..][..S::F32_LANES].copy_from_slice(bytemuck::cast_slice(&[vector]))
            }
            false => self.simd.partial_store_f32s(&mut row[self.start..], vector),
        }
    }

    /// `row += a * b`.
    #[inline(always)]
    pub fn add_product(self, row: &mut [f32], a: S::f32s, b: S::f32s) {
        self.store(row, self.simd.mul_add_e_f32s(a, b, self.load(row)));
    }

    /// Zeros in the lanes beyond the end of a row of this length.
    #[inline(always)]
    pub fn clip(self, len: usize, vector: S::f32s) -> S::f32s {
        match self.whole {
            true => vector,
            false => {
                self.simd.partial_load_f32s(&bytemuck::cast_slice(&[vector])[..len - self.start])
            }
        }
    }
}

/// Visits each vector of rows that are exactly `len` long.
#[inline(always)]
pub fn for_vectors<S: Simd>(simd: S, len: usize, mut visit: impl FnMut(Place<S>)) {
    for index in 0..len / S::F32_LANES {
        visit(Place { simd, start: index * S::F32_LANES, whole: true });
    }
    if !len.is_multiple_of(S::F32_LANES) {
        visit(Place { simd, start: len - len % S::F32_LANES, whole: false });
    }
}

/// The sum of the products of the pairs that `factors` gives for each vector.
#[inline(always)]
pub fn sum_of_products<S: Simd>(
    simd: S,
    len: usize,
    mut factors: impl FnMut(Place<S>) -> [S::f32s; 2],
) -> f32 {
    let mut sums = simd.splat_f32s(0.0);
    for_vectors(
        simd,
        len,
        #[inline(always)]
        |at| {
            let [a, b] = factors(at);
            sums = simd.mul_add_e_f32s(a, b, sums);
        },
    );
    simd.reduce_sum_f32s(sums)
}

#[inline(always)]
pub fn sum<S: Simd>(simd: S, row: &[f32]) -> f32 {
    sum_of_products(
        simd,
        row.len(),
        #[inline(always)]
        |at| [at.load(row), simd.splat_f32s(1.0)],
    )
}

/// The whole rows of this length that a task takes: enough to repay scheduling it.
pub fn task_len(row_len: usize) -> usize {
    (1usize << 15).next_multiple_of(row_len)
}
