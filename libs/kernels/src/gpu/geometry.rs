//! Which pixels the taps of a convolution connect.

use cubecl::prelude::*;

use crate::window::ConvShape;

/// No pixel.
pub const NOWHERE: usize = i32::MAX as usize;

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
    /// Of the input.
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
pub fn read<F: Float>(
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

/// The output pixel for which a tap reads an input pixel, or [`NOWHERE`]. Both are counted through all samples.
#[cube]
pub fn reader(pixel: usize, tap: usize, #[comptime] geometry: Geometry) -> usize {
    let line = pixel / geometry.columns.input;
    let plane = line / geometry.rows.input;
    let tap_line = tap / geometry.columns.taps;
    let column =
        target(pixel % geometry.columns.input, tap % geometry.columns.taps, geometry.columns);
    let row = target(line % geometry.rows.input, tap_line % geometry.rows.taps, geometry.rows);
    let depth = target(plane % geometry.depth.input, tap_line / geometry.rows.taps, geometry.depth);
    let start =
        (plane / geometry.depth.input * geometry.depth.output + depth) * geometry.rows.output;
    select(
        column < geometry.columns.output
            && row < geometry.rows.output
            && depth < geometry.depth.output,
        (start + row) * geometry.columns.output + column,
        NOWHERE,
    )
}
