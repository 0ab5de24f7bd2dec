//! The training step of one member of a gang.

use std::sync::Arc;

use burn::tensor::Tensor;
use rayon::prelude::*;
use willis_collective::{Broken, Collective};
use willis_dataset::Sample;
use willis_imaging::Labelling;
use willis_kernels::Update;
use willis_models::{Network, Pass, Training};
use willis_random::Key;
use willis_study::Settings;

use crate::device::read;
use crate::loss::Loss;
use crate::state::{Best, rule};
use crate::{Compute, DeviceError, State};

/// The weight of a step in the running statistics of batch norms, as in PyTorch.
const STATISTICS_MOMENTUM: f32 = 0.1;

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
    /// Laid out like the learned weights.
    pub gradient: Vec<f32>,
    /// What the batch norms found, averaged over the batch; laid out like the running statistics.
    pub statistics: Vec<f32>,
}

/// A member's part in a run.
#[derive(Clone, Debug)]
pub struct Role {
    /// The run's settings.
    pub settings: Settings,
    /// What its classes stand for.
    pub labelling: Labelling,
    /// Its length.
    pub steps: u64,
    /// The root of its randomness.
    pub key: Key,
    /// The first of this member's slots.
    pub first_slot: usize,
}

/// One replica of a run.
pub struct Trainer {
    compute: Compute,
    network: Arc<Network>,
    role: Role,
    step: u64,
    /// The weights and the moments. Taken out during an update, so that it can work in place.
    buffers: Option<(Tensor<1>, Vec<Tensor<1>>)>,
    statistics: Vec<f32>,
    best: Option<Best>,
}

impl Trainer {
    /// Goes on from `state`.
    pub fn new(compute: Compute, network: Arc<Network>, role: Role, state: State) -> Self {
        let State { step, mut values, moments, best } = state;
        let statistics = values.split_off(network.parameters().learned_count());
        let moments = moments.into_iter().map(|moment| compute.flat(moment)).collect();
        Self {
            buffers: Some((compute.flat(values), moments)),
            compute,
            network,
            role,
            step,
            statistics,
            best,
        }
    }

    /// The steps taken so far.
    pub fn steps_taken(&self) -> u64 {
        self.step
    }

    /// A copy of the weights and the running statistics.
    pub fn values(&self) -> Result<Vec<f32>, DeviceError> {
        let mut values = read(self.buffers().0.clone())?;
        values.extend(&self.statistics);
        Ok(values)
    }

    /// A copy of the state, to be saved while training goes on.
    pub fn state(&self) -> Result<State, DeviceError> {
        let moments = self.buffers().1.iter().cloned().map(read).collect::<Result<_, _>>()?;
        Ok(State { step: self.step, values: self.values()?, moments, best: self.best.clone() })
    }

    /// Remembers the current values if this validation score beats all earlier ones.
    pub fn keep_if_best(&mut self, score: f64) -> Result<(), DeviceError> {
        if self.best.as_ref().is_none_or(|best| score > best.score) {
            self.best = Some(Best { step: self.step, score, values: self.values()? });
        }
        Ok(())
    }

    /// The values that the run ends with, and their step: the best, or without validation the last.
    pub fn finish(self) -> Result<(u64, Vec<f32>), DeviceError> {
        match self.best {
            Some(best) => Ok((best.step, best.values)),
            None => Ok((self.step, self.values()?)),
        }
    }

    /// Takes a step with this member's slots of the batch, and returns the whole batch's loss.
    pub fn step(
        &mut self,
        samples: &[Sample],
        gang: &mut dyn Collective,
    ) -> Result<f64, StepError> {
        let Summed { loss, gradient, statistics } = self.differentiate(samples, gang)?;
        let norm = norm(&gradient);
        if !norm.is_finite() {
            return Err(StepError::NotFinite("gradient"));
        }
        let settings = &self.role.settings;
        let clipping =
            if settings.clip_norm > 0.0 { settings.clip_norm / (norm + 1e-6) } else { 1.0 };
        let update = Update {
            rule: rule(settings.optimiser),
            step: self.step,
            rate: settings.rate_at(self.step, self.role.steps) as f32,
            momentum: settings.momentum as f32,
            weight_decay: settings.weight_decay as f32,
            gradient_scale: clipping.min(1.0) as f32,
        };
        let (weights, moments) = self.buffers.take().expect("only an update takes the buffers");
        let gradient = self.compute.flat(gradient);
        self.buffers = Some(self.compute.kernels.update(update, weights, moments, gradient));
        for (running, found) in self.statistics.iter_mut().zip(statistics) {
            *running += STATISTICS_MOMENTUM * (found - *running);
        }
        self.step += 1;
        Ok(loss)
    }

    /// The part of a step before the update. It changes nothing.
    pub fn differentiate(
        &self,
        samples: &[Sample],
        gang: &mut dyn Collective,
    ) -> Result<Summed, StepError> {
        let Self {
            compute, network, role: Role { settings, labelling, key, first_slot, .. }, ..
        } = self;
        let training = Training {
            dropout: key.named("dropout").at(self.step),
            first_slot: *first_slot,
            norm_group: settings.slot_group(),
        };
        let pass =
            Pass::training(network.parameters(), &self.buffers().0, compute.kernels, training);
        let logits = network.forward(&pass, compute.images(samples, network.spec()).autodiff());

        let loss = Loss::new(settings, labelling, network.heads(), network.spec().extent());
        let own_sums = loss.sums(compute, logits, samples);
        let own = first_slot * loss.sums_per_sample()
            ..(first_slot + samples.len()) * loss.sums_per_sample();
        let mut sums = vec![0.0; settings.batch * loss.sums_per_sample()];
        sums[own.clone()].copy_from_slice(&read(own_sums.clone())?);
        gang.all_reduce(&mut sums)?;
        let (loss, slopes) = loss.value_and_slopes(&sums);
        if !loss.is_finite() {
            return Err(StepError::NotFinite("loss"));
        }

        let own_share = (own_sums * compute.flat(slopes[own].into()).autodiff()).sum_dim(0);
        let mut gradient = read(pass.gradient(own_share))?;
        gang.all_reduce(&mut gradient)?;
        let statistics = gradient
            .drain(network.parameters().learned_count()..)
            .map(|sum| sum / settings.batch as f32)
            .collect();
        Ok(Summed { loss, gradient, statistics })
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
