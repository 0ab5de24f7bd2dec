//! The loop of a generation's steps, and what it does between them.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::runtime::Handle;
use tracing::Instrument;
use willis_collective::{Collective, Wire};
use willis_engine::{Batch, Predictor, Share, State, StepError};
use willis_proto::Course;
use willis_proto::holding::Phase;
use willis_report::{History, Stretch, TakenStep};
use willis_scoring::mean_class_dice;

use super::pace::Stopwatch;
use super::quick_validation::Timetable;
use super::{Exit, FIRST_ALLOWANCE, Member, STORE_ALLOWANCE};
use crate::agreement::Gang;
use crate::board::Task;
use crate::checkpoint;
use crate::loader::Loader;

/// Between checkpoints, unless the study counts steps: half the replica's age, within these. A worker
/// that never lives long thus still gets its run further.
const SAVE_INTERVALS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(180)];
/// Between comparisons of the replicas, besides those before a checkpoint.
const COMPARE_INTERVAL: Duration = Duration::from_secs(60);
/// Between the times that the leader sends the curves to the coordinator.
const SHOW_INTERVAL: Duration = Duration::from_secs(2);
/// The weight of the newest step in the loss that is reported.
const LOSS_SMOOTHING: f64 = 0.1;
/// The share of its memory that a worker plans to fill.
const MEMORY_SHARE: f64 = 0.9;

impl Member<'_> {
    pub(super) fn train(&self, gang: &mut Gang) -> Result<(), Exit> {
        let Self { workplace, replica, run, stop, .. } = *self;
        let (board, first_step) = (&workplace.board, replica.read(|own| own.trainer.steps_taken()));
        let loader =
            Loader { run, samples: &self.samples, slots: self.slots(), cache: &workplace.cache };
        let (stretch, mut watch, mut compared) = (
            self.stretch(),
            replica.read(|own| Stopwatch::new(&own.history, gang.size())),
            Instant::now(),
        );
        let (mut timetable, mut shown) =
            (replica.read(|own| Timetable::new(&own.history, run.steps)), None::<Instant>);
        board.report(|holding| holding.set_phase(Phase::Training));
        std::thread::scope(|scope| {
            let loading = stop.child_token();
            let (batches, _loading) = (
                loader.spawn(
                    scope,
                    &workplace.options.compute,
                    first_step..run.steps,
                    loading.clone(),
                ),
                loading.drop_guard(),
            );
            for step in first_step..run.steps {
                // Before the step and not after the last, so that a gang which broke in between validates again.
                if step > 0 && step.is_multiple_of(run.settings.validate_every) {
                    self.validate(gang)?;
                }
                let began = Instant::now();
                board.set_step_due(Some(began + watch.generous()));
                board.begin(Task::Storing(STORE_ALLOWANCE));
                let batch = batches.recv().map_err(|_| Exit::Stopped)??;
                board.begin(Task::Computing(watch.allowance()));
                let waited = self.step(&batch, gang, &stretch, began)?;

                let (voting, is_leader) = (Instant::now(), gang.rank == 0);
                let [yields, saves, compares, validates] = gang.vote([
                    board.has_order(),
                    is_leader && self.is_checkpoint_due(step + 1)?,
                    is_leader && compared.elapsed() >= COMPARE_INTERVAL,
                    is_leader && !run.watched.is_empty() && timetable.is_due(step + 1, voting),
                ])?;
                watch.record(began.elapsed(), waited + voting.elapsed());
                board.report(|holding| holding.pace = watch.pace);
                // Before a checkpoint, whose points must be complete.
                if validates && !yields {
                    let began = Instant::now();
                    self.validate_quickly(gang)?;
                    timetable.record(step + 1, began..Instant::now());
                }
                if is_leader && shown.is_none_or(|then| then.elapsed() >= SHOW_INTERVAL) {
                    self.show_course();
                    shown = Some(Instant::now());
                }
                if saves || (compares || yields) && gang.size() > 1 {
                    let (state, history) = self.compare(gang)?;
                    compared = Instant::now();
                    if saves && is_leader {
                        self.start_saving(state, history)?;
                    }
                }
                if yields {
                    return Err(Exit::Yielded);
                }
            }
            self.validate(gang)?;
            self.compare(gang).map(drop)
        })
    }

    fn show_course(&self) {
        let json = self.replica.read(|own| serde_json::to_vec(&own.history));
        let (gang, history_json) = (self.order.gang.clone(), json.expect("it serialises"));
        self.workplace.board.show_course(Course { gang, history_json });
    }

    fn slots(&self) -> Range<usize> {
        let (before, rest) = self.order.members.split_at(self.order.rank as usize);
        let start = before.iter().map(|member| member.slots as usize).sum();
        start..start + rest[0].slots as usize
    }

    fn stretch(&self) -> Stretch {
        let (order, members) = (self.order, || self.order.members.iter());
        Stretch {
            gang: order.gang.clone(),
            generation: order.generation,
            workers: members().map(|member| member.name.clone()).collect(),
            devices: members().map(|member| member.device.clone()).collect(),
            slots: members().map(|member| member.slots as usize).collect(),
            build: self.workplace.options.build.clone(),
            is_rounded: order.is_rounded && order.members.len() > 1,
            ..Stretch::default()
        }
    }

    /// Returns how long it waited for the other members.
    fn step(
        &self,
        batch: &Batch,
        gang: &mut Gang,
        stretch: &Stretch,
        began: Instant,
    ) -> Result<Duration, Exit> {
        let Self { workplace, replica, run, .. } = *self;
        let loading = began.elapsed();
        let wire = if stretch.is_rounded { Wire::Bf16 } else { Wire::F32 };
        let share =
            Share { batch, first_slot: self.slots().start, piece: self.piece(batch)?, wire };
        let failure = |error| match error {
            StepError::Broken(broken) => broken.into(),
            StepError::Device(error) => error.into(),
            StepError::NotFinite(_) => Exit::Failed(format!(
                "{error} in {}, so training has diverged. Lower learning_rate or set clip_norm, under a new model name. {}",
                self.next_step(),
                self.describe_samples(0..run.settings.batch)
            )),
        };
        let summed = replica.read(|own| own.trainer.differentiate(share, gang)).map_err(failure)?;
        let waited = summed.waited;
        let updated = replica.write(|own| {
            let rate = run.settings.rate_at(own.trainer.steps_taken(), run.steps);
            let loss = own.trainer.update(summed)?;
            own.scores.clear();
            let computing = began.elapsed().saturating_sub(loading + waited);
            let taken = TakenStep {
                loss,
                samples: run.settings.batch,
                rate,
                seconds: [loading, computing, waited].map(|part| part.as_secs_f64()),
                time: willis_proto::now().as_secs_f64(),
            };
            own.history.record(stretch, run.steps, &taken);
            own.history.device_seconds +=
                began.elapsed().as_secs_f64() * stretch.slots.len() as f64;
            Ok((loss, own.history.steps(), own.history.device_seconds))
        });
        let (loss, step, device_seconds) = updated.map_err(failure)?;
        workplace.board.report(|holding| {
            holding.loss =
                Some(holding.loss.map_or(loss, |shown| shown + LOSS_SMOOTHING * (loss - shown)));
            (holding.step, holding.device_seconds) = (Some(step), device_seconds);
        });
        Ok(waited)
    }

    /// The most slots that fit in memory at once, by a trial on one group of them.
    fn piece(&self, batch: &Batch) -> Result<usize, Exit> {
        let Self { workplace: crate::Workplace { options, board, .. }, replica, .. } = *self;
        if let Some(&piece) = replica.piece.get() {
            return Ok(piece);
        }
        options.compute.on_every_thread(options.release_memory);
        let (group, held) = (self.run.settings.slot_group(), options.compute.unavailable_bytes());
        let room = ((board.memory_bytes() as f64 * MEMORY_SHARE) as u64).saturating_sub(held);
        let trial = &batch.part(0..group.min(batch.slots()));
        let slot_bytes = match self.order.slot_bytes {
            Some(bytes) => Some(bytes),
            None => replica.read(|own| own.trainer.bytes_per_slot(trial, room))?,
        };
        let groups = slot_bytes.map_or(0, |bytes| room / (bytes * group as u64).max(1)) as usize;
        if groups == 0 {
            let first = self.slots().start;
            return Err(Exit::OutOfMemory(format!(
                "out of memory in {}: {} MiB cannot hold the smallest share, which is {group} of {} samples. Lower size, \
                 width or norm_group under a new model name, or add a larger device. {}",
                self.next_step(),
                board.memory_bytes() >> 20,
                self.run.settings.batch,
                self.describe_samples(first..first + trial.slots())
            )));
        }
        let piece = group * groups;
        if piece < batch.slots() {
            tracing::info!(
                "{} samples do not fit in memory, and are taken {piece} at a time",
                batch.slots()
            );
        }
        board.report(|holding| holding.slot_bytes = slot_bytes);
        Ok(*replica.piece.get_or_init(|| piece))
    }

    fn next_step(&self) -> String {
        format!("step {}", self.replica.read(|own| own.trainer.steps_taken()) + 1)
    }

    fn describe_samples(&self, slots: Range<usize>) -> String {
        let step = self.replica.read(|own| own.trainer.steps_taken());
        format!(
            "The samples: {}",
            Vec::from_iter(slots.map(|slot| self.samples.describe(step, slot))).join(", ")
        )
    }

    /// The state, once it is known to be that of every member.
    fn compare(&self, gang: &mut Gang) -> Result<(State, History), Exit> {
        let (state, history) = self.replica.snapshot()?;
        gang.compare(&state)?.map_err(|suspect| Exit::Diverged { step: state.step, suspect })?;
        Ok((state, history))
    }

    /// Never while an upload is under way, so training goes on through an outage of the store.
    /// Raises the error of an upload that has failed.
    fn is_checkpoint_due(&self, step: u64) -> anyhow::Result<bool> {
        let mut saving = self.replica.saving();
        if let Some(upload) = saving.upload.take_if(|upload| upload.is_finished()) {
            Handle::current().block_on(upload)?.context("cannot save a checkpoint")?;
        }
        let is_due = match self.order.checkpoint_every {
            Some(steps) => step.is_multiple_of(steps),
            None => {
                saving.began.elapsed()
                    >= ((saving.began - self.replica.born) / 2)
                        .clamp(SAVE_INTERVALS[0], SAVE_INTERVALS[1])
            }
        };
        Ok(is_due && saving.upload.is_none() && step < self.run.steps)
    }

    fn start_saving(&self, state: State, mut history: History) -> anyhow::Result<()> {
        history.observe_memory(self.workplace.options.compute.peak_memory_mib()?);
        let (store, replica) = (self.workplace.store.clone(), self.replica.clone());
        let upload =
            async move { checkpoint::save(&store, replica, state, history).await.map(drop) };
        let mut saving = self.replica.saving();
        (saving.upload, saving.began) =
            (Some(tokio::spawn(upload.in_current_span())), Instant::now());
        Ok(())
    }

    /// Scores the current weights on the selection cases, if there are any, and keeps the best.
    fn validate(&self, gang: &mut Gang) -> Result<(), Exit> {
        let Self { workplace, replica, run, .. } = *self;
        if run.selection.is_empty() {
            return Ok(());
        }
        let values = vec![replica.read(|own| own.trainer.values())?];
        let predictor = Predictor::new(
            &workplace.options.compute,
            replica.network.clone(),
            run.pipeline.clone(),
            values,
        );
        let mut scores = vec![0.0; run.selection.len()];
        for ((id, case), score) in
            run.selection.iter().zip(&mut scores).skip(gang.rank).step_by(gang.size())
        {
            if let Some(known) = replica.read(|own| own.scores.get(id).copied()) {
                *score = known;
                continue;
            }
            workplace.board.begin(Task::Computing(FIRST_ALLOWANCE));
            let voxels = self.storing(workplace.cache.get(&case.voxels))?;
            let classes =
                predictor.classes(&voxels, None).with_context(|| format!("cannot predict {id}"))?;
            *score = mean_class_dice(voxels.classes(), &classes) as f32;
            replica.write(|own| own.scores.insert(id.clone(), *score));
        }
        gang.all_reduce(&mut scores, Wire::F32)?;
        let mean = scores.iter().copied().map(f64::from).sum::<f64>() / scores.len() as f64;
        if gang.rank == 0 {
            tracing::info!(
                "validation Dice {mean:.4} after step {}",
                replica.read(|own| own.trainer.steps_taken())
            );
        }
        Ok(replica.write(|own| own.trainer.keep_if_best(mean))?)
    }
}
