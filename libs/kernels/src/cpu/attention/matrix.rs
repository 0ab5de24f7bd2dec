//! Products of a matrix that is read where it lies and one that is packed into vectors.

use std::ops::Range;

use pulp::Simd;
use pulp::bytemuck::{self, Zeroable};

use crate::cpu::tile::{Row, Tile, multiply_add};
use crate::cpu::{Uninitialised, vectorised};

/// The most rows in a tile.
const MAX_ROWS: usize = 8;

/// Where a matrix lies in a buffer.
#[derive(Clone, Copy)]
pub struct View {
    pub start: usize,
    pub size: [usize; 2],
    pub strides: [usize; 2],
}

impl View {
    pub fn transposed(self) -> Self {
        let ([rows, columns], [down, across]) = (self.size, self.strides);
        Self { size: [columns, rows], strides: [across, down], ..self }
    }

    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.size[0]);
        let start = self.start + rows.start * self.strides[0];
        Self { start, size: [rows.len(), self.size[1]], ..self }
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        self.transposed().rows(columns).transposed()
    }

    fn index(self, row: usize, column: usize) -> usize {
        self.start + row * self.strides[0] + column * self.strides[1]
    }

    fn last(self) -> usize {
        self.index(self.size[0] - 1, self.size[1] - 1)
    }

    /// The matrix times `factor`, with zeros after its last column.
    #[inline(always)]
    pub fn pack<S: Simd, const VECTORS: usize>(
        self,
        values: &[f32],
        factor: f32,
    ) -> Vec<Row<S, VECTORS>> {
        assert!(self.last() < values.len());
        let mut packed = vec![[S::f32s::zeroed(); VECTORS]; self.size[0]];
        for (row, vectors) in packed.iter_mut().enumerate() {
            let lanes: &mut [f32] = bytemuck::cast_slice_mut(vectors);
            for (column, lane) in lanes[..self.size[1]].iter_mut().enumerate() {
                // SAFETY: no index is above the last one.
                *lane = factor * unsafe { values.get_unchecked(self.index(row, column)) };
            }
        }
        packed
    }

    /// The reverse of [`Self::pack`].
    ///
    /// # Safety
    /// No other thread uses this part of `target`.
    #[inline(always)]
    pub unsafe fn unpack<S: Simd, const VECTORS: usize>(
        self,
        packed: &[Row<S, VECTORS>],
        factor: f32,
        target: &Uninitialised,
    ) {
        assert!(self.last() < target.len);
        for (row, vectors) in packed[..self.size[0]].iter().enumerate() {
            let lanes: &[f32] = bytemuck::cast_slice(vectors);
            for (column, lane) in lanes[..self.size[1]].iter().enumerate() {
                // SAFETY: no index is above the last one, and the caller has them to itself.
                unsafe { *target.start.add(self.index(row, column)) = factor * lane };
            }
        }
    }
}

/// A target of [`multiply`] for so many rows, with room for its last tile.
#[inline(always)]
pub fn zeros<S: Simd, const VECTORS: usize>(rows: usize) -> Vec<Row<S, VECTORS>> {
    vec![[S::f32s::zeroed(); VECTORS]; rows.next_multiple_of(MAX_ROWS)]
}

/// What a product does to its target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Replace,
    Add,
}

/// `left * right`. The rest of the last tile of `target` gets values that mean nothing.
pub fn multiply<S: Simd, const VECTORS: usize>(
    simd: S,
    (target, effect): (&mut [Row<S, VECTORS>], Effect),
    left: (&[f32], View),
    right: &[Row<S, VECTORS>],
) {
    vectorised(
        simd,
        #[inline(always)]
        || match const { 2 * MAX_ROWS * VECTORS <= S::REGISTER_COUNT } {
            true => by_tiles::<S, MAX_ROWS, VECTORS>(simd, target, effect, left, right),
            false => by_tiles::<S, { MAX_ROWS / 2 }, VECTORS>(simd, target, effect, left, right),
        },
    );
}

#[inline(always)]
fn by_tiles<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    target: &mut [Row<S, VECTORS>],
    effect: Effect,
    (values, left): (&[f32], View),
    right: &[Row<S, VECTORS>],
) {
    assert!(left.last() < values.len());
    let ([count, depth], tiles) = (left.size, target.as_chunks_mut::<ROWS>().0);
    for (index, sums) in tiles[..count.div_ceil(ROWS)].iter_mut().enumerate() {
        let mut tile: Tile<S, ROWS, VECTORS> = match effect {
            Effect::Replace => [[S::f32s::zeroed(); VECTORS]; ROWS],
            Effect::Add => *sums,
        };
        let mut rows = [values.as_ptr(); ROWS];
        for (row, start) in rows.iter_mut().enumerate() {
            *start = start.wrapping_add(left.index((index * ROWS + row).min(count - 1), 0));
        }
        // SAFETY: each is a row of `left`, which has `depth` columns and lies in `values`.
        unsafe { multiply_add(simd, &mut tile, rows, left.strides[1], &right[..depth]) };
        *sums = tile;
    }
}

/// These values, and zeros after them.
#[inline(always)]
pub fn row<S: Simd, const VECTORS: usize>(values: impl Iterator<Item = f32>) -> Row<S, VECTORS> {
    let mut row = [S::f32s::zeroed(); VECTORS];
    let lanes: &mut [f32] = bytemuck::cast_slice_mut(&mut row);
    lanes.iter_mut().zip(values).for_each(|(lane, value)| *lane = value);
    row
}
