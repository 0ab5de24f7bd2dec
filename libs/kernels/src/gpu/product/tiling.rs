//! How a product is divided among cubes. It is reckoned, not timed: so a run starts without tuning,
//! and adds up in the same order on every GPU.

use cubecl::ir::DeviceProperties;
use cubecl::prelude::*;

use crate::gpu::cores::{BLOCK, Cores, PANEL, THREADS, Tile, WARP};

/// The terms that are fetched at a time.
pub const STEP: usize = PANEL;
/// The multiprocessors of a large GPU. Each needs two cubes, so that one computes while one waits.
const PROCESSORS: usize = 132;
/// With more shared memory than this, a multiprocessor has no room for two cubes.
const STAGE_BYTES: usize = 64 << 10;

/// A cube's part of the result. Its warps stand in a grid, and each has a grid of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub warps_high: usize,
    pub high: usize,
    pub wide: usize,
    /// The steps whose tiles are in shared memory at once.
    pub stages: usize,
}

/// The taps along a row of a kernel read the same pixels, only shifted. So a convolution can fetch its
/// left tile once, a little longer, and multiply it with a right tile for each of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shifts {
    pub count: usize,
    /// In rows of the left factor.
    pub step: usize,
}

impl Shifts {
    pub const NONE: Self = Self { count: 1, step: 0 };

    pub fn reach(self) -> usize {
        (self.count - 1) * self.step
    }
}

/// The sizes of a stack of products.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub count: usize,
    pub rows: usize,
    pub columns: usize,
    pub terms: usize,
    /// Whether several cubes may each take a part of the terms.
    pub may_split: bool,
    /// Of the left and the right factor.
    pub are_transposed: [bool; 2],
    pub shifts: Shifts,
}

impl Tiling {
    pub fn warps_wide(self) -> usize {
        THREADS / WARP / self.warps_high
    }

    pub fn rows(self) -> usize {
        self.warps_high * self.high * BLOCK
    }

    pub fn columns(self) -> usize {
        self.warps_wide() * self.wide * BLOCK
    }

    /// Between the rows of the result in shared memory, so that they start in different banks.
    pub fn pitch(self) -> usize {
        self.columns() + 8
    }

    /// The values of the result that pass through shared memory at once: a row of blocks of each warp.
    pub fn staged(self) -> usize {
        self.warps_high * BLOCK * self.pitch()
    }

    pub fn cubes(self, work: Work) -> usize {
        work.count * work.rows.div_ceil(self.rows()) * work.columns.div_ceil(self.columns())
    }

    /// The left one, and each right one.
    pub fn tiles(self, work: Work) -> [Tile; 2] {
        let lines = [self.rows() + work.shifts.reach(), self.columns()];
        [0, 1].map(|side| Tile::new(lines[side], STEP, work.are_transposed[side]))
    }

    /// The quickest for values of so many bytes, and the parts that it splits the terms into. With shifts,
    /// none may fit.
    pub fn choose(work: Work, device: &DeviceProperties, bytes: usize) -> Option<(Self, usize)> {
        let most_blocks = if Cores::are_in(device) { 4 } else { 2 };
        let blocks =
            (1..=most_blocks).flat_map(|high| (1..=most_blocks).map(move |wide| (high, wide)));
        let all = blocks.flat_map(|(high, wide)| {
            [1, 2, 4].map(|warps_high| Self { warps_high, high, wide, stages: 0 })
        });
        let fitting = all
            .filter_map(|own| own.with_stages(work, device.hardware.max_shared_memory_size, bytes));
        let splits = |own: Self| {
            let most = if work.may_split { work.terms.div_ceil(4 * STEP) } else { 1 };
            [0, 2, 4].map(|waves| (own, (waves * PROCESSORS / own.cubes(work)).clamp(1, most)))
        };
        fitting.flat_map(splits).min_by_key(|&(own, parts)| own.clocks(work, parts))
    }

    fn with_stages(self, work: Work, shared_bytes: usize, bytes: usize) -> Option<Self> {
        let [left, right] = self.tiles(work).map(Tile::len);
        let room = shared_bytes.checked_sub(self.staged() * size_of::<f32>())?.min(STAGE_BYTES);
        let stages = (room / (left + work.shifts.count * right) / bytes).min(4);
        (stages >= 2).then_some(Self { stages, ..self })
    }

    /// Roughly, on an H100: a step multiplies, reads shared memory and fetches. Parts of a split sum
    /// are written in 32 bits and read again.
    fn clocks(self, work: Work, parts: usize) -> usize {
        let area = self.rows() * self.columns();
        let each = area / 40 + 16 * (self.high + self.wide) + self.columns();
        let step = work.shifts.count * each + self.rows() + 30;
        let end = area / if parts > 1 { 3 } else { 10 };
        let waves = (self.cubes(work) * parts).div_ceil(PROCESSORS).max(2);
        waves * (work.terms.div_ceil(STEP * parts) * step + end)
    }
}

/// Within the cube's tile.
#[cube]
pub fn warp_column(#[comptime] tiling: Tiling) -> usize {
    UNIT_POS as usize / WARP % comptime![tiling.warps_wide()] * comptime![tiling.wide * BLOCK]
}

/// The warps' rows of blocks take turns, so this is the first row of the first one.
#[cube]
pub fn warp_row(#[comptime] tiling: Tiling) -> usize {
    UNIT_POS as usize / WARP / comptime![tiling.warps_wide()] * BLOCK
}
