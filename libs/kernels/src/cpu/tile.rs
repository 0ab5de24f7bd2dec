//! The block of sums that stays in vector registers while a product runs.

use std::ops::Range;

use pulp::Simd;

use super::ahead::fetch;

/// A row of a tile, or of a packed matrix.
pub type Row<S, const VECTORS: usize> = [<S as Simd>::f32s; VECTORS];
pub type Tile<S, const ROWS: usize, const VECTORS: usize> = [Row<S, VECTORS>; ROWS];

/// Runs `$body` with the constants of the largest tile that the registers hold and `$channels` fill.
macro_rules! with_tile {
    ($simd:ty, $channels:expr, |$rows:ident, $vectors:ident| $body:expr) => {{
        macro_rules! sized {
            ($r:literal, $v:literal) => {{
                const $rows: usize = $r;
                const $vectors: usize = $v;
                $body
            }};
        }
        match $channels.div_ceil(<$simd>::F32_LANES) {
            1 => sized!(8, 1),
            _ if <$simd>::REGISTER_COUNT < 32 => sized!(6, 2),
            vectors if vectors % 4 == 0 => sized!(6, 4),
            vectors if vectors % 3 == 0 => sized!(8, 3),
            _ => sized!(8, 2),
        }
    }};
}
pub(super) use with_tile;

/// `0..len` in pieces of `piece_len`.
pub fn pieces(len: usize, piece_len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..len).step_by(piece_len).map(move |start| start..len.min(start + piece_len))
}

/// `0..len` in pieces of nearly equal length: at most `most`, rounded up to a multiple of `unit`.
pub fn even_pieces(
    len: usize,
    most: usize,
    unit: usize,
) -> impl Iterator<Item = Range<usize>> + Clone {
    pieces(len, len.div_ceil(len.div_ceil(most)).next_multiple_of(unit))
}

pub fn shifted(range: Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

/// Adds the product of a matrix that is read value by value and one that is read by vectors:
/// `tile[r] += rows[r][k * step] * columns[k]`, for each `k`.
///
/// # Safety
/// Each of `rows` can be read at `k * step` for every index `k` of `columns`.
#[inline(always)]
pub unsafe fn multiply_add<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    tile: &mut Tile<S, ROWS, VECTORS>,
    rows: [*const f32; ROWS],
    step: usize,
    columns: &[[S::f32s; VECTORS]],
) {
    for (k, vectors) in columns.iter().enumerate() {
        for r in 0..ROWS {
            // SAFETY: the caller's promise.
            let value = simd.splat_f32s(unsafe { *rows[r].add(k * step) });
            for v in 0..VECTORS {
                tile[r][v] = simd.mul_add_e_f32s(value, vectors[v], tile[r][v]);
            }
        }
    }
}

/// As [`multiply_add`], and fetches one of `lines` for every two terms. Faster than that, the
/// fetches would queue up and stall the arithmetic.
///
/// # Safety
/// As for [`multiply_add`].
#[inline(always)]
pub unsafe fn multiply_add_fetching<S: Simd, const ROWS: usize, const VECTORS: usize>(
    simd: S,
    tile: &mut Tile<S, ROWS, VECTORS>,
    rows: [*const f32; ROWS],
    step: usize,
    columns: &[Row<S, VECTORS>],
    lines: &mut std::slice::Iter<*const f32>,
) {
    let ((pairs, last), from) =
        (columns.as_chunks::<2>(), |k: usize| rows.map(|row| row.wrapping_add(k * step)));
    // SAFETY: the caller's promise.
    unsafe {
        for (index, pair) in pairs.iter().enumerate() {
            if let Some(&line) = lines.next() {
                fetch(line);
            }
            multiply_add(simd, tile, from(2 * index), step, pair);
        }
        multiply_add(simd, tile, from(2 * pairs.len()), step, last);
    }
}

/// Copies a few vectors' worth of values, where a call to `memcpy` would cost more than the copy.
///
/// # Safety
/// `len` values can be read at `from` and written at `to`, and the two do not overlap.
#[inline(always)]
pub unsafe fn copy_short<S: Simd>(from: *const f32, to: *mut f32, len: usize, most_vectors: usize) {
    let whole = len / S::F32_LANES;
    // SAFETY: both loops stay below `len`.
    unsafe {
        for v in 0..most_vectors {
            if v < whole {
                let vector = from.cast::<S::f32s>().add(v).read_unaligned();
                to.cast::<S::f32s>().add(v).write_unaligned(vector);
            }
        }
        for i in whole.min(most_vectors) * S::F32_LANES..len {
            *to.add(i) = *from.add(i);
        }
    }
}
