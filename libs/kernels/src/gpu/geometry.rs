//! Which pixels the taps of a convolution connect. Pixels are counted through all samples.

use cubecl::prelude::*;

use super::remainder::remainder;
use crate::window::ConvShape;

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

/// An index that means nothing unless it is inside.
#[derive(CubeType)]
pub struct Place {
    pub index: usize,
    pub is_inside: bool,
}

/// A pixel, or a tap. Before the map a position wraps around, and so is too large as well.
#[derive(CubeType)]
pub struct Point {
    pub sample: usize,
    pub depth: usize,
    pub row: usize,
    pub column: usize,
}

#[cube]
fn point(index: usize, depth: usize, rows: usize, columns: usize) -> Point {
    let line = index / columns;
    let plane = line / rows;
    Point {
        sample: plane / depth,
        depth: remainder(plane, depth),
        row: remainder(line, rows),
        column: remainder(index, columns),
    }
}

#[cube]
fn place(at: &Point, depth: usize, rows: usize, columns: usize) -> Place {
    Place {
        index: ((at.sample * depth + at.depth) * rows + at.row) * columns + at.column,
        is_inside: at.depth < depth && at.row < rows && at.column < columns,
    }
}

#[cube]
pub fn tap_at(index: usize, #[comptime] geometry: Geometry) -> Point {
    point(index, geometry.depth.taps, geometry.rows.taps, geometry.columns.taps)
}

#[cube]
pub fn input_at(pixel: usize, #[comptime] geometry: Geometry) -> Point {
    point(pixel, geometry.depth.input, geometry.rows.input, geometry.columns.input)
}

#[cube]
pub fn output_at(pixel: usize, #[comptime] geometry: Geometry) -> Point {
    point(pixel, geometry.depth.output, geometry.rows.output, geometry.columns.output)
}

/// On a map of one pixel both are constants, and CubeCL would wrap those of `usize` in 64 bits.
#[cube]
fn wrapping_difference(first: usize, second: usize) -> usize {
    (first as u32 - second as u32) as usize
}

#[cube]
fn source_along(output: usize, tap: usize, #[comptime] axis: Axis) -> usize {
    wrapping_difference(output * axis.stride + tap * axis.dilation, axis.padding)
}

/// The input pixel that a tap reads for an output pixel.
#[cube]
pub fn source(output: &Point, tap: &Point, #[comptime] geometry: Geometry) -> Place {
    let at = Point {
        sample: output.sample,
        depth: source_along(output.depth, tap.depth, geometry.depth),
        row: source_along(output.row, tap.row, geometry.rows),
        column: source_along(output.column, tap.column, geometry.columns),
    };
    place(&at, geometry.depth.input, geometry.rows.input, geometry.columns.input)
}

#[cube]
fn reader_along(input: usize, tap: usize, #[comptime] axis: Axis) -> usize {
    let reach = wrapping_difference(input + axis.padding, tap * axis.dilation);
    let output = reach / axis.stride;
    select(output * axis.stride == reach, output, axis.output)
}

/// The output pixel for which a tap reads an input pixel.
#[cube]
pub fn reader(input: &Point, tap: &Point, #[comptime] geometry: Geometry) -> Place {
    let at = Point {
        sample: input.sample,
        depth: reader_along(input.depth, tap.depth, geometry.depth),
        row: reader_along(input.row, tap.row, geometry.rows),
        column: reader_along(input.column, tap.column, geometry.columns),
    };
    place(&at, geometry.depth.output, geometry.rows.output, geometry.columns.output)
}
