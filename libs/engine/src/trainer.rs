//! The training step of one member of a gang.

use std::sync::Arc;
use std::time::{Duration, Instant};

use burn::tensor::Tensor;
use rayon::prelude::*;
use willis_collective::{Broken, Collective, Wire};
use willis_dataset::Sample;
use willis_imaging::Labelling;
use willis_kernels::{Kernels, Update};
use willis_models::{Network, Pass, Training};
use willis_random::Key;
use willis_study::Settings;

use crate::buckets::reduce_on_arrival;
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
    /// How long this member waited for the others.
    pub waited: Duration,
}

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

/// A member's part of a step.
#[derive(Clone, Copy, Debug)]
pub struct Share<'a> {
    /// One for each of its slots.
    pub samples: &'a [Sample],
    /// The first of those slots.
    pub first_slot: usize,
    /// The most slots that fit in memory at once, in whole groups.
    pub piece: usize,
    /// How the gradient travels.
    pub wire: Wire,
}

impl<'a> Share<'a> {
    /// In one piece, and exact.
    pub fn new(samples: &'a [Sample], first_slot: usize) -> Self {
        Self { samples, first_slot, piece: samples.len(), wire: Wire::F32 }
    }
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
        let Summed { loss, gradient, statistics, .. } = summed;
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
    ///
    /// The slopes of the loss depend on the whole batch, so a share in several pieces needs all
    /// their sums first. Only the last piece's activations are kept, and the others are made again.
    pub fn differentiate(
        &self,
        share: Share,
        gang: &mut dyn Collective,
    ) -> Result<Summed, StepError> {
        let Self { compute, network, role: Role { settings, .. }, .. } = self;
        let (loss, learned) = (self.loss(), network.parameters().learned_count());
        let mut pieces: Vec<_> = (share.first_slot..)
            .step_by(share.piece)
            .zip(share.samples.chunks(share.piece))
            .collect();
        let place = |(first_slot, samples): (usize, &[Sample])| {
            first_slot * loss.sums_per_sample()
                ..(first_slot + samples.len()) * loss.sums_per_sample()
        };
        let last = pieces.pop().expect("a member has a slot");
        let mut sums = vec![0.0; settings.batch * loss.sums_per_sample()];
        for &piece in &pieces {
            let pass = self.pass(piece.0);
            sums[place(piece)].copy_from_slice(&read(self.sums(&pass, piece.1))?);
        }
        let is_overlapped = gang.size() > 1 && matches!(compute.kernels, Kernels::Cpu(_));
        let pass = self.pass(last.0);
        let pass = if is_overlapped && pieces.is_empty() { pass.tapped() } else { pass };
        let last_sums = self.sums(&pass, last.1);
        sums[place(last)].copy_from_slice(&read(last_sums.clone())?);
        let waiting = Instant::now();
        gang.all_reduce(&mut sums, Wire::F32)?;
        let mut waited = waiting.elapsed();
        let (value, slopes) = loss.value_and_slopes(&sums);
        if !value.is_finite() {
            return Err(StepError::NotFinite("loss"));
        }

        let own_loss = |sums: Tensor<1>, piece| {
            (sums * compute.flat(slopes[place(piece)].into()).autodiff()).sum_dim(0)
        };
        // The piece whose backward pass is still to come, and the gradient of those that had theirs.
        let (mut pass, mut piece_loss, mut earlier) = (pass, own_loss(last_sums, last), None);
        while let Some(piece) = pieces.pop() {
            earlier = Some(added(earlier, read(pass.gradient(piece_loss))?));
            pass = self.pass(piece.0);
            pass = if is_overlapped && pieces.is_empty() { pass.tapped() } else { pass };
            piece_loss = own_loss(self.sums(&pass, piece.1), piece);
        }
        let (mut gradient, waiting);
        if is_overlapped {
            gradient = earlier.unwrap_or_else(|| vec![0.0; network.parameters().value_count()]);
            let (arrivals, backward) = pass.backward_in_parts(piece_loss);
            waiting = std::thread::scope(|scope| {
                let summing = scope.spawn(|| {
                    reduce_on_arrival(arrivals, &mut gradient, learned, gang, share.wire)
                });
                backward();
                let waiting = Instant::now();
                summing.join().expect("summing does not panic").map(|()| waiting)
            })?;
        } else {
            gradient = added(earlier, read(pass.gradient(piece_loss))?);
            waiting = Instant::now();
            gang.all_reduce(&mut gradient[..learned], share.wire)?;
        }
        let mut statistics = gradient.split_off(learned);
        if !statistics.is_empty() {
            gang.all_reduce(&mut statistics, Wire::F32)?;
        }
        waited += waiting.elapsed();
        statistics.iter_mut().for_each(|sum| *sum /= settings.batch as f32);
        Ok(Summed { loss: value, gradient, statistics, waited })
    }

    /// The bytes that each of these samples takes in a step, measured by taking one without its
    /// update. `None` if they alone need more than `available`.
    pub fn bytes_per_slot(
        &self,
        samples: &[Sample],
        available: u64,
    ) -> Result<Option<u64>, DeviceError> {
        let gradient_bytes = 4 * self.network.parameters().value_count() as u64;
        let measured = self.compute.measure(available, |check| {
            let pass = self.pass(0).checked(check);
            let loss = self.sums(&pass, samples).sum_dim(0);
            read(pass.gradient(loss)).map(drop)
        })?;
        // One gradient is needed however many samples there are.
        Ok(measured.map(|bytes| {
            bytes.saturating_sub(gradient_bytes).max(bytes / 2) / samples.len() as u64
        }))
    }

    fn loss(&self) -> Loss<'_> {
        let Self { network, role, .. } = self;
        Loss::new(&role.settings, &role.labelling, network.heads(), network.spec().extent())
    }

    fn pass(&self, first_slot: usize) -> Pass {
        let training = Training {
            dropout: self.role.key.named("dropout").at(self.step),
            first_slot,
            norm_group: self.role.settings.slot_group(),
        };
        Pass::training(self.network.parameters(), &self.buffers().0, self.compute.kernels, training)
    }

    fn sums(&self, pass: &Pass, samples: &[Sample]) -> Tensor<1> {
        let images = self.compute.images(samples, self.network.spec()).autodiff();
        self.loss().sums(&self.compute, self.network.forward(pass, images), samples)
    }

    fn buffers(&self) -> &(Tensor<1>, Vec<Tensor<1>>) {
        self.buffers.as_ref().expect("only an update takes the buffers")
    }
}

fn added(earlier: Option<Vec<f32>>, mut sums: Vec<f32>) -> Vec<f32> {
    sums.iter_mut().zip(earlier.unwrap_or_default()).for_each(|(sum, term)| *sum += term);
    sums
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
