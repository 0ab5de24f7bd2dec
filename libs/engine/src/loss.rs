//! Batch Dice and cross-entropy over a batch that is spread across workers.
//!
//! The loss is a function of a few sums over all pixels. Each worker computes its part of the
//! sums, the gang adds them, and by the chain rule a worker's share of the gradient is that of its
//! own sums, each weighted by the loss's slope at the totals. This is exact for any division.

use burn::tensor::Tensor;
use burn::tensor::activation::log_softmax;
use willis_dataset::slices::Sample;

use crate::Compute;

/// Keeps the Dice of a class defined when neither truth nor prediction holds it.
const SMOOTHING: f64 = 1e-5;

/// The loss of the DAE-Former's authors: with `p` the softmax and `g` the one-hot truth, the Dice
/// term is the mean over all classes, background included, of `1 - 2 Σpg / (Σp² + Σg²)`.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    pub dice_weight: f64,
    pub cross_entropy_weight: f64,
    /// In the whole batch.
    pub pixels: usize,
}

impl Loss {
    /// This worker's sums: `Σpg` for each class, then `Σp² + Σg²`, then `Σg log p`.
    pub fn sums(compute: &Compute, logits: Tensor<4>, samples: &[Sample]) -> Tensor<1> {
        let [count, rows, columns, classes] = logits.dims();
        let pixels = count * rows * columns;
        let mut truth = vec![0.0; classes * pixels];
        for (pixel, &class) in samples.iter().flat_map(|sample| &sample.classes).enumerate() {
            truth[usize::from(class) * pixels + pixel] = 1.0;
        }
        let truth = compute.tensor(truth, [classes, pixels]).autodiff();
        // Class by class, so that every operation below runs along long rows.
        let logits = logits.reshape([pixels, classes]).transpose();
        let log_p = log_softmax(logits.reshape([classes * pixels]).reshape([classes, pixels]), 0);
        let p = log_p.clone().exp();
        let terms = [p.clone() * truth.clone(), p.square() + truth.clone(), log_p * truth];
        Tensor::cat(terms.map(|term| term.sum_dim(1)).into(), 0).reshape([3 * classes])
    }

    /// The loss at the gang's totals, and its slope with respect to each.
    pub fn value_and_slopes(&self, totals: &[f32]) -> (f64, Vec<f32>) {
        let classes = totals.len() / 3;
        let per_class = self.dice_weight / classes as f64;
        let per_pixel = self.cross_entropy_weight / self.pixels as f64;
        let (mut value, mut slopes) = (0.0, vec![0.0; totals.len()]);
        for class in 0..classes {
            let places = [0, 1, 2].map(|term| term * classes + class);
            let [overlap, size, log_likelihood] = places.map(|place| f64::from(totals[place]));
            let size = size + SMOOTHING;
            let dice = (2.0 * overlap + SMOOTHING) / size;
            value += per_class * (1.0 - dice) - per_pixel * log_likelihood;
            let own = [-2.0 * per_class / size, per_class * dice / size, -per_pixel];
            places.into_iter().zip(own).for_each(|(place, slope)| slopes[place] = slope as f32);
        }
        (value, slopes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_the_pytorch_baseline() {
        let compute = Compute::cpu();
        let logits = vec![2., 0., -1., 0.5, 0.25, 1., -3., 4., 0., 0., 0., 0.];
        let samples = [Sample { image: vec![], classes: vec![0, 1, 1, 0] }];
        let sums = Loss::sums(&compute, compute.tensor(logits, [1, 2, 2, 3]).autodiff(), &samples);
        let loss = Loss { dice_weight: 0.6, cross_entropy_weight: 0.4, pixels: 4 };
        let (value, _) = loss.value_and_slopes(&crate::device::read(sums).unwrap());
        // `segmentation_loss` of benches/baseline/bench.py
        assert!((value - 0.561016).abs() < 1e-6, "{value}");
    }
}
