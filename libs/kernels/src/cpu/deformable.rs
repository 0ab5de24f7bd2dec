//! Deformable depthwise convolution. Samples are used as they are read, so there is no column
//! buffer. Inputs are the map, its offsets and the weights as (tap, channel).

use pulp::Simd;
use rayon::prelude::*;

use super::lanes::for_vectors;
use super::{total, vectorised};
use crate::points;
use crate::window::ConvShape;

/// The four pixels around a moved tap: two of the upper row, then two of the lower.
struct Corners {
    /// Where each starts in its sample; `None` outside the map.
    starts: [Option<usize>; 4],
    /// How far the tap lies towards the lower row and the later column.
    fractions: [f32; 2],
}

impl Corners {
    #[inline(always)]
    fn new(shape: &ConvShape, pixel: usize, reach: [isize; 3], offset: &[f32]) -> Self {
        let at = [pixel / shape.output.size[2], pixel % shape.output.size[2]];
        let [_, rows, columns] = shape.input.size;
        let (mut before, mut fractions) = ([0; 2], [0.0; 2]);
        for i in 0..2 {
            // The whole part is split off first, so that the fraction keeps all of its digits.
            let whole = offset[i].floor();
            fractions[i] = offset[i] - whole;
            before[i] = (at[i] * shape.window.stride[i + 1]) as i64
                + reach[i + 1] as i64
                + i64::from(whole as i32);
        }
        let mut starts = [None; 4];
        for (corner, start) in starts.iter_mut().enumerate() {
            // Negative places wrap around to ones beyond the map.
            let [row, column] = [
                (before[0] + corner as i64 / 2) as usize,
                (before[1] + corner as i64 % 2) as usize,
            ];
            if row < rows && column < columns {
                *start = Some((row * columns + column) * shape.input.channels);
            }
        }
        Self { starts, fractions }
    }

    #[inline(always)]
    fn weights(&self) -> [f32; 4] {
        let [down, right] = self.fractions;
        [(1.0 - down) * (1.0 - right), (1.0 - down) * right, down * (1.0 - right), down * right]
    }

    #[inline(always)]
    fn pixels<'a>(&self, x: &'a [f32], zeros: &'a [f32]) -> [&'a [f32]; 4] {
        let mut pixels = [zeros; 4];
        for (pixel, start) in pixels.iter_mut().zip(self.starts) {
            if let Some(start) = start {
                *pixel = &x[start..][..zeros.len()];
            }
        }
        pixels
    }
}

pub fn forward<S: Simd>(simd: S, shape: &ConvShape, [x, offsets, weight]: [&[f32]; 3]) -> Vec<f32> {
    let (channels, [_, rows, columns]) = (shape.input.channels, shape.output.size);
    let reaches: Vec<_> = points(shape.kernel).map(|at| shape.reach(at)).collect();
    let (zeros, mut y) = (vec![0.0; channels], vec![0.0; shape.samples * shape.output.values()]);
    let lines =
        y.par_chunks_mut(columns * channels).zip(offsets.par_chunks(columns * 2 * reaches.len()));
    lines.enumerate().for_each(|(line, (y, offsets))| {
        let x = &x[line / rows * shape.input.values()..];
        vectorised(
            simd,
            #[inline(always)]
            || {
                for (column, (y, offsets)) in y
                    .chunks_exact_mut(channels)
                    .zip(offsets.chunks_exact(2 * reaches.len()))
                    .enumerate()
                {
                    for (tap, weight) in weight.chunks_exact(channels).enumerate() {
                        let corners = Corners::new(
                            shape,
                            line % rows * columns + column,
                            reaches[tap],
                            &offsets[2 * tap..],
                        );
                        let (pixels, shares) = (corners.pixels(x, &zeros), corners.weights());
                        for_vectors(
                            simd,
                            channels,
                            #[inline(always)]
                            |at| {
                                let mut sample = simd.splat_f32s(0.0);
                                for corner in 0..4 {
                                    sample = simd.mul_add_e_f32s(
                                        simd.splat_f32s(shares[corner]),
                                        at.load(pixels[corner]),
                                        sample,
                                    );
                                }
                                at.add_product(y, sample, at.load(weight));
                            },
                        );
                    }
                }
            },
        );
    });
    y
}

/// The gradients of the three inputs. Taps can land anywhere in their sample, so a sample is one task.
pub fn backward<S: Simd>(
    simd: S,
    shape: &ConvShape,
    [x, offsets, weight]: [&[f32]; 3],
    dy: &[f32],
) -> [Vec<f32>; 3] {
    let (mut dx, mut doffsets) = (vec![0.0; x.len()], vec![0.0; offsets.len()]);
    let (inputs, moves, outputs) =
        (shape.input.values(), offsets.len() / shape.samples, shape.output.values());
    let of_sample = |(sample, (dx, doffsets)): (usize, (&mut [f32], &mut [f32]))| {
        let mut dweight = vec![0.0; weight.len()];
        let inputs = [&x[sample * inputs..], &offsets[sample * moves..], weight];
        vectorised(
            simd,
            #[inline(always)]
            || {
                backward_sample(
                    simd,
                    shape,
                    inputs,
                    &dy[sample * outputs..][..outputs],
                    [dx, doffsets, &mut dweight],
                );
            },
        );
        dweight
    };
    let samples = dx.par_chunks_mut(inputs).zip(doffsets.par_chunks_mut(moves)).enumerate();
    let dweight = total(samples.map(of_sample).collect::<Vec<_>>());
    [dx, doffsets, dweight]
}

#[inline(always)]
fn backward_sample<S: Simd>(
    simd: S,
    shape: &ConvShape,
    [x, offsets, weight]: [&[f32]; 3],
    dy: &[f32],
    [dx, doffsets, dweight]: [&mut [f32]; 3],
) {
    let channels = shape.input.channels;
    let reaches: Vec<_> = points(shape.kernel).map(|at| shape.reach(at)).collect();
    let zeros = vec![0.0; channels];
    for (pixel, dy) in dy.chunks_exact(channels).enumerate() {
        for (tap, (weight, dweight)) in
            weight.chunks_exact(channels).zip(dweight.chunks_exact_mut(channels)).enumerate()
        {
            let place = 2 * (pixel * reaches.len() + tap);
            let corners = Corners::new(shape, pixel, reaches[tap], &offsets[place..]);
            let (pixels, shares) = (corners.pixels(x, &zeros), corners.weights());
            let [down, right] =
                [simd.splat_f32s(corners.fractions[0]), simd.splat_f32s(corners.fractions[1])];
            let [mut ddown, mut dright] = [simd.splat_f32s(0.0); 2];
            for_vectors(
                simd,
                channels,
                #[inline(always)]
                |at| {
                    let [a, b, c, d] = [
                        at.load(pixels[0]),
                        at.load(pixels[1]),
                        at.load(pixels[2]),
                        at.load(pixels[3]),
                    ];
                    let (upper_slope, lower_slope) = (simd.sub_f32s(b, a), simd.sub_f32s(d, c));
                    let upper = simd.mul_add_e_f32s(right, upper_slope, a);
                    let slope_down =
                        simd.sub_f32s(simd.mul_add_e_f32s(right, lower_slope, c), upper);
                    let slope_right = simd.mul_add_e_f32s(
                        down,
                        simd.sub_f32s(lower_slope, upper_slope),
                        upper_slope,
                    );
                    at.add_product(
                        dweight,
                        at.load(dy),
                        simd.mul_add_e_f32s(down, slope_down, upper),
                    );
                    let dsample = simd.mul_f32s(at.load(dy), at.load(weight));
                    ddown = simd.mul_add_e_f32s(dsample, slope_down, ddown);
                    dright = simd.mul_add_e_f32s(dsample, slope_right, dright);
                    for (start, share) in corners.starts.into_iter().zip(shares) {
                        if let Some(start) = start {
                            at.add_product(
                                &mut dx[start..][..channels],
                                dsample,
                                simd.splat_f32s(share),
                            );
                        }
                    }
                },
            );
            doffsets[place] = simd.reduce_sum_f32s(ddown);
            doffsets[place + 1] = simd.reduce_sum_f32s(dright);
        }
    }
}
