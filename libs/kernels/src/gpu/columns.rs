//! Going down the columns of a table, such as the channels of a map, and adding them up.
//!
//! A thread keeps to one vector of columns. A cube's threads stand in a grid over the table and add up
//! their sums; the cubes of a column each take every so-manieth band of rows, which is a part.

use cubecl::prelude::*;

use super::buffer::{Buffer, Grid, THREADS, vector_len};

/// More cubes than this keep no GPU busier, and their sums have to be added up.
const ENOUGH_CUBES: usize = 1024;
/// A thread takes so many rows at least, if there are any.
const LEAST_ROWS: usize = 8;
/// A table of no more rows than this is added up in one launch.
const FEW_ROWS: usize = 1024;

pub type Wide<N> = Vector<f32, N>;

/// How a table is divided. Its rows form groups with sums of their own, and the last may be smaller.
#[derive(Clone, Copy, Debug)]
pub struct Columns {
    pub vector: usize,
    pub groups: usize,
    pub parts: usize,
    rows: usize,
    group_rows: usize,
    vectors: usize,
    across: usize,
    down: usize,
}

#[derive(CubeLaunch, CubeType)]
pub struct Table {
    pub rows: usize,
    pub group_rows: usize,
    /// In a row.
    pub vectors: usize,
    /// The threads of a cube that stand side by side.
    across: usize,
}

impl Columns {
    pub fn new(rows: usize, width: usize, group_rows: usize) -> Self {
        Self::with(rows, width, group_rows, 32, ENOUGH_CUBES)
    }

    /// In one part. Its cubes are narrow, so that there are enough of them.
    fn whole(rows: usize, width: usize, group_rows: usize) -> Self {
        let vectors = rows / group_rows * width / vector_len(width);
        Self::with(rows, width, group_rows, (vectors / 128).clamp(1, 32), 1)
    }

    fn with(rows: usize, width: usize, group_rows: usize, across: usize, cubes: usize) -> Self {
        let (vector, groups) = (vector_len(width), rows.div_ceil(group_rows));
        let vectors = width / vector;
        let down = 1 << (THREADS / across.min(vectors)).ilog2();
        let down = group_rows.div_ceil(LEAST_ROWS).next_power_of_two().min(down);
        let bands = vectors.div_ceil(THREADS / down);
        let parts = (cubes / bands / groups).min(group_rows / down / LEAST_ROWS).max(1);
        Self {
            vector,
            groups,
            parts,
            rows,
            group_rows,
            vectors,
            across: vectors.div_ceil(bands),
            down,
        }
    }

    /// With fewer parts, for a kernel that makes so many sums of each column.
    pub fn for_sums(self, count: usize) -> Self {
        Self { parts: self.parts.min(4 * ENOUGH_CUBES / count).max(1), ..self }
    }

    pub fn grid(self) -> Grid {
        self.grid_for(self.groups)
    }

    /// With another meaning for the third axis.
    pub fn grid_for(self, layers: usize) -> Grid {
        Grid::new([self.vectors.div_ceil(self.across), self.parts, layers], self.across * self.down)
    }

    pub fn arg(self) -> TableLaunch {
        TableLaunch::new(self.rows, self.group_rows, self.vectors, self.across)
    }

    /// Room for so many sums of each column, by group, part, sum and column.
    pub fn partial_sums(self, like: &Buffer, count: usize) -> Buffer {
        like.fresh_f32(self.groups * self.parts * count * self.vectors * self.vector)
    }

    /// By group, sum and column.
    pub fn finish(self, partial: Buffer) -> Buffer {
        match self.parts {
            1 => partial,
            parts => {
                partial.totals(self.groups, partial.len() / self.groups / parts, Terms::Values)
            }
        }
    }
}

/// What [`Buffer::totals`] adds up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Terms {
    Values,
    Squares,
}

impl Buffer {
    /// The sum of its rows of this width, in 32 bits.
    pub fn total(&self, width: usize) -> Self {
        self.totals(1, width, Terms::Values)
    }

    /// The same for each of so many equal groups of rows.
    pub fn totals(&self, groups: usize, width: usize, terms: Terms) -> Self {
        let rows = self.len() / width;
        let divide = if rows / groups <= FEW_ROWS { Columns::whole } else { Columns::new };
        let columns = divide(rows, width, rows / groups);
        let sums = columns.partial_sums(self, 1);
        launch_on!(
            add_rows,
            self,
            columns.grid(),
            columns.vector,
            self.arg(),
            sums.arg(),
            columns.arg(),
            terms
        );
        columns.finish(sums)
    }
}

/// Threads beyond the table repeat the work of its last column.
#[cube]
pub fn column(table: &Table) -> usize {
    (CUBE_POS_X as usize * table.across + UNIT_POS as usize % table.across).min(table.vectors - 1)
}

/// Within its group.
#[cube]
pub fn first_row(table: &Table) -> usize {
    (CUBE_POS_Y * CUBE_DIM + UNIT_POS) as usize / table.across
}

#[cube]
pub fn row_step(table: &Table) -> usize {
    (CUBE_COUNT_Y * CUBE_DIM) as usize / table.across
}

#[cube]
pub fn group() -> usize {
    CUBE_POS_Z as usize
}

#[cube]
pub fn rows_of_group(table: &Table) -> usize {
    (table.rows - group() * table.group_rows).min(table.group_rows)
}

/// Of this thread's vector in a row of its group.
#[cube]
pub fn index_at(table: &Table, row: usize) -> usize {
    (group() * table.group_rows + row) * table.vectors + column(table)
}

#[cube]
pub fn scratch<N: Size>() -> Shared<[Wide<N>]> {
    Shared::<[Wide<N>]>::new_slice(THREADS)
}

/// The sum over the threads that stand below one another, for those at the top.
#[cube]
pub fn sum_down<N: Size>(own: Wide<N>, scratch: &mut [Wide<N>], across: usize) -> Wide<N> {
    let thread = UNIT_POS as usize;
    let mut sum = own;
    let mut count = CUBE_DIM as usize;
    while count > across {
        count /= 2;
        if thread >= count && thread < 2 * count {
            scratch[thread] = sum;
        }
        sync_cube();
        if thread < count {
            sum += scratch[thread + count];
        }
    }
    sync_cube();
    sum
}

/// Writes the cube's sum to this row of `sums`.
#[cube]
pub fn store_row<N: Size>(
    own: Wide<N>,
    sums: &mut [Wide<N>],
    row: usize,
    scratch: &mut [Wide<N>],
    table: &Table,
) {
    let sum = sum_down::<N>(own, scratch, table.across);
    if (UNIT_POS as usize) < table.across {
        sums[row * table.vectors + column(table)] = sum;
    }
}

/// Counted through all groups.
#[cube]
pub fn part() -> usize {
    (CUBE_POS_Z * CUBE_COUNT_Y + CUBE_POS_Y) as usize
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn add_rows<F: Float, N: Size>(
    x: &[Vector<F, N>],
    sums: &mut [Vector<f32, N>],
    table: Table,
    #[comptime] terms: Terms,
    #[define(F)] _element: ElemType,
) {
    let mut sum = Wide::<N>::new(0f32);
    for row in range_stepped(first_row(&table), rows_of_group(&table), row_step(&table)) {
        let value = Wide::<N>::cast_from(x[index_at(&table, row)]);
        sum += if comptime![terms == Terms::Squares] { value * value } else { value };
    }
    store_row::<N>(sum, sums, part(), &mut scratch::<N>(), &table);
}
