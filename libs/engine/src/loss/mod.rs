//! Dice and cross-entropy over a batch that is spread across workers.
//!
//! The loss is a function of a few sums over each sample's pixels. Each worker computes those of
//! its own samples and the gang exchanges them. By the chain rule, a worker's share of the gradient
//! is that of its sums, each weighted by the loss's slope. This is exact for any division.

use burn::tensor::{Slice, Tensor};
use willis_imaging::{IGNORED, Labelling};
use willis_kernels::{Kernels, LOSS_TERMS as TERMS, Map, Targets, points};
use willis_models::Head;
use willis_study::Settings;

/// Keeps the Dice of a class defined when neither truth nor prediction holds it.
const SMOOTHING: f64 = 1e-5;

/// The weighted loss of a network's heads. Its Dice term is the mean over the outputs of one minus
/// the soft Dice. Regions have a sigmoid each, and labels share a softmax.
#[derive(Clone)]
pub struct Loss<'a> {
    settings: &'a Settings,
    targets: Targets,
    heads: &'a [Head],
}

impl<'a> Loss<'a> {
    pub fn new(settings: &'a Settings, labelling: &Labelling, heads: &'a [Head]) -> Self {
        let targets = Targets {
            outputs: labelling.outputs(),
            may_overlap: labelling.has_regions(),
            ignored: labelling.ignore.map(|_| IGNORED),
            is_squared: settings.squared_dice,
        };
        Self { settings, targets, heads }
    }

    /// The sums of some samples, by sample, head, output and term. `classes` have their full size.
    pub fn sums(&self, kernels: Kernels, logits: Vec<Map>, classes: &Map) -> Tensor<1> {
        let of_head = |(logits, head): (Map, &Head)| {
            let coarse = [0, 1, 2, 3].map(|axis| {
                let cell = (classes.dims()[axis] / logits.dims()[axis]) as isize;
                Slice::new(isize::from(head.centred) * (cell / 2), None, cell)
            });
            kernels.loss_sums(logits, classes.clone().slice(coarse), &self.targets)
        };
        Tensor::cat(logits.into_iter().zip(self.heads).map(of_head).collect(), 1).flatten(0, 2)
    }

    /// The number of sums that a sample has.
    pub fn sums_per_sample(&self) -> usize {
        self.heads.len() * self.targets.outputs.len() * TERMS
    }

    /// The loss, given the sums of the whole batch, and its slope with respect to each.
    pub fn value_and_slopes(&self, sums: &[f32]) -> (f64, Vec<f32>) {
        let Settings { batch, dice_weight, cross_entropy_weight, dice_background, .. } =
            *self.settings;
        let (outputs, has_regions) = (self.targets.outputs.len(), self.targets.may_overlap);
        let first_in_dice = usize::from(!dice_background && !has_regions);
        // The samples whose sums make one Dice.
        let pooled = if self.settings.batch_dice { batch } else { 1 };
        let dice_count = (batch / pooled * (outputs - first_in_dice)) as f64;
        // nnU-Net averages the cross-entropy of regions, unless there is an ignore label.
        let likelihoods = if has_regions && self.targets.ignored.is_none() { outputs } else { 1 };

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
