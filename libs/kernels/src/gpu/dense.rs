//! Linear layers and dense convolutions, as products of matrices.

use burn::tensor::{DType, Tensor};

use super::buffer::{Buffer, differentiable_on_demand};
use super::cores::PIECE;
use super::factor::Kind;
use super::geometry::{Axis, Geometry};
use super::product::{Factor, Product, Shifts, Target};
use crate::window::{ConvShape, Direction, Side};
use crate::{Map, Window};

/// Shifts compute a few pixels beyond each row, which has to be so many times as long as those.
const LEAST_KEPT: usize = 8;
/// So many outputs fill a tile of a weight's gradient by themselves.
const MANY_OUTPUTS: usize = 128;

pub fn convolve(
    x: Map,
    weight: Tensor<5>,
    bias: Option<Tensor<1>>,
    shape: ConvShape,
    direction: Direction,
) -> Map {
    let (device, has_bias) = (x.device(), bias.is_some());
    let bias = bias.unwrap_or_else(|| Tensor::empty([1], &device));
    let inputs = [x.into_dispatch(), weight.into_dispatch(), bias.into_dispatch()];
    let (source, target) = shape.source_and_target(direction);
    differentiable_on_demand(
        &device,
        inputs,
        shape.target_dims(direction),
        move |[x, weight, bias]| {
            let weight = weight.resized(shape.input.channels, stored(shape.input), x.dtype());
            let x = x.in_pieces(source.channels);
            let y = apply(&x, &weight, has_bias.then_some(&bias), shape, direction);
            (y, move |dy: Buffer, [wants_x, _, wants_bias]: [bool; 3]| {
                let padded = dy.clone().in_pieces(target.channels);
                let (dweight, dbias) = match direction {
                    Direction::Forward => weight_gradient(&x, &padded, shape, wants_bias),
                    Direction::Transposed => weight_gradient(&padded, &x, shape, false),
                };
                [
                    wants_x.then(|| apply(&padded, &weight, None, shape, direction.reversed())),
                    Some(dweight),
                    dbias.or_else(|| wants_bias.then(|| dy.total(target.channels))),
                ]
            })
        },
    )
}

/// Its channels, with the zeros that make them whole pieces.
fn stored(side: Side) -> usize {
    side.channels.next_multiple_of(PIECE)
}

fn is_linear(shape: ConvShape) -> bool {
    shape.kernel == [1; 3] && shape.window == Window::new([1; 3], [0; 3])
}

fn apply(
    x: &Buffer,
    weight: &Buffer,
    bias: Option<&Buffer>,
    shape: ConvShape,
    direction: Direction,
) -> Buffer {
    let plain = as_product(x, weight, shape, direction);
    let product = with_shifts(plain, shape, direction).filter(|own| own.fits()).unwrap_or(plain);
    Product { bias, ..product }.compute(shape.target_dims(direction).iter().product(), x.dtype())
}

/// A linear layer has no geometry, so that one kernel serves all sizes.
fn as_product<'a>(
    x: &'a Buffer,
    weight: &'a Buffer,
    shape: ConvShape,
    direction: Direction,
) -> Product<'a> {
    let (source, target) = shape.source_and_target(direction);
    let (is_transposed, terms) =
        (direction == Direction::Transposed, shape.taps() * stored(source));
    let left = Factor::matrix(x, [shape.pixels(), terms], false);
    let columns = if is_transposed { stored(target) } else { terms };
    let right = Factor::matrix(weight, [shape.output.channels, columns], is_transposed);
    let geometry = Geometry { channels: stored(source), ..Geometry::of(shape) };
    if is_linear(shape) {
        Product::new(left, right, [1, left.rows, 1, target.channels])
    } else if is_transposed {
        let rows = shape.samples * geometry.pixels_per_phase();
        let left = Factor { kind: Kind::Readers, geometry, rows, ..left };
        let right = Factor { kind: Kind::Taps, geometry, ..right };
        let product = Product::new(left, right, [geometry.phases(), rows, 1, target.channels]);
        if geometry.phases() == 1 {
            product
        } else {
            Product { target: Target::Phases(geometry), ..product }
        }
    } else {
        let left = Factor { kind: Kind::Patches, geometry, ..left };
        Product::new(left, Factor { geometry, ..right }, [1, left.rows, 1, target.channels])
    }
}

/// Each row of the map is lengthened by the shifts' reach, so that none runs into the next.
fn with_shifts(mut product: Product, shape: ConvShape, direction: Direction) -> Option<Product> {
    let shifts = Shifts { count: shape.kernel[2], step: shape.window.dilation[2] };
    let (kept, axis) = (shape.target_dims(direction)[3], &mut product.left.geometry.columns);
    let computed = kept + shifts.reach();
    *if direction == Direction::Forward { &mut axis.output } else { &mut axis.input } = computed;
    product.left.rows = product.left.rows / kept * computed;
    product.dims[1] = product.left.rows;
    let is_worthwhile = shifts.count > 1 && shifts.reach() * LEAST_KEPT <= kept;
    (is_worthwhile && shape.window.stride == [1; 3]).then_some(Product {
        shifts,
        target: Target::Lines { computed, kept },
        ..product
    })
}

/// In 32 bits; and that of the bias, if it is wanted and comes for free.
fn weight_gradient(
    x: &Buffer,
    dy: &Buffer,
    shape: ConvShape,
    wants_bias: bool,
) -> (Buffer, Option<Buffer>) {
    let ([outputs, inputs], width) = ([shape.output, shape.input].map(stored), shape.kernel[2]);
    let left = Factor::matrix(dy, [shape.pixels(), outputs], true);
    let right = Factor { is_transposed: true, ..as_product(x, dy, shape, Direction::Forward).left };
    let mut product = Product::new(left, right, [1, outputs, 1, right.columns]);
    if width > 1 && shape.window.stride[2] == 1 && outputs < MANY_OUTPUTS {
        // The result would be long and thin. Moving the gradient along the rows, in place of the input,
        // makes it squarer, so that fewer values are fetched.
        let whole @ Geometry { depth, rows, columns, taps, .. } = right.geometry;
        let terms = shape.pixels() / columns.output * columns.input;
        let [depth, rows] = [depth, rows].map(|axis| Axis::unmoved(axis.output));
        let geometry = Geometry { depth, rows, columns, channels: outputs, taps: width };
        let left =
            Factor { kind: Kind::Readers, geometry, rows: terms, columns: width * outputs, ..left };
        let geometry =
            Geometry { columns: Axis::unmoved(columns.input), taps: taps / width, ..whole };
        let right = Factor { geometry, rows: terms, columns: right.columns / width, ..right };
        product = Product::new(left, right, [1, left.columns, 1, right.columns]);
        product.target = Target::Weight { outputs, width, inputs };
    }
    let values = |outputs| outputs * shape.taps() * inputs;
    let sums_rows = wants_bias && product.target == Target::Matrix;
    let (dweight, dbias) = product.compute_and_sum(values(outputs), DType::F32, sums_rows);
    let dweight = dweight.resized(values(outputs), values(shape.output.channels), DType::F32);
    (
        dweight.resized(inputs, shape.input.channels, DType::F32),
        dbias.map(|own| own.resized(outputs, shape.output.channels, DType::F32)),
    )
}
