//! What a gang's members report, and what follows when they fail or are lost.
//!
//! The hard part is to tell a faulty run from a faulty worker. A run is tried on others first, and
//! given up only when it gets no further on workers that are known to be sound.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use willis_proto::Holding;
use willis_proto::holding::Phase;

use super::gang::Gang;
use super::worker::Worker;
use super::{Workers, count_fitting};
use crate::schedule::{Claim, Lack, Wait, WorkerId};

/// A run fails when its setbacks add up to this.
const MOST_SETBACKS: u32 = 20;
/// A member that is lost in its generation's first step may well have been killed by it. Any other
/// loss counts as 1.
const GRAVE_SETBACK: u32 = 4;
/// After so many of those, workers of that name are passed over if there are others.
const MOST_DEATHS: u32 = 2;
/// A run fails on so many proven workers before that counts as its own fault.
const MOST_FAILURES: usize = 3;
/// How long it waits for a worker that it has not failed on.
const WORKER_PATIENCE: Duration = Duration::from_secs(60);
/// Between generations of the same members, times the number that have broken.
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const MOST_RETRY_PAUSES: u32 = 10;
/// A link that cannot be made blames its far end twice, and its near end once. Any other break before
/// a step blames the newest member once.
const MOST_BLAME: u32 = 4;

/// Since the last step that the run had not taken before.
#[derive(Default)]
pub struct Trouble {
    setbacks: u32,
    failures: usize,
    breaks: u32,
    blame: BTreeMap<WorkerId, u32>,
    /// By name, since a worker that is started again has a new id.
    deaths: BTreeMap<String, u32>,
    last_failure: Option<String>,
    /// Since when every available worker that suits it has been one that it failed on.
    shunned: Option<Instant>,
}

impl Gang {
    /// Takes a worker's heartbeat, unless that is of another generation.
    pub fn hear(&mut self, id: WorkerId, claim: &mut Claim, workers: &mut Workers, now: Instant) {
        let Some((held, generation)) =
            workers[&id].holding().cloned().zip(self.generation.as_mut())
        else {
            return;
        };
        if held.gang != generation.id {
            return;
        }
        generation.has_stepped |= held.loss.is_some();
        let suspect = held.suspect.and_then(|rank| generation.members.get(rank as usize)).copied();
        let (is_over, is_leader) = (generation.retry_at.is_some(), generation.members[0] == id);
        let newest = generation
            .members
            .last()
            .copied()
            .filter(|_| !is_over && !generation.has_stepped && generation.members.len() > 1);
        let (_span, told) = (self.span(), format!("{}: {}", workers[&id].offer.name, held.reason));
        self.follow(&held, is_leader);
        match held.phase() {
            _ if self.has_ended() => return,
            Phase::Forming | Phase::Training | Phase::Saving => return,
            Phase::Trained => {
                return held.trained_json.into_iter().for_each(|json| self.end(Ok(json)));
            }
            Phase::Failed => return self.end(Err(anyhow!(told))),
            Phase::Waiting => {
                let blamed =
                    suspect.map_or(Vec::from_iter(newest), |suspect| vec![suspect, suspect, id]);
                blamed.into_iter().for_each(|id| *self.trouble.blame.entry(id).or_default() += 1);
                suspect.inspect(|_| tracing::warn!("{told}"));
            }
            Phase::Diverged if is_over => {}
            Phase::Diverged => {
                let odd = suspect
                    .and_then(|id| workers.get(&id))
                    .map_or("one of its workers", |odd| &odd.offer.name);
                self.set_back(
                    GRAVE_SETBACK,
                    &format!("{}, so {odd} may have faulty hardware", held.reason),
                );
                claim
                    .wants
                    .avoid
                    .extend(suspect.filter(|_| count_fitting(workers, claim, now) > claim.least()));
            }
            phase @ (Phase::Unfit | Phase::OutOfMemory) => {
                let worker = workers.get_mut(&id).expect("it has just been heard");
                if phase == Phase::OutOfMemory && self.latest.slot_bytes.is_none() {
                    Arc::make_mut(&mut claim.wants.needs).memory_mib =
                        worker.heartbeat.memory_mib + 1;
                }
                // Small workers may be many, and say nothing of a larger one.
                self.trouble.failures +=
                    usize::from(phase == Phase::Unfit && std::mem::take(&mut worker.is_proven));
                claim.wants.avoid.insert(id);
                if self.trouble.failures >= MOST_FAILURES
                    || count_fitting(workers, claim, now) < claim.least()
                {
                    return self.end(Err(anyhow!(told)));
                }
                tracing::warn!("{told}; trying other workers");
                self.trouble.last_failure = Some(told);
            }
        }
        if let Some(generation) = self.generation.as_mut().filter(|_| !is_over) {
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
        let (heartbeat, name) = (&worker.heartbeat, &worker.offer.name);
        let is_excused = heartbeat.is_leaving || heartbeat.awaits_store && heartbeat.is_overdue;
        let weight = match worker.holding().map(Holding::phase) {
            _ if std::mem::replace(&mut generation.has_lost_one, true) || is_excused => 0,
            Some(Phase::Training) if !generation.has_stepped => GRAVE_SETBACK,
            _ => 1,
        };
        generation.retry_at = Some(generation.began);
        *self.trouble.deaths.entry(name.clone()).or_default() += u32::from(weight == GRAVE_SETBACK);
        let (_span, step) = (self.span(), self.latest.step.unwrap_or(0));
        self.set_back(weight, &format!("{name} {how} after step {step}"));
    }

    /// Ends a run whose only untried workers are drained or gone.
    pub fn check_prospects(&mut self, claim: &Claim, now: Instant) {
        let is_shunned = claim.members.is_empty() && claim.wait == Wait::NoneFits(Lack::Trust);
        self.trouble.shunned = self.trouble.shunned.or(Some(now)).filter(|_| is_shunned);
        if self.trouble.shunned.is_some_and(|since| now.duration_since(since) > WORKER_PATIENCE)
            && let Some(failure) = self.trouble.last_failure.take()
        {
            self.end(Err(anyhow!(failure)));
        }
    }

    /// Keeps the run from a newcomer under whose name it has died again and again.
    pub fn vet(&self, id: WorkerId, claim: &mut Claim, workers: &Workers, now: Instant) {
        let is_deadly = self
            .trouble
            .deaths
            .get(&workers[&id].offer.name)
            .is_some_and(|&deaths| deaths >= MOST_DEATHS);
        if is_deadly && count_fitting(workers, claim, now) > claim.least() {
            claim.wants.avoid.insert(id);
        }
    }

    /// Returns whether there was a member that breaks the gang each time.
    pub(super) fn isolate_culprit(&mut self, workers: &mut Workers, now: Instant) -> bool {
        let culprit = self
            .trouble
            .blame
            .iter()
            .max_by_key(|(_, blame)| **blame)
            .filter(|(_, blame)| **blame >= MOST_BLAME);
        let Some(worker) = culprit.and_then(|(id, _)| workers.get_mut(id)) else { return false };
        let (_span, time) = (self.span(), worker.isolate(now).as_secs());
        let (name, address) = (&worker.offer.name, &worker.offer.ring_address);
        tracing::warn!(
            "{name} at {address} and its gang cannot reach each other, so it works alone for {time} s; see its --listen and --advertise"
        );
        self.trouble.blame.clear();
        true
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
}
