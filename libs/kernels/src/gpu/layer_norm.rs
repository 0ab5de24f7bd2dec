//! Normalising the channels of each pixel, on (pixel, channel).

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, Grid, THREADS, differentiable};
use super::columns::{Wide, scratch, sum_down};
use super::rows::{Fold, Rows, column_of, fold_row, read_row, row_in, write_at};
use crate::Map;

/// In the backward pass each cube sums the parameters' gradients, over so many bands of rows at least.
const LEAST_BANDS: usize = 4;
const MOST_CUBES: usize = 1024;

pub fn layer_norm(x: Map, [scale, shift]: [Burn<1>; 2], epsilon: f32) -> Map {
    let (dims @ [.., channels], device) = (x.dims(), x.device());
    let inputs = [x.into_dispatch(), scale.into_dispatch(), shift.into_dispatch()];
    differentiable(&device, inputs, dims, move |[x, scale, shift]| {
        let (pixels, rows) = (x.len() / channels, Rows::new(channels));
        let (moments, y) = (x.fresh_f32(2 * pixels), x.fresh(x.len()));
        launch_on!(
            layer_norm_forward,
            x,
            rows.grid(pixels),
            rows.vector,
            x.arg(),
            scale.arg(),
            shift.arg(),
            moments.arg(),
            y.arg(),
            epsilon,
            pixels,
            rows
        );
        (y, move |dy: Buffer| {
            let cubes = pixels.div_ceil(rows.per_cube() * LEAST_BANDS).min(MOST_CUBES);
            let (dx, [dscale, dshift]) =
                (x.fresh(x.len()), [(); 2].map(|()| x.fresh_f32(cubes * channels)));
            launch_on!(
                layer_norm_backward,
                x,
                Grid::new([cubes, 1, 1], THREADS),
                rows.vector,
                x.arg(),
                dy.arg(),
                scale.arg(),
                moments.arg(),
                dx.arg(),
                dscale.arg(),
                dshift.arg(),
                pixels,
                rows
            );
            [dx, dscale.total(channels), dshift.total(channels)]
        })
    })
}

#[cube]
fn mean<N: Size>(sum: Wide<N>, #[comptime] rows: Rows) -> Wide<N> {
    fold_row::<N>(sum, rows, Fold::Sum) * Wide::<N>::new(comptime![rows.width().recip()])
}

/// Also leaves each pixel's mean and inverse deviation.
#[cube(launch_unchecked, create_dummy_kernel)]
fn layer_norm_forward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    scale: &[Vector<f32, N>],
    shift: &[Vector<f32, N>],
    moments: &mut [f32],
    y: &mut [Vector<F, N>],
    epsilon: f32,
    pixels: usize,
    #[comptime] rows: Rows,
    #[define(F)] _element: ElemType,
) {
    let pixel = row_in(CUBE_POS_X as usize, rows);
    let values = read_row::<F, N>(x, pixel, pixels, 0f32, rows);
    let scale = read_row::<f32, N>(scale, 0, 1, 0f32, rows);
    let shift = read_row::<f32, N>(shift, 0, 1, 0f32, rows);
    let mut sum = Wide::<N>::new(0f32);
    #[unroll]
    for index in 0..rows.held {
        sum += values[index];
    }
    let centre = mean::<N>(sum, rows);
    let mut squares = Wide::<N>::new(0f32);
    #[unroll]
    for index in 0..rows.held {
        if column_of(index, rows) < rows.vectors {
            squares += (values[index] - centre) * (values[index] - centre);
        }
    }
    let inverse_deviation = (mean::<N>(squares, rows).extract(0usize) + epsilon).inverse_sqrt();
    #[unroll]
    for index in 0..rows.held {
        let standard = (values[index] - centre) * Wide::<N>::new(inverse_deviation);
        write_at::<F, N>(y, pixel, pixels, index, standard * scale[index] + shift[index], rows);
    }
    if pixel < pixels && column_of(0, rows) == 0 {
        moments[2 * pixel] = centre.extract(0usize);
        moments[2 * pixel + 1] = inverse_deviation;
    }
}

/// The parameters' gradients go by cube and channel.
#[cube(launch_unchecked, create_dummy_kernel)]
fn layer_norm_backward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    dy: &[Vector<F, N>],
    scale: &[Vector<f32, N>],
    moments: &[f32],
    dx: &mut [Vector<F, N>],
    dscale: &mut [Vector<f32, N>],
    dshift: &mut [Vector<f32, N>],
    pixels: usize,
    #[comptime] rows: Rows,
    #[define(F)] _element: ElemType,
) {
    let (cube, cubes) = (CUBE_POS_X as usize, CUBE_COUNT_X as usize);
    let scale = read_row::<f32, N>(scale, 0, 1, 0f32, rows);
    let mut sums = Array::<Wide<N>>::new(2 * rows.held);
    #[unroll]
    for index in 0..2 * rows.held {
        sums[index] = Wide::<N>::new(0f32);
    }
    for band in range_stepped(cube, pixels.div_ceil(comptime![rows.per_cube()]), cubes) {
        let pixel = row_in(band, rows);
        let mut standard = read_row::<F, N>(x, pixel, pixels, 0f32, rows);
        let gradient = read_row::<F, N>(dy, pixel, pixels, 0f32, rows);
        let centre = Wide::<N>::new(moments[2 * pixel.min(pixels - 1)]);
        let inverse_deviation = Wide::<N>::new(moments[2 * pixel.min(pixels - 1) + 1]);
        let mut plain = Wide::<N>::new(0f32);
        let mut weighted = Wide::<N>::new(0f32);
        #[unroll]
        for index in 0..rows.held {
            standard[index] = (standard[index] - centre) * inverse_deviation;
            sums[2 * index] += gradient[index] * standard[index];
            sums[2 * index + 1] += gradient[index];
            plain += gradient[index] * scale[index];
            weighted += gradient[index] * scale[index] * standard[index];
        }
        let (plain, weighted) = (mean::<N>(plain, rows), mean::<N>(weighted, rows));
        #[unroll]
        for index in 0..rows.held {
            let centred = gradient[index] * scale[index] - plain - standard[index] * weighted;
            write_at::<F, N>(dx, pixel, pixels, index, centred * inverse_deviation, rows);
        }
    }
    let mut scratch = scratch::<N>();
    #[unroll]
    for index in 0..rows.held {
        let weighted = sum_down::<N>(sums[2 * index], &mut scratch, rows.across);
        let plain = sum_down::<N>(sums[2 * index + 1], &mut scratch, rows.across);
        if (UNIT_POS as usize) < rows.across {
            write_at::<f32, N>(dscale, cube, cubes, index, weighted, rows);
            write_at::<f32, N>(dshift, cube, cubes, index, plain, rows);
        }
    }
}
