//! Instance and batch normalisation with a leaky ReLU, on (sample, pixel, channel).

use std::cell::OnceCell;
use std::rc::Rc;

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable};
use super::columns::{
    Columns, Table, Wide, column, first_row, group, index_at, part, row_step, rows_of_group,
    scratch, store_row,
};
use crate::{Map, Moments, NORM_EPSILON};

const EPSILON: f32 = NORM_EPSILON as f32;

pub fn normalise(x: Map, [scale, shift]: [Burn<1>; 2], group: usize, slope: f32) -> (Map, Moments) {
    let (dims @ [samples, .., channels], device) = (x.dims(), x.device());
    let pixels = dims[1..4].iter().product::<usize>();
    let (table, found) =
        (Columns::new(samples * pixels, channels, group * pixels), Rc::new(OnceCell::new()));
    let (kept, vector) = (found.clone(), table.vector);
    let inputs = [x.into_dispatch(), scale.into_dispatch(), shift.into_dispatch()];
    let y = differentiable(&device, inputs, dims, move |[x, scale, shift]| {
        let (sums, y) = (table.partial_sums(&x, 2), x.fresh(x.len()));
        launch_on!(norm_measure, x, table.grid(), vector, x.arg(), sums.arg(), table.arg());
        let (sums, [mean, variance]) =
            (table.finish(sums), [(); 2].map(|()| x.fresh_f32(table.groups * channels)));
        launch_on!(
            norm_forward,
            x,
            table.grid(),
            vector,
            x.arg(),
            sums.arg(),
            scale.arg(),
            shift.arg(),
            mean.arg(),
            variance.arg(),
            y.arg(),
            slope,
            table.arg()
        );
        kept.get_or_init(|| [mean.clone(), variance.clone()]);
        (y, move |dy: Buffer| {
            let (sums, dx) = (table.partial_sums(&x, 2), x.fresh(x.len()));
            launch_on!(
                norm_add_gradients,
                x,
                table.grid(),
                vector,
                x.arg(),
                dy.arg(),
                mean.arg(),
                variance.arg(),
                scale.arg(),
                shift.arg(),
                sums.arg(),
                slope,
                table.arg()
            );
            let (sums, [dscale, dshift]) =
                (table.finish(sums), [(); 2].map(|()| x.fresh_f32(channels)));
            launch_on!(
                norm_backward,
                x,
                table.grid(),
                vector,
                x.arg(),
                dy.arg(),
                mean.arg(),
                variance.arg(),
                scale.arg(),
                shift.arg(),
                sums.arg(),
                dx.arg(),
                dscale.arg(),
                dshift.arg(),
                slope,
                table.arg()
            );
            [dx, dscale, dshift]
        })
    });
    let moments = found.get().expect("the forward pass has run").clone();
    let [mean, variance] = moments.map(|own| own.into_tensor([table.groups, channels]));
    (y, Moments { mean, variance })
}

/// What a thread applies to its channels.
#[derive(CubeType)]
struct Norm<N: Size> {
    mean: Wide<N>,
    inverse_deviation: Wide<N>,
    scale: Wide<N>,
    shift: Wide<N>,
    slope: f32,
}

#[cube]
fn norm<N: Size>(
    mean: Wide<N>,
    variance: Wide<N>,
    scale: Wide<N>,
    shift: Wide<N>,
    slope: f32,
) -> Norm<N> {
    let inverse_deviation = (variance + Wide::<N>::new(EPSILON)).inverse_sqrt();
    Norm::<N> { mean, inverse_deviation, scale, shift, slope }
}

#[cube]
fn standardised<F: Float, N: Size>(value: Vector<F, N>, norm: &Norm<N>) -> Wide<N> {
    (Wide::<N>::cast_from(value) - norm.mean) * norm.inverse_deviation
}

/// The factor of the leaky ReLU.
#[cube]
fn leak<N: Size>(standard: Wide<N>, norm: &Norm<N>) -> Wide<N> {
    let is_negative = (standard * norm.scale + norm.shift).less_than(&Wide::<N>::new(0f32));
    select_many(is_negative, Wide::<N>::new(norm.slope), Wide::<N>::new(1f32))
}

/// The index of this thread's channels, in a table with so many rows for each group.
#[cube]
fn cell(group: usize, rows: usize, table: &Table) -> usize {
    group * rows * table.vectors + column(table)
}

/// Values are measured from one of their own, so that a large mean does not swamp the variance. One
/// from the border would be further from the mean.
#[cube]
fn pivot<F: Float, N: Size>(x: &[Vector<F, N>], table: &Table) -> Wide<N> {
    Wide::<N>::cast_from(x[index_at(table, rows_of_group(table) / 19 * 10)])
}

/// The sums of the differences from the pivot, and of their squares.
#[cube(launch_unchecked, create_dummy_kernel)]
fn norm_measure<F: Float, N: Size>(
    x: &[Vector<F, N>],
    sums: &mut [Vector<f32, N>],
    table: Table,
    #[define(F)] _element: ElemType,
) {
    let pivot = pivot::<F, N>(x, &table);
    let mut plain = Wide::<N>::new(0f32);
    let mut squares = Wide::<N>::new(0f32);
    for row in range_stepped(first_row(&table), rows_of_group(&table), row_step(&table)) {
        let difference = Wide::<N>::cast_from(x[index_at(&table, row)]) - pivot;
        plain += difference;
        squares += difference * difference;
    }
    let mut scratch = scratch::<N>();
    store_row::<N>(plain, sums, 2 * part(), &mut scratch, &table);
    store_row::<N>(squares, sums, 2 * part() + 1, &mut scratch, &table);
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn norm_forward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    sums: &[Vector<f32, N>],
    scale: &[Vector<f32, N>],
    shift: &[Vector<f32, N>],
    means: &mut [Vector<f32, N>],
    variances: &mut [Vector<f32, N>],
    y: &mut [Vector<F, N>],
    slope: f32,
    table: Table,
    #[define(F)] _element: ElemType,
) {
    let share = Wide::<N>::new(1f32 / f32::cast_from(rows_of_group(&table)));
    let offset = sums[cell(group(), 2, &table)] * share;
    let square = sums[cell(group(), 2, &table) + table.vectors] * share;
    let mean = pivot::<F, N>(x, &table) + offset;
    let variance = (square - offset * offset).max(Wide::<N>::new(0f32));
    if first_row(&table) == 0 {
        means[cell(group(), 1, &table)] = mean;
        variances[cell(group(), 1, &table)] = variance;
    }
    let norm = norm::<N>(mean, variance, scale[column(&table)], shift[column(&table)], slope);
    for row in range_stepped(first_row(&table), rows_of_group(&table), row_step(&table)) {
        let standard = standardised::<F, N>(x[index_at(&table, row)], &norm);
        let shifted = standard * norm.scale + norm.shift;
        y[index_at(&table, row)] = Vector::cast_from(shifted * leak::<N>(standard, &norm));
    }
}

/// The sums of the gradient before the ReLU, and of that times the standardised value.
#[cube(launch_unchecked, create_dummy_kernel)]
fn norm_add_gradients<F: Float, N: Size>(
    x: &[Vector<F, N>],
    dy: &[Vector<F, N>],
    means: &[Vector<f32, N>],
    variances: &[Vector<f32, N>],
    scale: &[Vector<f32, N>],
    shift: &[Vector<f32, N>],
    sums: &mut [Vector<f32, N>],
    slope: f32,
    table: Table,
    #[define(F)] _element: ElemType,
) {
    let own = cell(group(), 1, &table);
    let norm =
        norm::<N>(means[own], variances[own], scale[column(&table)], shift[column(&table)], slope);
    let mut plain = Wide::<N>::new(0f32);
    let mut weighted = Wide::<N>::new(0f32);
    for row in range_stepped(first_row(&table), rows_of_group(&table), row_step(&table)) {
        let standard = standardised::<F, N>(x[index_at(&table, row)], &norm);
        let gradient = Wide::<N>::cast_from(dy[index_at(&table, row)]) * leak::<N>(standard, &norm);
        plain += gradient;
        weighted += gradient * standard;
    }
    let mut scratch = scratch::<N>();
    store_row::<N>(plain, sums, 2 * part(), &mut scratch, &table);
    store_row::<N>(weighted, sums, 2 * part() + 1, &mut scratch, &table);
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn norm_backward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    dy: &[Vector<F, N>],
    means: &[Vector<f32, N>],
    variances: &[Vector<f32, N>],
    scale: &[Vector<f32, N>],
    shift: &[Vector<f32, N>],
    sums: &[Vector<f32, N>],
    dx: &mut [Vector<F, N>],
    dscale: &mut [Vector<f32, N>],
    dshift: &mut [Vector<f32, N>],
    slope: f32,
    table: Table,
    #[define(F)] _element: ElemType,
) {
    if group() == 0 && first_row(&table) == 0 {
        let mut plain = Wide::<N>::new(0f32);
        let mut weighted = Wide::<N>::new(0f32);
        for group in 0..CUBE_COUNT_Z as usize {
            plain += sums[cell(group, 2, &table)];
            weighted += sums[cell(group, 2, &table) + table.vectors];
        }
        dshift[column(&table)] = plain;
        dscale[column(&table)] = weighted;
    }
    let own = cell(group(), 1, &table);
    let norm =
        norm::<N>(means[own], variances[own], scale[column(&table)], shift[column(&table)], slope);
    let share = Wide::<N>::new(1f32 / f32::cast_from(rows_of_group(&table)));
    let plain = sums[cell(group(), 2, &table)] * share;
    let weighted = sums[cell(group(), 2, &table) + table.vectors] * share;
    for row in range_stepped(first_row(&table), rows_of_group(&table), row_step(&table)) {
        let standard = standardised::<F, N>(x[index_at(&table, row)], &norm);
        let gradient = Wide::<N>::cast_from(dy[index_at(&table, row)]) * leak::<N>(standard, &norm);
        let centred = gradient - plain - standard * weighted;
        dx[index_at(&table, row)] =
            Vector::cast_from(centred * (norm.scale * norm.inverse_deviation));
    }
}
