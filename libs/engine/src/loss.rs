//! Dice and cross-entropy over a batch that is spread across workers.
//!
//! The loss is a function of a few sums over each sample's pixels. Each worker computes those of
//! its own samples and the gang exchanges them. By the chain rule, a worker's share of the gradient
//! is that of its sums, each weighted by the loss's slope. This is exact for any division.

use burn::tensor::Tensor;
use burn::tensor::activation::log_softmax;
use willis_dataset::Sample;
use willis_kernels::{Map, points};
use willis_models::{Head, Network};
use willis_study::Settings;

use crate::Compute;

/// Keeps the Dice of a class defined when neither truth nor prediction holds it.
const SMOOTHING: f64 = 1e-5;
/// With `p` the softmax and `g` the one-hot truth: `Σpg`; `Σp + Σg`, or `Σp² + Σg`; and the mean of
/// `g log p`.
const TERMS: usize = 3;

/// The weighted loss of a network's heads. Its Dice term is the mean over all classes, background
/// included, of one minus the soft Dice.
pub struct Loss<'a> {
    pub settings: &'a Settings,
    pub network: &'a Network,
}

impl Loss<'_> {
    /// The sums of these samples, by sample, head, class and term.
    pub fn sums(&self, compute: &Compute, logits: Vec<Map>, samples: &[Sample]) -> Tensor<1> {
        let of_head = |(logits, head)| self.sums_of_head(compute, logits, head, samples);
        Tensor::cat(logits.into_iter().zip(self.network.heads()).map(of_head).collect(), 1)
            .flatten(0, 2)
    }

    fn sums_of_head(
        &self,
        compute: &Compute,
        logits: Map,
        head: &Head,
        samples: &[Sample],
    ) -> Tensor<3> {
        let ([count, depth, rows, columns, classes], full) =
            (logits.dims(), self.network.spec().extent());
        let (size, pixels) = ([depth, rows, columns], depth * rows * columns);
        let source = |at: [usize; 3]| {
            let [d, r, c] = [0, 1, 2].map(|i| {
                at[i] * (full[i] / size[i]) + usize::from(head.centred) * (full[i] / size[i] / 2)
            });
            (d * full[1] + r) * full[2] + c
        };
        let sources: Vec<usize> =
            if size == full { (0..pixels).collect() } else { points(size).map(source).collect() };
        let mut truth = vec![0.0; count * classes * pixels];
        for (sample, truth) in samples.iter().zip(truth.chunks_exact_mut(classes * pixels)) {
            for (pixel, &source) in sources.iter().enumerate() {
                truth[usize::from(sample.classes[source]) * pixels + pixel] = 1.0;
            }
        }
        let truth = compute.tensor(truth, [count, classes, pixels]).autodiff();
        // Copied class by class, so that every operation below runs along long rows.
        let logits = logits.flatten::<3>(1, 3).swap_dims(1, 2).flatten::<1>(0, 2);
        let log_p = log_softmax(logits.reshape([count, classes, pixels]), 1);
        let p = log_p.clone().exp();
        let predicted = if self.settings.squared_dice { p.clone().square() } else { p.clone() };
        let [overlap, size, likelihood] =
            [p * truth.clone(), predicted + truth.clone(), log_p * truth]
                .map(|term| term.sum_dim(2));
        Tensor::cat(vec![overlap, size, likelihood / pixels as f64], 2)
    }

    /// The number of sums that a sample has.
    pub fn sums_per_sample(&self) -> usize {
        self.network.heads().len() * self.network.spec().classes * TERMS
    }

    /// The loss, given the sums of the whole batch, and its slope with respect to each.
    pub fn value_and_slopes(&self, sums: &[f32]) -> (f64, Vec<f32>) {
        let Settings { batch, dice_weight, cross_entropy_weight, .. } = *self.settings;
        let classes = self.network.spec().classes;
        // The samples whose sums make one Dice.
        let pooled = if self.settings.batch_dice { batch } else { 1 };
        let (mut value, mut slopes) = (0.0, vec![0.0; sums.len()]);
        for [first, head, class] in points([batch / pooled, self.network.heads().len(), classes]) {
            let start =
                |sample: usize| sample * self.sums_per_sample() + (head * classes + class) * TERMS;
            let starts = (first * pooled..(first + 1) * pooled).map(start);
            let [overlap, size, likelihood] = [0, 1, 2]
                .map(|term| starts.clone().map(|start| f64::from(sums[start + term])).sum::<f64>());
            let weight = self.network.heads()[head].weight;
            let (per_dice, per_sample) = (
                weight * dice_weight / (batch / pooled * classes) as f64,
                weight * cross_entropy_weight / batch as f64,
            );
            let dice = (2.0 * overlap + SMOOTHING) / (size + SMOOTHING);
            value += per_dice * (1.0 - dice) - per_sample * likelihood;
            let own = [
                -2.0 * per_dice / (size + SMOOTHING),
                per_dice * dice / (size + SMOOTHING),
                -per_sample,
            ];
            starts.for_each(|start| {
                slopes[start..][..TERMS].copy_from_slice(&own.map(|slope| slope as f32))
            });
        }
        (value, slopes)
    }
}

#[cfg(test)]
mod tests {
    use willis_study::{Architecture, Recipe};

    use super::*;
    use crate::device::read;

    /// Of two samples with three classes, whose logits are `3 sin(i)` in memory order.
    fn loss(settings: &Settings) -> f64 {
        let (compute, network) = (Compute::cpu(), Network::new(settings.network(2)));
        let [depth, rows, columns] = network.spec().extent();
        let pixels = depth * rows * columns;
        let sample = |first: usize| Sample {
            image: vec![],
            classes: (first..first + pixels)
                .map(|i| (i * i / 7 % (2 + first / pixels)) as u8)
                .collect(),
        };
        let logits = |level: usize| {
            let dims = [2, depth, rows >> level, columns >> level, 3];
            compute
                .tensor(
                    (0..dims.iter().product()).map(|i: usize| 3.0 * (i as f32).sin()).collect(),
                    dims,
                )
                .autodiff()
        };
        let loss = Loss { settings, network: &network };
        let sums = loss.sums(
            &compute,
            (0..network.heads().len()).map(logits).collect(),
            &[sample(0), sample(pixels)],
        );
        loss.value_and_slopes(&read(sums).unwrap()).0
    }

    /// The numbers come from `benches/references/losses.py`.
    #[test]
    fn each_recipes_loss_matches_pytorch() {
        let settings = |recipe: Recipe, architecture, size: &[usize]| Settings {
            batch: 2,
            size: size.into(),
            ..recipe.defaults(architecture, vec!["image".into()], vec![])
        };
        let supervised = Settings {
            deep_supervision: Some(true),
            ..settings(Recipe::Slices, Architecture::Unet2d, &[32, 32])
        };
        for (settings, expected) in [
            (settings(Recipe::Slices, Architecture::Unet2d, &[32, 32]), 1.175822),
            (supervised, 1.179702),
            (settings(Recipe::Slices, Architecture::Fct, &[32, 32]), 1.998893),
            (settings(Recipe::Cats, Architecture::Unet3d, &[8, 8, 16]), 2.710696),
        ] {
            let found = loss(&settings);
            assert!((found - expected).abs() < 2e-6, "{}: {found}", settings.architecture);
        }
    }
}
