//! Multiplying tiles that lie in shared memory, on tensor cores.
//!
//! A warp of 32 threads multiplies blocks of 16 lines by 16 terms, where a line is a row of the left
//! factor or a column of the right one. Threads hold values as PTX's `mma.m16n8k16` lays down: the
//! four threads of a quad share two rows, 8 apart, and each has two neighbours of every 8 columns.
//! A device without such cores keeps that layout and multiplies one value at a time.

use cubecl::ir::{DeviceProperties, ElemType, FloatKind};
use cubecl::prelude::*;

use super::geometry::Place;

/// In a cube that uses tiles.
pub const THREADS: usize = 128;
pub const WARP: usize = 32;
/// The side of a block.
pub const BLOCK: usize = 16;
/// The values that are fetched at once. A matrix's rows must be whole pieces.
pub const PIECE: usize = 8;
/// A tile is stored in panels of so many columns.
pub const PANEL: usize = 32;
/// Added to a float's bits, it makes the cut to TF32 a rounding.
const HALF_OF_TF32: u32 = 0x1000;
const LARGEST: f32 = f32::MAX;
/// The shapes and types of PTX's two instructions.
const IN_BF16: &str = "m16n8k16.row.col.f32.bf16.bf16";
const IN_TF32: &str = "m16n8k8.row.col.f32.tf32.tf32";

/// A thread's share of 16 rows and 8 columns: two values of its upper row, then two of its lower one.
pub type Sums = Vector<f32, Const<4>>;
/// A thread's share of a block in bf16, or of half a block in 32 bits.
pub type Factors = Vector<u32, Const<4>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cores {
    Bf16,
    Tf32,
    None,
}

impl Cores {
    /// Ampere has brought bf16, TF32 and copies in the background.
    fn of(device: &DeviceProperties, bytes: usize) -> Self {
        let mut kinds = device.features.matmul.mma.iter().map(|own| own.a_type);
        match (kinds.any(|own| own == ElemType::Float(FloatKind::BF16)), bytes) {
            (false, _) => Self::None,
            (true, 2) => Self::Bf16,
            (true, _) => Self::Tf32,
        }
    }

    /// For one block.
    fn factors(self) -> usize {
        if self == Self::Bf16 { 1 } else { 2 }
    }
}

/// A part of a matrix, in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// Both are whole panels.
    pub rows: usize,
    pub columns: usize,
    /// Whether its rows are terms, not lines.
    pub is_transposed: bool,
}

impl Tile {
    pub fn new(lines: usize, terms: usize) -> Self {
        let [rows, columns] = [lines, terms].map(|side| side.next_multiple_of(PANEL));
        Self { rows, columns, is_transposed: false }
    }

    /// The same memory, read the other way.
    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    pub fn len(self) -> usize {
        self.rows * self.columns
    }
}

/// The first value of some blocks.
#[derive(CubeType)]
pub struct Corner {
    /// Of their tile, in shared memory.
    pub start: usize,
    pub line: usize,
    pub term: usize,
}

#[cube]
fn cores<F: Float>() -> comptime_type!(Cores) {
    let device = comptime::device_properties().comptime();
    let bytes = F::size().comptime();
    comptime![Cores::of(&device, bytes)]
}

#[cube]
pub fn is_on<F: Float>(#[comptime] kind: Cores) -> comptime_type!(bool) {
    let cores = cores::<F>();
    comptime![cores == kind]
}

/// A row's pieces are permuted, so that the same piece of eight rows lies in different banks.
#[cube]
pub fn slot(row: usize, column: usize, #[comptime] tile: Tile) -> usize {
    (column / PANEL * tile.rows + row) * PANEL + ((column % PANEL) ^ (row / 2 % 4 * PIECE))
}

#[cube]
fn slot_of(corner: &Corner, line: usize, term: usize, #[comptime] tile: Tile) -> usize {
    if comptime![tile.is_transposed] {
        corner.start + slot(corner.term + term, corner.line + line, tile)
    } else {
        corner.start + slot(corner.line + line, corner.term + term, tile)
    }
}

/// Within a block, of this thread's value at `index` in [`Sums`].
#[cube]
pub fn own_row(#[comptime] index: usize) -> usize {
    UNIT_POS as usize % WARP / 4 + comptime![index / 2 * 8]
}

/// Within 8 columns.
#[cube]
pub fn own_column(#[comptime] index: usize) -> usize {
    UNIT_POS as usize % 4 * 2 + comptime![index % 2]
}

/// In bytes, as PTX takes it.
#[cube]
fn address<F: Float>(shared: &[F], index: usize) -> u32 {
    let first: u32;
    gpu_asm!(
        "{{ .reg .u64 wide; cvta.to.shared.u64 wide, {generic}; cvt.u32.u64 {first}, wide; }}",
        first = out(_) first, generic = in(_) shared.as_ptr(), options(pure, nomem),
    );
    first + (index * F::size()) as u32
}

/// Starts copying a piece, or zeros if it is outside.
#[cube]
pub fn fetch<F: Float>(source: &[F], from: &Place, shared: &mut [F], to: usize) {
    if is_on::<F>(Cores::None) {
        #[unroll]
        for index in 0..PIECE {
            let value = source[select(from.is_inside, from.index, 0) + index];
            shared[to + index] = select(from.is_inside, value, F::new(0f32));
        }
    } else {
        let bytes = F::size().comptime();
        #[unroll]
        for half in 0..bytes / 2 {
            let to = address::<F>(&*shared, to + half * 4);
            let len = select(from.is_inside, 16u32, 0u32);
            let from = source[from.index + half * 4..].as_ptr();
            gpu_asm!(
                "cp.async.cg.shared.global [{to}], [{from}], 16, {len};",
                to = in(_) to, from = mem_in(_) from, len = in(_) len,
                options(explicit_mem, writes_address_space shared),
            );
        }
    }
}

/// Waits for the fetches of the whole cube.
#[cube]
pub fn await_fetches<F: Float>() {
    if !is_on::<F>(Cores::None) {
        gpu_asm!("cp.async.wait_all;", options(explicit_mem, writes_address_space shared));
    }
    sync_cube();
}

/// Four squares of 8 by 8. This thread names a row of the one that starts at `line` and `term`.
#[cube]
fn squares<F: Float>(
    shared: &[F],
    corner: &Corner,
    line: usize,
    term: usize,
    #[comptime] tile: Tile,
) -> Factors {
    let row = UNIT_POS as usize % 8;
    let first = if comptime![tile.is_transposed] {
        slot_of(corner, line, term + row, tile)
    } else {
        slot_of(corner, line + row, term, tile)
    };
    let way = comptime![if tile.is_transposed { ".trans" } else { "" }];
    let found: Factors;
    gpu_asm!(
        "ldmatrix.sync.aligned.m8n8.x4{way}.shared.b16 {found}, [{first}];",
        found = out(_) found, first = in(_) address::<F>(shared, first),
        options(explicit_mem, reads_address_space shared),
    );
    found
}

#[cube]
fn word<F: Float>(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    if is_on::<F>(Cores::Tf32) {
        // The sum would carry a NaN's bits into its sign, and leave a zero.
        bits + select(value.abs() <= LARGEST, HALF_OF_TF32, 0u32)
    } else {
        bits
    }
}

/// Room for so many blocks of a left factor.
#[cube]
pub fn lefts<F: Float>(#[comptime] blocks: usize) -> Array<Factors> {
    let cores = cores::<F>();
    Array::<Factors>::new(comptime![blocks * cores.factors()])
}

/// In 32 bits a block is two halves of 8 terms. The order of terms is free, so a thread's two
/// neighbours stand in for the terms that TF32's instruction gives it.
#[cube]
fn half_block<F: Float>(values: Sums) -> Factors {
    let mut words = Factors::empty();
    #[unroll]
    for index in 0..4usize {
        words.insert(index, word::<F>(values.extract(comptime![index % 2 * 2 + index / 2])));
    }
    words
}

/// Reads a block into place `block` of `lefts`.
#[cube]
pub fn read_left<F: Float>(
    lefts: &mut Array<Factors>,
    #[comptime] block: usize,
    shared: &[F],
    corner: &Corner,
    #[comptime] tile: Tile,
) {
    if is_on::<F>(Cores::Bf16) {
        let square = UNIT_POS as usize % WARP / 8;
        lefts[block] = squares::<F>(shared, corner, square % 2 * 8, square / 2 * 8, tile);
    } else {
        #[unroll]
        for half in 0..2usize {
            let mut values = Sums::empty();
            #[unroll]
            for index in 0..4usize {
                let at = slot_of(corner, own_row(index), half * 8 + own_column(index), tile);
                values.insert(index, f32::cast_from(shared[at]));
            }
            lefts[2 * block + half] = half_block::<F>(values);
        }
    }
}

#[cube]
fn pair(values: Sums, #[comptime] first: usize) -> u32 {
    let both: u32;
    gpu_asm!(
        "cvt.rn.bf16x2.f32 {both}, {high}, {low};",
        both = out(_) both, high = in(_) values.extract(comptime![first + 1]),
        low = in(_) values.extract(first), options(pure, nomem),
    );
    both
}

/// Takes a block of one product as the left factor of the next.
#[cube]
pub fn as_left<F: Float>(sums: &Array<Sums>, #[comptime] block: usize) -> Array<Factors> {
    let mut left = lefts::<F>(1usize);
    if is_on::<F>(Cores::Bf16) {
        let mut words = Factors::empty();
        #[unroll]
        for index in 0..4usize {
            words.insert(index, pair(sums[2 * block + index / 2], comptime![index % 2 * 2]));
        }
        left[0] = words;
    } else {
        left[0] = half_block::<F>(sums[2 * block]);
        left[1] = half_block::<F>(sums[2 * block + 1]);
    }
    left
}

/// For so many blocks.
#[cube]
pub fn zero_sums(#[comptime] blocks: usize) -> Array<Sums> {
    let mut sums = Array::<Sums>::new(2 * blocks);
    #[unroll]
    for index in 0..2 * blocks {
        sums[index] = Sums::new(0f32);
    }
    sums
}

/// Which blocks [`accumulate`] multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// The place of the left block.
    pub left: usize,
    /// The right blocks, which follow one another along the lines.
    pub wide: usize,
}

/// Assembly is handed the address of a mutable variable, so these must be plain values.
#[cube]
fn multiply_add(sums: Sums, left: Factors, first: u32, second: u32, #[comptime] of: &str) -> Sums {
    let result: Sums;
    gpu_asm!(
        "mma.sync.aligned.{of}.f32 {result}, {left}, {{{first}, {second}}}, {sums};",
        result = out(_) result, left = in(_) left, first = in(_) first, second = in(_) second,
        sums = in(_) sums, options(nomem),
    );
    result
}

/// Adds the product of the left block and each right one to `sums`, which go by 8 columns.
#[cube]
pub fn accumulate<F: Float>(
    sums: &mut Array<Sums>,
    lefts: &Array<Factors>,
    shared: &[F],
    right: &Corner,
    #[comptime] tile: Tile,
    #[comptime] span: Span,
) {
    if is_on::<F>(Cores::Bf16) {
        let square = UNIT_POS as usize % WARP / 8;
        #[unroll]
        for block in 0..span.wide {
            let found =
                squares::<F>(shared, right, block * BLOCK + square / 2 * 8, square % 2 * 8, tile);
            #[unroll]
            for half in 0..2usize {
                let (first, second) =
                    (found.extract(comptime![2 * half]), found.extract(comptime![2 * half + 1]));
                sums[2 * block + half] =
                    multiply_add(sums[2 * block + half], lefts[span.left], first, second, IN_BF16);
            }
        }
    } else if is_on::<F>(Cores::Tf32) {
        #[unroll]
        for index in 0..4 * span.wide {
            let eighth = comptime![index % (2 * span.wide)];
            let half = comptime![index / (2 * span.wide)];
            let line = eighth * 8 + own_row(0usize);
            let first = shared[slot_of(right, line, half * 8 + own_column(0usize), tile)];
            let second = shared[slot_of(right, line, half * 8 + own_column(1usize), tile)];
            sums[eighth] = multiply_add(
                sums[eighth],
                lefts[2 * span.left + half],
                word::<F>(f32::cast_from(first)),
                word::<F>(f32::cast_from(second)),
                IN_TF32,
            );
        }
    } else {
        accumulate_by_value::<F>(sums, lefts, shared, right, tile, span);
    }
}

/// Each term in turn comes from the thread of the quad that has it.
#[cube]
fn accumulate_by_value<F: Float>(
    sums: &mut Array<Sums>,
    lefts: &Array<Factors>,
    shared: &[F],
    right: &Corner,
    #[comptime] tile: Tile,
    #[comptime] span: Span,
) {
    for turn in 0..BLOCK {
        let (holder, term) = (turn % 8 / 2, turn ^ own_column(0usize));
        let own = select(turn < 8, lefts[2 * span.left], lefts[2 * span.left + 1]);
        let mut left = Sums::empty();
        #[unroll]
        for row in 0..2usize {
            let bits = select(turn % 2 == 0, own.extract(row), own.extract(comptime![row + 2]));
            let value = plane_shuffle_xor(f32::reinterpret(bits), holder as u32);
            left.insert(comptime![2 * row], value);
            left.insert(comptime![2 * row + 1], value);
        }
        #[unroll]
        for eighth in 0..2 * span.wide {
            let mut other = Sums::empty();
            #[unroll]
            for column in 0..2usize {
                let at = slot_of(right, eighth * 8 + own_column(column), term, tile);
                other.insert(column, f32::cast_from(shared[at]));
                other.insert(comptime![column + 2], other.extract(column));
            }
            sums[eighth] += left * other;
        }
    }
}

/// Two to this power, in one instruction where there are tensor cores to keep up with.
#[cube]
pub fn power_of_two<F: Float>(exponent: f32) -> f32 {
    if is_on::<F>(Cores::None) {
        (exponent * std::f32::consts::LN_2).exp()
    } else {
        let power: f32;
        gpu_asm!(
            "ex2.approx.ftz.f32 {power}, {exponent};",
            power = out(_) power, exponent = in(_) exponent, options(pure, nomem),
        );
        power
    }
}
