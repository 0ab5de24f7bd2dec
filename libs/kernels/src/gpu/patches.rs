//! Dense convolutions through a matrix of patches, which has a row for each pixel of the output, and
//! a column for each tap and channel of the input.

use std::ops::Range;

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, vector_len};
use super::columns::Wide;
use super::depthwise::read_or_zero;
use super::geometry::{Geometry, input_at, output_at, reader, source, tap_at};
use super::parameters::join;
use super::remainder::remainder;
use crate::Window;
use crate::window::ConvShape;

/// So many values of that matrix exist at once. Tests have few, so that they reach the limit.
const MOST_VALUES: usize = if cfg!(feature = "wgpu") { 1 << 20 } else { 1 << 28 };
/// A weight's gradient is small and sums over very many pixels. To keep a GPU busy it is made in up
/// to so many parts, of so many pixels at least.
const MOST_PARTS: usize = 256;
const LEAST_PIXELS: usize = 512;

/// Whether the input is that matrix already.
pub fn are_pixels(shape: ConvShape) -> bool {
    shape.kernel == [1; 3] && shape.window == Window::new([1; 3], [0; 3])
}

pub fn forward(x: &Buffer, weight: &Buffer, shape: ConvShape) -> Buffer {
    let weight = matrix(weight, shape.weights_per_output()).transpose();
    joined(stretches(shape).map(|rows| Buffer::product(unfolded(x, shape, rows), weight.clone())))
}

/// The patches of different samples never overlap, so whole samples are folded at a time.
pub fn transposed(y: &Buffer, weight: &Buffer, shape: ConvShape) -> Buffer {
    let (y, weight) =
        (matrix(y, shape.output.channels), matrix(weight, shape.weights_per_output()));
    if are_pixels(shape) {
        return Buffer::product(y, weight);
    }
    let pixels = shape.pixels() / shape.samples;
    let at_once = (MOST_VALUES / (pixels * shape.weights_per_output())).max(1);
    joined(cut(shape.samples, at_once).map(|samples| {
        let rows = y.clone().narrow(0, samples.start * pixels, samples.len() * pixels);
        let patches = Buffer::product(rows, weight.clone());
        let x = patches.fresh(samples.len() * shape.input.values());
        let vector = vector_len(shape.input.channels);
        let threads = x.len() / vector;
        launch_on!(
            fold,
            x,
            x.grid(threads),
            vector,
            patches.arg(),
            x.arg(),
            threads,
            Geometry::of(shape)
        );
        x
    }))
}

/// In 32 bits.
pub fn weight_gradient(x: &Buffer, dy: &Buffer, shape: ConvShape) -> Buffer {
    let (outputs, width) = (shape.output.channels, shape.weights_per_output());
    let of_rows = |rows: Range<usize>| {
        let most = (rows.len() / LEAST_PIXELS).clamp(1, MOST_PARTS);
        let parts = 1 << most.ilog2().min(rows.len().trailing_zeros());
        let dy = matrix(dy, outputs).narrow(0, rows.start, rows.len());
        let dy = dy.reshape([parts, rows.len() / parts, outputs]).swap_dims(1, 2);
        let patches = unfolded(x, shape, rows.clone()).reshape([parts, rows.len() / parts, width]);
        Buffer::product(dy, patches).total(outputs * width).into_tensor([outputs * width])
    };
    Buffer::read(stretches(shape).map(of_rows).reduce(Burn::add).expect("there are pixels"))
}

/// The rows that exist at once.
fn stretches(shape: ConvShape) -> impl Iterator<Item = Range<usize>> {
    let rows = 1 << (MOST_VALUES / shape.weights_per_output()).max(1).ilog2();
    cut(shape.pixels(), if are_pixels(shape) { shape.pixels() } else { rows })
}

fn cut(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(most).map(move |start| start..len.min(start + most))
}

fn matrix(values: &Buffer, columns: usize) -> Burn<2> {
    values.clone().into_tensor([values.len() / columns, columns])
}

fn joined(parts: impl Iterator<Item = Buffer>) -> Buffer {
    let mut parts: Vec<_> = parts.map(|part| part.clone().into_tensor([part.len()])).collect();
    Buffer::read(if parts.len() == 1 { parts.remove(0) } else { join(parts) })
}

fn unfolded(x: &Buffer, shape: ConvShape, rows: Range<usize>) -> Burn<2> {
    let width = shape.weights_per_output();
    if are_pixels(shape) {
        return matrix(x, width);
    }
    let (patches, vector) = (x.fresh(rows.len() * width), vector_len(shape.input.channels));
    let threads = patches.len() / vector;
    launch_on!(
        unfold,
        x,
        x.grid(threads),
        vector,
        x.arg(),
        patches.arg(),
        threads,
        rows.start,
        Geometry::of(shape)
    );
    matrix(&patches, width)
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn unfold<F: Float, N: Size>(
    x: &[Vector<F, N>],
    patches: &mut [Vector<F, N>],
    threads: usize,
    first_row: usize,
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let vectors = geometry.channels / N::value();
        let tap = tap_at(remainder(ABSOLUTE_POS / vectors, geometry.taps), geometry);
        let pixel = output_at(first_row + ABSOLUTE_POS / vectors / geometry.taps, geometry);
        let from = source(&pixel, &tap, geometry);
        let index = from.index * vectors + remainder(ABSOLUTE_POS, vectors);
        patches[ABSOLUTE_POS] = Vector::cast_from(read_or_zero::<F, N>(x, index, from.is_inside));
    }
}

/// The adjoint of [`unfold`].
#[cube(launch_unchecked, create_dummy_kernel)]
fn fold<F: Float, N: Size>(
    patches: &[Vector<F, N>],
    x: &mut [Vector<F, N>],
    threads: usize,
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let vectors = geometry.channels / N::value();
        let pixel = input_at(ABSOLUTE_POS / vectors, geometry);
        let mut sum = Wide::<N>::new(0f32);
        for tap in 0..geometry.taps {
            let row = reader(&pixel, &tap_at(tap, geometry), geometry);
            let index =
                (row.index * geometry.taps + tap) * vectors + remainder(ABSOLUTE_POS, vectors);
            sum += read_or_zero::<F, N>(patches, index, row.is_inside);
        }
        x[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}
