//! A depthwise convolution in 2D whose taps move, without a buffer of columns. Coordinates have 32
//! bits whatever the activations have.
//!
//! The input's gradient is scattered with atomic additions, whose order varies. That is before the
//! gang sums its gradients, so replicas still agree.

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable, vector_len};
use super::columns::{Columns, Table, Wide, column, first_row, row_step, scratch, store_row};
use super::cores::{Cores, is_on};
use super::depthwise::{by_tap, read_or_zero};
use super::geometry::{Axis, Geometry};
use super::remainder::remainder;
use super::rows::{Fold, fold_neighbours};
use crate::Map;
use crate::window::{ConvShape, Direction};

/// The threads that share the channels of an offset's gradient.
const SHARERS: usize = 4;

pub fn deformable_depthwise(x: Map, offsets: Map, weight: Burn<5>, shape: ConvShape) -> Map {
    let (geometry @ Geometry { channels, taps, .. }, device) = (Geometry::of(shape), x.device());
    let inputs = [x.into_dispatch(), offsets.into_dispatch(), by_tap(weight).into_dispatch()];
    differentiable(
        &device,
        inputs,
        shape.target_dims(Direction::Forward),
        move |[x, offsets, weight]| {
            let (y, vector) =
                (x.fresh(shape.samples * shape.output.values()), vector_len(channels));
            let (pixels, threads) = (shape.pixels(), y.len() / vector);
            launch_on!(
                deformable_forward,
                x,
                x.grid(threads),
                vector,
                x.arg(),
                offsets.arg(),
                weight.arg(),
                y.arg(),
                threads,
                geometry
            );
            (y, move |dy: Buffer| {
                let table = Columns::new(pixels, channels, pixels).for_sums(taps);
                let (dx, doffsets, dweight) =
                    (x.zeros_f32(x.len()), x.fresh(offsets.len()), table.partial_sums(&x, taps));
                launch!(
                    deformable_scatter,
                    x,
                    dy.len(),
                    offsets.arg(),
                    weight.arg(),
                    dy.arg(),
                    dx.arg(),
                    geometry
                );
                launch_on!(
                    deformable_weight_gradient,
                    x,
                    table.grid_for(taps),
                    vector,
                    x.arg(),
                    offsets.arg(),
                    dy.arg(),
                    dweight.arg(),
                    table.arg(),
                    geometry
                );
                launch_on!(
                    deformable_offset_gradient,
                    x,
                    x.grid(pixels * taps * SHARERS),
                    vector,
                    x.arg(),
                    offsets.arg(),
                    weight.arg(),
                    dy.arg(),
                    doffsets.arg(),
                    pixels * taps,
                    geometry
                );
                [dx.cast(x.dtype()), doffsets, table.finish(dweight)]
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
        remainder(line, geometry.rows.output),
        tap / geometry.columns.taps,
        f32::cast_from(offsets[index]),
        geometry.rows,
    );
    let x = position(
        remainder(pixel, geometry.columns.output),
        remainder(tap, geometry.columns.taps),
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
fn pixel_at(spot: &Spot, #[comptime] corner: usize, #[comptime] geometry: Geometry) -> usize {
    spot.start + (spot.row + corner / 2 - 2) * geometry.columns.input + spot.column + corner % 2 - 2
}

/// `own` counts a pixel's vectors.
#[cube]
fn value_at<F: Float, N: Size>(
    x: &[Vector<F, N>],
    spot: &Spot,
    own: usize,
    #[comptime] corner: usize,
    #[comptime] geometry: Geometry,
) -> Wide<N> {
    let index = pixel_at(spot, corner, geometry) * (geometry.channels / N::value()) + own;
    read_or_zero::<F, N>(x, index, is_inside(spot, corner, geometry))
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
fn interpolate<F: Float, N: Size>(
    x: &[Vector<F, N>],
    spot: &Spot,
    own: usize,
    #[comptime] geometry: Geometry,
) -> Wide<N> {
    let mut sum = Wide::<N>::new(0f32);
    #[unroll]
    for corner in 0..4usize {
        sum += Wide::<N>::new(weight_of(spot, corner))
            * value_at::<F, N>(x, spot, own, corner, geometry);
    }
    sum
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn deformable_forward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    offsets: &[F],
    weight: &[Vector<f32, N>],
    y: &mut [Vector<F, N>],
    threads: usize,
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let vectors = geometry.channels / N::value();
        let own = remainder(ABSOLUTE_POS, vectors);
        let mut sum = Wide::<N>::new(0f32);
        for tap in 0..geometry.taps {
            let at = spot::<F>(offsets, ABSOLUTE_POS / vectors, tap, geometry);
            sum += weight[tap * vectors + own] * interpolate::<F, N>(x, &at, own, geometry);
        }
        y[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}

/// CubeCL's own addition waits for the old value.
#[cube]
fn add_at<F: Float>(sums: &mut [Atomic<f32>], index: usize, value: f32) {
    if is_on::<F>(Cores::None) {
        sums[index].fetch_add(value);
    } else {
        gpu_asm!(
            "red.global.add.f32 [{sum}], {value};",
            sum = mem_inout(_) sums[index..].as_ptr(), value = in(_) value, options(explicit_mem),
        );
    }
}

/// The input's gradient. A thread has one channel, so that a warp's additions share their trips to memory.
#[cube(launch_unchecked, create_dummy_kernel)]
fn deformable_scatter<F: Float>(
    threads: usize,
    offsets: &[F],
    weight: &[f32],
    dy: &[F],
    dx: &mut [Atomic<f32>],
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let (channel, gradient) =
            (remainder(ABSOLUTE_POS, geometry.channels), f32::cast_from(dy[ABSOLUTE_POS]));
        for tap in 0..geometry.taps {
            let at = spot::<F>(offsets, ABSOLUTE_POS / geometry.channels, tap, geometry);
            let weighted = gradient * weight[tap * geometry.channels + channel];
            #[unroll]
            for corner in 0..4usize {
                if is_inside(&at, corner, geometry) {
                    let index = pixel_at(&at, corner, geometry) * geometry.channels + channel;
                    add_at::<F>(dx, index, weighted * weight_of(&at, corner));
                }
            }
        }
    }
}

/// By part, tap and channel. Each layer of cubes takes a tap.
#[cube(launch_unchecked, create_dummy_kernel)]
fn deformable_weight_gradient<F: Float, N: Size>(
    x: &[Vector<F, N>],
    offsets: &[F],
    dy: &[Vector<F, N>],
    dweight: &mut [Vector<f32, N>],
    table: Table,
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    let (tap, own) = (CUBE_POS_Z as usize, column(&table));
    let mut sum = Wide::<N>::new(0f32);
    for pixel in range_stepped(first_row(&table), table.rows, row_step(&table)) {
        let at = spot::<F>(offsets, pixel, tap, geometry);
        sum += Wide::<N>::cast_from(dy[pixel * table.vectors + own])
            * interpolate::<F, N>(x, &at, own, geometry);
    }
    store_row::<N>(
        sum,
        dweight,
        CUBE_POS_Y as usize * geometry.taps + tap,
        &mut scratch::<N>(),
        &table,
    );
}

/// Threads beyond the last pair of a pixel and a tap repeat it.
#[cube(launch_unchecked, create_dummy_kernel)]
fn deformable_offset_gradient<F: Float, N: Size>(
    x: &[Vector<F, N>],
    offsets: &[F],
    weight: &[Vector<f32, N>],
    dy: &[Vector<F, N>],
    doffsets: &mut [F],
    pairs: usize,
    #[comptime] geometry: Geometry,
    #[define(F)] _element: ElemType,
) {
    let vectors = geometry.channels / N::value();
    let pair = select(ABSOLUTE_POS < pairs * SHARERS, ABSOLUTE_POS / SHARERS, pairs - 1);
    let (pixel, tap) = (pair / geometry.taps, remainder(pair, geometry.taps));
    let at = spot::<F>(offsets, pixel, tap, geometry);
    // Of the value at each corner.
    let mut gradients = Array::<f32>::new(4usize);
    #[unroll]
    for corner in 0..4usize {
        gradients[corner] = 0f32;
    }
    for own in range_stepped(ABSOLUTE_POS % SHARERS, vectors, SHARERS) {
        let gradient =
            Wide::<N>::cast_from(dy[pixel * vectors + own]) * weight[tap * vectors + own];
        #[unroll]
        for corner in 0..4usize {
            let value = value_at::<F, N>(x, &at, own, corner, geometry);
            #[unroll]
            for index in 0..N::value() {
                gradients[corner] += gradient.extract(index) * value.extract(index);
            }
        }
    }
    let downward = (1f32 - at.right) * (gradients[2] - gradients[0])
        + at.right * (gradients[3] - gradients[1]);
    let rightward =
        (1f32 - at.down) * (gradients[1] - gradients[0]) + at.down * (gradients[3] - gradients[2]);
    doffsets[2 * pair] = F::cast_from(fold_neighbours(downward, SHARERS, Fold::Sum));
    doffsets[2 * pair + 1] = F::cast_from(fold_neighbours(rightward, SHARERS, Fold::Sum));
}
