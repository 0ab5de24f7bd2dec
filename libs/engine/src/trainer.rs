//! The training step of one member of a gang.

use std::sync::Arc;

use burn::tensor::Tensor;
use rayon::prelude::*;
use willis_collective::{Broken, Collective};
use willis_dataset::slices::Sample;
use willis_kernels::Update;
use willis_models::{Network, Pass};
use willis_study::Settings;

use crate::device::read;
use crate::loss::Loss;
use crate::state::rule;
use crate::{Compute, DeviceError, State};

/// Why a step was not taken. The weights are as they were before it.
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    /// The gang fell apart.
    #[error(transparent)]
    Broken(#[from] Broken),
    /// Training has diverged. Every member finds this in the same step.
    #[error("the {0} is not finite")]
    NotFinite(&'static str),
    /// This member's device failed.
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// The loss of a whole batch and its gradient; the same bits on every member.
#[derive(Clone, Debug)]
pub struct Summed {
    /// The loss.
    pub loss: f64,
    /// Laid out like the weights.
    pub gradient: Vec<f32>,
}

/// One replica of a run.
pub struct Trainer {
    compute: Compute,
    network: Arc<Network>,
    settings: Settings,
    steps: u64,
    step: u64,
    /// The weights and the moments. Taken out during an update, so that it can work in place.
    buffers: Option<(Tensor<1>, Vec<Tensor<1>>)>,
}

impl Trainer {
    /// Goes on from `state`, in a run of `steps` steps.
    pub fn new(
        compute: Compute,
        network: Arc<Network>,
        settings: Settings,
        steps: u64,
        state: State,
    ) -> Self {
        let moments = state.moments.into_iter().map(|moment| compute.flat(moment)).collect();
        let buffers = Some((compute.flat(state.weights), moments));
        Self { compute, network, settings, steps, step: state.step, buffers }
    }

    /// The steps taken so far.
    pub fn steps_taken(&self) -> u64 {
        self.step
    }

    /// A copy of the state, to be saved while training goes on.
    pub fn state(&self) -> Result<State, DeviceError> {
        let (weights, moments) = self.buffers();
        Ok(State {
            step: self.step,
            weights: read(weights.clone())?,
            moments: moments.iter().cloned().map(read).collect::<Result<_, _>>()?,
        })
    }

    /// Takes a step with this member's slots of the batch, and returns the whole batch's loss.
    pub fn step(
        &mut self,
        samples: &[Sample],
        gang: &mut dyn Collective,
    ) -> Result<f64, StepError> {
        let Summed { loss, gradient } = self.differentiate(samples, gang)?;
        let norm = norm(&gradient);
        if !norm.is_finite() {
            return Err(StepError::NotFinite("gradient"));
        }
        let settings = &self.settings;
        let clipping =
            if settings.clip_norm > 0.0 { settings.clip_norm / (norm + 1e-6) } else { 1.0 };
        let update = Update {
            rule: rule(settings.optimiser),
            step: self.step,
            rate: settings.rate_at(self.step, self.steps) as f32,
            momentum: settings.momentum as f32,
            weight_decay: settings.weight_decay as f32,
            gradient_scale: clipping.min(1.0) as f32,
        };
        let (weights, moments) = self.buffers.take().expect("only an update takes the buffers");
        let gradient = self.compute.flat(gradient);
        self.buffers = Some(self.compute.kernels.update(update, weights, moments, gradient));
        self.step += 1;
        Ok(loss)
    }

    /// The part of a step before the update. It changes nothing.
    pub fn differentiate(
        &self,
        samples: &[Sample],
        gang: &mut dyn Collective,
    ) -> Result<Summed, StepError> {
        let Self { compute, network, settings, .. } = self;
        let pass = Pass::training(network.parameters(), &self.buffers().0, compute.kernels);
        let logits = network.forward(&pass, compute.images(samples, network.spec()).autodiff());
        let sums = Loss::sums(compute, logits, samples);
        let mut totals = read(sums.clone())?;
        gang.all_reduce(&mut totals)?;

        let loss = Loss {
            dice_weight: settings.dice_weight,
            cross_entropy_weight: settings.cross_entropy_weight,
            pixels: settings.batch * settings.size[0] * settings.size[1],
        };
        let (loss, slopes) = loss.value_and_slopes(&totals);
        if !loss.is_finite() {
            return Err(StepError::NotFinite("loss"));
        }
        let own_share = (sums * compute.flat(slopes).autodiff()).sum_dim(0);
        let mut gradient = read(pass.gradient(own_share))?;
        gang.all_reduce(&mut gradient)?;
        Ok(Summed { loss, gradient })
    }

    fn buffers(&self) -> &(Tensor<1>, Vec<Tensor<1>>) {
        self.buffers.as_ref().expect("only an update takes the buffers")
    }
}

/// Computed on the host and in a fixed order, so that all replicas clip by the same factor.
fn norm(values: &[f32]) -> f64 {
    let squares = |chunk: &[f32]| {
        // Separate sums, which the compiler can keep in vectors.
        let mut sums = [0.0; 16];
        let (whole, rest) = chunk.as_chunks::<16>();
        for values in whole {
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * value);
        }
        sums.into_iter().chain(rest.iter().map(|value| value * value)).map(f64::from).sum::<f64>()
    };
    values.par_chunks(1 << 14).map(squares).collect::<Vec<_>>().iter().sum::<f64>().sqrt()
}
