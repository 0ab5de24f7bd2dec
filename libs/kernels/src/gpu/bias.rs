//! Adding a value to each channel. Unlike a broadcast's, its gradient is summed by many threads.

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable};
use crate::Map;

pub fn add_bias(x: Map, bias: Burn<1>) -> Map {
    let (dims @ [.., channels], device) = (x.dims(), x.device());
    differentiable(&device, [x.into_dispatch(), bias.into_dispatch()], dims, move |[x, bias]| {
        let y = x.fresh(x.len());
        launch!(forward, x, x.len(), x.arg(), bias.arg(), y.arg(), channels);
        (y, move |dy: Buffer| [dy.clone(), dy.total(channels)])
    })
}

#[cube(launch, create_dummy_kernel)]
fn forward<F: Float>(
    threads: usize,
    x: &[F],
    bias: &[f32],
    y: &mut [F],
    #[comptime] channels: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        y[ABSOLUTE_POS] =
            F::cast_from(f32::cast_from(x[ABSOLUTE_POS]) + bias[ABSOLUTE_POS % channels]);
    }
}
