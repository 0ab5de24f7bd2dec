//! Saving and restoring a run's state.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use willis_dataset::compute;
use willis_engine::{Network, State, Trainer, load_pretrained};
use willis_proto::worker_message::Body;
use willis_proto::{Checkpoint, StartRun};
use willis_store::{Error, Folder};
use willis_study::RunSpec;

use crate::Workplace;

/// Between checkpoints, unless the study counts steps.
const INTERVAL: Duration = Duration::from_secs(180);

/// The newest intact checkpoint, or else the start of the run.
pub fn restore(
    store: &Folder,
    order: &StartRun,
    run: &RunSpec,
    network: &Network,
) -> anyhow::Result<State> {
    for Checkpoint { step, object, .. } in &order.checkpoints {
        let object = object.clone().context("a checkpoint without a file")?.into();
        match Handle::current().block_on(store.get_object(&object)) {
            Ok(file) => {
                let state = State::decode(network, run.settings.optimiser, *step, &file);
                return state.with_context(|| store.address(&object.name));
            }
            // Other errors may pass, and must not cost the progress that the checkpoint holds.
            Err(error @ (Error::Damaged { .. } | Error::NotFound(_))) if order.rank == 0 => {
                tracing::warn!("passing over a checkpoint: {error}");
            }
            Err(Error::Damaged { .. } | Error::NotFound(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let mut state = State::initial(network, run.settings.optimiser, run.id.seed);
    if let Some(pretrained) = &run.pretrained {
        Handle::current().block_on(load_pretrained(network, pretrained, &mut state.values))?;
    }
    Ok(state)
}

/// Uploads the leader's checkpoints while it trains on, one at a time.
pub struct Saver<'a> {
    workplace: &'a Workplace,
    order: &'a StartRun,
    network: Arc<Network>,
    last_step: u64,
    last_time: Instant,
    upload: Option<JoinHandle<anyhow::Result<()>>>,
}

impl<'a> Saver<'a> {
    /// For a run that starts from `step`.
    pub fn new(
        workplace: &'a Workplace,
        order: &'a StartRun,
        network: Arc<Network>,
        step: u64,
    ) -> Self {
        Self { workplace, order, network, last_step: step, last_time: Instant::now(), upload: None }
    }

    /// To be called after every step. Also raises the error of an upload that has failed.
    pub fn save_if_due(&mut self, trainer: &Trainer) -> anyhow::Result<()> {
        if self.upload.as_ref().is_some_and(JoinHandle::is_finished) {
            self.wait()?;
        }
        let due = match self.order.checkpoint_every {
            Some(steps) => trainer.steps_taken().is_multiple_of(steps),
            None => self.last_time.elapsed() >= INTERVAL,
        };
        if due { self.save(trainer) } else { Ok(()) }
    }

    /// Starts saving the trainer's state, unless that is saved already.
    pub fn save(&mut self, trainer: &Trainer) -> anyhow::Result<()> {
        let step = trainer.steps_taken();
        if step == self.last_step {
            return Ok(());
        }
        self.wait()?;
        let (state, network) = (trainer.state()?, self.network.clone());
        let (store, outbox) = (self.workplace.store.clone(), self.workplace.outbox.clone());
        let peak_memory_mib = self.workplace.compute.peak_memory_mib()?;
        let name = format!("{}{step}.safetensors", self.order.checkpoint_prefix);
        self.upload = Some(tokio::spawn(async move {
            let file = compute(move || state.encode(&network)).await;
            let object = Some(store.put_object(&name, file.into()).await?.into());
            outbox.send(Body::CheckpointSaved(Checkpoint { step, object, peak_memory_mib })).await;
            Ok(())
        }));
        (self.last_step, self.last_time) = (step, Instant::now());
        Ok(())
    }

    /// Returns once the coordinator has been told of every checkpoint.
    pub fn wait(&mut self) -> anyhow::Result<()> {
        match self.upload.take() {
            Some(upload) => Handle::current().block_on(upload)?.context("cannot save a checkpoint"),
            None => Ok(()),
        }
    }
}
