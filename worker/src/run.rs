//! A member's part in a run: restore, train, save, predict.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, anyhow};
use tokio::runtime::Handle;
use willis_collective::{Alone, Broken, Collective, Membership, Ring};
use willis_dataset::{CaseVoxels, Placement};
use willis_engine::{DeviceError, Network, Predictor, Role, StepError, Trainer};
use willis_proto::worker_message::Body;
use willis_proto::{
    Checkpoint, MASK_CHUNK_VOXELS, MaskChunk, RunEnded, RunStarted, StartRun, StepTaken,
};
use willis_scoring::mean_class_dice;
use willis_study::{PreparedCase, RunSpec, Samples};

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

impl From<DeviceError> for Exit {
    fn from(error: DeviceError) -> Self {
        Self::Failed(error.into())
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
    workplace
        .cache
        .keep_only(run.training.iter().chain(&run.selection).map(|(_, case)| &case.voxels));
    let network = Arc::new(Network::new(run.pipeline.network.clone()));
    let member =
        Member { workplace, order, samples: Samples::new(&run)?, run: &run, network, stop };
    (workplace.release_memory)();
    workplace.compute.forget_peak_memory();
    let interruption = match member.train_and_predict() {
        Ok(()) => None,
        Err(Exit::Interrupted(reason)) => Some(reason),
        Err(Exit::Failed(error)) => return Err(error),
    };
    Ok(Body::RunEnded(RunEnded {
        interruption,
        peak_memory_mib: workplace.compute.peak_memory_mib()?,
    }))
}

struct Member<'a> {
    workplace: &'a Workplace,
    order: &'a StartRun,
    run: &'a RunSpec,
    samples: Samples<'a>,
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
        let role = Role {
            settings: run.settings.clone(),
            labelling: run.pipeline.labelling.clone(),
            steps: run.steps,
            key: run.id.key(),
            first_slot: order.first_slot as usize,
        };
        let mut trainer = Trainer::new(workplace.compute.clone(), network.clone(), role, state);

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
                // Before the step and not after the last, so that a run which was saved in between validates again.
                if trainer.steps_taken() > 0
                    && trainer.steps_taken().is_multiple_of(run.settings.validate_every)
                {
                    self.validate(trainer, &mut *gang)?;
                }
                let loss = trainer.step(&batch?, &mut *gang).map_err(|error| match error {
                    StepError::Broken(broken) => broken.into(),
                    StepError::NotFinite(_) => {
                        Exit::Failed(self.divergence(trainer.steps_taken(), &error))
                    }
                    StepError::Device(error) => error.into(),
                })?;
                if let Some(saver) = &mut saver {
                    let taken = StepTaken { step: trainer.steps_taken(), loss };
                    workplace.outbox.send_blocking(Body::StepTaken(taken));
                    saver.save_if_due(trainer)?;
                }
            }
            self.validate(trainer, &mut *gang)
        })
    }

    /// Scores the current weights on the selection cases, if there are any, and keeps the best.
    fn validate(&self, trainer: &mut Trainer, gang: &mut dyn Collective) -> Result<(), Exit> {
        let Self { order, run, .. } = self;
        if run.selection.is_empty() {
            return Ok(());
        }
        let (predictor, mut scores) =
            (self.predictor(trainer.values()?), vec![0.0; run.selection.len()]);
        let cases = run.selection.iter().zip(&mut scores);
        for (case, score) in cases.skip(order.rank as usize).step_by(order.ring_addresses.len()) {
            let (voxels, classes) = self.predict_case(&predictor, case, None)?;
            *score = mean_class_dice(voxels.classes(), &classes) as f32;
        }
        gang.all_reduce(&mut scores)?;
        let mean = scores.iter().copied().map(f64::from).sum::<f64>() / scores.len() as f64;
        if order.rank == 0 {
            tracing::info!(
                "{}: validation Dice {mean:.4} after step {}",
                run.id,
                trainer.steps_taken()
            );
        }
        Ok(trainer.keep_if_best(mean)?)
    }

    fn predictor(&self, values: Vec<f32>) -> Predictor {
        Predictor::new(
            &self.workplace.compute,
            self.network.clone(),
            self.run.pipeline.clone(),
            vec![values],
        )
    }

    fn predict_case(
        &self,
        predictor: &Predictor,
        (id, case): &(String, PreparedCase),
        placement: Option<&Placement>,
    ) -> Result<(CaseVoxels, Vec<u8>), Exit> {
        self.check_stop()?;
        let voxels = Handle::current().block_on(self.workplace.cache.get(&case.voxels))?;
        let classes = predictor
            .classes(&voxels, placement)
            .with_context(|| format!("cannot predict {id}"))?;
        Ok((voxels, classes))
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
        let samples: Vec<_> =
            (0..self.run.settings.batch).map(|slot| self.samples.describe(step, slot)).collect();
        anyhow!(
            "{error} in step {}, so training has diverged. Lower learning_rate or set clip_norm, \
             under a new model name. The step's samples: {}",
            step + 1,
            samples.join(", ")
        )
    }

    /// Streams this member's masks to the coordinator. The leader also stores the weights.
    fn predict(&self, trainer: Trainer) -> Result<(), Exit> {
        let Self { workplace, order, run, network, .. } = self;
        let (step, values) = trainer.finish()?;
        if order.rank == 0 {
            let file = network.parameters().encode(&[("", &values)], None);
            let object = Handle::current()
                .block_on(workplace.store.put_object(&order.weights_name, file.into()));
            let object = Some(object.context("cannot save the weights")?.into());
            workplace.outbox.send_blocking(Body::WeightsSaved(Checkpoint {
                step,
                object,
                ..Checkpoint::default()
            }));
        }

        let predictor = self.predictor(values);
        for &index in &order.predict {
            let case = &run.scored[index as usize];
            let (_, classes) = self.predict_case(&predictor, case, Some(&case.1.placement))?;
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
