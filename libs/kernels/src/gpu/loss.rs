//! The loss's sums in one pass over the logits, and their gradient in another. No probability is kept.

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable};
use super::remainder::remainder;
use crate::{LOSS_TERMS, Map, Targets};

const CLASSES: usize = 256;
const PIXELS_PER_THREAD: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Rules {
    /// Of one sample.
    pixels: usize,
    outputs: usize,
    may_overlap: bool,
    is_squared: bool,
    /// A class, or [`CLASSES`].
    ignored: usize,
}

pub fn loss_sums(logits: Map, classes: Map, targets: &Targets) -> Burn<3> {
    let ([samples, depth, rows, columns, outputs], classes) =
        (logits.dims(), Buffer::read(classes));
    let rules = Rules {
        pixels: depth * rows * columns,
        outputs,
        may_overlap: targets.may_overlap,
        is_squared: targets.is_squared,
        ignored: targets.ignored.map_or(CLASSES, usize::from),
    };
    let marks = (0..=u8::MAX)
        .flat_map(|class| targets.outputs.iter().map(move |own| f32::from(own.contains(&class))));
    // By class and output.
    let truth = classes.constant(&Vec::from_iter(marks));
    let dims = [samples, outputs, LOSS_TERMS];
    differentiable(&logits.device(), [logits.into_dispatch()], dims, move |[z]| {
        let threads = samples * rules.pixels.div_ceil(PIXELS_PER_THREAD);
        let sums = z.fresh_f32(threads * outputs * LOSS_TERMS);
        launch!(loss_forward, z, threads, z.arg(), classes.arg(), truth.arg(), sums.arg(), rules);
        (sums.total(samples * outputs * LOSS_TERMS), move |slopes: Buffer| {
            let dz = z.fresh(z.len());
            launch!(
                loss_backward,
                z,
                classes.len(),
                z.arg(),
                classes.arg(),
                truth.arg(),
                slopes.arg(),
                dz.arg(),
                rules
            );
            [dz]
        })
    })
}

/// The logarithm of the probability of each of a pixel's outputs.
#[cube]
fn log_probabilities<F: Float>(z: &[F], pixel: usize, #[comptime] rules: Rules) -> Array<f32> {
    let mut logs = Array::<f32>::new(rules.outputs);
    let mut largest = f32::cast_from(z[pixel * rules.outputs]);
    for output in 0..rules.outputs {
        logs[output] = f32::cast_from(z[pixel * rules.outputs + output]);
        largest = largest.max(logs[output]);
    }
    if comptime![rules.may_overlap] {
        for output in 0..rules.outputs {
            let logit = logs[output];
            logs[output] = logit.min(0f32) - (1f32 + (0f32 - logit.abs()).exp()).ln();
        }
    } else {
        let mut total = 0f32;
        for output in 0..rules.outputs {
            total += (logs[output] - largest).exp();
        }
        for output in 0..rules.outputs {
            logs[output] = logs[output] - largest - total.ln();
        }
    }
    logs
}

/// By part of the pixels, sample, output and term.
#[cube(launch_unchecked, create_dummy_kernel)]
fn loss_forward<F: Float>(
    threads: usize,
    z: &[F],
    classes: &[f32],
    truth: &[f32],
    sums: &mut [f32],
    #[comptime] rules: Rules,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let parts = comptime![rules.pixels.div_ceil(PIXELS_PER_THREAD)];
        let width = comptime![rules.outputs * LOSS_TERMS];
        let per_pixel = comptime![(rules.pixels as f32).recip()];
        let part = remainder(ABSOLUTE_POS, parts);
        let sample = ABSOLUTE_POS / parts;
        let mut own = Array::<f32>::new(width);
        for index in 0..width {
            own[index] = 0f32;
        }
        for place in range_stepped(part, rules.pixels, parts) {
            let pixel = sample * rules.pixels + place;
            let class = usize::cast_from(classes[pixel]);
            if class != rules.ignored {
                let logs = log_probabilities::<F>(z, pixel, rules);
                for output in 0..rules.outputs {
                    let g = truth[class * rules.outputs + output];
                    let p = logs[output].exp();
                    let likelihood = if comptime![rules.may_overlap] {
                        logs[output]
                            + f32::cast_from(z[pixel * rules.outputs + output]) * (g - 1f32)
                    } else {
                        logs[output] * g
                    };
                    own[output * LOSS_TERMS] += p * g;
                    own[output * LOSS_TERMS + 1] +=
                        g + if comptime![rules.is_squared] { p * p } else { p };
                    own[output * LOSS_TERMS + 2] += likelihood * per_pixel;
                    own[output * LOSS_TERMS + 3] += per_pixel;
                }
            }
        }
        for index in 0..width {
            sums[(part * (threads / parts) + sample) * width + index] = own[index];
        }
    }
}

/// A thread for each pixel.
#[cube(launch_unchecked, create_dummy_kernel)]
fn loss_backward<F: Float>(
    threads: usize,
    z: &[F],
    classes: &[f32],
    truth: &[f32],
    slopes: &[f32],
    dz: &mut [F],
    #[comptime] rules: Rules,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let per_pixel = comptime![(rules.pixels as f32).recip()];
        let class = usize::cast_from(classes[ABSOLUTE_POS]);
        let logs = log_probabilities::<F>(z, ABSOLUTE_POS, rules);
        // Under a softmax: the gradient of each logarithm, and the sum of those.
        let mut gradients = Array::<f32>::new(rules.outputs);
        let mut shared = 0f32;
        for output in 0..rules.outputs {
            let at = (ABSOLUTE_POS / rules.pixels * rules.outputs + output) * LOSS_TERMS;
            let g = truth[class * rules.outputs + output];
            let p = logs[output].exp();
            let of_size = if comptime![rules.is_squared] {
                2f32 * p * slopes[at + 1]
            } else {
                slopes[at + 1]
            };
            let of_dice = p * (slopes[at] * g + of_size);
            let of_likelihood = slopes[at + 2] * per_pixel;
            if comptime![rules.may_overlap] {
                gradients[output] = of_dice * (1f32 - p) + of_likelihood * (g - p);
            } else {
                gradients[output] = of_dice + of_likelihood * g;
                shared += gradients[output];
            }
        }
        for output in 0..rules.outputs {
            let gradient = gradients[output] - logs[output].exp() * shared;
            dz[ABSOLUTE_POS * rules.outputs + output] =
                F::cast_from(select(class == rules.ignored, 0f32, gradient));
        }
    }
}
