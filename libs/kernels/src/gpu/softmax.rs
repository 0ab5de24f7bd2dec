//! A softmax over the last axis that computes in 32 bits and keeps only its result. Rows can be
//! thousands of values long, so neighbouring threads share one.

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable};

const MOST_PARTS: usize = 32;
const LEAST_VALUES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Row {
    len: usize,
    parts: usize,
}

pub fn softmax(x: Burn<3>) -> Burn<3> {
    let dims @ [.., len] = x.dims();
    let (rows, row) =
        (dims[0] * dims[1], Row { len, parts: (len / LEAST_VALUES).clamp(1, MOST_PARTS) });
    differentiable(&x.device(), [x.into_dispatch()], dims, move |[x]| {
        let (parts, moments, y) =
            (x.fresh_f32(2 * rows * row.parts), x.fresh_f32(2 * rows), x.fresh(x.len()));
        launch!(measure, x, rows * row.parts, x.arg(), parts.arg(), row);
        launch!(combine, parts, rows, parts.arg(), moments.arg(), row);
        launch!(forward, x, x.len(), x.arg(), moments.arg(), y.arg(), row);
        (y.clone(), move |dy: Buffer| {
            let (products, dx) = (y.fresh_f32(rows * row.parts), y.fresh(y.len()));
            launch!(multiply, y, products.len(), y.arg(), dy.arg(), products.arg(), row);
            let means = products.total(rows);
            launch!(backward, y, y.len(), y.arg(), dy.arg(), means.arg(), dx.arg(), row);
            [dx]
        })
    })
}

/// By row and part: the largest value, and the sum of the exponentials relative to it.
#[cube(launch, create_dummy_kernel)]
fn measure<F: Float>(
    threads: usize,
    x: &[F],
    parts: &mut [f32],
    #[comptime] row: Row,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let start = ABSOLUTE_POS / row.parts * row.len;
        let mut largest = f32::cast_from(x[start + ABSOLUTE_POS % row.parts]);
        let mut total = 0f32;
        for column in range_stepped(ABSOLUTE_POS % row.parts, row.len, row.parts) {
            let value = f32::cast_from(x[start + column]);
            let raised = largest.max(value);
            total = total * (largest - raised).exp() + (value - raised).exp();
            largest = raised;
        }
        parts[2 * ABSOLUTE_POS] = largest;
        parts[2 * ABSOLUTE_POS + 1] = total;
    }
}

/// The same for whole rows.
#[cube(launch, create_dummy_kernel)]
fn combine<F: Float>(
    threads: usize,
    parts: &[F],
    moments: &mut [f32],
    #[comptime] row: Row,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let start = 2 * ABSOLUTE_POS * row.parts;
        let mut largest = f32::cast_from(parts[start]);
        for part in 0..row.parts {
            largest = largest.max(f32::cast_from(parts[start + 2 * part]));
        }
        let mut total = 0f32;
        for part in 0..row.parts {
            total += f32::cast_from(parts[start + 2 * part + 1])
                * (f32::cast_from(parts[start + 2 * part]) - largest).exp();
        }
        moments[2 * ABSOLUTE_POS] = largest;
        moments[2 * ABSOLUTE_POS + 1] = total;
    }
}

#[cube(launch, create_dummy_kernel)]
fn forward<F: Float>(
    threads: usize,
    x: &[F],
    moments: &[f32],
    y: &mut [F],
    #[comptime] row: Row,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let at = ABSOLUTE_POS / row.len * 2;
        y[ABSOLUTE_POS] =
            F::cast_from((f32::cast_from(x[ABSOLUTE_POS]) - moments[at]).exp() / moments[at + 1]);
    }
}

/// By part and row: the sum of the results times their gradients.
#[cube(launch, create_dummy_kernel)]
fn multiply<F: Float>(
    threads: usize,
    y: &[F],
    dy: &[F],
    products: &mut [f32],
    #[comptime] row: Row,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let line = ABSOLUTE_POS / row.parts;
        let part = ABSOLUTE_POS % row.parts;
        let mut sum = 0f32;
        for column in range_stepped(part, row.len, row.parts) {
            let index = line * row.len + column;
            sum += f32::cast_from(y[index]) * f32::cast_from(dy[index]);
        }
        products[part * (threads / row.parts) + line] = sum;
    }
}

#[cube(launch, create_dummy_kernel)]
fn backward<F: Float>(
    threads: usize,
    y: &[F],
    dy: &[F],
    means: &[f32],
    dx: &mut [F],
    #[comptime] row: Row,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let centred = f32::cast_from(dy[ABSOLUTE_POS]) - means[ABSOLUTE_POS / row.len];
        dx[ABSOLUTE_POS] = F::cast_from(f32::cast_from(y[ABSOLUTE_POS]) * centred);
    }
}
