//! A convolution of each channel alone. Weights are (tap, channel).

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable_on_demand, vector_len};
use super::columns::{Columns, Table, Wide, column, first_row, row_step, scratch, store_row};
use super::geometry::{Geometry, Point, input_at, output_at, reader, source, tap_at};
use super::remainder::remainder;
use crate::Map;
use crate::window::{ConvShape, Direction};

/// The pixels of a thread, which share each read of a weight.
const RUN: usize = 4;
/// A thread's registers hold the gradients of so many taps.
const MOST_TAPS: usize = 9;

pub fn by_tap(weight: Burn<5>) -> Burn<2> {
    weight.flatten::<2>(1, 4).transpose()
}

pub fn depthwise(x: Map, weight: Burn<5>, bias: Option<Burn<1>>, shape: ConvShape) -> Map {
    let (geometry @ Geometry { channels, taps, .. }, device) = (Geometry::of(shape), x.device());
    let (has_bias, vector) = (bias.is_some(), vector_len(channels));
    let bias = bias.unwrap_or_else(|| Burn::empty([channels], &device));
    let inputs = [x.into_dispatch(), by_tap(weight).into_dispatch(), bias.into_dispatch()];
    differentiable_on_demand(
        &device,
        inputs,
        shape.target_dims(Direction::Forward),
        move |[x, weight, bias]| {
            let apply = move |x: &Buffer, direction| {
                let y = x.fresh(shape.target_dims(direction).iter().product());
                let (pixels, has_bias) =
                    (y.len() / channels, has_bias && direction == Direction::Forward);
                let grid = x.grid(pixels.div_ceil(RUN) * channels / vector);
                launch_on!(
                    depthwise_apply,
                    x,
                    grid,
                    vector,
                    x.arg(),
                    weight.arg(),
                    bias.arg(),
                    y.arg(),
                    pixels,
                    geometry,
                    direction,
                    has_bias
                );
                y
            };
            (
                apply(&x, Direction::Forward),
                move |dy: Buffer, [wants_x, _, wants_bias]: [bool; 3]| {
                    let held = if taps <= MOST_TAPS { taps } else { geometry.columns.taps };
                    let table =
                        Columns::new(shape.pixels(), channels, shape.pixels()).for_sums(taps);
                    let (dweight, dbias) =
                        (table.partial_sums(&x, taps), table.partial_sums(&x, 1));
                    launch_on!(
                        depthwise_weight_gradient,
                        x,
                        table.grid_for(taps / held),
                        vector,
                        x.arg(),
                        dy.arg(),
                        dweight.arg(),
                        dbias.arg(),
                        table.arg(),
                        geometry,
                        held
                    );
                    let dx = wants_x.then(|| apply(&dy, Direction::Transposed));
                    [dx, Some(table.finish(dweight)), wants_bias.then(|| table.finish(dbias))]
                },
            )
        },
    )
}

/// The tap at `index` of the stretch of `len` with this number, which is all taps or one line of them.
#[cube]
fn tap_in(
    stretch: usize,
    index: usize,
    #[comptime] len: usize,
    #[comptime] geometry: Geometry,
) -> Point {
    if comptime![len == geometry.taps] {
        tap_at(index, geometry)
    } else {
        let first = tap_at(stretch * len, geometry);
        Point { sample: first.sample, depth: first.depth, row: first.row, column: index }
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn depthwise_apply<F: Float, N: Size>(
    x: &[Vector<F, N>],
    weight: &[Vector<f32, N>],
    bias: &[Vector<f32, N>],
    y: &mut [Vector<F, N>],
    pixels: usize,
    #[comptime] geometry: Geometry,
    #[comptime] direction: Direction,
    #[comptime] has_bias: bool,
    #[define(F)] _element: ElemType,
) {
    let (vectors, width) = (geometry.channels / N::value(), comptime![geometry.columns.taps]);
    let (first, own) = (ABSOLUTE_POS / vectors * RUN, remainder(ABSOLUTE_POS, vectors));
    let mut sums = Array::<Wide<N>>::new(RUN);
    #[unroll]
    for index in 0..RUN {
        sums[index] = if comptime![has_bias] { bias[own] } else { Wide::<N>::new(0f32) };
    }
    for line in 0..comptime![geometry.taps / width] {
        #[unroll]
        for column in 0..width {
            let tap = tap_in(line, column, width, geometry);
            let factor = weight[(line * width + column) * vectors + own];
            #[unroll]
            for index in 0..RUN {
                let pixel = (first + index).min(pixels - 1);
                let from = if comptime![direction == Direction::Forward] {
                    source(&output_at(pixel, geometry), &tap, geometry)
                } else {
                    reader(&input_at(pixel, geometry), &tap, geometry)
                };
                sums[index] +=
                    factor * read_or_zero::<F, N>(x, from.index * vectors + own, from.is_inside);
            }
        }
    }
    #[unroll]
    for index in 0..RUN {
        if first + index < pixels {
            y[(first + index) * vectors + own] = Vector::cast_from(sums[index]);
        }
    }
}

/// Only the read is conditional, so that the compiler can start several at once.
#[cube]
pub fn read_or_zero<F: Float, N: Size>(
    x: &[Vector<F, N>],
    index: usize,
    is_inside: bool,
) -> Wide<N> {
    let mut value = Vector::<F, N>::new(F::new(0f32));
    if is_inside {
        value = x[index];
    }
    Wide::<N>::cast_from(value)
}

/// By part, tap and channel. Each layer of cubes takes `held` taps, and the first the bias too.
#[cube(launch_unchecked, create_dummy_kernel)]
fn depthwise_weight_gradient<F: Float, N: Size>(
    x: &[Vector<F, N>],
    dy: &[Vector<F, N>],
    dweight: &mut [Vector<f32, N>],
    dbias: &mut [Vector<f32, N>],
    table: Table,
    #[comptime] geometry: Geometry,
    #[comptime] held: usize,
    #[define(F)] _element: ElemType,
) {
    let (part, stretch, own) = (CUBE_POS_Y as usize, CUBE_POS_Z as usize, column(&table));
    let vectors = geometry.channels / N::value();
    let mut plain = Wide::<N>::new(0f32);
    let mut sums = Array::<Wide<N>>::new(held);
    #[unroll]
    for index in 0..held {
        sums[index] = Wide::<N>::new(0f32);
    }
    for pixel in range_stepped(first_row(&table), table.rows, row_step(&table)) {
        let gradient = Wide::<N>::cast_from(dy[pixel * vectors + own]);
        let at = output_at(pixel, geometry);
        plain += gradient;
        #[unroll]
        for index in 0..held {
            let from = source(&at, &tap_in(stretch, index, held, geometry), geometry);
            sums[index] +=
                gradient * read_or_zero::<F, N>(x, from.index * vectors + own, from.is_inside);
        }
    }
    let mut scratch = scratch::<N>();
    #[unroll]
    for index in 0..held {
        store_row::<N>(
            sums[index],
            dweight,
            part * geometry.taps + stretch * held + index,
            &mut scratch,
            &table,
        );
    }
    if stretch == 0 {
        store_row::<N>(plain, dbias, part, &mut scratch, &table);
    }
}
