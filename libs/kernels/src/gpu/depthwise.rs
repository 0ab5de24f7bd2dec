//! A convolution of each channel alone. Weights are (tap, channel).

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable, parts};
use crate::Map;
use crate::window::{ConvShape, Direction};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Axis {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
    pub stride: usize,
    pub padding: usize,
    pub dilation: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Geometry {
    pub depth: Axis,
    pub rows: Axis,
    pub columns: Axis,
    pub channels: usize,
    pub taps: usize,
}

impl Geometry {
    pub fn of(shape @ ConvShape { input, output, kernel, window, .. }: ConvShape) -> Self {
        let [depth, rows, columns] = [0, 1, 2].map(|i| Axis {
            input: input.size[i],
            output: output.size[i],
            taps: kernel[i],
            stride: window.stride[i],
            padding: window.padding[i],
            dilation: window.dilation[i],
        });
        Self { depth, rows, columns, channels: input.channels, taps: shape.taps() }
    }
}

pub fn by_tap(weight: Burn<5>) -> Burn<2> {
    weight.flatten::<2>(1, 4).transpose()
}

pub fn depthwise(x: Map, weight: Burn<5>, bias: Option<Burn<1>>, shape: ConvShape) -> Map {
    let (geometry @ Geometry { channels, taps, .. }, device) = (Geometry::of(shape), x.device());
    let bias = bias.unwrap_or_else(|| Burn::zeros([channels], &device));
    let inputs = [x.into_dispatch(), by_tap(weight).into_dispatch(), bias.into_dispatch()];
    differentiable(
        &device,
        inputs,
        shape.target_dims(Direction::Forward),
        move |[x, weight, bias]| {
            let y = x.fresh(shape.samples * shape.output.values());
            launch!(forward, x, y.len(), x.arg(), weight.arg(), bias.arg(), y.arg(), geometry);
            (y, move |dy: Buffer| {
                let (pixels, width) = (dy.len() / channels, taps * channels);
                let (dx, dweight, dbias) = (
                    x.fresh(x.len()),
                    x.fresh_f32(parts(pixels, width) * width),
                    x.fresh_f32(parts(pixels, width) * channels),
                );
                launch!(input_gradient, x, dx.len(), dy.arg(), weight.arg(), dx.arg(), geometry);
                launch!(
                    weight_gradient,
                    x,
                    dweight.len(),
                    x.arg(),
                    dy.arg(),
                    dweight.arg(),
                    dbias.arg(),
                    pixels,
                    geometry
                );
                [dx, dweight.total(width), dbias.total(channels)]
            })
        },
    )
}

/// The input position that a tap reads for an output position. Before the map it wraps around, and
/// so is too large as well.
#[cube]
fn source(output: usize, tap: usize, #[comptime] axis: Axis) -> usize {
    output * axis.stride + tap * axis.dilation - axis.padding
}

/// The output position for which a tap reads an input position, or one that is too large.
#[cube]
fn target(input: usize, tap: usize, #[comptime] axis: Axis) -> usize {
    let reach = input + axis.padding - tap * axis.dilation;
    let output = reach / axis.stride;
    select(output * axis.stride == reach, output, axis.output)
}

/// What a tap reads for an output pixel, which is counted through all samples.
#[cube]
fn read<F: Float>(
    x: &[F],
    pixel: usize,
    tap: usize,
    channel: usize,
    #[comptime] geometry: Geometry,
) -> f32 {
    let line = pixel / geometry.columns.output;
    let plane = line / geometry.rows.output;
    let tap_line = tap / geometry.columns.taps;
    let column =
        source(pixel % geometry.columns.output, tap % geometry.columns.taps, geometry.columns);
    let row = source(line % geometry.rows.output, tap_line % geometry.rows.taps, geometry.rows);
    let depth =
        source(plane % geometry.depth.output, tap_line / geometry.rows.taps, geometry.depth);
    let mut value = 0f32;
    if column < geometry.columns.input && row < geometry.rows.input && depth < geometry.depth.input
    {
        let start =
            (plane / geometry.depth.output * geometry.depth.input + depth) * geometry.rows.input;
        value = f32::cast_from(
            x[((start + row) * geometry.columns.input + column) * geometry.channels + channel],
        );
    }
    value
}

#[cube(launch, create_dummy_kernel)]
fn forward<F: Float>(
    threads: usize,
    x: &[F],
    weight: &[f32],
    bias: &[f32],
    y: &mut [F],
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let channel = ABSOLUTE_POS % geometry.channels;
        let mut sum = bias[channel];
        for tap in 0..geometry.taps {
            sum += weight[tap * geometry.channels + channel]
                * read::<F>(x, ABSOLUTE_POS / geometry.channels, tap, channel, geometry);
        }
        y[ABSOLUTE_POS] = F::cast_from(sum);
    }
}

#[cube(launch, create_dummy_kernel)]
fn input_gradient<F: Float>(
    threads: usize,
    dy: &[F],
    weight: &[f32],
    dx: &mut [F],
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let channel = ABSOLUTE_POS % geometry.channels;
        let pixel = ABSOLUTE_POS / geometry.channels;
        let line = pixel / geometry.columns.input;
        let plane = line / geometry.rows.input;
        let mut sum = 0f32;
        for tap in 0..geometry.taps {
            let tap_line = tap / geometry.columns.taps;
            let column = target(
                pixel % geometry.columns.input,
                tap % geometry.columns.taps,
                geometry.columns,
            );
            let row =
                target(line % geometry.rows.input, tap_line % geometry.rows.taps, geometry.rows);
            let depth =
                target(plane % geometry.depth.input, tap_line / geometry.rows.taps, geometry.depth);
            if column < geometry.columns.output
                && row < geometry.rows.output
                && depth < geometry.depth.output
            {
                let start = (plane / geometry.depth.input * geometry.depth.output + depth)
                    * geometry.rows.output;
                let index = ((start + row) * geometry.columns.output + column) * geometry.channels
                    + channel;
                sum += weight[tap * geometry.channels + channel] * f32::cast_from(dy[index]);
            }
        }
        dx[ABSOLUTE_POS] = F::cast_from(sum);
    }
}

/// By part, tap and channel. The threads of the first tap also sum the bias's gradient.
#[cube(launch, create_dummy_kernel)]
fn weight_gradient<F: Float>(
    threads: usize,
    x: &[F],
    dy: &[F],
    dweight: &mut [f32],
    dbias: &mut [f32],
    pixels: usize,
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let channel = ABSOLUTE_POS % geometry.channels;
        let tap = ABSOLUTE_POS / geometry.channels % geometry.taps;
        let part = ABSOLUTE_POS / geometry.channels / geometry.taps;
        let mut plain = 0f32;
        let mut weighted = 0f32;
        for pixel in range_stepped(part, pixels, threads / geometry.channels / geometry.taps) {
            let gradient = f32::cast_from(dy[pixel * geometry.channels + channel]);
            plain += gradient;
            weighted += gradient * read::<F>(x, pixel, tap, channel, geometry);
        }
        dweight[ABSOLUTE_POS] = weighted;
        if tap == 0 {
            dbias[part * geometry.channels + channel] = plain;
        }
    }
}
