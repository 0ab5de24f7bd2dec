//! Seeing one run's training through, generation after generation.

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use tokio::sync::oneshot;
use willis_collective::Wire;
use willis_proto::holding::Phase;
use willis_proto::{Assign, Holding, Peer, RunKey, random_name};
use willis_study::RunSpec;

use super::Workers;
use super::trouble::Trouble;
use super::worker::Worker;
use crate::schedule::{self, Claim, WorkerId};

/// What a gang is to train.
pub struct Training {
    pub key: RunKey,
    /// Made only when a worker asks, as it lists every case.
    pub spec: Arc<dyn Fn() -> RunSpec + Send + Sync>,
    pub steps: u64,
    pub batch: usize,
    pub slot_group: usize,
    pub checkpoint_every: Option<u64>,
    /// Whether speeds are ignored, so that the division of the batch is always the same.
    pub is_even: bool,
}

pub struct Gang {
    pub training: Training,
    pub generation: Option<Generation>,
    pub number: u64,
    /// What a member said last.
    pub latest: Holding,
    /// The history that a leader sent last, in JSON.
    pub course: Option<Bytes>,
    /// Why it has members but no generation.
    pub hindrance: &'static str,
    /// Takes what the leader has stored, or the run's failure.
    outcome: Option<oneshot::Sender<anyhow::Result<Vec<u8>>>>,
    pub(super) furthest_step: u64,
    pub(super) trouble: Trouble,
    pub(super) paced: Option<Instant>,
}

pub struct Generation {
    pub id: String,
    pub members: Vec<WorkerId>,
    pub slots: Vec<usize>,
    pub began: Instant,
    /// Once it is over: when the same members may try again.
    pub retry_at: Option<Instant>,
    pub has_stepped: bool,
    consults_store: bool,
    pub(super) has_lost_one: bool,
}

impl Gang {
    pub fn new(training: Training, outcome: oneshot::Sender<anyhow::Result<Vec<u8>>>) -> Self {
        let (generation, latest, trouble) = Default::default();
        Self {
            training,
            generation,
            number: 0,
            latest,
            course: None,
            hindrance: "",
            outcome: Some(outcome),
            furthest_step: 0,
            trouble,
            paced: None,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.is_none()
    }

    pub fn span(&self) -> tracing::span::EnteredSpan {
        let RunKey { study, run, .. } = &self.training.key;
        tracing::error_span!("gang", study, run, generation = self.number).entered()
    }

    /// Whether a member has as much of the run as a replica that another worker holds. Heartbeats
    /// of a generation that steps differ only by their age.
    pub fn has_as_much(&self, other: &Holding, claim: &Claim, workers: &Workers) -> bool {
        let is_as_far = |own: &Holding| {
            own.step.is_some()
                && (own.step >= other.step || own.gang == other.gang && own.loss.is_some())
        };
        let members = claim.members.iter().filter_map(|id| workers.get(id));
        let members = members.filter(|worker| worker.assigned.as_ref() == Some(&self.training.key));
        members
            .filter_map(Worker::holding)
            .filter(|own| own.run.as_ref() == Some(&self.training.key))
            .any(is_as_far)
    }

    /// Starts a generation if the claim's members are not those at work. `saving` is the replica
    /// that a former member is still putting into the store.
    pub fn steer(
        &mut self,
        claim: &Claim,
        workers: &mut Workers,
        saving: Option<&Holding>,
        now: Instant,
    ) {
        let is_ready = |id: &&WorkerId| {
            let worker = &workers[id];
            worker.assigned.as_ref() == Some(&self.training.key)
                || worker.is_idle() && !worker.is_predicting()
        };
        let ready: Vec<_> = claim.members.iter().filter(is_ready).copied().collect();
        let is_being_saved = saving.is_some_and(|saving| !self.has_as_much(saving, claim, workers));
        let unchanged =
            self.generation.as_ref().filter(|own| own.members == ready && !is_being_saved);
        // Nobody knows how long a first step takes, so a newcomer could keep it from ever ending.
        let is_too_early = |own: &Generation| {
            let is_stepping = self.latest.gang == own.id && self.latest.phase() == Phase::Training;
            is_stepping
                && !own.has_stepped
                && own.retry_at.is_none()
                && ready.starts_with(&own.members)
        };
        if self.has_ended()
            || unchanged.is_some_and(|own| own.retry_at.is_none_or(|time| now < time))
            || self.generation.as_ref().is_some_and(is_too_early)
            || unchanged.is_some() && self.isolate_culprit(workers, now)
        {
            return;
        }
        if ready.len() < claim.least() || is_being_saved {
            self.hindrance = if is_being_saved {
                "its checkpoint is being saved"
            } else {
                "its workers are leaving other work"
            };
            self.generation = None;
        } else {
            let consult_store = !self.has_as_much(&Holding::default(), claim, workers)
                || self
                    .generation
                    .as_ref()
                    .is_none_or(|own| own.consults_store && !own.has_stepped);
            self.begin(ready, claim, workers, consult_store, now);
        }
    }

    fn begin(
        &mut self,
        members: Vec<WorkerId>,
        claim: &Claim,
        workers: &mut Workers,
        consult_store: bool,
        now: Instant,
    ) {
        let Training { key, batch, slot_group, checkpoint_every, is_even, .. } = &self.training;
        let of_members = || members.iter().map(|id| &workers[id]);
        let earlier =
            of_members().filter_map(Worker::holding).filter(|held| held.run.as_ref() == Some(key));
        self.number = 1 + earlier.map(|held| held.generation).fold(self.number, u64::max);
        let speeds: Vec<_> =
            of_members().map(|worker| if *is_even { 1.0 } else { worker.speed }).collect();
        let slots = schedule::slots(*batch, *slot_group, &speeds);
        let peer = |(worker, &slots): (&Worker, &usize)| Peer {
            name: worker.offer.name.clone(),
            device: worker.device(),
            ring_address: worker.offer.ring_address.clone(),
            slots: slots as u32,
        };
        let order = Assign {
            run: Some(key.clone()),
            generation: self.number,
            gang: random_name()[..12].into(),
            ring_secret: random_name(),
            members: of_members().zip(&slots).map(peer).collect(),
            rank: 0,
            consult_store,
            checkpoint_every: *checkpoint_every,
            is_rounded: claim.wants.needs.wire == Wire::Bf16,
            slot_bytes: self.latest.slot_bytes,
        };
        let names: Vec<_> = order.members.iter().map(|member| &*member.name).collect();
        let _span = self.span();
        tracing::info!("generation {} is {}, with slots {slots:?}", self.number, names.join(", "));
        for (rank, id) in (0..).zip(&members) {
            workers
                .get_mut(id)
                .expect("members are connected")
                .assign(Assign { rank, ..order.clone() });
        }
        self.generation = Some(Generation {
            id: order.gang,
            members,
            slots,
            began: now,
            retry_at: None,
            has_stepped: false,
            consults_store: consult_store,
            has_lost_one: false,
        });
    }

    pub(super) fn end(&mut self, outcome: anyhow::Result<Vec<u8>>) {
        if let Some(sender) = self.outcome.take() {
            // Nobody listens if its study is just being stopped.
            let _ = sender.send(outcome);
        }
    }
}
