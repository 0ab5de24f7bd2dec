//! The forward and backward pass of one member of a gang.

use std::ops::Range;
use std::time::{Duration, Instant};

use burn::tensor::Tensor;
use willis_collective::{Broken, Collective, Wire};
use willis_kernels::{DeviceKey, Kernels};
use willis_models::{Network, Pass, Training};
use willis_study::Settings;

use crate::buckets::reduce_on_arrival;
use crate::device::read;
use crate::loss::Loss;
use crate::{Batch, Compute, DeviceError, Summed};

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

/// A member's part of a step.
#[derive(Clone, Copy, Debug)]
pub struct Share<'a> {
    /// Its slots.
    pub batch: &'a Batch,
    /// The first of those.
    pub first_slot: usize,
    /// The most slots that fit in memory at once, in whole groups.
    pub piece: usize,
    /// How the gradient travels.
    pub wire: Wire,
}

impl<'a> Share<'a> {
    /// With memory to spare, and exact.
    pub fn new(batch: &'a Batch, first_slot: usize) -> Self {
        Self { batch, first_slot, piece: usize::MAX, wire: Wire::F32 }
    }
}

/// All that differs from one step to the next.
#[derive(Clone)]
pub(crate) struct Inputs {
    pub weights: Tensor<1>,
    pub dropout: DeviceKey,
    pub batch: Batch,
}

/// A step, up to its update.
#[derive(Clone)]
pub(crate) struct Step<'a> {
    pub compute: &'a Compute,
    pub network: &'a Network,
    pub settings: &'a Settings,
    pub loss: Loss<'a>,
    pub inputs: Inputs,
    pub first_slot: usize,
}

/// What a gang has found after its forward passes.
pub(crate) struct Agreed {
    pub loss: f64,
    /// Of the loss, with respect to each of this member's sums.
    pub slopes: Vec<f32>,
    pub waited: Duration,
}

impl Step<'_> {
    /// The slopes of the loss depend on the whole batch, so a share in several pieces needs all
    /// their sums first. Only the last piece's activations are kept, and the others are made again.
    pub fn differentiate(
        &self,
        Share { batch, piece, wire, .. }: Share,
        gang: &mut dyn Collective,
    ) -> Result<Summed, StepError> {
        let starts = (0..batch.slots()).step_by(piece);
        let mut pieces =
            Vec::from_iter(starts.map(|start| start..start + piece.min(batch.slots() - start)));
        let (last, mut own_sums) = (pieces.pop().expect("a member has a slot"), Vec::new());
        for piece in &pieces {
            own_sums.extend(read(self.forward(piece.clone(), |pass| pass).1)?);
        }
        let is_overlapped = gang.size() > 1 && matches!(self.compute.kernels, Kernels::Cpu(_));
        let forward = |piece, is_final: bool| {
            self.forward(piece, |pass| if is_overlapped && is_final { pass.tapped() } else { pass })
        };
        let (mut pass, sums) = forward(last.clone(), pieces.is_empty());
        own_sums.extend(read(sums.clone())?);
        let agreed = self.agree(&own_sums, gang)?;

        let own_loss = |sums, piece| {
            weighted(sums, self.compute.flat(agreed.slopes[self.sums_of(piece)].into()))
        };
        // The piece whose backward pass is still to come, and the gradient of those that had theirs.
        let (mut piece_loss, mut earlier) = (own_loss(sums, last), None);
        let added = |earlier: Option<_>, own| earlier.into_iter().fold(own, Tensor::add);
        while let Some(piece) = pieces.pop() {
            earlier = Some(added(earlier, self.gradient(pass, piece_loss)));
            let sums;
            (pass, sums) = forward(piece.clone(), pieces.is_empty());
            piece_loss = own_loss(sums, piece);
        }
        if !is_overlapped {
            return self.sum(&agreed, added(earlier, self.gradient(pass, piece_loss)), wire, gang);
        }
        let parameters = self.network.parameters();
        let mut gradient = earlier.map_or_else(|| Ok(vec![0.0; parameters.value_count()]), read)?;
        let (arrivals, backward) = pass.backward_in_parts(piece_loss);
        let waiting = std::thread::scope(|scope| {
            let summing = scope.spawn(|| {
                reduce_on_arrival(arrivals, &mut gradient, parameters.learned_count(), gang, wire)
            });
            self.compute.run(backward);
            let waiting = Instant::now();
            summing.join().expect("summing does not panic").map(|()| waiting)
        })?;
        self.finish_on_host(&agreed, gradient, waiting, gang)
    }

    /// The pass over some of its slots, and their sums for the loss.
    pub fn forward(
        &self,
        slots: Range<usize>,
        adjust: impl FnOnce(Pass) -> Pass,
    ) -> (Pass, Tensor<1>) {
        let Self { compute, network, settings, inputs, .. } = self;
        let training = Training {
            dropout: inputs.dropout.clone(),
            first_slot: self.first_slot + slots.start,
            norm_group: settings.slot_group(),
        };
        let pass = adjust(Pass::training(
            network.parameters(),
            &inputs.weights,
            compute.kernels,
            training,
        ));
        let Batch { images, classes } = inputs.batch.part(slots);
        compute.run(|| {
            let images = images.cast(compute.dtype(settings.precision)).autodiff();
            let sums = self.loss.sums(compute.kernels, network.forward(&pass, images), &classes);
            (pass, sums)
        })
    }

    pub fn gradient(&self, pass: Pass, loss: Tensor<1>) -> Tensor<1> {
        self.compute.run(|| pass.gradient(loss))
    }

    pub fn agree(&self, own_sums: &[f32], gang: &mut dyn Collective) -> Result<Agreed, StepError> {
        let own = self.sums_of(self.first_slot..self.first_slot + self.inputs.batch.slots());
        let mut sums = vec![0.0; self.sums_of(0..self.settings.batch).end];
        sums[own.clone()].copy_from_slice(own_sums);
        let waiting = Instant::now();
        gang.all_reduce(&mut sums, Wire::F32)?;
        let (waited, (loss, slopes)) = (waiting.elapsed(), self.loss.value_and_slopes(&sums));
        if !loss.is_finite() {
            return Err(StepError::NotFinite("loss"));
        }
        Ok(Agreed { loss, slopes: slopes[own].into(), waited })
    }

    fn sums_of(&self, slots: Range<usize>) -> Range<usize> {
        slots.start * self.loss.sums_per_sample()..slots.end * self.loss.sums_per_sample()
    }
}

/// What has the same gradient as these sums' part of the loss.
pub(crate) fn weighted(sums: Tensor<1>, slopes: Tensor<1>) -> Tensor<1> {
    (sums * slopes.autodiff()).sum_dim(0)
}
