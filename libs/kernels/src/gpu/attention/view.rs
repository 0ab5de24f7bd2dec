//! One group and head of a tensor of (group, token, head, feature), and fetching its tiles.

use cubecl::prelude::*;

use crate::gpu::cores::{PANEL, PIECE, Tile, fetch, slot};
use crate::gpu::geometry::Place;

#[derive(CubeType)]
pub struct View {
    pub group: usize,
    pub head: usize,
    pub heads: usize,
    pub rows: usize,
    pub columns: usize,
}

#[cube]
pub fn in_matrix(view: &View, row: usize, column: usize) -> Place {
    Place {
        index: ((view.group * view.rows + row) * view.heads + view.head) * view.columns + column,
        is_inside: row < view.rows && column < view.columns,
    }
}

/// Starts fetching the rows from `first` on to `start`. Four threads share a row of a panel.
#[cube]
pub fn fetch_tile<F: Float>(
    values: &[F],
    view: &View,
    first: usize,
    shared: &mut [F],
    start: usize,
    #[comptime] tile: Tile,
) {
    let panels = comptime![tile.columns / PANEL];
    #[unroll]
    for index in 0..comptime![tile.rows / PANEL * panels] {
        let row = UNIT_POS as usize / 4 + comptime![index / panels * PANEL];
        let column = UNIT_POS as usize % 4 * PIECE + comptime![index % panels * PANEL];
        fetch::<F>(
            values,
            &in_matrix(view, first + row, column),
            shared,
            start + slot(row, column, tile),
        );
    }
}
