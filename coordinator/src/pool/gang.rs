//! Seeing one run's training through, generation after generation.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use tokio::sync::oneshot;
use willis_collective::Wire;
use willis_proto::holding::Phase;
use willis_proto::{Assign, Holding, Peer, RunKey, random_name};
use willis_study::RunSpec;

use super::Workers;
use super::worker::Worker;
use crate::schedule::{self, Claim, WorkerId};

/// A run fails when its setbacks add up to this, without a step that it had not taken before.
const MOST_SETBACKS: u32 = 20;
/// A member that is lost in a step may well have been killed by it. Any other loss counts as 1.
const GRAVE_SETBACK: u32 = 4;
/// A run fails on so many workers before that counts as its own fault.
const MOST_FAILURES: usize = 3;
/// Between generations of the same members, times the number that have not stepped.
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const MOST_RETRY_PAUSES: u32 = 10;
/// A link that cannot be made blames its far end twice, and its near end once.
const MOST_BLAME: u32 = 4;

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
    /// Why it has members but no generation.
    pub hindrance: &'static str,
    /// Takes what the leader has stored, or the run's failure.
    outcome: Option<oneshot::Sender<anyhow::Result<Vec<u8>>>>,
    furthest_step: u64,
    trouble: Trouble,
    pub(super) paced: Option<Instant>,
}

/// Since the last new step.
#[derive(Default)]
struct Trouble {
    setbacks: u32,
    failures: usize,
    breaks: u32,
    blame: BTreeMap<WorkerId, u32>,
}

pub struct Generation {
    pub id: String,
    pub members: Vec<WorkerId>,
    pub slots: Vec<usize>,
    pub began: Instant,
    /// Once it is over: when the same members may try again.
    pub retry_at: Option<Instant>,
    has_lost_one: bool,
}

impl Gang {
    pub fn new(training: Training, outcome: oneshot::Sender<anyhow::Result<Vec<u8>>>) -> Self {
        let (generation, latest, trouble) = Default::default();
        Self {
            training,
            generation,
            number: 0,
            latest,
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

    /// Whether a member has the run's state, so that those who leave need not save it.
    pub fn is_continued(&self, claim: &Claim, workers: &Workers) -> bool {
        let key = &self.training.key;
        let has_state = |worker: &Worker| {
            worker.assigned.as_ref() == Some(key) && worker.step_in(key).is_some()
        };
        claim.members.iter().filter_map(|id| workers.get(id)).any(has_state)
    }

    /// Starts a generation if the claim's members are not those at work. `is_being_saved` says that
    /// a former member is still putting the run's state into the store.
    pub fn steer(
        &mut self,
        claim: &Claim,
        workers: &mut Workers,
        is_being_saved: bool,
        now: Instant,
    ) {
        let is_ready = |id: &&WorkerId| {
            let worker = &workers[id];
            worker.assigned.as_ref() == Some(&self.training.key)
                || worker.is_idle() && !worker.is_predicting()
        };
        let ready: Vec<_> = claim.members.iter().filter(is_ready).copied().collect();
        let unchanged = self.generation.as_ref().filter(|own| own.members == ready);
        if self.has_ended()
            || unchanged.is_some_and(|own| own.retry_at.is_none_or(|time| now < time))
        {
            return;
        }
        let culprit = self
            .trouble
            .blame
            .iter()
            .max_by_key(|(_, blame)| **blame)
            .filter(|(_, blame)| **blame >= MOST_BLAME);
        if let (Some(_), Some((id, _))) = (unchanged, culprit)
            && let Some(worker) = workers.get_mut(id)
        {
            let (_span, time) = (self.span(), worker.isolate(now).as_secs());
            let (name, address) = (&worker.offer.name, &worker.offer.ring_address);
            tracing::warn!(
                "{name} at {address} and its gang cannot reach each other, so it works alone for {time} s; see its --listen and --advertise"
            );
            return self.trouble.blame.clear();
        }
        let is_continued = self.is_continued(claim, workers);
        if ready.len() < claim.least() || is_being_saved && !is_continued {
            self.hindrance = if is_being_saved {
                "its checkpoint is being saved"
            } else {
                "its workers are leaving other work"
            };
            self.generation = None;
        } else {
            let consult_store = !is_continued || self.generation.is_none();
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
            has_lost_one: false,
        });
    }

    /// Takes a worker's heartbeat, unless that is of another generation.
    pub fn hear(
        &mut self,
        id: WorkerId,
        claim: &mut Claim,
        workers: &Workers,
        fitting: impl Fn(&Claim) -> usize,
        now: Instant,
    ) {
        let worker = &workers[&id];
        let Some((held, generation)) = worker.holding().zip(self.generation.as_ref()) else {
            return;
        };
        if held.gang != generation.id || self.has_ended() {
            return;
        }
        let (_span, name) = (self.span(), &worker.offer.name);
        let suspect = held.suspect.and_then(|rank| generation.members.get(rank as usize)).copied();
        let is_over = generation.retry_at.is_some();
        self.follow(held, generation.members[0] == id);
        match held.phase() {
            Phase::Forming | Phase::Training | Phase::Saving => return,
            Phase::Trained => {
                return held.trained_json.iter().for_each(|json| self.end(Ok(json.clone())));
            }
            Phase::Failed => return self.end(Err(anyhow!("{name}: {}", held.reason))),
            Phase::Waiting => {
                if let Some(suspect) = suspect {
                    tracing::warn!("{name}: {}", held.reason);
                    *self.trouble.blame.entry(suspect).or_default() += 2;
                    *self.trouble.blame.entry(id).or_default() += 1;
                }
            }
            Phase::Diverged if is_over => {}
            Phase::Diverged => {
                let odd = suspect
                    .and_then(|id| workers.get(&id))
                    .map_or("one of its workers", |odd| &odd.offer.name);
                claim.wants.avoid.extend(suspect);
                self.set_back(
                    GRAVE_SETBACK,
                    &format!("{}, so {odd} may have faulty hardware", held.reason),
                );
            }
            phase @ (Phase::Unfit | Phase::OutOfMemory) => {
                if phase == Phase::OutOfMemory {
                    let memory = worker.heartbeat.memory_mib;
                    Arc::make_mut(&mut claim.wants.needs).memory_mib = memory + memory / 4 + 1;
                }
                claim.wants.avoid.insert(id);
                self.trouble.failures += 1;
                if self.trouble.failures >= MOST_FAILURES || fitting(claim) < claim.least() {
                    return self.end(Err(anyhow!("{name}: {}", held.reason)));
                }
                tracing::warn!("{name}: {}; trying other workers", held.reason);
            }
        }
        if let Some(generation) = self.generation.as_mut().filter(|own| own.retry_at.is_none()) {
            // The pause lets a loss show, and all members have their say.
            self.trouble.breaks += 1;
            generation.retry_at =
                Some(now + RETRY_PAUSE * self.trouble.breaks.min(MOST_RETRY_PAUSES));
        }
    }

    fn follow(&mut self, held: &Holding, is_leader: bool) {
        self.latest.slot_bytes = self.latest.slot_bytes.max(held.slot_bytes);
        let Some(step) = held.step.filter(|_| is_leader) else { return };
        let (loss, pace) = (held.loss.or(self.latest.loss), held.pace.or(self.latest.pace));
        self.latest = Holding {
            loss,
            pace,
            slot_bytes: self.latest.slot_bytes,
            trained_json: None,
            ..held.clone()
        };
        if let Some(loss) = held.loss.filter(|_| step > self.furthest_step) {
            let steps = self.training.steps;
            if 10 * step / steps > 10 * self.furthest_step / steps {
                tracing::info!("step {step} of {steps}, loss {loss:.4}");
            }
            (self.furthest_step, self.trouble) = (step, Trouble::default());
        }
    }

    /// A member has died, fallen silent or stalled.
    pub fn lose(&mut self, id: WorkerId, worker: &Worker, how: &str) {
        let Some(generation) = self.generation.as_mut().filter(|own| own.members.contains(&id))
        else {
            return;
        };
        let is_first = !std::mem::replace(&mut generation.has_lost_one, true);
        generation.retry_at = Some(generation.began);
        let weight = match worker.holding().map(Holding::phase) {
            _ if !is_first
                || worker.heartbeat.is_leaving
                || worker.heartbeat.awaits_store && worker.heartbeat.is_overdue =>
            {
                0
            }
            Some(Phase::Training) => GRAVE_SETBACK,
            _ => 1,
        };
        let (_span, step) = (self.span(), self.latest.step.unwrap_or(0));
        self.set_back(weight, &format!("{} {how} after step {step}", worker.offer.name));
    }

    fn set_back(&mut self, weight: u32, what: &str) {
        tracing::warn!("{what}");
        self.trouble.setbacks += weight;
        if self.trouble.setbacks >= MOST_SETBACKS {
            self.end(Err(anyhow!(
                "it gets no further than step {}: {what}, and the like has happened each time. A killed worker often had too little memory",
                self.furthest_step
            )));
        }
    }

    fn end(&mut self, outcome: anyhow::Result<Vec<u8>>) {
        if let Some(sender) = self.outcome.take() {
            // Nobody listens if its study is just being stopped.
            let _ = sender.send(outcome);
        }
    }
}
