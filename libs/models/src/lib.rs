//! The networks.
//!
//! A network holds no numbers. It declares its [`Parameters`], which lie end to end in one flat
//! buffer, and computes with whatever values a [`Pass`] brings. All-reduce, the optimiser and
//! checkpoints thus deal with a single buffer and know nothing of layers.

mod foreign;
mod init;
mod layers;
mod named;
mod networks;
mod parameters;
mod pass;
mod pretrained;
mod scope;

use std::cell::RefCell;

use willis_kernels::Map;
use willis_study::NetworkSpec;

pub use self::foreign::NnunetCheckpoint;
pub use self::parameters::Parameters;
pub use self::pass::{Arrivals, Pass, Training};
use self::scope::Scope;

/// An output of a network that is trained.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Head {
    /// Its share of the loss.
    pub weight: f64,
    /// Whether a coarse pixel takes its target from the middle of its cell, or from the corner.
    pub centred: bool,
}

type Forward = dyn Fn(&Pass, Map) -> Vec<Map> + Send + Sync;

/// What an architecture's module builds.
struct Module {
    /// The logits of each head, finest first. Prediction needs only the first.
    forward: Box<Forward>,
    heads: Vec<Head>,
    /// How the parameters' names start in each branch of the encoder.
    encoder: &'static [&'static str],
}

impl Module {
    fn with_one_head(
        encoder: &'static [&'static str],
        forward: impl Fn(&Pass, Map) -> Map + Send + Sync + 'static,
    ) -> Self {
        let heads = vec![Head { weight: 1.0, centred: false }];
        Self { forward: Box::new(move |pass, x| vec![forward(pass, x)]), heads, encoder }
    }
}

/// An architecture at a given size.
pub struct Network {
    spec: NetworkSpec,
    parameters: Parameters,
    module: Module,
}

impl Network {
    /// `spec` comes from checked settings or plans.
    pub fn new(spec: NetworkSpec) -> Self {
        let entries = RefCell::default();
        let module = networks::build(&Scope::root(&entries, spec.size.len()), &spec);
        Self { spec, parameters: Parameters::new(entries.into_inner()), module }
    }

    /// What it was built from.
    pub fn spec(&self) -> &NetworkSpec {
        &self.spec
    }

    /// The names, shapes and places of its weights.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Its outputs, finest first.
    pub fn heads(&self) -> &[Head] {
        &self.module.heads
    }

    /// The logits of each head; of the first alone if the pass records no gradient. Activations have
    /// the type of `images`, which in training on a GPU may have 16 bits.
    pub fn forward(&self, pass: &Pass, images: Map) -> Vec<Map> {
        assert_eq!(images.dims()[1..4], self.spec.extent());
        (self.module.forward)(pass, images)
    }
}
