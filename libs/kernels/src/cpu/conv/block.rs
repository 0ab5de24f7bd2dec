//! A block of rows times packed panels of columns: the inner loops of a convolution and of its
//! weights' gradient. Rows are read and written where they lie.

use std::ops::Range;

use pulp::Simd;
use pulp::bytemuck::Zeroable;

use crate::cpu::ahead::Ahead;
use crate::cpu::tile::{Row, Tile, copy_short, even_pieces, multiply_add_fetching};
use crate::cpu::vectorised;

/// Rows that tiles of any shape fill.
const WHOLE_TILES: usize = 24;
pub const BLOCK_ROWS: usize = 4 * WHOLE_TILES;
/// Fewer channels than this are not worth fetching ahead: neighbouring pixels then lie so close that
/// the processor foresees them by itself.
pub const FAR_CHANNELS: usize = 64;
/// The most terms of a pass over the blocks, and the most columns of a task. Panels of this size
/// stay in the L2 cache, beside this block and the next.
pub const PASS_TERMS: usize = 320;
const TASK_COLUMNS: usize = 256;
const TASKS_PER_THREAD: usize = 3;

/// How a product is cut into tasks. Each value is summed in the same order however it is cut.
pub struct Cutting {
    pub most_rows: usize,
    pub panel_width: usize,
    /// Rows to a column in the rectangle that repeats the least reading and packing.
    pub aspect: usize,
    /// The products that run side by side, with this one.
    pub peers: usize,
}

/// Enough to keep all threads busy, if the product is large enough.
pub fn rectangles(
    [rows, columns]: [usize; 2],
    &Cutting { most_rows, panel_width, aspect, peers }: &Cutting,
) -> impl Iterator<Item = [Range<usize>; 2]> + use<> {
    let (mut down, mut across) = (rows.div_ceil(most_rows), columns.div_ceil(TASK_COLUMNS));
    while down * across * peers < TASKS_PER_THREAD * rayon::current_num_threads() {
        let (height, width) = (rows.div_ceil(down), columns.div_ceil(across));
        let is_high = height > BLOCK_ROWS;
        if width > panel_width && (aspect * width > height || !is_high) {
            across += 1;
        } else if is_high {
            down += 1;
        } else {
            break;
        }
    }
    even_pieces(rows, rows.div_ceil(down), WHOLE_TILES).flat_map(move |rows| {
        even_pieces(columns, columns.div_ceil(across), panel_width)
            .map(move |columns| [rows.clone(), columns])
    })
}

#[derive(Default)]
pub struct Block {
    /// A row's terms come in runs of `run_len`. By run and row, with the rows padded to whole tiles.
    pub sources: Vec<*const f32>,
    pub run_len: usize,
    /// The first column of each row of the result.
    pub targets: Vec<*mut f32>,
}

/// The right side of a product.
pub struct Panels<'a, V> {
    /// By panel and term.
    pub values: &'a [V],
    pub columns: usize,
    /// What each panel's sums start from. Without it, they are added to the targets.
    pub starts: Option<&'a [V]>,
}

impl Block {
    /// Fetches `ahead` meanwhile. Not inlined, so that the innermost loop has the registers to itself.
    ///
    /// # Safety
    /// Each source can be read at `STEP` times every index below `run_len`. Each target is to
    /// `panels.columns` values that no other thread uses, and that are written if there are no starts.
    #[inline(never)]
    pub unsafe fn multiply<S: Simd, const ROWS: usize, const VECTORS: usize, const STEP: usize>(
        &self,
        simd: S,
        panels: &Panels<Row<S, VECTORS>>,
        ahead: &Ahead,
    ) {
        let (width, tiles) = (VECTORS * S::F32_LANES, self.targets.len().div_ceil(ROWS));
        let (sources, count) = (self.sources.as_chunks::<ROWS>().0, panels.columns.div_ceil(width));
        let (runs, mut shares) = (sources.len() / tiles, ahead.shares(tiles * count));
        vectorised(
            simd,
            #[inline(always)]
            || {
                for (index, targets) in self.targets.chunks(ROWS).enumerate() {
                    for panel in 0..count {
                        let columns = panel * width..panels.columns.min((panel + 1) * width);
                        let mut lines = shares.next().unwrap_or_default().iter();
                        // SAFETY: the caller's promises.
                        unsafe {
                            let mut tile = match panels.starts {
                                Some(starts) => [starts[panel]; ROWS],
                                None => load::<S, ROWS, VECTORS>(targets, &columns),
                            };
                            for run in 0..runs {
                                let first = (panel * runs + run) * self.run_len;
                                let terms = &panels.values[first..][..self.run_len];
                                let rows = sources[run * tiles + index];
                                multiply_add_fetching(
                                    simd, &mut tile, rows, STEP, terms, &mut lines,
                                );
                            }
                            store::<S, ROWS, VECTORS>(tile, targets, &columns);
                        }
                    }
                }
            },
        );
    }
}

/// A whole tile goes straight to the registers, and a part of one through the stack.
///
/// # Safety
/// These columns of each target can be read.
#[inline(always)]
unsafe fn load<S: Simd, const ROWS: usize, const VECTORS: usize>(
    targets: &[*mut f32],
    columns: &Range<usize>,
) -> Tile<S, ROWS, VECTORS> {
    let mut tile = [[S::f32s::zeroed(); VECTORS]; ROWS];
    // SAFETY: the caller's promise.
    unsafe {
        if targets.len() == ROWS && columns.len() == VECTORS * S::F32_LANES {
            for r in 0..ROWS {
                tile[r] = targets[r].add(columns.start).cast::<Row<S, VECTORS>>().read_unaligned();
            }
            return tile;
        }
        let mut part = tile;
        for (row, target) in part.iter_mut().zip(targets) {
            let (from, to) = (target.add(columns.start), row.as_mut_ptr().cast());
            copy_short::<S>(from, to, columns.len(), VECTORS);
        }
        part
    }
}

/// # Safety
/// These columns of each target can be written.
#[inline(always)]
unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
    tile: Tile<S, ROWS, VECTORS>,
    targets: &[*mut f32],
    columns: &Range<usize>,
) {
    // SAFETY: the caller's promise.
    unsafe {
        if targets.len() == ROWS && columns.len() == VECTORS * S::F32_LANES {
            for r in 0..ROWS {
                targets[r].add(columns.start).cast::<Row<S, VECTORS>>().write_unaligned(tile[r]);
            }
            return;
        }
        // A copy, since a tile that something points to cannot stay in registers.
        let mut part = [[S::f32s::zeroed(); VECTORS]; ROWS];
        part.copy_from_slice(&{ tile });
        for (row, target) in part.iter().zip(targets) {
            copy_short::<S>(row.as_ptr().cast(), target.add(columns.start), columns.len(), VECTORS);
        }
    }
}
