//! Averaging, scaling, joining and moving the channels of maps.

use burn::tensor::{DType, Tensor as Burn};
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable, keep_failure, vector_len};
use super::columns::{
    Columns, Table, Terms, Wide, column, first_row, group, index_at, part, row_step, rows_of_group,
    scratch, store_row,
};
use super::cores::PIECE;
use crate::Map;

pub fn channel_means(x: Map) -> Map {
    let [samples, depth, rows, columns, channels] = x.dims();
    let pixels = depth * rows * columns;
    let sums = differentiable(
        &x.device(),
        [x.into_dispatch()],
        [samples, 1, 1, 1, channels],
        move |[x]| {
            let (table, dtype) = (Columns::new(samples * pixels, channels, pixels), x.dtype());
            (x.totals(samples, channels, Terms::Values), move |dy: Buffer| {
                let dx = dy.empty(dy.len() * pixels, dtype);
                launch_on!(
                    repeat_rows,
                    dx,
                    table.grid(),
                    table.vector,
                    dy.arg(),
                    dx.arg(),
                    table.arg()
                );
                [dx]
            })
        },
    );
    sums / pixels as f32
}

pub fn scale_channels(x: Map, factors: Map) -> Map {
    let (dims @ [.., channels], groups) = (x.dims(), factors.dims()[0]);
    let inputs = [x.clone().into_dispatch(), factors.cast(DType::F32).into_dispatch()];
    differentiable(&x.device(), inputs, dims, move |[x, factors]| {
        let (rows, y) = (x.len() / channels, x.fresh(x.len()));
        let table = Columns::new(rows, channels, rows / groups);
        launch_on!(
            scale_forward,
            x,
            table.grid(),
            table.vector,
            x.arg(),
            factors.arg(),
            y.arg(),
            table.arg()
        );
        (y, move |dy: Buffer| {
            let (dx, sums) = (x.fresh(x.len()), table.partial_sums(&x, 1));
            launch_on!(
                scale_backward,
                x,
                table.grid(),
                table.vector,
                x.arg(),
                factors.arg(),
                dy.arg(),
                dx.arg(),
                sums.arg(),
                table.arg()
            );
            [dx, table.finish(sums)]
        })
    })
}

pub fn beside(maps: [Map; 2]) -> Map {
    let (mut dims, widths) = (maps[0].dims(), maps.each_ref().map(|map| map.dims()[4]));
    dims[4] = widths[0] + widths[1];
    let places = [(0, 0), (1, widths[0])].map(|(map, start)| {
        (map, Band { width: widths[map], start: 0 }, Band { width: dims[4], start })
    });
    differentiable(&maps[0].device(), maps.map(Burn::into_dispatch), dims, move |maps| {
        let y = maps[0].fresh(dims.iter().product());
        places
            .into_iter()
            .for_each(|(map, own, joint)| copy(&maps[map], own, &y, joint, own.width));
        (y, move |dy: Buffer| {
            places.map(|(_, own, joint)| {
                let dx = dy.fresh(dy.len() / joint.width * own.width);
                copy(&dy, joint, &dx, own, own.width);
                dx
            })
        })
    })
}

impl Buffer {
    /// Its rows of one width, cut or filled with zeros to another, as values of this type.
    pub fn resized(self, from: usize, to: usize, dtype: DType) -> Self {
        if (from, self.dtype()) == (to, dtype) {
            return self;
        }
        let target = self.empty(self.len() / from * to, dtype);
        copy(&self, Band { width: from, start: 0 }, &target, Band { width: to, start: 0 }, to);
        target
    }

    pub fn cast(self, dtype: DType) -> Self {
        let len = self.len();
        self.resized(len, len, dtype)
    }

    pub fn copy_into(&self, target: &Self) {
        let all = Band { width: self.len(), start: 0 };
        copy(self, all, target, all, all.width);
    }

    /// Its rows of this width as whole pieces.
    pub fn in_pieces(self, width: usize) -> Self {
        let dtype = self.dtype();
        self.resized(width, width.next_multiple_of(PIECE), dtype)
    }
}

/// The columns from `start` on, in rows of this width.
#[derive(Clone, Copy)]
struct Band {
    width: usize,
    start: usize,
}

fn copy(source: &Buffer, from: Band, target: &Buffer, to: Band, columns: usize) {
    let vector = vector_len(from.width | from.start | to.width | to.start | columns);
    let threads = source.len() / from.width * columns / vector;
    let [from_width, from_start, to_width, to_start, columns] =
        [from.width, from.start, to.width, to.start, columns].map(|own| own / vector);
    launch_on!(
        copy_columns,
        source,
        source.grid(threads),
        vector,
        source.arg(),
        target.arg(),
        threads,
        from_width,
        from_start,
        to_width,
        to_start,
        columns,
        target.element()
    );
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn copy_columns<F: Float, G: Float, N: Size>(
    source: &[Vector<F, N>],
    target: &mut [Vector<G, N>],
    threads: usize,
    from_width: usize,
    from_start: usize,
    to_width: usize,
    to_start: usize,
    columns: usize,
    #[define(G)] _written: ElemType,
    #[define(F)] _element: ElemType,
) {
    keep_failure::<Vector<G, N>>(target, threads);
    if ABSOLUTE_POS < threads {
        let (row, column) = (ABSOLUTE_POS / columns, ABSOLUTE_POS % columns);
        let mut value = Vector::<G, N>::new(G::new(0f32));
        if from_start + column < from_width {
            value = Vector::cast_from(source[row * from_width + from_start + column]);
        }
        target[row * to_width + to_start + column] = value;
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn repeat_rows<F: Float, N: Size>(
    by_group: &[Vector<f32, N>],
    y: &mut [Vector<F, N>],
    table: Table,
    #[define(F)] _element: ElemType,
) {
    let value = Vector::<F, N>::cast_from(by_group[group() * table.vectors + column(&table)]);
    for row in range_stepped(first_row(&table), rows_of_group(&table), row_step(&table)) {
        y[index_at(&table, row)] = value;
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn scale_forward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    factors: &[Vector<f32, N>],
    y: &mut [Vector<F, N>],
    table: Table,
    #[define(F)] _element: ElemType,
) {
    let factor = factors[group() * table.vectors + column(&table)];
    for row in range_stepped(first_row(&table), rows_of_group(&table), row_step(&table)) {
        let index = index_at(&table, row);
        y[index] = Vector::cast_from(Wide::<N>::cast_from(x[index]) * factor);
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn scale_backward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    factors: &[Vector<f32, N>],
    dy: &[Vector<F, N>],
    dx: &mut [Vector<F, N>],
    sums: &mut [Vector<f32, N>],
    table: Table,
    #[define(F)] _element: ElemType,
) {
    let factor = factors[group() * table.vectors + column(&table)];
    let mut sum = Wide::<N>::new(0f32);
    for row in range_stepped(first_row(&table), rows_of_group(&table), row_step(&table)) {
        let index = index_at(&table, row);
        let gradient = Wide::<N>::cast_from(dy[index]);
        sum += gradient * Wide::<N>::cast_from(x[index]);
        dx[index] = Vector::cast_from(gradient * factor);
    }
    store_row::<N>(sum, sums, part(), &mut scratch::<N>(), &table);
}
