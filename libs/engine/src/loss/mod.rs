//! Dice and cross-entropy over a batch that is spread across workers.
//!
//! The loss is a function of a few sums over each sample's pixels. Each worker computes those of
//! its own samples and the gang exchanges them. By the chain rule, a worker's share of the gradient
//! is that of its sums, each weighted by the loss's slope. This is exact for any division.

use burn::tensor::Tensor;
use burn::tensor::activation::{log_sigmoid, log_softmax};
use willis_dataset::Sample;
use willis_imaging::{IGNORED, Labelling};
use willis_kernels::{Map, points};
use willis_models::Head;
use willis_study::Settings;

use crate::Compute;

/// Keeps the Dice of a class defined when neither truth nor prediction holds it.
const SMOOTHING: f64 = 1e-5;
/// With `p` the probability and `g` the truth: `Σpg`; `Σp + Σg`, or `Σp² + Σg`; the log-likelihood
/// per pixel; and the share of the pixels that are not ignored.
const TERMS: usize = 4;

/// The weighted loss of a network's heads. Its Dice term is the mean over the outputs of one minus
/// the soft Dice. Regions have a sigmoid each, and labels share a softmax.
pub struct Loss<'a> {
    settings: &'a Settings,
    labelling: &'a Labelling,
    /// The classes of each output.
    outputs: Vec<Vec<u8>>,
    heads: &'a [Head],
    /// Of the samples.
    extent: [usize; 3],
}

impl<'a> Loss<'a> {
    pub fn new(
        settings: &'a Settings,
        labelling: &'a Labelling,
        heads: &'a [Head],
        extent: [usize; 3],
    ) -> Self {
        Self { settings, labelling, outputs: labelling.outputs(), heads, extent }
    }

    /// The sums of these samples, by sample, head, output and term.
    pub fn sums(&self, compute: &Compute, logits: Vec<Map>, samples: &[Sample]) -> Tensor<1> {
        let of_head = |(logits, head)| self.sums_of_head(compute, logits, head, samples);
        Tensor::cat(logits.into_iter().zip(self.heads).map(of_head).collect(), 1).flatten(0, 2)
    }

    fn sums_of_head(
        &self,
        compute: &Compute,
        logits: Map,
        head: &Head,
        samples: &[Sample],
    ) -> Tensor<3> {
        let [count, depth, rows, columns, outputs] = logits.dims();
        let (classes, pixels) =
            (self.classes_for(head, [depth, rows, columns], samples), depth * rows * columns);
        let mut truth = Vec::with_capacity(count * outputs * pixels);
        for classes in classes.chunks_exact(pixels) {
            for output in &self.outputs {
                let mut marks = [0.0; 256];
                output.iter().for_each(|&class| marks[usize::from(class)] = 1.0);
                truth.extend(classes.iter().map(|&class| marks[usize::from(class)]));
            }
        }
        let truth = compute.tensor(truth, [count, outputs, pixels]).autodiff();
        // Copied output by output, so that every operation below runs along long rows.
        let logits = logits.flatten::<3>(1, 3).swap_dims(1, 2).flatten::<1>(0, 2);
        let logits = logits.reshape([count, outputs, pixels]);
        let (mut p, mut likelihood) = if self.labelling.has_regions() {
            let log_p = log_sigmoid(logits.clone());
            (log_p.clone().exp(), log_p + logits * (truth.clone() - 1.0))
        } else {
            let log_p = log_softmax(logits, 1);
            (log_p.clone().exp(), log_p * truth.clone())
        };
        if self.labelling.ignore.is_some() {
            let counted = classes.iter().map(|&class| f32::from(class != IGNORED)).collect();
            let counted = compute.tensor(counted, [count, 1, pixels]).autodiff();
            (p, likelihood) = (p * counted.clone(), likelihood * counted);
        }
        let predicted = if self.settings.squared_dice { p.clone().square() } else { p.clone() };
        let [overlap, size, likelihood] =
            [p * truth.clone(), predicted + truth, likelihood].map(|term| term.sum_dim(2));
        let share = |own: &[u8]| {
            own.iter().filter(|&&class| class != IGNORED).count() as f32 / pixels as f32
        };
        let shares =
            classes.chunks_exact(pixels).flat_map(|own| std::iter::repeat_n(share(own), outputs));
        let shares = compute.tensor(shares.collect(), [count, outputs, 1]).autodiff();
        Tensor::cat(vec![overlap, size, likelihood / pixels as f64, shares], 2)
    }

    /// The samples' classes at a head's size, one sample after another.
    fn classes_for(&self, head: &Head, size: [usize; 3], samples: &[Sample]) -> Vec<u8> {
        let full = self.extent;
        if size == full {
            return samples.iter().map(|sample| &sample.classes[..]).collect::<Vec<_>>().concat();
        }
        let source = |at: [usize; 3]| {
            let [d, r, c] = [0, 1, 2].map(|i| {
                at[i] * (full[i] / size[i]) + usize::from(head.centred) * (full[i] / size[i] / 2)
            });
            (d * full[1] + r) * full[2] + c
        };
        let sources: Vec<_> = points(size).map(source).collect();
        samples
            .iter()
            .flat_map(|sample| sources.iter().map(|&source| sample.classes[source]))
            .collect()
    }

    /// The number of sums that a sample has.
    pub fn sums_per_sample(&self) -> usize {
        self.heads.len() * self.outputs.len() * TERMS
    }

    /// The loss, given the sums of the whole batch, and its slope with respect to each.
    pub fn value_and_slopes(&self, sums: &[f32]) -> (f64, Vec<f32>) {
        let Settings { batch, dice_weight, cross_entropy_weight, dice_background, .. } =
            *self.settings;
        let (outputs, has_regions) = (self.outputs.len(), self.labelling.has_regions());
        let first_in_dice = usize::from(!dice_background && !has_regions);
        // The samples whose sums make one Dice.
        let pooled = if self.settings.batch_dice { batch } else { 1 };
        let dice_count = (batch / pooled * (outputs - first_in_dice)) as f64;
        // nnU-Net averages the cross-entropy of regions, unless there is an ignore label.
        let likelihoods = if has_regions && self.labelling.ignore.is_none() { outputs } else { 1 };

        let (mut value, mut slopes) = (0.0, vec![0.0; sums.len()]);
        for [head, output, _] in points([self.heads.len(), outputs, 1]) {
            let (weight, offset) = (self.heads[head].weight, (head * outputs + output) * TERMS);
            let starts: Vec<_> =
                (0..batch).map(|sample| sample * self.sums_per_sample() + offset).collect();
            let total = |starts: &[usize], term: usize| {
                starts.iter().map(|start| f64::from(sums[start + term])).sum::<f64>()
            };
            let mut set_slope = |starts: &[usize], term: usize, slope: f64| {
                starts.iter().for_each(|start| slopes[start + term] = slope as f32);
            };
            let counted = total(&starts, 3) * likelihoods as f64;
            if counted > 0.0 {
                value -= weight * cross_entropy_weight * total(&starts, 2) / counted;
                set_slope(&starts, 2, -weight * cross_entropy_weight / counted);
            }
            for starts in starts.chunks(pooled).filter(|_| output >= first_in_dice) {
                let (per_dice, size) =
                    (weight * dice_weight / dice_count, total(starts, 1) + SMOOTHING);
                let dice = (2.0 * total(starts, 0) + SMOOTHING) / size;
                value += per_dice * (1.0 - dice);
                set_slope(starts, 0, -2.0 * per_dice / size);
                set_slope(starts, 1, per_dice * dice / size);
            }
        }
        (value, slopes)
    }
}

#[cfg(test)]
mod tests;
