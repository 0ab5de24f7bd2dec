//! Vector loops over rows of any length.

use std::mem::MaybeUninit;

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
    /// That of the vector with this index, which the row fills.
    #[inline(always)]
    pub fn whole(simd: S, index: usize) -> Self {
        Self { simd, start: index * S::F32_LANES, whole: true }
    }

    /// That of the vector with this index in a row of `len` values. It may lie beyond the row.
    #[inline(always)]
    pub fn of(simd: S, index: usize, len: usize) -> Self {
        let start = index * S::F32_LANES;
        Self { simd, start: start.min(len), whole: start + S::F32_LANES <= len }
    }

    /// As [`Self::load`], without a check.
    ///
    /// # Safety
    /// `row` is to `len` values, and this place is one of such a row.
    #[inline(always)]
    pub unsafe fn read(self, row: *const f32, len: usize) -> S::f32s {
        // SAFETY: the caller's promise.
        unsafe {
            match self.whole {
                true => row.add(self.start).cast::<S::f32s>().read_unaligned(),
                false => self.load(std::slice::from_raw_parts(row, len)),
            }
        }
    }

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

    /// As [`Self::store`], into fresh memory.
    #[inline(always)]
    pub fn write(self, row: &mut [MaybeUninit<f32>], vector: S::f32s) {
        let len = if self.whole { S::F32_LANES } else { row.len() - self.start };
        row[self.start..][..len].write_copy_of_slice(&bytemuck::cast_slice(&[vector])[..len]);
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
pub fn for_vectors<S: Simd>(simd: S, len: usize, visit: impl FnMut(Place<S>)) {
    for_vectors_from(simd, 0, len, visit);
}

#[inline(always)]
pub fn for_vectors_from<S: Simd>(
    simd: S,
    first: usize,
    len: usize,
    mut visit: impl FnMut(Place<S>),
) {
    for index in first..len / S::F32_LANES {
        visit(Place::whole(simd, index));
    }
    if !len.is_multiple_of(S::F32_LANES) {
        visit(Place { simd, start: len - len % S::F32_LANES, whole: false });
    }
}

/// Runs `$body` with `$places` bound to each four neighbouring vectors of rows that are exactly
/// `$len` long, and then to each of the others alone.
macro_rules! for_stretches {
    ($simd:expr, $len:expr, |$places:ident| $body:expr) => {{
        let wide = $len / (4 * S::F32_LANES);
        for stretch in 0..wide {
            let at = |v: usize| $crate::cpu::lanes::Place::whole($simd, 4 * stretch + v);
            let $places = [at(0), at(1), at(2), at(3)];
            $body
        }
        $crate::cpu::lanes::for_vectors_from(
            $simd,
            4 * wide,
            $len,
            #[inline(always)]
            |at| {
                let $places = [at];
                $body
            },
        );
    }};
}
pub(super) use for_stretches;

/// A loop of at most 8 rounds, written out. The compiler leaves nested loops rolled by itself, and
/// then keeps their vectors in memory.
macro_rules! unrolled {
    (for $i:ident in 0..$len:tt $body:block) => {
        assert!($len <= 8);
        unrolled!($i, $len, $body, 0 1 2 3 4 5 6 7)
    };
    ($i:ident, $len:tt, $body:block, $($round:literal)*) => {
        $(let $i: usize = $round; if $i < $len $body)*
    };
}
pub(super) use unrolled;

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
