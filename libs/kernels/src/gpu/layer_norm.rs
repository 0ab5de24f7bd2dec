//! Normalising the channels of each pixel, on (pixel, channel).

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable, parts};
use crate::Map;

pub fn layer_norm(x: Map, [scale, shift]: [Burn<1>; 2], epsilon: f32) -> Map {
    let (dims @ [.., channels], device) = (x.dims(), x.device());
    let inputs = [x.into_dispatch(), scale.into_dispatch(), shift.into_dispatch()];
    differentiable(&device, inputs, dims, move |[x, scale, shift]| {
        let pixels = x.len() / channels;
        let (moments, y) = (x.fresh_f32(2 * pixels), x.fresh(x.len()));
        launch!(measure, x, pixels, x.arg(), moments.arg(), epsilon, channels);
        launch!(
            forward,
            x,
            x.len(),
            x.arg(),
            moments.arg(),
            scale.arg(),
            shift.arg(),
            y.arg(),
            channels
        );
        (y, move |dy: Buffer| {
            let (means, dx) = (x.fresh_f32(2 * pixels), x.fresh(x.len()));
            let [dscale, dshift] =
                [(); 2].map(|()| x.fresh_f32(parts(pixels, channels) * channels));
            launch!(
                average_gradients,
                x,
                pixels,
                x.arg(),
                dy.arg(),
                moments.arg(),
                scale.arg(),
                means.arg(),
                channels
            );
            launch!(
                backward,
                x,
                dscale.len(),
                x.arg(),
                dy.arg(),
                moments.arg(),
                scale.arg(),
                means.arg(),
                dx.arg(),
                dscale.arg(),
                dshift.arg(),
                pixels,
                channels
            );
            [dx, dscale.total(channels), dshift.total(channels)]
        })
    })
}

/// For each pixel, its mean and its inverse deviation.
#[cube(launch, create_dummy_kernel)]
fn measure<F: Float>(
    threads: usize,
    x: &[F],
    moments: &mut [f32],
    epsilon: f32,
    #[comptime] channels: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let mut mean = 0f32;
        for channel in 0..channels {
            mean += f32::cast_from(x[ABSOLUTE_POS * channels + channel]);
        }
        mean /= comptime![channels as f32];
        let mut squares = 0f32;
        for channel in 0..channels {
            let difference = f32::cast_from(x[ABSOLUTE_POS * channels + channel]) - mean;
            squares += difference * difference;
        }
        moments[2 * ABSOLUTE_POS] = mean;
        moments[2 * ABSOLUTE_POS + 1] =
            (squares / comptime![channels as f32] + epsilon).inverse_sqrt();
    }
}

#[cube]
fn standardised<F: Float>(value: F, moments: &[f32], pixel: usize) -> f32 {
    (f32::cast_from(value) - moments[2 * pixel]) * moments[2 * pixel + 1]
}

#[cube(launch, create_dummy_kernel)]
fn forward<F: Float>(
    threads: usize,
    x: &[F],
    moments: &[f32],
    scale: &[f32],
    shift: &[f32],
    y: &mut [F],
    #[comptime] channels: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let channel = ABSOLUTE_POS % channels;
        let standard = standardised::<F>(x[ABSOLUTE_POS], moments, ABSOLUTE_POS / channels);
        y[ABSOLUTE_POS] = F::cast_from(standard * scale[channel] + shift[channel]);
    }
}

/// For each pixel, the mean of the standardised values' gradient, and of that times those values.
#[cube(launch, create_dummy_kernel)]
fn average_gradients<F: Float>(
    threads: usize,
    x: &[F],
    dy: &[F],
    moments: &[f32],
    scale: &[f32],
    means: &mut [f32],
    #[comptime] channels: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let mut plain = 0f32;
        let mut weighted = 0f32;
        for channel in 0..channels {
            let index = ABSOLUTE_POS * channels + channel;
            let gradient = f32::cast_from(dy[index]) * scale[channel];
            plain += gradient;
            weighted += gradient * standardised::<F>(x[index], moments, ABSOLUTE_POS);
        }
        means[2 * ABSOLUTE_POS] = plain / comptime![channels as f32];
        means[2 * ABSOLUTE_POS + 1] = weighted / comptime![channels as f32];
    }
}

/// A thread for each part and channel, which also sums the parameters' gradients.
#[cube(launch, create_dummy_kernel)]
fn backward<F: Float>(
    threads: usize,
    x: &[F],
    dy: &[F],
    moments: &[f32],
    scale: &[f32],
    means: &[f32],
    dx: &mut [F],
    dscale: &mut [f32],
    dshift: &mut [f32],
    pixels: usize,
    #[comptime] channels: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let channel = ABSOLUTE_POS % channels;
        let mut plain = 0f32;
        let mut weighted = 0f32;
        for pixel in range_stepped(ABSOLUTE_POS / channels, pixels, threads / channels) {
            let index = pixel * channels + channel;
            let gradient = f32::cast_from(dy[index]);
            let standard = standardised::<F>(x[index], moments, pixel);
            plain += gradient;
            weighted += gradient * standard;
            let centred =
                gradient * scale[channel] - means[2 * pixel] - standard * means[2 * pixel + 1];
            dx[index] = F::cast_from(centred * moments[2 * pixel + 1]);
        }
        dscale[ABSOLUTE_POS] = weighted;
        dshift[ABSOLUTE_POS] = plain;
    }
}
