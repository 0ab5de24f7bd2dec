//! Going along the rows of a table. Neighbouring threads share a row and hold it in registers, so that
//! it is read only once.

use cubecl::prelude::*;

use super::buffer::{Grid, THREADS, vector_len};
use super::columns::Wide;
use super::remainder::remainder;

/// The threads that can exchange values without shared memory.
const PLANE: usize = if cfg!(feature = "wgpu") { 8 } else { 32 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    pub vector: usize,
    /// In a row.
    pub vectors: usize,
    /// The threads of a row, a power of two.
    pub across: usize,
    /// The vectors that each of them holds.
    pub held: usize,
}

impl Rows {
    pub fn new(width: usize) -> Self {
        let vector = vector_len(width);
        let vectors = width / vector;
        let held = vectors.div_ceil(THREADS).max(if vectors > PLANE { 2 } else { 1 });
        Self { vector, vectors, across: vectors.div_ceil(held).next_power_of_two(), held }
    }

    pub fn per_cube(self) -> usize {
        THREADS / self.across
    }

    pub fn width(self) -> f32 {
        (self.vector * self.vectors) as f32
    }

    pub fn grid(self, rows: usize) -> Grid {
        Grid::new([rows.div_ceil(self.per_cube()), 1, 1], THREADS)
    }
}

/// This thread's row in the cube's band of this number.
#[cube]
pub fn row_in(band: usize, #[comptime] rows: Rows) -> usize {
    band * comptime![rows.per_cube()] + UNIT_POS as usize / rows.across
}

/// Of the vector that this thread holds at `index`. It may be beyond the row.
#[cube]
pub fn column_of(index: usize, #[comptime] rows: Rows) -> usize {
    index * rows.across + remainder(UNIT_POS as usize, rows.across)
}

/// This thread's share of a row, with `filler` outside the table.
#[cube]
pub fn read_row<F: Float, N: Size>(
    x: &[Vector<F, N>],
    row: usize,
    count: usize,
    filler: f32,
    #[comptime] rows: Rows,
) -> Array<Wide<N>> {
    let mut values = Array::<Wide<N>>::new(rows.held);
    #[unroll]
    for index in 0..rows.held {
        values[index] = Wide::<N>::new(filler);
        if row < count && column_of(index, rows) < rows.vectors {
            values[index] = Wide::<N>::cast_from(x[row * rows.vectors + column_of(index, rows)]);
        }
    }
    values
}

#[cube]
pub fn write_at<F: Float, N: Size>(
    y: &mut [Vector<F, N>],
    row: usize,
    count: usize,
    index: usize,
    value: Wide<N>,
    #[comptime] rows: Rows,
) {
    if row < count && column_of(index, rows) < rows.vectors {
        y[row * rows.vectors + column_of(index, rows)] = Vector::cast_from(value);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    Sum,
    Largest,
}

#[cube]
fn joined(a: f32, b: f32, #[comptime] fold: Fold) -> f32 {
    if comptime![fold == Fold::Sum] { a + b } else { a.max(b) }
}

/// Over so many neighbouring threads, for all of them.
#[cube]
pub fn fold_neighbours(own: f32, #[comptime] threads: usize, #[comptime] fold: Fold) -> f32 {
    // CUDA shuffles among the threads that happen to be active. The software device has no such barrier.
    if comptime![cfg!(feature = "cuda")] {
        sync_plane();
    }
    let mut result = own;
    #[unroll]
    for bit in 0..comptime![threads.ilog2()] {
        result = joined(result, plane_shuffle_xor(result, comptime![1u32 << bit]), fold);
    }
    result
}

/// Over all values of all threads of a row, in each of its places.
#[cube]
pub fn fold_row<N: Size>(own: Wide<N>, #[comptime] rows: Rows, #[comptime] fold: Fold) -> Wide<N> {
    let mut result = own.extract(0usize);
    #[unroll]
    for index in 1..rows.vector {
        result = joined(result, own.extract(index), fold);
    }
    result = fold_neighbours(result, comptime![rows.across.min(PLANE)], fold);
    if comptime![rows.across > PLANE] {
        let mut by_plane = Shared::<[f32]>::new_slice(comptime![THREADS / PLANE]);
        let planes = comptime![rows.across / PLANE];
        let first = UNIT_POS as usize / rows.across * planes;
        sync_cube();
        by_plane[UNIT_POS as usize / PLANE] = result;
        sync_cube();
        result = by_plane[first];
        #[unroll]
        for plane in 1..planes {
            result = joined(result, by_plane[first + plane], fold);
        }
    }
    Wide::<N>::new(result)
}
