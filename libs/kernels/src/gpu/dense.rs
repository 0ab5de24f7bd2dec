//! Dense convolutions, which are Burn's. Some are recast on their way there.

use burn::tensor::Tensor;

use super::bias::add_bias;
use crate::window::{ConvShape, Direction};
use crate::{Map, Window, plain};

/// Burn's weight gradient may write out every patch, and does so while it times its candidates.
/// In 3D that would take many gigabytes, so larger convolutions are cut.
const MOST_PATCH_VALUES: usize = 1 << 29;
/// Mesa's software device ends a thread after 65,535 turns of its loops, of which Burn's plainest
/// weight gradient takes several for each pixel.
const MOST_PIXELS: usize = if cfg!(feature = "wgpu") { 1 << 13 } else { usize::MAX };

pub fn convolve(
    x: Map,
    weight: Tensor<5>,
    bias: Option<Tensor<1>>,
    shape: ConvShape,
    direction: Direction,
) -> Map {
    let ConvShape { kernel, window, .. } = shape;
    if let Some(axis) =
        (0..3).find(|&axis| kernel[axis] * window.dilation[axis] < window.stride[axis])
    {
        return lengthened(x, weight, bias, shape, direction, axis);
    }
    let pixels = shape.samples * shape.output.size.iter().product::<usize>();
    let is_large = pixels > MOST_PIXELS || pixels * shape.weights_per_output() > MOST_PATCH_VALUES;
    match direction {
        Direction::Transposed if window == Window::new(kernel, [0; 3]) => {
            tile(x, weight, bias, shape)
        }
        Direction::Forward if is_large && shape.samples * shape.output.size[0] > 1 => {
            halved(x, weight, bias, shape)
        }
        _ => plain::convolve(x, weight, bias, shape, direction),
    }
}

/// With one more tap, of zeros. Burn's transposed convolution in 3D loses a kernel that is shorter
/// than its stride, and is also a candidate for the gradient of a forward one.
fn lengthened(
    x: Map,
    weight: Tensor<5>,
    bias: Option<Tensor<1>>,
    shape: ConvShape,
    direction: Direction,
    axis: usize,
) -> Map {
    let (zeros, mut window) = (weight.clone().narrow(axis + 1, 0, 1).zeros_like(), shape.window);
    let weight = Tensor::cat(vec![weight, zeros], axis + 1);
    let longer = match direction {
        Direction::Forward => {
            window.padding_after[axis] += window.dilation[axis];
            ConvShape::from_input(x.dims(), weight.dims(), window)
        }
        Direction::Transposed => ConvShape::from_output(x.dims(), weight.dims(), window),
    };
    convolve(x, weight, bias, longer, direction).narrow(
        axis + 1,
        0,
        shape.target_dims(direction)[axis + 1],
    )
}

/// As two halves of the samples, or else of the output's depth.
fn halved(x: Map, weight: Tensor<5>, bias: Option<Tensor<1>>, shape: ConvShape) -> Map {
    let ConvShape { samples, input, output, kernel, window } = shape;
    let (axis, len) = if samples > 1 { (0, samples) } else { (1, output.size[0]) };
    let halves = [0..len / 2, len / 2..len].map(|part| {
        let (mut read, mut window) = (part.clone(), window);
        if axis == 1 {
            // In the padded input.
            let (start, before) = (part.start * window.stride[0], window.padding[0]);
            let end = (part.end - 1) * window.stride[0] + (kernel[0] - 1) * window.dilation[0] + 1;
            read = start.saturating_sub(before)..(end - before).min(input.size[0]);
            (window.padding[0], window.padding_after[0]) =
                (before.saturating_sub(start), end - before - read.end);
        }
        let x = x.clone().narrow(axis, read.start, read.len());
        let shape = ConvShape::from_input(x.dims(), weight.dims(), window);
        convolve(x, weight.clone(), bias.clone(), shape, Direction::Forward)
    });
    Tensor::cat(halves.into(), axis)
}

/// A transposed convolution whose positions tile the map is a product of matrices. Burn's own is a
/// scalar kernel in 3D, and its weight gradient takes a whole map for a filter.
fn tile(x: Map, weight: Tensor<5>, bias: Option<Tensor<1>>, shape: ConvShape) -> Map {
    let ([samples, depth, rows, columns, inputs], [.., outputs]) = (x.dims(), weight.dims());
    let [deep, high, wide] = shape.kernel;
    let tiles = x.reshape([samples * depth * rows * columns, inputs]).matmul(weight.flatten(1, 4));
    let tiles = tiles.reshape([samples * depth, rows, columns, deep, high, wide * outputs]);
    let y = tiles.permute([0, 3, 1, 4, 2, 5]).reshape(shape.target_dims(Direction::Transposed));
    bias.into_iter().fold(y, add_bias)
}
