//! What the pool tells those who ask.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use willis_proto::holding::Phase;
use willis_proto::{Offer, RunKey, RunStatus, WorkerStatus};
use willis_study::{DeviceKind, Needs, Precision, RunSpec};

use super::Pool;
use super::worker::Worker;
use crate::schedule::{Lack, Wait, Wants};

impl Pool {
    pub fn workers(&self, now: Instant) -> Vec<WorkerStatus> {
        let among_remote = self.workers.values().any(Worker::is_remote);
        let status = |worker: &Worker| {
            let Offer { name, build, device, model, threads, precisions, ring_address } =
                worker.offer.clone();
            let state = match () {
                () if worker.heartbeat.is_leaving => "leaving",
                () if worker.is_stalled(now) => "stalled",
                () if worker.assigned.is_some() => "training",
                () if worker.holding().is_some() => "saving",
                () if worker.is_predicting() => "predicting",
                () if !worker.jobs.is_empty() => "preparing",
                () if self.is_drained(worker) => "drained",
                () => "idle",
            };
            let RunKey { mut study, run, .. } = worker.assigned.clone().unwrap_or_default();
            if let Some(deck) = worker
                .jobs
                .first()
                .and_then(|job| self.decks.get(&job.deck))
                .filter(|_| run.is_empty())
            {
                study.clone_from(&deck.order.study);
            }
            let address = (!worker.hand(among_remote, now).is_solitary).then_some(ring_address);
            let (owner, state, memory_mib) =
                (worker.owner.clone(), state.into(), worker.heartbeat.memory_mib);
            WorkerStatus {
                name,
                owner,
                state,
                study,
                run,
                device,
                model,
                threads,
                memory_mib,
                precisions,
                build,
                address,
            }
        };
        let mut workers: Vec<_> = self.workers.values().map(status).collect();
        let absent = self
            .drained
            .keys()
            .filter(|name| self.workers.values().all(|own| own.offer.name != **name));
        workers.extend(absent.map(|name| WorkerStatus {
            name: name.clone(),
            state: "drained and away".into(),
            ..WorkerStatus::default()
        }));
        workers.sort_by(|a, b| a.name.cmp(&b.name));
        workers
    }

    pub fn has_workers(&self, now: Instant) -> bool {
        self.workers.values().any(|worker| self.is_available(worker, now))
    }

    /// Whether a worker of this name is connected, and not stuck in a computation.
    pub fn is_responsive(&self, name: &str) -> bool {
        let is_stuck =
            |worker: &Worker| worker.heartbeat.is_overdue && !worker.heartbeat.awaits_store;
        self.workers.values().any(|worker| worker.offer.name == name && !is_stuck(worker))
    }

    /// Why no connected worker could ever serve these wants.
    pub fn refusal(&self, wants: &Wants, now: Instant) -> Option<String> {
        let lacks =
            self.workers.iter().map(|(&id, worker)| wants.lack(id, &worker.hand(false, now)));
        let least: Lack = lacks.collect::<Option<Vec<_>>>()?.into_iter().max()?;
        Some(wants.explain(Wait::NoneFits(least)).to_string())
    }

    /// What the present workers that could take a model with these needs all compute in, at best. Without
    /// a wish for a device, GPUs take it if there are any.
    pub fn best_precision(&self, needs: Needs, now: Instant) -> Precision {
        let wants = Wants::new("".into(), needs, Precision::F32);
        let fitting = (self.workers.iter())
            .filter(|(id, worker)| wants.lack(**id, &worker.hand(false, now)).is_none());
        let gpus = Vec::from_iter(
            fitting.map(|(_, own)| &own.offer).filter(|own| own.device == DeviceKind::Cuda.name()),
        );
        let has_bf16 =
            |own: &&Offer| own.precisions.iter().any(|own| own == Precision::Bf16.name());
        if !gpus.is_empty() && gpus.iter().all(has_bf16) { Precision::Bf16 } else { Precision::F32 }
    }

    pub fn spec(&self, run: &RunKey) -> Option<Arc<dyn Fn() -> RunSpec + Send + Sync>> {
        Some(self.gangs.get(self.by_run.get(run)?)?.training.spec.clone())
    }

    /// The histories of a study's runs that have a gang, in JSON and by name.
    pub fn courses(&self, study: &str) -> HashMap<String, Bytes> {
        let gangs = self
            .gangs
            .values()
            .filter(|own| own.training.key.study == study && own.generation.is_some());
        gangs.filter_map(|own| Some((own.training.key.run.clone(), own.course.clone()?))).collect()
    }

    /// Fills in what a queued run does, or why it waits.
    pub fn describe(&self, run: &RunKey, status: &mut RunStatus) {
        let Some(ticket) = self.by_run.get(run) else { return };
        let Some(claim) = self.claims.get(ticket) else { return };
        let name = |id| Some(self.workers.get(id)?.offer.name.clone());
        if claim.members.is_empty() {
            status.reason = claim.wants.explain(claim.wait).to_string();
        }
        let Some(gang) = self.gangs.get(ticket) else {
            return status.workers = claim.members.iter().filter_map(name).collect();
        };
        let latest = &gang.latest;
        (status.step, status.loss, status.generation) =
            (latest.step.unwrap_or(status.step), latest.loss, gang.number);
        (status.resumed_from, status.device_hours) =
            (latest.resumed_from, latest.device_seconds / 3600.0);
        let Some(generation) = &gang.generation else {
            if !claim.members.is_empty() {
                status.reason = gang.hindrance.into();
            }
            return;
        };
        status.state = "training".into();
        status.workers = generation.members.iter().filter_map(name).collect();
        status.slots_per_worker = generation.slots.iter().map(|&slots| slots as u64).collect();
        if let Some(pace) = latest.pace {
            status.samples_per_s = Some(gang.training.batch as f64 / pace.step_seconds);
            status.seconds_left =
                Some(status.steps.saturating_sub(status.step) as f64 * pace.step_seconds);
        }
        if latest.gang != generation.id || latest.phase() != Phase::Training && !gang.has_ended() {
            status.reason = "its gang is forming".into();
        }
    }
}
