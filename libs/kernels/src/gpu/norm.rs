//! Instance and batch normalisation with a leaky ReLU, on (sample, pixel, channel).

use std::cell::OnceCell;
use std::rc::Rc;

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable, parts};
use crate::{Map, Moments, NORM_EPSILON};

const EPSILON: f32 = NORM_EPSILON as f32;

/// The rows of a group are its samples' pixels. The last group may have fewer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Sizes {
    group_rows: usize,
    channels: usize,
    parts: usize,
}

pub fn normalise(x: Map, [scale, shift]: [Burn<1>; 2], group: usize, slope: f32) -> (Map, Moments) {
    let (dims @ [samples, .., channels], device) = (x.dims(), x.device());
    let (pixels, groups) = (dims[1..4].iter().product::<usize>(), samples.div_ceil(group));
    // No part may be empty, not even in the last group.
    let sizes =
        Sizes { group_rows: group * pixels, channels, parts: parts(pixels, groups * channels) };
    let (rows, cells, found) = (samples * pixels, groups * channels, Rc::new(OnceCell::new()));
    let kept = found.clone();
    let inputs = [x.into_dispatch(), scale.into_dispatch(), shift.into_dispatch()];
    let y = differentiable(&device, inputs, dims, move |[x, scale, shift]| {
        let [offsets, squares] = [(); 2].map(|()| x.fresh_f32(sizes.parts * cells));
        let ([mean, variance], y) = ([(); 2].map(|()| x.fresh_f32(cells)), x.fresh(x.len()));
        launch!(measure, x, offsets.len(), x.arg(), offsets.arg(), squares.arg(), rows, sizes);
        launch!(
            combine,
            x,
            cells,
            x.arg(),
            offsets.arg(),
            squares.arg(),
            mean.arg(),
            variance.arg(),
            rows,
            sizes
        );
        launch!(
            forward,
            x,
            x.len(),
            x.arg(),
            mean.arg(),
            variance.arg(),
            scale.arg(),
            shift.arg(),
            y.arg(),
            slope,
            sizes
        );
        kept.get_or_init(|| [mean.clone(), variance.clone()]);
        (y, move |dy: Buffer| {
            let ([plain, weighted], dx) =
                ([(); 2].map(|()| x.fresh_f32(sizes.parts * cells)), x.fresh(x.len()));
            launch!(
                add_gradients,
                x,
                plain.len(),
                x.arg(),
                dy.arg(),
                mean.arg(),
                variance.arg(),
                scale.arg(),
                shift.arg(),
                plain.arg(),
                weighted.arg(),
                slope,
                rows,
                sizes
            );
            let [plain, weighted] = [plain, weighted].map(|parts| parts.total(cells));
            launch!(
                backward,
                x,
                x.len(),
                x.arg(),
                dy.arg(),
                mean.arg(),
                variance.arg(),
                scale.arg(),
                shift.arg(),
                plain.arg(),
                weighted.arg(),
                dx.arg(),
                slope,
                sizes
            );
            [dx, weighted.total(channels), plain.total(channels)]
        })
    });
    let [mean, variance] = found
        .get()
        .expect("the forward pass has run")
        .clone()
        .map(|own| own.into_tensor([groups, channels]));
    (y, Moments { mean, variance })
}

#[cube]
fn rows_of(group: usize, rows: usize, #[comptime] sizes: Sizes) -> usize {
    let left = rows - group * sizes.group_rows;
    select(left < sizes.group_rows, left, sizes.group_rows)
}

/// The index of a value's group and channel.
#[cube]
fn cell_of(index: usize, #[comptime] sizes: Sizes) -> usize {
    index / sizes.channels / sizes.group_rows * sizes.channels + index % sizes.channels
}

/// By part, group and channel: the mean, less the group's first value; and the squares around it.
/// Summing differences keeps a large mean from swamping the variance.
#[cube(launch, create_dummy_kernel)]
fn measure<F: Float>(
    threads: usize,
    x: &[F],
    offsets: &mut [f32],
    squares: &mut [f32],
    rows: usize,
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let channel = ABSOLUTE_POS % sizes.channels;
        let part = ABSOLUTE_POS / sizes.channels % sizes.parts;
        let group = ABSOLUTE_POS / sizes.channels / sizes.parts;
        let start = group * sizes.group_rows * sizes.channels + channel;
        let pivot = f32::cast_from(x[start + part * sizes.channels]);
        let mut count = 0f32;
        let mut sum = 0f32;
        let mut square_sum = 0f32;
        for row in range_stepped(part, rows_of(group, rows, sizes), sizes.parts) {
            let difference = f32::cast_from(x[start + row * sizes.channels]) - pivot;
            count += 1f32;
            sum += difference;
            square_sum += difference * difference;
        }
        let place = part * (threads / sizes.parts) + group * sizes.channels + channel;
        offsets[place] = pivot - f32::cast_from(x[start]) + sum / count;
        squares[place] = (square_sum - sum * sum / count).max(0f32);
    }
}

#[cube(launch, create_dummy_kernel)]
fn combine<F: Float>(
    threads: usize,
    x: &[F],
    offsets: &[f32],
    squares: &[f32],
    mean: &mut [f32],
    variance: &mut [f32],
    rows: usize,
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let group = ABSOLUTE_POS / sizes.channels;
        let own_rows = rows_of(group, rows, sizes);
        let mut offset = 0f32;
        for part in 0..sizes.parts {
            let count = (own_rows - part - 1) / sizes.parts + 1;
            offset += f32::cast_from(count) * offsets[part * threads + ABSOLUTE_POS];
        }
        offset /= f32::cast_from(own_rows);
        let mut square_sum = 0f32;
        for part in 0..sizes.parts {
            let count = (own_rows - part - 1) / sizes.parts + 1;
            let difference = offsets[part * threads + ABSOLUTE_POS] - offset;
            square_sum += squares[part * threads + ABSOLUTE_POS]
                + f32::cast_from(count) * difference * difference;
        }
        let first = x[group * sizes.group_rows * sizes.channels + ABSOLUTE_POS % sizes.channels];
        mean[ABSOLUTE_POS] = f32::cast_from(first) + offset;
        variance[ABSOLUTE_POS] = square_sum / f32::cast_from(own_rows);
    }
}

#[cube]
fn standardised<F: Float>(value: F, mean: f32, variance: f32) -> f32 {
    (f32::cast_from(value) - mean) * (variance + EPSILON).inverse_sqrt()
}

/// The factor of the leaky ReLU.
#[cube]
fn leak(shifted: f32, slope: f32) -> f32 {
    select(shifted < 0f32, slope, 1f32)
}

#[cube(launch, create_dummy_kernel)]
fn forward<F: Float>(
    threads: usize,
    x: &[F],
    mean: &[f32],
    variance: &[f32],
    scale: &[f32],
    shift: &[f32],
    y: &mut [F],
    slope: f32,
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let cell = cell_of(ABSOLUTE_POS, sizes);
        let channel = ABSOLUTE_POS % sizes.channels;
        let shifted = standardised::<F>(x[ABSOLUTE_POS], mean[cell], variance[cell])
            * scale[channel]
            + shift[channel];
        y[ABSOLUTE_POS] = F::cast_from(shifted * leak(shifted, slope));
    }
}

/// By part, group and channel: the gradient before the ReLU, and that times the standardised value.
#[cube(launch, create_dummy_kernel)]
fn add_gradients<F: Float>(
    threads: usize,
    x: &[F],
    dy: &[F],
    mean: &[f32],
    variance: &[f32],
    scale: &[f32],
    shift: &[f32],
    plain: &mut [f32],
    weighted: &mut [f32],
    slope: f32,
    rows: usize,
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let channel = ABSOLUTE_POS % sizes.channels;
        let part = ABSOLUTE_POS / sizes.channels % sizes.parts;
        let group = ABSOLUTE_POS / sizes.channels / sizes.parts;
        let cell = group * sizes.channels + channel;
        let mut plain_sum = 0f32;
        let mut weighted_sum = 0f32;
        for row in range_stepped(part, rows_of(group, rows, sizes), sizes.parts) {
            let index = (group * sizes.group_rows + row) * sizes.channels + channel;
            let standard = standardised::<F>(x[index], mean[cell], variance[cell]);
            let gradient =
                f32::cast_from(dy[index]) * leak(standard * scale[channel] + shift[channel], slope);
            plain_sum += gradient;
            weighted_sum += gradient * standard;
        }
        let place = part * (threads / sizes.parts) + cell;
        plain[place] = plain_sum;
        weighted[place] = weighted_sum;
    }
}

#[cube(launch, create_dummy_kernel)]
fn backward<F: Float>(
    threads: usize,
    x: &[F],
    dy: &[F],
    mean: &[f32],
    variance: &[f32],
    scale: &[f32],
    shift: &[f32],
    plain: &[f32],
    weighted: &[f32],
    dx: &mut [F],
    slope: f32,
    #[comptime] sizes: Sizes,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let cell = cell_of(ABSOLUTE_POS, sizes);
        let channel = ABSOLUTE_POS % sizes.channels;
        let count = f32::cast_from(rows_of(cell / sizes.channels, threads / sizes.channels, sizes));
        let standard = standardised::<F>(x[ABSOLUTE_POS], mean[cell], variance[cell]);
        let gradient = f32::cast_from(dy[ABSOLUTE_POS])
            * leak(standard * scale[channel] + shift[channel], slope);
        let centred = gradient - (plain[cell] + standard * weighted[cell]) / count;
        dx[ABSOLUTE_POS] =
            F::cast_from(centred * scale[channel] * (variance[cell] + EPSILON).inverse_sqrt());
    }
}
