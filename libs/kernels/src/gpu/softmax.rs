//! A softmax over the last axis that computes in 32 bits and keeps only its result.

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable};
use super::columns::Wide;
use super::rows::{Fold, Rows, fold_row, read_row, row_in, write_at};

/// Below any score.
pub const FLOOR: f32 = -1e30;

pub fn softmax(x: Burn<3>) -> Burn<3> {
    let dims @ [.., width] = x.dims();
    let (count, rows) = (dims[0] * dims[1], Rows::new(width));
    differentiable(&x.device(), [x.into_dispatch()], dims, move |[x]| {
        let y = x.fresh(x.len());
        launch_on!(
            softmax_forward,
            x,
            rows.grid(count),
            rows.vector,
            x.arg(),
            y.arg(),
            count,
            rows
        );
        (y.clone(), move |dy: Buffer| {
            let dx = y.fresh(y.len());
            launch_on!(
                softmax_backward,
                y,
                rows.grid(count),
                rows.vector,
                y.arg(),
                dy.arg(),
                dx.arg(),
                count,
                rows
            );
            [dx]
        })
    })
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn softmax_forward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    y: &mut [Vector<F, N>],
    count: usize,
    #[comptime] rows: Rows,
    #[define(F)] _element: ElemType,
) {
    let row = row_in(CUBE_POS_X as usize, rows);
    let mut values = read_row::<F, N>(x, row, count, FLOOR, rows);
    let mut largest = values[0];
    #[unroll]
    for index in 1..rows.held {
        largest = largest.max(values[index]);
    }
    let largest = fold_row::<N>(largest, rows, Fold::Largest);
    let mut total = Wide::<N>::new(0f32);
    #[unroll]
    for index in 0..rows.held {
        values[index] = (values[index] - largest).exp();
        total += values[index];
    }
    let share = Wide::<N>::new(1f32 / fold_row::<N>(total, rows, Fold::Sum).extract(0usize));
    #[unroll]
    for index in 0..rows.held {
        write_at::<F, N>(y, row, count, index, values[index] * share, rows);
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn softmax_backward<F: Float, N: Size>(
    y: &[Vector<F, N>],
    dy: &[Vector<F, N>],
    dx: &mut [Vector<F, N>],
    count: usize,
    #[comptime] rows: Rows,
    #[define(F)] _element: ElemType,
) {
    let row = row_in(CUBE_POS_X as usize, rows);
    let results = read_row::<F, N>(y, row, count, 0f32, rows);
    let gradients = read_row::<F, N>(dy, row, count, 0f32, rows);
    let mut mean = Wide::<N>::new(0f32);
    #[unroll]
    for index in 0..rows.held {
        mean += results[index] * gradients[index];
    }
    let mean = fold_row::<N>(mean, rows, Fold::Sum);
    #[unroll]
    for index in 0..rows.held {
        write_at::<F, N>(dx, row, count, index, results[index] * (gradients[index] - mean), rows);
    }
}
