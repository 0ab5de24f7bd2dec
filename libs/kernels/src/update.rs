//! The description of an optimiser step.

/// Added to the root of Adam's second moment.
pub(crate) const ADAM_EPSILON: f32 = 1e-8;
/// The decay of that moment.
pub(crate) const ADAM_BETA_2: f32 = 0.999;

/// An update rule, as PyTorch's optimiser of that name applies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    /// SGD with momentum, and weight decay added to the gradient.
    Sgd,
    /// The same with Nesterov's look-ahead.
    Nesterov,
    /// Adam with decoupled weight decay.
    AdamW,
}

impl Rule {
    /// How many running values it keeps for each weight. They start at 0.
    pub fn moments(self) -> usize {
        match self {
            Self::Sgd | Self::Nesterov => 1,
            Self::AdamW => 2,
        }
    }
}

/// One step of an optimiser.
#[derive(Clone, Copy, Debug)]
pub struct Update {
    /// The rule.
    pub rule: Rule,
    /// The steps before this one.
    pub step: u64,
    /// The learning rate.
    pub rate: f32,
    /// The decay of the first moment.
    pub momentum: f32,
    /// The weight decay.
    pub weight_decay: f32,
    /// Multiplies the gradient first, for clipping.
    pub gradient_scale: f32,
}

impl Update {
    /// The factors that undo the bias of Adam's moments towards their start at 0.
    pub(crate) fn adam_corrections(&self) -> [f32; 2] {
        [self.momentum, ADAM_BETA_2]
            .map(|beta| (1.0 - f64::from(beta).powf(self.step as f64 + 1.0)).recip() as f32)
    }
}
