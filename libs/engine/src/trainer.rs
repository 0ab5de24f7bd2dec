//! One replica of a run: its state on the device, and the update.

use std::sync::Arc;

use burn::tensor::Tensor;
use willis_collective::Collective;
use willis_dataset::Sample;
use willis_imaging::Labelling;
use willis_kernels::{DeviceKey, Update};
use willis_models::Network;
use willis_random::Key;
use willis_study::Settings;

use crate::device::read;
use crate::loss::Loss;
use crate::state::{Best, rule};
use crate::step::{Inputs, Step};
use crate::{Batch, Compute, DeviceError, Share, State, StepError, Summed};

/// The weight of a step in the running statistics of batch norms, as in PyTorch.
const STATISTICS_MOMENTUM: f32 = 0.1;

/// What all members of a run have in common.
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
    #[cfg(feature = "gpu")]
    replays: std::sync::Mutex<crate::replay::Replays>,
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
            #[cfg(feature = "gpu")]
            replays: Default::default(),
        }
    }

    /// The steps taken so far.
    pub fn steps_taken(&self) -> u64 {
        self.step
    }

    /// A copy of the weights and the running statistics.
    pub fn values(&self) -> Result<Vec<f32>, DeviceError> {
        let mut values = self.copy_of(&self.buffers().0)?;
        values.extend(&self.statistics);
        Ok(values)
    }

    /// A copy of the state, to be saved while training goes on.
    pub fn state(&self) -> Result<State, DeviceError> {
        let moments =
            self.buffers().1.iter().map(|own| self.copy_of(own)).collect::<Result<_, _>>()?;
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
    pub fn outcome(&self) -> Result<(u64, Vec<f32>), DeviceError> {
        match &self.best {
            Some(best) => Ok((best.step, best.values.clone())),
            None => Ok((self.step, self.values()?)),
        }
    }

    /// Takes a step with this member's slots of the batch, and returns the whole batch's loss.
    pub fn step(&mut self, share: Share, gang: &mut dyn Collective) -> Result<f64, StepError> {
        let summed = self.differentiate(share, gang)?;
        self.update(summed)
    }

    /// The end of a step.
    pub fn update(&mut self, summed: Summed) -> Result<f64, StepError> {
        let Summed { loss, gradient, norm, statistics, .. } = summed;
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
        share: Share,
        gang: &mut dyn Collective,
    ) -> Result<Summed, StepError> {
        let step = self.next_step(share.batch, share.first_slot);
        #[cfg(feature = "gpu")]
        if let Some(replay) = self.replays().for_share(&step, share)? {
            return replay.differentiate(&step, share.wire, gang);
        }
        step.differentiate(share, gang)
    }

    /// Whether its last step was the replay of a graph.
    pub fn is_replaying(&self) -> bool {
        #[cfg(feature = "gpu")]
        return self.replays().is_in_use();
        #[cfg(not(feature = "gpu"))]
        false
    }

    /// These samples on its device.
    pub fn upload(&self, samples: &[Sample]) -> Batch {
        self.compute.upload(samples, self.network.spec())
    }

    /// The bytes that each of these samples takes in a step, measured by taking one without its
    /// update. `None` if they alone need more than `available`.
    pub fn bytes_per_slot(
        &self,
        batch: &Batch,
        available: u64,
    ) -> Result<Option<u64>, DeviceError> {
        let (step, gradient_bytes) =
            (self.next_step(batch, 0), 4 * self.network.parameters().value_count() as u64);
        let measured = self.compute.measure(available, |check| {
            let (pass, sums) = step.forward(0..batch.slots(), |pass| pass.checked(check));
            read(step.gradient(pass, sums.sum_dim(0))).map(drop)
        })?;
        // One gradient is needed however many samples there are.
        Ok(measured.map(|bytes| {
            bytes.saturating_sub(gradient_bytes).max(bytes / 2) / batch.slots() as u64
        }))
    }

    fn next_step(&self, batch: &Batch, first_slot: usize) -> Step<'_> {
        let Self { compute, network, role: Role { settings, labelling, key, .. }, .. } = self;
        let inputs = Inputs {
            weights: self.buffers().0.clone(),
            dropout: DeviceKey::new(key.named("dropout").at(self.step), &compute.device),
            batch: batch.clone(),
        };
        let loss = Loss::new(settings, labelling, network.heads());
        Step { compute, network, settings, loss, inputs, first_slot }
    }

    /// After a panic, what they hold is recorded and checked, or absent.
    #[cfg(feature = "gpu")]
    fn replays(&self) -> std::sync::MutexGuard<'_, crate::replay::Replays> {
        self.replays.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn copy_of(&self, buffer: &Tensor<1>) -> Result<Vec<f32>, DeviceError> {
        let _turn = self.compute.take_turn();
        read(buffer.clone())
    }

    fn buffers(&self) -> &(Tensor<1>, Vec<Tensor<1>>) {
        self.buffers.as_ref().expect("only an update takes the buffers")
    }
}
