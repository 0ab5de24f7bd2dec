//! A member's part in a run: restore, train, save, predict.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, anyhow};
use tokio::runtime::Handle;
use willis_collective::{Alone, Broken, Collective, Membership, Ring};
use willis_engine::{Network, Predictor, StepError, Trainer};
use willis_proto::worker_message::Body;
use willis_proto::{MASK_CHUNK_VOXELS, MaskChunk, RunEnded, RunStarted, StartRun, StepTaken};
use willis_study::{RunSpec, Samples};

use crate::Workplace;
use crate::checkpoint::{Saver, restore};
use crate::loader::Loader;

/// Why a member leaves a run early.
enum Exit {
    /// It was stopped, or lost a neighbour. Its state is sound.
    Interrupted(String),
    Failed(anyhow::Error),
}

impl From<anyhow::Error> for Exit {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Broken> for Exit {
    fn from(error: Broken) -> Self {
        Self::Interrupted(error.to_string())
    }
}

/// Blocks until the run is over for this member, and returns its last message.
pub fn take_part(
    workplace: &Workplace,
    order: &StartRun,
    stop: Arc<AtomicBool>,
) -> anyhow::Result<Body> {
    let run: RunSpec = serde_json::from_slice(&order.run_json)?;
    workplace.cache.keep_only(run.training.iter().map(|(_, case)| &case.voxels));
    let network = Arc::new(Network::new(run.network));
    let member = Member { workplace, order, samples: run.samples()?, run, network, stop };
    match member.train_and_predict() {
        Ok(()) => Ok(Body::RunEnded(RunEnded { interruption: None })),
        Err(Exit::Interrupted(reason)) => {
            Ok(Body::RunEnded(RunEnded { interruption: Some(reason) }))
        }
        Err(Exit::Failed(error)) => Err(error),
    }
}

struct Member<'a> {
    workplace: &'a Workplace,
    order: &'a StartRun,
    run: RunSpec,
    samples: Samples,
    network: Arc<Network>,
    stop: Arc<AtomicBool>,
}

impl Member<'_> {
    fn train_and_predict(&self) -> Result<(), Exit> {
        let Self { workplace, order, run, network, .. } = self;
        let state = restore(&workplace.store, order, run, network)?;
        workplace.outbox.send_blocking(Body::RunStarted(RunStarted { step: state.step }));
        let mut saver =
            (order.rank == 0).then(|| Saver::new(workplace, order, network.clone(), state.step));
        let compute = workplace.compute.clone();
        let mut trainer =
            Trainer::new(compute, network.clone(), run.settings.clone(), run.steps, state);

        let mut outcome = self.train(&mut trainer, saver.as_mut());
        if let (Some(saver), Ok(()) | Err(Exit::Interrupted(_))) = (&mut saver, &outcome) {
            saver.save(&trainer)?;
        }
        if outcome.is_ok() {
            outcome = self.predict(trainer);
        }
        let saved = saver.as_mut().map_or(Ok(()), Saver::wait);
        match outcome {
            Err(Exit::Failed(_)) => outcome,
            _ => saved.map_err(Exit::Failed).and(outcome),
        }
    }

    /// Only the leader has a saver.
    fn train(&self, trainer: &mut Trainer, mut saver: Option<&mut Saver>) -> Result<(), Exit> {
        let Self { workplace, order, run, samples, .. } = self;
        let slots = order.first_slot as usize..order.end_slot as usize;
        let loader = Loader { run, samples, slots, cache: &workplace.cache };
        std::thread::scope(|scope| {
            let batches = loader.spawn(scope, trainer.steps_taken()..run.steps);
            let mut gang = self.form_gang()?;
            for batch in batches {
                self.check_stop()?;
                let loss = trainer.step(&batch?, &mut *gang).map_err(|error| match error {
                    StepError::Broken(broken) => broken.into(),
                    StepError::NotFinite(_) => {
                        Exit::Failed(self.divergence(trainer.steps_taken(), &error))
                    }
                    StepError::Device(error) => Exit::Failed(error.into()),
                })?;
                if let Some(saver) = &mut saver {
                    let taken = StepTaken { step: trainer.steps_taken(), loss };
                    workplace.outbox.send_blocking(Body::StepTaken(taken));
                    saver.save_if_due(trainer)?;
                }
            }
            Ok(())
        })
    }

    fn form_gang(&self) -> Result<Box<dyn Collective>, Exit> {
        let order = self.order;
        if order.ring_addresses.len() == 1 {
            return Ok(Box::new(Alone));
        }
        let peers = order.ring_addresses.iter().map(|address| address.parse());
        let membership = Membership {
            rank: order.rank as usize,
            peers: peers.collect::<Result<_, _>>().context("a member's address")?,
            secret: order.ring_secret.clone(),
        };
        Ok(Box::new(Ring::form(&self.workplace.ring_listener, &membership, self.stop.clone())?))
    }

    fn divergence(&self, step: u64, error: &StepError) -> anyhow::Error {
        let describe = |slot| {
            let (draw, _) = self.samples.at(step, slot);
            format!("{} {} {}", self.run.training[draw.case].0, draw.plane, draw.index)
        };
        let slices: Vec<_> = (0..self.run.settings.batch).map(describe).collect();
        anyhow!(
            "{error} in step {}, so training has diverged. Lower learning_rate or set clip_norm, \
             under a new model name. The step's slices: {}",
            step + 1,
            slices.join(", ")
        )
    }

    /// Streams this member's masks to the coordinator. The leader also stores the weights.
    fn predict(&self, trainer: Trainer) -> Result<(), Exit> {
        let Self { workplace, order, run, network, .. } = self;
        let runtime = Handle::current();
        let weights = trainer.state().map_err(anyhow::Error::from)?.weights;
        drop(trainer);
        if order.rank == 0 {
            let file = network.parameters().encode(&[("", &weights)]);
            let object =
                runtime.block_on(workplace.store.put_object(&order.weights_name, file.into()));
            workplace.outbox.send_blocking(Body::WeightsSaved(
                object.context("cannot save the weights")?.into(),
            ));
        }

        let planes = run.settings.prediction_planes.clone();
        let predictor = Predictor::new(workplace.compute.clone(), network.clone(), weights, planes);
        for &index in &order.predict {
            self.check_stop()?;
            let (id, case) = &run.validation[index as usize];
            let voxels = runtime.block_on(workplace.cache.get(&case.voxels))?;
            let classes =
                predictor.predict(&voxels).with_context(|| format!("cannot predict {id}"))?;
            for chunk in classes.chunks(MASK_CHUNK_VOXELS) {
                workplace.outbox.send_blocking(Body::MaskChunk(MaskChunk {
                    case: index,
                    classes: chunk.into(),
                }));
            }
        }
        Ok(())
    }

    fn check_stop(&self) -> Result<(), Exit> {
        match self.stop.load(Ordering::Relaxed) {
            true => Err(Exit::Interrupted("it was told to stop".into())),
            false => Ok(()),
        }
    }
}
