//! The networks.
//!
//! A network holds no numbers. It declares its [`Parameters`], which lie end to end in one flat
//! buffer, and computes with whatever values a [`Pass`] brings. All-reduce, the optimiser and
//! checkpoints thus deal with a single buffer and know nothing of layers.

mod layers;
mod named;
mod parameters;
mod pass;
mod unet;

use burn::tensor::Tensor;
use willis_study::{Architecture, NetworkSpec};

pub use self::parameters::Parameters;
pub use self::pass::Pass;
use self::unet::Unet;

/// What an architecture computes.
trait Module: Send + Sync {
    /// From (sample, row, column, channel) to logits of (sample, row, column, class).
    fn forward(&self, pass: &Pass, images: Tensor<4>) -> Tensor<4>;
}

/// An architecture at a given size.
pub struct Network {
    spec: NetworkSpec,
    parameters: Parameters,
    module: Box<dyn Module>,
}

impl Network {
    /// `spec` has passed [`NetworkSpec::check`].
    pub fn new(spec: NetworkSpec) -> Self {
        let mut parameters = Parameters::default();
        let module = match spec.architecture {
            Architecture::Unet2d => Box::new(Unet::new(&mut parameters, &spec)),
        };
        Self { spec, parameters, module }
    }

    /// What it was built from.
    pub fn spec(&self) -> &NetworkSpec {
        &self.spec
    }

    /// The names, shapes and places of its weights.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// From (sample, row, column, channel) to logits of (sample, row, column, class).
    pub fn forward(&self, pass: &Pass, images: Tensor<4>) -> Tensor<4> {
        self.module.forward(pass, images)
    }
}
