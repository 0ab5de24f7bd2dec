//! The factors of a product, and fetching their tiles. Those of a convolution are never stored as
//! matrices: each piece is fetched from where it lies in the map.

use cubecl::prelude::*;

use super::cores::{PANEL, PIECE, Tile, fetch, slot};
use super::geometry::{Geometry, Place, output_at, place, reader, source, tap_at};
use super::phases::{pixel_of, tap_of};

/// What a factor's rows and columns are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Matrix,
    /// An output pixel; a tap and a channel of the input.
    Patches,
    /// An input pixel of a phase; a tap of that phase and a channel of the output.
    Readers,
    /// Of a weight: a tap of a phase and a channel of the output; a channel of the input.
    Taps,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub kind: Kind,
    pub geometry: Geometry,
    pub tile: Tile,
    /// Of each so many taps, the terms have only the one at `tap`.
    pub every: usize,
    pub tap: usize,
}

impl Layout {
    pub fn matrix(tile: Tile) -> Self {
        Self { kind: Kind::Matrix, geometry: Geometry::default(), tile, every: 1, tap: 0 }
    }
}

/// One matrix of a stack of (group, row, head, column), or one phase of a convolution.
#[derive(CubeType)]
pub struct View {
    pub group: usize,
    pub head: usize,
    pub heads: usize,
    /// For [`Kind::Taps`], the channels of the output.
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

#[cube]
fn locate(view: &View, row: usize, column: usize, #[comptime] layout: Layout) -> Place {
    let geometry = comptime![layout.geometry];
    let channels = comptime![geometry.channels];
    if comptime![layout.kind == Kind::Matrix] {
        in_matrix(view, row, column)
    } else if comptime![layout.kind == Kind::Taps] {
        let tap = tap_of(view.group, row / channels, geometry);
        let at = place(&tap, geometry.depth.taps, geometry.rows.taps, geometry.columns.taps);
        Place {
            index: (row % channels * geometry.taps + at.index) * view.columns + column,
            is_inside: tap.sample == 0 && row % channels < view.rows && column < view.columns,
        }
    } else {
        let tap = if comptime![layout.kind == Kind::Patches] {
            tap_at(column / channels, geometry)
        } else {
            tap_of(view.group, column / channels, geometry)
        };
        let pixel = if comptime![layout.kind == Kind::Patches] {
            source(&output_at(row, geometry), &tap, geometry)
        } else {
            reader(&pixel_of(view.group, row, geometry), &tap, geometry)
        };
        Place {
            index: pixel.index * channels + column % channels,
            is_inside: pixel.is_inside && tap.sample == 0 && row < view.rows,
        }
    }
}

/// Starts fetching the tile at this line and term to `start`. Four threads share a row of a panel.
#[cube]
pub fn fetch_tile<F: Float>(
    values: &[F],
    view: &View,
    line: usize,
    term: usize,
    shared: &mut [F],
    start: usize,
    #[comptime] layout: Layout,
) {
    let tile = comptime![layout.tile];
    let is_read_again = comptime![matches!(layout.kind, Kind::Patches | Kind::Readers)];
    let panels = comptime![tile.columns / PANEL];
    #[unroll]
    for index in 0..comptime![tile.rows.div_ceil(PANEL) * panels] {
        let row = UNIT_POS as usize / 4 + comptime![index / panels * PANEL];
        let column = UNIT_POS as usize % 4 * PIECE + comptime![index % panels * PANEL];
        let from = if comptime![tile.is_transposed] {
            locate(view, among_all_taps(term + row, layout), line + column, layout)
        } else {
            locate(view, line + row, among_all_taps(term + column, layout), layout)
        };
        let is_whole = comptime![(index / panels + 1) * PANEL <= tile.rows];
        if is_whole || row < tile.rows {
            fetch::<F>(values, &from, shared, start + slot(row, column, tile), is_read_again);
        }
    }
}

#[cube]
fn among_all_taps(term: usize, #[comptime] layout: Layout) -> usize {
    if comptime![layout.every == 1] {
        term
    } else {
        let channels = comptime![layout.geometry.channels];
        (term / channels * layout.every + layout.tap) * channels + term % channels
    }
}
