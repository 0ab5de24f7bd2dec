//! All that training has to remember, on the host.

use willis_kernels::Rule;
use willis_models::Network;
use willis_study::Optimiser;

/// The weights and the optimiser's moments after some steps. The samples and the rate follow from
/// the step, so nothing else is needed to go on.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// The steps taken.
    pub step: u64,
    /// Laid out as the network's parameters say.
    pub weights: Vec<f32>,
    pub(crate) moments: Vec<Vec<f32>>,
}

impl State {
    /// Before the first step.
    pub fn initial(network: &Network, optimiser: Optimiser, seed: u64) -> Self {
        let weights = network.parameters().initial_values(seed);
        Self {
            step: 0,
            moments: vec![vec![0.0; weights.len()]; rule(optimiser).moments()],
            weights,
        }
    }

    /// A checkpoint: the weights under their own names, and each moment under a prefix. The step
    /// belongs in its manifest.
    pub fn encode(&self, network: &Network) -> Vec<u8> {
        let prefixes: Vec<_> = (0..self.moments.len()).map(moment_prefix).collect();
        let moments =
            prefixes.iter().zip(&self.moments).map(|(prefix, moment)| (&**prefix, &**moment));
        let buffers: Vec<_> = [("", &*self.weights)].into_iter().chain(moments).collect();
        network.parameters().encode(&buffers)
    }

    /// Reads the checkpoint of a step.
    pub fn decode(
        network: &Network,
        optimiser: Optimiser,
        step: u64,
        file: &[u8],
    ) -> anyhow::Result<Self> {
        let buffer = |prefix: &str| network.parameters().decode(file, prefix);
        let moments = (0..rule(optimiser).moments()).map(|index| buffer(&moment_prefix(index)));
        Ok(Self { step, weights: buffer("")?, moments: moments.collect::<anyhow::Result<_>>()? })
    }
}

fn moment_prefix(index: usize) -> String {
    format!("moment.{index}.")
}

pub(crate) fn rule(optimiser: Optimiser) -> Rule {
    match optimiser {
        Optimiser::Sgd => Rule::Sgd,
        Optimiser::Nesterov => Rule::Nesterov,
        Optimiser::AdamW => Rule::AdamW,
    }
}
