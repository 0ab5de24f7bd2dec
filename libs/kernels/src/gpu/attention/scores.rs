//! What attention's kernels share. A cube holds some queries or keys in registers, a block for each
//! warp, and the tokens of the other side stream past them through shared memory.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::view::{View, fetch_tile, in_matrix};
use crate::ACROSS_REGIONS;
use crate::gpu::cores::{
    BLOCK, Corner, Factors, Span, Sums, THREADS, Tile, WARP, accumulate, as_left, await_fetches,
    lefts, own_column, own_row, read_left, zero_sums,
};
use crate::gpu::remainder::remainder;
use crate::gpu::softmax::FLOOR;

/// The tokens that a cube holds.
pub const HELD: usize = THREADS / WARP * BLOCK;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sizes {
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub features: usize,
    /// The features in whole pieces, as they are stored.
    pub width: usize,
    pub has_table: bool,
    /// The tokens after which their regions repeat.
    pub regions: usize,
}

impl Sizes {
    /// Of features.
    pub fn blocks(self) -> usize {
        self.width.div_ceil(BLOCK)
    }

    pub fn scale(self) -> f32 {
        (self.features as f32).sqrt().recip()
    }

    fn tile(self, tokens: usize) -> Tile {
        Tile::new(tokens, self.width)
    }
}

/// The tokens that pass at a time, if a value has so many bytes.
pub fn streamed_for(bytes: usize) -> usize {
    2 * HELD / bytes
}

#[cube]
pub fn streamed<F: Float>() -> comptime_type!(usize) {
    let bytes = F::size().comptime();
    comptime![streamed_for(bytes)]
}

/// A cube's group and head, and the first token that it holds.
#[derive(CubeType)]
pub struct Seat {
    pub group: usize,
    pub head: usize,
    pub first: usize,
}

/// Among cubes that hold so many tokens for each group and head.
#[cube]
pub fn seat(#[comptime] tokens: usize, #[comptime] sizes: Sizes) -> Seat {
    let (cube, cubes) = (CUBE_POS_X as usize, comptime![tokens.div_ceil(HELD)]);
    Seat {
        group: cube / cubes / sizes.heads,
        head: remainder(cube / cubes, sizes.heads),
        first: remainder(cube, cubes) * HELD,
    }
}

#[cube]
pub fn view(seat: &Seat, tokens: usize, #[comptime] sizes: Sizes) -> View {
    View {
        group: seat.group,
        head: seat.head,
        heads: sizes.heads.runtime(),
        rows: tokens,
        columns: sizes.width.runtime(),
    }
}

/// Of this thread's value at `index` in [`Sums`].
#[cube]
pub fn held_token(seat: &Seat, #[comptime] index: usize) -> usize {
    seat.first + UNIT_POS as usize / WARP * BLOCK + own_row(index)
}

/// The index of a query's log-sum. Those beyond the last share its place.
#[cube]
pub fn at_query(seat: &Seat, query: usize, #[comptime] sizes: Sizes) -> usize {
    (seat.group * sizes.heads + seat.head) * sizes.queries + query.min(sizes.queries - 1)
}

/// Room for two pairs of streamed tiles, so that one arrives while the other is used.
#[cube]
pub fn room<F: Float>(#[comptime] sizes: Sizes) -> Shared<[F]> {
    let streamed = streamed::<F>();
    Shared::<[F]>::new_aligned_slice(comptime![4 * sizes.tile(streamed).len()], 128usize)
}

/// The cube's tokens of one tensor, or of a pair. All of `shared` is overwritten on their way.
#[cube]
pub fn hold<F: Float>(
    first: &[F],
    second: &[F],
    seat: &Seat,
    tokens: usize,
    shared: &mut [F],
    #[comptime] count: usize,
    #[comptime] sizes: Sizes,
) -> Array<Factors> {
    let (tile, blocks) = (comptime![sizes.tile(HELD)], comptime![sizes.blocks()]);
    let len = comptime![tile.len()];
    let own = view(seat, tokens, sizes);
    fetch_tile::<F>(first, &own, seat.first, shared, 0, tile);
    if comptime![count == 2] {
        fetch_tile::<F>(second, &own, seat.first, shared, len, tile);
    }
    await_fetches::<F>();
    let mut held = lefts::<F>(count * blocks);
    #[unroll]
    for block in 0..count * blocks {
        let line = UNIT_POS as usize / WARP * BLOCK;
        let corner =
            Corner { start: block / blocks * len, line, term: comptime![block % blocks * BLOCK] };
        read_left::<F>(&mut held, block, &*shared, &corner, tile);
    }
    sync_cube();
    held
}

/// Where one of the pair of tiles of this stretch of tokens lies.
#[cube]
fn start_of<F: Float>(stretch: usize, #[comptime] which: usize, #[comptime] sizes: Sizes) -> usize {
    let streamed = streamed::<F>();
    (stretch % 2 * 2 + which) * comptime![sizes.tile(streamed).len()]
}

/// Starts fetching a stretch of tokens of two tensors.
#[cube]
pub fn stream<F: Float>(
    first: &[F],
    second: &[F],
    view: &View,
    stretch: usize,
    shared: &mut [F],
    #[comptime] sizes: Sizes,
) {
    let streamed = streamed::<F>();
    let (tile, line) = (comptime![sizes.tile(streamed)], stretch * streamed);
    fetch_tile::<F>(first, view, line, shared, start_of::<F>(stretch, 0usize, sizes), tile);
    fetch_tile::<F>(second, view, line, shared, start_of::<F>(stretch, 1usize, sizes), tile);
}

/// Waits for a stretch, and starts fetching the next.
#[cube]
pub fn advance<F: Float>(
    first: &[F],
    second: &[F],
    view: &View,
    stretch: usize,
    shared: &mut [F],
    #[comptime] sizes: Sizes,
) {
    await_fetches::<F>();
    if (stretch + 1) * streamed::<F>() < view.rows {
        stream::<F>(first, second, view, stretch + 1, shared, sizes);
    }
}

/// Of each held and each streamed token, of the first or the second tensors of their pairs.
#[cube]
pub fn dot_products<F: Float>(
    held: &Array<Factors>,
    shared: &[F],
    stretch: usize,
    #[comptime] which: usize,
    #[comptime] sizes: Sizes,
) -> Array<Sums> {
    let streamed = streamed::<F>();
    let mut sums = zero_sums(comptime![streamed / BLOCK]);
    #[unroll]
    for block in 0..comptime![sizes.blocks()] {
        let right =
            Corner { start: start_of::<F>(stretch, which, sizes), line: 0, term: block * BLOCK };
        let span = comptime![Span { left: which * sizes.blocks() + block, wide: streamed / BLOCK }];
        accumulate::<F>(&mut sums, held, shared, &right, comptime![sizes.tile(streamed)], span);
    }
    sums
}

/// Adds the streamed tokens of one tensor to each held token's features, with these weights.
#[cube]
pub fn add_weighted<F: Float>(
    features: &mut Array<Sums>,
    weights: &Array<Sums>,
    shared: &[F],
    stretch: usize,
    #[comptime] which: usize,
    #[comptime] sizes: Sizes,
) {
    let streamed = streamed::<F>();
    #[unroll]
    for block in 0..comptime![streamed / BLOCK] {
        let right =
            Corner { start: start_of::<F>(stretch, which, sizes), line: 0, term: block * BLOCK };
        let span = comptime![Span { left: 0, wide: sizes.blocks() }];
        let tile = comptime![sizes.tile(streamed).transposed()];
        accumulate::<F>(features, &as_left::<F>(weights, block), shared, &right, tile, span);
    }
}

/// Of this thread's value at `index` of the `eighth` [`Sums`] of a stretch.
#[cube]
pub fn streamed_token<F: Float>(
    stretch: usize,
    #[comptime] eighth: usize,
    #[comptime] index: usize,
) -> usize {
    stretch * streamed::<F>() + eighth * 8 + own_column(index)
}

/// From the dot product of a query and a key, as a power of two.
#[cube]
pub fn score(
    product: f32,
    table: &[f32],
    regions: &[f32],
    seat: &Seat,
    query: usize,
    key: usize,
    #[comptime] sizes: Sizes,
) -> f32 {
    let mut sum = product * comptime![sizes.scale() * LOG2_E];
    let (row, column) = (query.min(sizes.queries - 1), key.min(sizes.keys - 1));
    if comptime![sizes.has_table] {
        sum += table[(seat.head * sizes.queries + row) * sizes.keys + column] * LOG2_E;
    }
    if comptime![sizes.regions > 1] {
        let window = seat.group * sizes.keys % sizes.regions;
        let is_near = regions[window + row] == regions[window + column];
        sum += select(is_near, 0f32, comptime![ACROSS_REGIONS * LOG2_E]);
    }
    if comptime![!(sizes.queries | sizes.keys).is_multiple_of(HELD)] {
        sum = select(query < sizes.queries && key < sizes.keys, sum, FLOOR);
    }
    sum
}

/// Writes the held tokens' features, times a factor for each place of [`Sums`].
#[cube]
pub fn write_held<F: Float>(
    target: &mut [Vector<F, Const<2>>],
    features: &Array<Sums>,
    factors: Sums,
    seat: &Seat,
    tokens: usize,
    #[comptime] sizes: Sizes,
) {
    #[unroll]
    for index in 0..comptime![2 * sizes.width / 8] {
        let first = comptime![index % 2 * 2];
        let to = in_matrix(
            &view(seat, tokens, sizes),
            held_token(seat, first),
            index / 2 * 8 + own_column(first),
        );
        let values = features[index / 2] * factors;
        let mut both = Vector::<f32, Const<2>>::new(values.extract(first));
        both.insert(1usize, values.extract(comptime![first + 1]));
        if to.is_inside {
            target[to.index / 2] = Vector::cast_from(both);
        }
    }
}
