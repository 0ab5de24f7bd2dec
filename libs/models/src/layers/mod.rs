//! The layers that networks share, as methods of [`Scope`](crate::scope::Scope) where they have
//! parameters. Channel counts are given as `[inputs, outputs]`.

mod attention;
mod conv;
mod norm;
mod pixels;

use burn::tensor::Tensor;
use willis_kernels::{Activation, Dropout};

pub use self::attention::{Packing, relative_positions};
pub use self::conv::{Bias, Kernel};
pub use self::pixels::{average_pool, cell_means, enlarged, max_pool, shrunk, upsample};
use crate::scope::{Layer, Scope};

pub fn activation(function: Activation) -> Layer {
    Box::new(move |pass, x| pass.kernels.activate(x, function))
}

/// `x + branch(x)`.
pub fn residual(branch: Layer) -> Layer {
    Box::new(move |pass, x| branch(pass, x.clone()) + x)
}

/// Networks from ImageNet take three channels, and are given a single one three times. Returns the
/// layer that does so, and the channels after it.
pub fn colour_input(channels: usize) -> (Layer, usize) {
    match channels {
        1 => (Box::new(|_, x| Tensor::cat(vec![x; 3], 4)), 3),
        _ => (Box::new(|_, x| x), channels),
    }
}

impl Scope<'_> {
    /// In training, zeroes this share of the values and scales up the rest. A sample's mask depends
    /// on the step, its slot and this scope's name alone.
    pub fn dropout(&self, rate: f64) -> Layer {
        self.dropout_from(rate, |training| training.first_slot)
    }

    /// As [`Self::dropout`], for a map that all samples share: every member draws the same mask.
    pub fn shared_dropout(&self, rate: f64) -> Layer {
        self.dropout_from(rate, |_| 0)
    }

    fn dropout_from(&self, rate: f64, first_slot: fn(&crate::Training) -> usize) -> Layer {
        let site = self.path.clone();
        Box::new(move |pass, x| {
            let Some(training) = &pass.training else { return x };
            let (key, first_slot) = (&training.dropout, first_slot(training));
            pass.kernels.dropout(x, Dropout { rate, key, site: &site, first_slot })
        })
    }

    /// Multiplies each channel by the parameter of this name.
    pub fn channel_scale(&self, name: &str, channels: usize, start: f32) -> Layer {
        let scale = self.parameter(name, &[channels], crate::init::Init::Constant(start));
        Box::new(move |pass, x| {
            let scale = pass.get(scale, &x).unsqueeze();
            pass.kernels.scale_channels(x, scale)
        })
    }
}
