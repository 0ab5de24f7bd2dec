//! A step as two graphs: the forward pass, up to the gang's exchange of the loss's sums, and the
//! backward pass. A step has thousands of launches, each of which would cost the host longer than it
//! takes the GPU.

use std::ops::Range;

use burn::tensor::Tensor;
use willis_collective::{Collective, Wire};
use willis_kernels::{DeviceKey, Graph, Kernels, Slot};

use crate::check::relative_error;
use crate::device::read;
use crate::step::{Inputs, Step, weighted};
use crate::{Batch, DeviceError, Share, StepError, Summed};

/// A replay runs the same kernels as an ordinary step. Only the order of a few sums may differ, and
/// with it how they are rounded to 16 bits.
const TOLERANCE: f32 = 1e-2;

/// The graphs for the slots that a member last had; none if recording those failed.
#[derive(Default)]
pub(crate) struct Replays(Option<(Range<usize>, Option<Replay>)>);

pub(crate) struct Replay {
    inputs: Slots,
    forward: Graph,
    slopes: Slot<1>,
    backward: Graph,
}

/// As [`Inputs`].
struct Slots {
    weights: Slot<1>,
    dropout: Slot<1>,
    images: Slot<5>,
    classes: Slot<5>,
}

impl Replays {
    /// Records them if the share has changed. For that it has to fit in memory twice; in one that does
    /// not, the launches are long enough for the host to keep up.
    pub fn for_share(&mut self, step: &Step, share: Share) -> Result<Option<&Replay>, DeviceError> {
        let slots = share.first_slot..share.first_slot + share.batch.slots();
        if !matches!(step.compute.kernels, Kernels::Gpu) || share.piece / 2 < slots.len() {
            self.0 = None;
        } else if self.0.as_ref().is_none_or(|(recorded, _)| *recorded != slots) {
            self.0 = None;
            let replay = Replay::record_and_check(step)?;
            let replay = replay.inspect_err(|why| {
                tracing::warn!("steps are launched one operation at a time, which is slower: {why}")
            });
            self.0 = Some((slots, replay.ok()));
            step.compute.device.memory_cleanup();
        }
        Ok(self.0.as_ref().and_then(|(_, replay)| replay.as_ref()))
    }

    pub fn is_in_use(&self) -> bool {
        matches!(self.0, Some((_, Some(_))))
    }
}

impl Replay {
    /// As [`Step::differentiate`].
    pub fn differentiate(
        &self,
        step: &Step,
        wire: Wire,
        gang: &mut dyn Collective,
    ) -> Result<Summed, StepError> {
        let agreed = step.agree(&read(self.forward(&step.inputs)?)?, gang)?;
        step.sum(&agreed, self.backward(step.compute.flat(agreed.slopes.clone()))?, wire, gang)
    }

    fn forward(&self, inputs: &Inputs) -> Result<Tensor<1>, DeviceError> {
        self.inputs.fill(inputs.clone());
        self.forward.replay().map_err(DeviceError)
    }

    fn backward(&self, slopes: Tensor<1>) -> Result<Tensor<1>, DeviceError> {
        self.slopes.fill(slopes);
        self.backward.replay().map_err(DeviceError)
    }

    /// The outer error is that of the ordinary step. Graphs are recorded on zeros and checked on the
    /// step's inputs, so that a value which the recording has frozen shows.
    fn record_and_check(step: &Step) -> Result<Result<Self, String>, DeviceError> {
        let (pass, sums) = step.forward(0..step.inputs.batch.slots(), |pass| pass);
        let slopes = sums.clone().without_autodiff().ones_like();
        let expected = [read(sums.clone())?, read(pass.gradient(weighted(sums, slopes.clone())))?];
        let check = |replay: Self| {
            let replayed = || {
                Ok([read(replay.forward(&step.inputs)?)?, read(replay.backward(slopes.clone())?)?])
            };
            let found = replayed().map_err(|error: DeviceError| error.0)?;
            let errors = [0, 1].map(|part| relative_error(&found[part], &expected[part]));
            match errors.iter().all(|error| *error <= TOLERANCE) {
                true => Ok(replay),
                false => Err(format!("a graph's sums and gradient are off by {errors:.1?}")),
            }
        };
        Ok(Self::record(step, Slot::like(&slopes)).and_then(check))
    }

    fn record(step: &Step, slopes: Slot<1>) -> Result<Self, String> {
        let (_turn, inputs) = (step.compute.take_turn(), Slots::like(&step.inputs));
        let step = Step { inputs: inputs.tensors(), ..step.clone() };
        let start = || step.forward(0..step.inputs.batch.slots(), |pass| pass);
        let finish =
            |(pass, sums): (willis_models::Pass, _)| pass.gradient(weighted(sums, slopes.tensor()));
        let (rehearse, mut started) = (|| drop(finish(start())), None);
        let forward = Graph::record(&slopes, rehearse, || started.insert(start()).1.clone())?;
        // The first graph now has its memory to itself, so the second needs a rehearsal too.
        let backward =
            Graph::record(&slopes, rehearse, || finish(started.expect("it was recorded")))?;
        Ok(Self { inputs, forward, slopes, backward })
    }
}

impl Slots {
    fn like(Inputs { weights, dropout, batch }: &Inputs) -> Self {
        let [images, classes] = [&batch.images, &batch.classes].map(Slot::like);
        Self { weights: Slot::like(weights), dropout: Slot::like(&dropout.0), images, classes }
    }

    fn tensors(&self) -> Inputs {
        Inputs {
            weights: self.weights.tensor(),
            dropout: DeviceKey(self.dropout.tensor()),
            batch: Batch { images: self.images.tensor(), classes: self.classes.tensor() },
        }
    }

    fn fill(&self, Inputs { weights, dropout, batch }: Inputs) {
        self.weights.fill(weights);
        self.dropout.fill(dropout.0);
        self.images.fill(batch.images);
        self.classes.fill(batch.classes);
    }
}
