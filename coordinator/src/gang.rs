//! Seeing one run through with a gang of workers.

use std::time::Instant;

use anyhow::{Context, anyhow, bail, ensure};
use futures::FutureExt;
use futures::future::select_all;

use willis_proto::worker_message::Body;
use willis_proto::{Checkpoint, Hello, StartRun, StopRun, order};
use willis_report::History;
use willis_store::Object;
use willis_study::{Bundle, Member, Model, RunSpec, Study};

use crate::ensemble::{relative, training};
use crate::evaluation::Evaluation;
use crate::halt::Halt;
use crate::records::{RunRecords, RunResult, SavedCheckpoint};
use crate::server::Worker;
use crate::{Observer, Progress, schedule};

/// A run that is about to get its gang.
pub(crate) struct Attempt<'a> {
    pub run: RunSpec,
    pub model: &'a Model,
    pub study: &'a Study,
    pub records: RunRecords,
    pub observer: &'a Observer,
    pub halt: &'a Halt,
}

/// What the members have reported so far.
struct Gathered<'a> {
    start_step: Option<u64>,
    /// Of the newest checkpoint that is known to be good.
    saved_step: u64,
    /// With their step.
    weights: Option<(u64, Object)>,
    evaluation: Evaluation<'a>,
    /// The first, with the name of the member that reported it.
    interruption: Option<String>,
    /// The device time in it is that of earlier gangs.
    history: History,
    started: Instant,
    members: usize,
}

impl Gathered<'_> {
    /// Up to now.
    fn history(&self) -> History {
        let mut history = self.history.clone();
        history.device_seconds += self.started.elapsed().as_secs_f64() * self.members as f64;
        history
    }
}

impl Attempt<'_> {
    /// Returns when every member has left the run. `None` if it did not finish; the study is then
    /// halted.
    pub async fn carry_out(self, members: &mut [Worker]) -> Option<RunResult> {
        let outcome = async {
            self.start(members).await?;
            let gathered = self.supervise(members).await;
            match gathered.interruption {
                _ if self.halt.is_halted() => Ok(None),
                Some(reason) => Err(anyhow!("{reason}; run the same command again to resume")),
                None => self.commit(gathered).await.map(Some),
            }
        };
        let outcome = outcome.await;
        (self.observer)(Progress::Ended { run: &self.run.id });
        outcome.unwrap_or_else(|error| {
            self.fail(error);
            None
        })
    }

    fn fail(&self, error: anyhow::Error) {
        self.halt.fail(error.context(self.run.id.to_string()));
    }

    fn slots(&self, members: usize) -> Vec<std::ops::Range<usize>> {
        schedule::slots(self.run.settings.batch, self.run.settings.slot_group(), members)
    }

    async fn start(&self, members: &[Worker]) -> anyhow::Result<()> {
        let on_the_wire = |saved: SavedCheckpoint| Checkpoint {
            step: saved.step,
            object: Some(saved.object.into()),
            ..Checkpoint::default()
        };
        let common = StartRun {
            run_json: serde_json::to_vec(&self.run)?,
            ring_addresses: members
                .iter()
                .map(|member| member.hello.ring_address.clone())
                .collect(),
            ring_secret: crate::secret()?,
            checkpoints: self.records.checkpoints().await?.into_iter().map(on_the_wire).collect(),
            checkpoint_prefix: self.records.checkpoint_prefix(),
            checkpoint_every: self.model.checkpoint_every,
            weights_name: self.records.weights_name(),
            ..StartRun::default()
        };
        for (rank, slots) in self.slots(members.len()).into_iter().enumerate() {
            let cases = schedule::predictions(self.run.scored.len(), members.len(), rank);
            members[rank].send(order::Body::StartRun(StartRun {
                rank: rank as u32,
                first_slot: slots.start as u32,
                end_slot: slots.end as u32,
                predict: cases.map(|case| case as u32).collect(),
                ..common.clone()
            }));
        }
        Ok(())
    }

    /// Listens until each member has ended, failed or vanished. After anything goes wrong the
    /// members are stopped but still heard, because the leader then saves a last checkpoint.
    async fn supervise(&self, members: &mut [Worker]) -> Gathered<'_> {
        let evaluation = Evaluation::new(self.study, &self.records, &self.run);
        let mut gathered = Gathered {
            start_step: None,
            saved_step: 0,
            weights: None,
            evaluation,
            interruption: None,
            history: History::default(),
            started: Instant::now(),
            members: members.len(),
        };
        let (mut active, mut stopped): (Vec<_>, _) = (members.iter_mut().collect(), false);
        while !active.is_empty() {
            if !stopped && (self.halt.is_halted() || gathered.interruption.is_some()) {
                active.iter().for_each(|member| member.send(order::Body::StopRun(StopRun {})));
                stopped = true;
            }
            let (message, index) = tokio::select! {
                (message, index, _) = select_all(active.iter_mut().map(|member| member.receive().boxed())) => {
                    (message, index)
                }
                () = self.halt.halted(), if !stopped => continue,
            };
            match message {
                Ok(Body::RunEnded(ended)) => {
                    let Hello { name, device, .. } = &active.remove(index).hello;
                    gathered.history.device.clone_from(device);
                    gathered.history.observe_memory(ended.peak_memory_mib);
                    let own = ended.interruption.map(|reason| format!("{name} left: {reason}"));
                    gathered.interruption = gathered.interruption.take().or(own);
                }
                Ok(body) => {
                    self.take(body, &mut gathered).await.unwrap_or_else(|error| self.fail(error))
                }
                Err(error) => {
                    active.remove(index);
                    self.fail(error);
                }
            }
        }
        gathered
    }

    async fn take(&self, body: Body, gathered: &mut Gathered<'_>) -> anyhow::Result<()> {
        let RunSpec { id: run, steps, settings, scored, .. } = &self.run;
        match body {
            Body::RunStarted(started) => match gathered.start_step {
                Some(step) => {
                    ensure!(step == started.step, "its workers restored different checkpoints")
                }
                None => {
                    let step = started.step;
                    (gathered.start_step, gathered.saved_step) = (Some(step), step);
                    let restored = self
                        .records
                        .checkpoints()
                        .await?
                        .into_iter()
                        .find(|saved| saved.step == step);
                    gathered.history = restored.map(|saved| saved.history).unwrap_or_default();
                    (self.observer)(Progress::Started {
                        run,
                        step,
                        steps: *steps,
                        batch: settings.batch,
                    });
                }
            },
            Body::StepTaken(taken) => {
                gathered.history.record(taken.step, *steps, taken.loss);
                (self.observer)(Progress::Stepped { run, step: taken.step, loss: taken.loss })
            }
            Body::CheckpointSaved(Checkpoint { step, object: Some(object), peak_memory_mib }) => {
                gathered.history.observe_memory(peak_memory_mib);
                let checkpoint =
                    SavedCheckpoint { step, object: object.into(), history: gathered.history() };
                self.records.commit_checkpoint(&checkpoint, gathered.saved_step).await?;
                gathered.saved_step = step;
                if self.halt.is_halted() {
                    tracing::info!("{run}: saved at step {step}");
                }
            }
            Body::WeightsSaved(Checkpoint { step, object: Some(object), .. }) => {
                gathered.weights = Some((step, object.into()))
            }
            Body::MaskChunk(_) if self.halt.is_halted() => {}
            Body::MaskChunk(chunk) => {
                gathered.evaluation.receive(chunk).await?;
                let done = gathered.evaluation.scored_count();
                (self.observer)(Progress::Scored { run, done, total: scored.len() });
            }
            _ => bail!("a worker answered out of turn"),
        }
        Ok(())
    }

    async fn commit(&self, gathered: Gathered<'_>) -> anyhow::Result<RunResult> {
        let (Self { run, records, .. }, history, members) =
            (self, gathered.history(), gathered.members);
        let (scores, masks) = gathered.evaluation.finish()?;
        let (weights_step, weights) = gathered.weights.context("its leader stored no weights")?;
        let bundle = Bundle {
            pipeline: run.pipeline.clone(),
            members: vec![Member {
                fold: run.id.fold,
                weights: relative(&weights, &records.bundle_folder()),
            }],
            post_processing: Vec::new(),
            training: Some(training(self.study, self.model, run.id.seed)),
        };
        records.commit_bundle(&bundle).await?;

        let result = RunResult {
            steps: run.steps,
            resumed_from: gathered.start_step.filter(|&step| step > 0),
            weights_step,
            slots_per_worker: self.slots(members).iter().map(ExactSizeIterator::len).collect(),
            bundle: records.bundle_folder(),
            weights,
            predictions: records.predictions_folder(),
            masks,
            scores,
            history,
        };
        Ok(records.commit_result(result).await?)
    }
}
