//! The sums over a sample's pixels that Dice and cross-entropy are made of.

use burn::tensor::Tensor;
use burn::tensor::activation::{log_sigmoid, log_softmax};

use crate::Map;

/// With `p` the probability and `g` the truth: `Σpg`; `Σp + Σg`, or `Σp² + Σg`; the log-likelihood
/// per pixel; and the share of the pixels that are not ignored.
pub const LOSS_TERMS: usize = 4;

/// What a network's outputs should say.
#[derive(Clone, Debug)]
pub struct Targets {
    /// The classes of each output.
    pub outputs: Vec<Vec<u8>>,
    /// Whether each output has a sigmoid of its own. Otherwise they share a softmax.
    pub may_overlap: bool,
    /// The class of pixels that do not count. It belongs to no output.
    pub ignored: Option<u8>,
    /// Whether the second term has `p²`.
    pub is_squared: bool,
}

impl Targets {
    /// The plain definition.
    pub(crate) fn sums(&self, logits: Map, classes: Map) -> Tensor<3> {
        let [samples, depth, rows, columns, outputs] = logits.dims();
        let (pixels, is_tracked) = (depth * rows * columns, logits.device().is_autodiff());
        let beside_logits = |own: Tensor<3>| if is_tracked { own.autodiff() } else { own };
        let classes = classes.without_autodiff().reshape([samples, 1, pixels]);
        let marks = |class: &u8| classes.clone().equal_elem(f32::from(*class)).float();
        let truth = self.outputs.iter().map(|own| {
            own.iter().map(marks).reduce(Tensor::add).unwrap_or_else(|| classes.zeros_like())
        });
        let truth = beside_logits(Tensor::cat(truth.collect(), 1));
        // Copied output by output, so that every operation below runs along long rows.
        let logits = logits.flatten::<3>(1, 3).swap_dims(1, 2).flatten::<1>(0, 2);
        let logits = logits.reshape([samples, outputs, pixels]);
        let (mut p, mut likelihood) = if self.may_overlap {
            let log_p = log_sigmoid(logits.clone());
            (log_p.clone().exp(), log_p + logits * (truth.clone() - 1.0))
        } else {
            let log_p = log_softmax(logits, 1);
            (log_p.clone().exp(), log_p * truth.clone())
        };
        let mut shares = Tensor::ones([samples, outputs, 1], &p.device());
        if let Some(ignored) = &self.ignored {
            let counted = beside_logits(1.0 - marks(ignored));
            shares = shares * counted.clone().sum_dim(2) / pixels as f64;
            (p, likelihood) = (p * counted.clone(), likelihood * counted);
        }
        let predicted = if self.is_squared { p.clone().square() } else { p.clone() };
        let [overlap, size, likelihood] =
            [p * truth.clone(), predicted + truth, likelihood].map(|term| term.sum_dim(2));
        Tensor::cat(vec![overlap, size, likelihood / pixels as f64, shares], 2)
    }
}
