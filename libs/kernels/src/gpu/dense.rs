//! Dense convolutions, as products of matrices on tensor cores.
//!
//! Burn's own convolution chooses by speed alone, also among kernels that add up in the tensor's type
//! and one that loses taps. So only its implicit products and its products of matrices are used here.

use burn::tensor::Tensor;

use super::bias::add_bias;
use super::buffer::{Buffer, differentiable_on_demand};
use super::{implicit, patches};
use crate::window::{ConvShape, Direction};
use crate::{Map, Window};

pub fn convolve(
    x: Map,
    weight: Tensor<5>,
    bias: Option<Tensor<1>>,
    shape: ConvShape,
    direction: Direction,
) -> Map {
    let (device, inputs) = (x.device(), [x.into_dispatch(), weight.into_dispatch()]);
    let dims = shape.target_dims(direction);
    let y = differentiable_on_demand(&device, inputs, dims, move |[x, weight]| {
        let weight = weight.cast(x.dtype());
        (apply(&x, &weight, shape, direction), move |dy: Buffer, [wants_x, _]: [bool; 2]| {
            let dweight = match direction {
                Direction::Forward => patches::weight_gradient(&x, &dy, shape),
                Direction::Transposed => patches::weight_gradient(&dy, &x, shape),
            };
            [wants_x.then(|| apply(&dy, &weight, shape, direction.reversed())), Some(dweight)]
        })
    });
    bias.into_iter().fold(y, add_bias)
}

fn apply(x: &Buffer, weight: &Buffer, shape: ConvShape, direction: Direction) -> Buffer {
    match direction {
        Direction::Forward if patches::are_pixels(shape) => patches::forward(x, weight, shape),
        Direction::Forward => implicit::fastest(x, weight, shape),
        Direction::Transposed => match mirrored(shape).filter(|_| !patches::are_pixels(shape)) {
            Some(mirror) => {
                let weight = weight.clone().into_tensor(shape.weight_dims()).flip([1, 2, 3]);
                implicit::fastest(x, &Buffer::read(weight.swap_dims(0, 4)), mirror)
            }
            None => patches::transposed(x, weight, shape),
        },
    }
}

/// Without a stride, a transposed convolution is a forward one with its taps in reverse.
fn mirrored(ConvShape { samples, input, output, kernel, window }: ConvShape) -> Option<ConvShape> {
    let rest = |padding: [usize; 3]| {
        let [depth, rows, columns] =
            [0, 1, 2].map(|i| ((kernel[i] - 1) * window.dilation[i]).checked_sub(padding[i]));
        Some([depth?, rows?, columns?])
    };
    let window = Window {
        padding: rest(window.padding)?,
        padding_after: rest(window.padding_after)?,
        ..window
    };
    let mirror = ConvShape { samples, input: output, output: input, kernel, window };
    (window.stride == [1; 3]).then_some(mirror)
}
