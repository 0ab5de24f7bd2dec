//! Writing a cube's part of a product.

use cubecl::prelude::*;

use super::tiling::{Tiling, warp_column, warp_row};
use crate::gpu::cores::{BLOCK, Sums, THREADS, own_column, own_row};
use crate::gpu::factor::{View, in_matrix};
use crate::gpu::geometry::{Geometry, Place, place};
use crate::gpu::phases::pixel_of;

/// Where the rows and columns of a product belong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// As (group, row, head, column).
    Matrix,
    /// The groups are phases of a convolution's input.
    Phases(Geometry),
    /// Of each `computed` rows, the first `kept` are a row of a map.
    Lines { computed: usize, kept: usize },
    /// A weight. The product's rows are a column of the kernel and an output; its columns are a line of
    /// the kernel and an input.
    Weight { outputs: usize, width: usize, inputs: usize },
}

#[cube]
fn in_result(view: &View, row: usize, column: usize, #[comptime] target: Target) -> Place {
    let is_inside = row < view.rows && column < view.columns;
    match target {
        Target::Matrix => in_matrix(view, row, column),
        Target::Phases(geometry) => {
            let at = pixel_of(view.group, row, geometry);
            let pixel =
                place(&at, geometry.depth.input, geometry.rows.input, geometry.columns.input);
            Place {
                index: pixel.index * view.columns + column,
                is_inside: is_inside && pixel.is_inside,
            }
        }
        Target::Lines { computed, kept } => Place {
            index: (row / computed * kept + row % computed) * view.columns + column,
            is_inside: is_inside && row % computed < kept,
        },
        Target::Weight { outputs, width, inputs } => {
            let tap = column / inputs * width + row / outputs;
            Place {
                index: row % outputs * width * view.columns + tap * inputs + column % inputs,
                is_inside,
            }
        }
    }
}

/// Through shared memory, so that neighbouring threads write whole vectors side by side.
#[cube]
pub fn write_result<G: Float, N: Size>(
    sums: &Array<Sums>,
    result: &mut [Vector<G, N>],
    view: &View,
    first_row: usize,
    first_column: usize,
    start: usize,
    #[comptime] target: Target,
    #[comptime] tiling: Tiling,
) {
    let (pitch, rows) = (comptime![tiling.pitch()], comptime![tiling.warps_high * BLOCK]);
    let len = N::value().comptime();
    let across = comptime![tiling.columns() / len];
    let mut staged = Shared::<[G]>::new_aligned_slice(comptime![tiling.staged()], 128usize);
    #[unroll]
    for block in 0..tiling.high {
        sync_cube();
        #[unroll]
        for eighth in 0..2 * tiling.wide {
            let values = sums[block * 2 * tiling.wide + eighth];
            #[unroll]
            for index in 0..4usize {
                let column = warp_column(tiling) + eighth * 8 + own_column(index);
                staged[(warp_row(tiling) + own_row(index)) * pitch + column] =
                    G::cast_from(values.extract(index));
            }
        }
        sync_cube();
        for turn in 0..comptime![rows * across / THREADS] {
            let own = turn * THREADS + UNIT_POS as usize;
            let (row, column) = (own / across, own % across * len);
            let to = in_result(view, first_row + block * rows + row, first_column + column, target);
            let mut values = Vector::<G, N>::empty();
            #[unroll]
            for index in 0..len {
                values.insert(index, staged[row * pitch + column + index]);
            }
            if to.is_inside {
                result[(start + to.index) / len] = values;
            }
        }
    }
}

/// By part and row.
#[cube]
pub fn write_row_sums(
    by_row: &Array<Sums>,
    row_sums: &mut [f32],
    part: usize,
    first_row: usize,
    rows: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for half in 0..2 * tiling.high {
        let index = comptime![half % 2 * 2];
        let row = first_row
            + comptime![half / 2 * tiling.warps_high * BLOCK]
            + warp_row(tiling)
            + own_row(index);
        if row < rows {
            row_sums[part * rows + row] = by_row[half / 2].extract(index);
        }
    }
}
