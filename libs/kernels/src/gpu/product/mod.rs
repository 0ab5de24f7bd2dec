//! The one kernel that multiplies matrices, for linear layers, dense convolutions and their gradients.
//! It adds up in 32 bits and in a fixed order.

mod result;
mod tiling;

use burn::tensor::DType;
use cubecl::prelude::*;

pub use self::result::Target;
use self::result::{write_result, write_row_sums};
pub use self::tiling::Shifts;
use self::tiling::{STEP, Tiling, Work, warp_column, warp_row};
use super::buffer::{Buffer, Grid, vector_len};
use super::cores::{
    BLOCK, Corner, Span, Sums, THREADS, accumulate, add_terms, await_batches, commit, lefts,
    own_column, read_left, zero_sums,
};
use super::factor::{Kind, Layout, View, fetch_tile};
use super::geometry::Geometry;
use super::phases::tap_count;

/// See [`View`]. Its rows are whole pieces, with zeros at their ends.
#[derive(Clone, Copy)]
pub struct Factor<'a> {
    pub values: &'a Buffer,
    pub kind: Kind,
    pub geometry: Geometry,
    pub rows: usize,
    pub columns: usize,
    /// Whether its rows are the terms of the sums.
    pub is_transposed: bool,
}

impl<'a> Factor<'a> {
    pub fn matrix(values: &'a Buffer, [rows, columns]: [usize; 2], is_transposed: bool) -> Self {
        Self {
            values,
            kind: Kind::Matrix,
            geometry: Geometry::default(),
            rows,
            columns,
            is_transposed,
        }
    }
}

/// A stack of products.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub left: Factor<'a>,
    pub right: Factor<'a>,
    /// Groups, rows, heads and columns.
    pub dims: [usize; 4],
    pub target: Target,
    pub shifts: Shifts,
    /// By column.
    pub bias: Option<&'a Buffer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Plan {
    left: Layout,
    right: Layout,
    target: Target,
    shifts: Shifts,
    tiling: Tiling,
    has_bias: bool,
    sums_rows: bool,
}

impl Plan {
    fn stage_len(self) -> usize {
        self.right_start(self.shifts.count)
    }

    fn right_start(self, shift: usize) -> usize {
        self.left.tile.len() + shift * self.right.tile.len()
    }

    /// The row of the left tile that goes with the first row of the result, for the right tile of this tap.
    fn left_row(self, tap: usize) -> usize {
        tap.abs_diff(self.left.tap) * self.shifts.step
    }
}

impl<'a> Product<'a> {
    pub fn new(left: Factor<'a>, right: Factor<'a>, dims: [usize; 4]) -> Self {
        Self { left, right, dims, target: Target::Matrix, shifts: Shifts::NONE, bias: None }
    }

    fn work(self) -> Work {
        let Self { left, right, dims: [groups, rows, heads, columns], shifts, .. } = self;
        Work {
            count: groups * heads,
            rows,
            columns,
            terms: if left.is_transposed { left.rows } else { left.columns / shifts.count },
            may_split: self.bias.is_none() && !matches!(self.target, Target::Phases(_)),
            are_transposed: [left.is_transposed, right.is_transposed],
            shifts,
        }
    }

    fn tiling(self) -> Option<(Tiling, usize)> {
        let like = self.left.values;
        Tiling::choose(self.work(), like.client().properties(), like.dtype().size())
    }

    /// In the device's shared memory, as one without shifts always does.
    pub fn fits(self) -> bool {
        self.tiling().is_some()
    }

    /// Its target has `len` values.
    pub fn compute(self, len: usize, dtype: DType) -> Buffer {
        self.compute_and_sum(len, dtype, false).0
    }

    /// If asked to, it also sums each row of a single left factor, which it has at hand anyway.
    pub fn compute_and_sum(
        self,
        len: usize,
        dtype: DType,
        sums_rows: bool,
    ) -> (Buffer, Option<Buffer>) {
        let Self { left, right, dims: [groups, rows, heads, columns], target, shifts, bias } = self;
        let (like, work, (tiling, parts)) =
            (left.values, self.work(), self.tiling().expect("it fits"));
        // A transposed convolution's last tap reads the leftmost pixel.
        let tap = if left.kind == Kind::Readers { shifts.count - 1 } else { 0 };
        let layout = |Factor { kind, geometry, .. }, tile| Layout {
            kind,
            geometry,
            tile,
            every: shifts.count,
            tap,
        };
        let [left_tile, right_tile] = tiling.tiles(work);
        let plan = Plan {
            left: layout(left, left_tile),
            right: layout(right, right_tile),
            target,
            shifts,
            tiling,
            has_bias: bias.is_some(),
            sums_rows,
        };
        let result = like.empty(parts * len, if parts == 1 { dtype } else { DType::F32 });
        let (unread, steps) = (like.fresh_f32(1), work.terms.div_ceil(STEP * parts));
        let row_sums = like.fresh_f32(if sums_rows { parts * rows } else { 1 });
        launch_on!(
            multiply,
            like,
            Grid::new([tiling.cubes(work) * parts, 1, 1], THREADS),
            vector_len(columns),
            left.values.arg(),
            right.values.arg(),
            bias.unwrap_or(&unread).arg(),
            result.arg(),
            row_sums.arg(),
            SizesLaunch::new(groups, rows, heads, columns, work.terms, steps, len),
            ExtentLaunch::new(left.rows, left.columns),
            ExtentLaunch::new(right.rows, right.columns),
            plan,
            result.element()
        );
        let whole = |own: Buffer, len| if parts == 1 { own } else { own.total(len) };
        (whole(result, len).cast(dtype), sums_rows.then(|| whole(row_sums, rows)))
    }
}

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    groups: usize,
    rows: usize,
    heads: usize,
    columns: usize,
    terms: usize,
    steps_per_part: usize,
    values_per_part: usize,
}

#[derive(CubeLaunch, CubeType)]
struct Extent {
    rows: usize,
    columns: usize,
}

/// Cubes go by part, tile of rows, group, head and tile of columns, so that those which run at the
/// same time read the same values.
#[cube(launch_unchecked, create_dummy_kernel)]
fn multiply<F: Float, G: Float, N: Size>(
    left: &[F],
    right: &[F],
    bias: &[f32],
    result: &mut [Vector<G, N>],
    row_sums: &mut [f32],
    sizes: Sizes,
    left_extent: Extent,
    right_extent: Extent,
    #[comptime] plan: Plan,
    #[define(G)] _result: ElemType,
    #[define(F)] _element: ElemType,
) {
    let tiling = comptime![plan.tiling];
    let across = sizes.columns.div_ceil(comptime![tiling.columns()]);
    let down = sizes.rows.div_ceil(comptime![tiling.rows()]);
    let matrix = CUBE_POS_X as usize / across;
    let band = matrix / sizes.heads / sizes.groups;
    let (group, head, heads) =
        (matrix / sizes.heads % sizes.groups, matrix % sizes.heads, sizes.heads);
    let first_row = band % down * comptime![tiling.rows()];
    let first_column = CUBE_POS_X as usize % across * comptime![tiling.columns()];
    let part = band / down;

    let left_view =
        View { group, head, heads, rows: left_extent.rows, columns: left_extent.columns };
    let right_view =
        View { group, head, heads, rows: right_extent.rows, columns: right_extent.columns };
    let terms = if comptime![matches!(plan.target, Target::Phases(_))] {
        tap_count(group, plan.left.geometry) * plan.left.geometry.channels
    } else {
        sizes.terms
    };
    let all_steps = terms.div_ceil(STEP);
    let first_step = all_steps.min(part * sizes.steps_per_part);
    let steps = (all_steps - first_step).min(sizes.steps_per_part);

    let mut sums = zero_sums(comptime![tiling.high * tiling.wide]);
    if comptime![plan.has_bias] {
        start_from_bias(&mut sums, bias, first_column, sizes.columns, tiling);
    }
    let mut by_row = zero_sums(comptime![tiling.high.div_ceil(2)]);
    let stage_len = comptime![plan.stage_len()];
    let mut shared = Shared::<[F]>::new_aligned_slice(tiling.stages * stage_len, 128usize);
    let ahead = comptime![tiling.stages - 1];
    for step in 0..steps + ahead {
        await_batches::<F>(comptime![ahead - 1]);
        if step < steps {
            let (term, start) = ((first_step + step) * STEP, step % tiling.stages * stage_len);
            fetch_tile::<F>(left, &left_view, first_row, term, &mut shared, start, plan.left);
            #[unroll]
            for tap in 0..plan.shifts.count {
                let start = start + comptime![plan.right_start(tap)];
                let layout = comptime![Layout { tap, ..plan.right }];
                fetch_tile::<F>(right, &right_view, first_column, term, &mut shared, start, layout);
            }
        }
        commit::<F>();
        if step >= ahead {
            multiply_tiles::<F>(
                &mut sums,
                &mut by_row,
                &shared,
                (step - ahead) % tiling.stages * stage_len,
                plan,
            );
        }
    }
    if comptime![plan.sums_rows] {
        if first_column + warp_column(tiling) == 0 {
            write_row_sums(&by_row, row_sums, part, first_row, sizes.rows, tiling);
        }
    }
    let view = View { group, head, heads, rows: sizes.rows, columns: sizes.columns };
    write_result::<G, N>(
        &sums,
        result,
        &view,
        first_row,
        first_column,
        part * sizes.values_per_part,
        plan.target,
        tiling,
    );
}

#[cube]
fn start_from_bias(
    sums: &mut Array<Sums>,
    bias: &[f32],
    first_column: usize,
    columns: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for eighth in 0..2 * tiling.wide {
        let mut values = Sums::empty();
        #[unroll]
        for index in 0..4usize {
            let column = first_column + warp_column(tiling) + eighth * 8 + own_column(index);
            values.insert(index, bias[column.min(columns - 1)]);
        }
        #[unroll]
        for block in 0..tiling.high {
            sums[block * 2 * tiling.wide + eighth] = values;
        }
    }
}

#[cube]
fn multiply_tiles<F: Float>(
    sums: &mut Array<Sums>,
    by_row: &mut Array<Sums>,
    shared: &[F],
    start: usize,
    #[comptime] plan: Plan,
) {
    let tiling = comptime![plan.tiling];
    let slabs = comptime![STEP / BLOCK];
    #[unroll]
    for index in 0..plan.shifts.count * slabs {
        let tap = comptime![index / slabs];
        let term = index % slabs * BLOCK;
        let mut left = lefts::<F>(tiling.high);
        #[unroll]
        for block in 0..tiling.high {
            let line = warp_row(tiling)
                + comptime![plan.left_row(tap) + block * tiling.warps_high * BLOCK];
            read_left::<F>(&mut left, block, shared, &Corner { start, line, term }, plan.left.tile);
            if comptime![plan.sums_rows] {
                add_terms::<F>(by_row, &left, block);
            }
        }
        let right = Corner {
            start: start + comptime![plan.right_start(tap)],
            line: warp_column(tiling),
            term,
        };
        let span = comptime![Span { first: 0, high: tiling.high, wide: tiling.wide }];
        accumulate::<F>(sums, &left, shared, &right, plan.right.tile, span);
    }
}
