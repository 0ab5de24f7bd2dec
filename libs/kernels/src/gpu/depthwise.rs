//! A convolution of each channel alone. Weights are (tap, channel).

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable, parts};
use super::geometry::{Geometry, NOWHERE, read, reader};
use crate::Map;
use crate::window::{ConvShape, Direction};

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
        let mut sum = 0f32;
        for tap in 0..geometry.taps {
            let pixel = reader(ABSOLUTE_POS / geometry.channels, tap, geometry);
            if pixel != NOWHERE {
                sum += weight[tap * geometry.channels + channel]
                    * f32::cast_from(dy[pixel * geometry.channels + channel]);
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
