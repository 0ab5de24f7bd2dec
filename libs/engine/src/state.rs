//! All that training has to remember, on the host.

use std::collections::HashMap;

use anyhow::Context;
use safetensors::SafeTensors;
use willis_collective::{Broken, Collective};
use willis_kernels::Rule;
use willis_models::Network;
use willis_store::Digest;
use willis_study::Optimiser;

const BEST_PREFIX: &str = "best.";
const BEST_STEP: &str = "best_step";
const BEST_SCORE: &str = "best_score";

/// A run after some steps. The samples, dropout and the rate follow from the step, so nothing else
/// is needed to go on.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    /// The steps taken.
    pub step: u64,
    /// Weights and running statistics, laid out as the network's parameters say.
    pub values: Vec<f32>,
    pub(crate) moments: Vec<Vec<f32>>,
    pub(crate) best: Option<Best>,
}

/// The values that have scored highest in validation so far.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Best {
    pub step: u64,
    pub score: f64,
    pub values: Vec<f32>,
}

impl State {
    /// Before the first step.
    pub fn initial(network: &Network, optimiser: Optimiser, seed: u64) -> Self {
        let moments =
            vec![vec![0.0; network.parameters().learned_count()]; rule(optimiser).moments()];
        Self { step: 0, values: network.parameters().initial_values(seed), moments, best: None }
    }

    /// The state of the member with the rank `root`, which alone brings its `own`.
    pub fn from_member(
        own: Option<Self>,
        root: usize,
        (network, optimiser): (&Network, Optimiser),
        gang: &mut dyn Collective,
    ) -> Result<Self, Broken> {
        let parameters = network.parameters();
        let mut state = own.unwrap_or_else(|| Self {
            step: 0,
            values: vec![0.0; parameters.value_count()],
            moments: vec![vec![0.0; parameters.learned_count()]; rule(optimiser).moments()],
            best: None,
        });
        let best = state.best.as_ref().map_or([0; 3], |best| [1, best.step, best.score.to_bits()]);
        let mut header = [state.step, best[0], best[1], best[2]];
        gang.broadcast(bytemuck::cast_slice_mut(&mut header), root)?;
        let [step, has_best, best_step, best_score] = header;
        state.step = step;
        if has_best == 1 && state.best.is_none() {
            let values = vec![0.0; parameters.value_count()];
            state.best = Some(Best { step: best_step, score: f64::from_bits(best_score), values });
        }
        let best = state.best.as_mut().map(|best| &mut best.values);
        for buffer in [&mut state.values].into_iter().chain(&mut state.moments).chain(best) {
            gang.broadcast(bytemuck::cast_slice_mut(buffer), root)?;
        }
        Ok(state)
    }

    /// The same on all replicas that are sound.
    pub fn digest(&self) -> Digest {
        let buffers = [&self.values].into_iter().chain(&self.moments);
        let digests: Vec<_> =
            buffers.map(|buffer| Digest::of(bytemuck::cast_slice(buffer))).collect();
        Digest::of_value(&(self.step, digests))
    }

    /// A checkpoint: the values under their own names, and each other buffer under a prefix. The
    /// step belongs in its manifest.
    pub fn encode(&self, network: &Network) -> Vec<u8> {
        let prefixes: Vec<_> = (0..self.moments.len()).map(moment_prefix).collect();
        let mut buffers = vec![("", &*self.values)];
        buffers.extend(
            prefixes.iter().zip(&self.moments).map(|(prefix, moment)| (&**prefix, &**moment)),
        );
        buffers.extend(self.best.iter().map(|best| (BEST_PREFIX, &*best.values)));
        let metadata = |best: &Best| {
            HashMap::from([
                (BEST_STEP.into(), best.step.to_string()),
                (BEST_SCORE.into(), best.score.to_string()),
            ])
        };
        network.parameters().encode(&buffers, self.best.as_ref().map(metadata))
    }

    /// Reads the checkpoint of a step.
    pub fn decode(
        network: &Network,
        optimiser: Optimiser,
        step: u64,
        file: &[u8],
    ) -> anyhow::Result<Self> {
        let parameters = network.parameters();
        let values = |prefix: &str| parameters.decode(file, prefix, parameters.value_count());
        let moment =
            |index| parameters.decode(file, &moment_prefix(index), parameters.learned_count());
        let best = |metadata: &HashMap<String, String>| {
            let field = |key: &str| metadata.get(key).with_context(|| format!("it lacks {key}"));
            anyhow::Ok(Best {
                step: field(BEST_STEP)?.parse()?,
                score: field(BEST_SCORE)?.parse()?,
                values: values(BEST_PREFIX)?,
            })
        };
        Ok(Self {
            step,
            values: values("")?,
            moments: (0..rule(optimiser).moments()).map(moment).collect::<anyhow::Result<_>>()?,
            best: SafeTensors::read_metadata(file)?.1.metadata().as_ref().map(best).transpose()?,
        })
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
