//! Adding a value to each channel. Unlike a broadcast's, its gradient is summed by many threads.

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable};
use super::columns::{Columns, Table, Wide, column, first_row, index_at, row_step};
use crate::Map;

pub fn add_bias(x: Map, bias: Burn<1>) -> Map {
    let (dims @ [.., channels], device) = (x.dims(), x.device());
    differentiable(&device, [x.into_dispatch(), bias.into_dispatch()], dims, move |[x, bias]| {
        let (y, pixels) = (x.fresh(x.len()), x.len() / channels);
        let table = Columns::new(pixels, channels, pixels);
        launch_on!(
            bias_forward,
            x,
            table.grid(),
            table.vector,
            x.arg(),
            bias.arg(),
            y.arg(),
            table.arg()
        );
        (y, move |dy: Buffer| [dy.clone(), dy.total(channels)])
    })
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn bias_forward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    bias: &[Vector<f32, N>],
    y: &mut [Vector<F, N>],
    table: Table,
    #[define(F)] _element: ElemType,
) {
    let own = bias[column(&table)];
    for row in range_stepped(first_row(&table), table.rows, row_step(&table)) {
        y[index_at(&table, row)] =
            Vector::cast_from(Wide::<N>::cast_from(x[index_at(&table, row)]) + own);
    }
}
