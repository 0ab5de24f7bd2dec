//! A depthwise convolution in 2D whose taps move, without a buffer of columns. Coordinates have 32
//! bits whatever the activations have.
//!
//! The input's gradient is scattered with atomic additions, whose order varies. That is before the
//! gang sums its gradients, so replicas still agree.

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable, parts};
use super::depthwise::by_tap;
use super::geometry::{Axis, Geometry};
use crate::Map;
use crate::window::{ConvShape, Direction};

pub fn deformable_depthwise(x: Map, offsets: Map, weight: Burn<5>, shape: ConvShape) -> Map {
    let (geometry @ Geometry { channels, taps, .. }, device) = (Geometry::of(shape), x.device());
    let inputs = [x.into_dispatch(), offsets.into_dispatch(), by_tap(weight).into_dispatch()];
    differentiable(
        &device,
        inputs,
        shape.target_dims(Direction::Forward),
        move |[x, offsets, weight]| {
            let y = x.fresh(shape.samples * shape.output.values());
            launch!(forward, x, y.len(), x.arg(), offsets.arg(), weight.arg(), y.arg(), geometry);
            (y, move |dy: Buffer| {
                let (pixels, width) = (dy.len() / channels, taps * channels);
                let (dx, doffsets, dweight) = (
                    x.zeros_f32(x.len()),
                    x.fresh(offsets.len()),
                    x.fresh_f32(parts(pixels, width) * width),
                );
                launch!(
                    scatter,
                    x,
                    dweight.len(),
                    x.arg(),
                    offsets.arg(),
                    weight.arg(),
                    dy.arg(),
                    dx.arg(),
                    dweight.arg(),
                    pixels,
                    geometry
                );
                launch!(
                    offset_gradient,
                    x,
                    pixels * taps,
                    x.arg(),
                    offsets.arg(),
                    weight.arg(),
                    dy.arg(),
                    doffsets.arg(),
                    geometry
                );
                [dx.cast_like(&x), doffsets, dweight.total(width)]
            })
        },
    )
}

/// Where a tap reads, between four pixels.
#[derive(CubeType)]
struct Spot {
    /// The first pixel of its sample.
    start: usize,
    /// Of the pixel above and to the left, plus 2 so that none is negative.
    row: usize,
    column: usize,
    /// How far it lies from that, from 0 to 1.
    down: f32,
    right: f32,
}

/// Far outside the map, all positions are alike.
#[cube]
fn position(output: usize, tap: usize, offset: f32, #[comptime] axis: Axis) -> f32 {
    let exact = f32::cast_from(output * axis.stride + tap * axis.dilation)
        - comptime![axis.padding as f32]
        + offset;
    exact.max(-2f32).min(comptime![axis.input as f32])
}

#[cube]
fn spot<F: Float>(offsets: &[F], pixel: usize, tap: usize, #[comptime] geometry: Geometry) -> Spot {
    let line = pixel / geometry.columns.output;
    let index = 2 * (pixel * geometry.taps + tap);
    let y = position(
        line % geometry.rows.output,
        tap / geometry.columns.taps,
        f32::cast_from(offsets[index]),
        geometry.rows,
    );
    let x = position(
        pixel % geometry.columns.output,
        tap % geometry.columns.taps,
        f32::cast_from(offsets[index + 1]),
        geometry.columns,
    );
    Spot {
        start: line / geometry.rows.output * geometry.rows.input * geometry.columns.input,
        row: usize::cast_from(y.floor() + 2f32),
        column: usize::cast_from(x.floor() + 2f32),
        down: y - y.floor(),
        right: x - x.floor(),
    }
}

#[cube]
fn is_inside(spot: &Spot, #[comptime] corner: usize, #[comptime] geometry: Geometry) -> bool {
    // Before the map, these wrap around.
    spot.row + corner / 2 - 2 < geometry.rows.input
        && spot.column + corner % 2 - 2 < geometry.columns.input
}

#[cube]
fn index_of(
    spot: &Spot,
    channel: usize,
    #[comptime] corner: usize,
    #[comptime] geometry: Geometry,
) -> usize {
    let pixel = spot.start
        + (spot.row + corner / 2 - 2) * geometry.columns.input
        + spot.column
        + corner % 2
        - 2;
    pixel * geometry.channels + channel
}

#[cube]
fn value_at<F: Float>(
    x: &[F],
    spot: &Spot,
    channel: usize,
    #[comptime] corner: usize,
    #[comptime] geometry: Geometry,
) -> f32 {
    let mut value = 0f32;
    if is_inside(spot, corner, geometry) {
        value = f32::cast_from(x[index_of(spot, channel, corner, geometry)]);
    }
    value
}

/// The weight of the near or the far pixel along an axis.
#[cube]
fn share(fraction: f32, #[comptime] is_far: bool) -> f32 {
    if comptime![is_far] { fraction } else { 1f32 - fraction }
}

#[cube]
fn weight_of(spot: &Spot, #[comptime] corner: usize) -> f32 {
    share(spot.down, comptime![corner >= 2]) * share(spot.right, comptime![corner % 2 == 1])
}

#[cube]
fn interpolate<F: Float>(
    x: &[F],
    spot: &Spot,
    channel: usize,
    #[comptime] geometry: Geometry,
) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for corner in 0..4usize {
        sum += weight_of(spot, corner) * value_at::<F>(x, spot, channel, corner, geometry);
    }
    sum
}

#[cube(launch, create_dummy_kernel)]
fn forward<F: Float>(
    threads: usize,
    x: &[F],
    offsets: &[F],
    weight: &[f32],
    y: &mut [F],
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let channel = ABSOLUTE_POS % geometry.channels;
        let mut sum = 0f32;
        for tap in 0..geometry.taps {
            let at = spot::<F>(offsets, ABSOLUTE_POS / geometry.channels, tap, geometry);
            sum += weight[tap * geometry.channels + channel]
                * interpolate::<F>(x, &at, channel, geometry);
        }
        y[ABSOLUTE_POS] = F::cast_from(sum);
    }
}

/// By part, tap and channel: the gradients of the input and of the weight.
#[cube(launch, create_dummy_kernel)]
fn scatter<F: Float>(
    threads: usize,
    x: &[F],
    offsets: &[F],
    weight: &[f32],
    dy: &[F],
    dx: &mut [Atomic<f32>],
    dweight: &mut [f32],
    pixels: usize,
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let channel = ABSOLUTE_POS % geometry.channels;
        let tap = ABSOLUTE_POS / geometry.channels % geometry.taps;
        let part = ABSOLUTE_POS / geometry.channels / geometry.taps;
        let own_weight = weight[tap * geometry.channels + channel];
        let mut sum = 0f32;
        for pixel in range_stepped(part, pixels, threads / geometry.channels / geometry.taps) {
            let at = spot::<F>(offsets, pixel, tap, geometry);
            let gradient = f32::cast_from(dy[pixel * geometry.channels + channel]);
            sum += gradient * interpolate::<F>(x, &at, channel, geometry);
            #[unroll]
            for corner in 0..4usize {
                if is_inside(&at, corner, geometry) {
                    dx[index_of(&at, channel, corner, geometry)]
                        .fetch_add(gradient * own_weight * weight_of(&at, corner));
                }
            }
        }
        dweight[ABSOLUTE_POS] = sum;
    }
}

/// A thread for each pixel and tap.
#[cube(launch, create_dummy_kernel)]
fn offset_gradient<F: Float>(
    threads: usize,
    x: &[F],
    offsets: &[F],
    weight: &[f32],
    dy: &[F],
    doffsets: &mut [F],
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let pixel = ABSOLUTE_POS / geometry.taps;
        let tap = ABSOLUTE_POS % geometry.taps;
        let at = spot::<F>(offsets, pixel, tap, geometry);
        let mut downward = 0f32;
        let mut rightward = 0f32;
        for channel in 0..geometry.channels {
            let gradient = f32::cast_from(dy[pixel * geometry.channels + channel])
                * weight[tap * geometry.channels + channel];
            let upper_left = value_at::<F>(x, &at, channel, 0usize, geometry);
            let upper_right = value_at::<F>(x, &at, channel, 1usize, geometry);
            let lower_left = value_at::<F>(x, &at, channel, 2usize, geometry);
            let lower_right = value_at::<F>(x, &at, channel, 3usize, geometry);
            downward += gradient
                * ((1f32 - at.right) * (lower_left - upper_left)
                    + at.right * (lower_right - upper_right));
            rightward += gradient
                * ((1f32 - at.down) * (upper_right - upper_left)
                    + at.down * (lower_right - lower_left));
        }
        doffsets[2 * ABSOLUTE_POS] = F::cast_from(downward);
        doffsets[2 * ABSOLUTE_POS + 1] = F::cast_from(rightward);
    }
}
