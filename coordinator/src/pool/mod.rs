//! The workers, and the work that wants them.
//!
//! [`Pool`] does no I/O and is told the time. Whatever has happened, [`Pool::reconcile`] compares
//! what each worker does with what it should do, and sends the orders that make up the difference.

mod cluster;
mod deck;
mod gang;
mod pacing;
#[cfg(test)]
mod tests;
mod trouble;
mod view;
mod worker;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use willis_proto::holding::Phase;
use willis_proto::{Course, Heartbeat, Hello, JobDone, RunKey};

pub use self::cluster::{Cluster, Starting, Ticket};
use self::deck::Deck;
use self::gang::Gang;
pub use self::gang::Training;
use self::worker::{Orders, Worker};
use crate::schedule::{self, Claim, Hand, Turns, WorkerId};

/// A worker that is silent for this long is lost.
const SILENCE: Duration = Duration::from_secs(6);
/// After a start or a pause of its own, the coordinator gives workers this long to report back.
pub const QUIET: Duration = Duration::from_secs(2);

/// Rising, so that earlier work goes first.
pub type TicketId = u64;
type Workers = BTreeMap<WorkerId, Worker>;

#[derive(Default)]
pub struct Pool {
    workers: Workers,
    claims: BTreeMap<TicketId, Claim>,
    /// These have a claim under the same ticket.
    gangs: BTreeMap<TicketId, Gang>,
    /// Those without a claim go to any worker.
    decks: BTreeMap<TicketId, Deck>,
    by_run: HashMap<RunKey, TicketId>,
    /// Studies whose runs are not queued yet. Workers that have one of those go on undisturbed.
    starting: Vec<String>,
    /// By name, each with the user who has drained it.
    pub drained: BTreeMap<String, String>,
    pub quiet_until: Option<Instant>,
    turns: Turns,
    last_ticket: TicketId,
    reconciled: Option<Instant>,
}

impl Pool {
    /// Replaces an earlier call of the same process.
    pub fn join(&mut self, hello: Hello, owner: String, call: u64, orders: Orders, now: Instant) {
        self.lose(hello.id, "has called again");
        self.workers.insert(
            hello.id,
            Worker::new(hello.offer.unwrap_or_default(), owner, call, orders, now),
        );
        self.hear(hello.id, hello.heartbeat.unwrap_or_default(), now);
        for (ticket, gang) in self.gangs.iter().filter(|(_, gang)| gang.number > 0) {
            gang.vet(
                hello.id,
                self.claims.get_mut(ticket).expect("a gang has a claim"),
                &self.workers,
                now,
            );
        }
    }

    pub fn is_connected(&self, id: WorkerId, call: u64) -> bool {
        self.workers.get(&id).is_some_and(|worker| worker.call == call)
    }

    /// Returns whether there is something to reconcile.
    pub fn hear(&mut self, id: WorkerId, heartbeat: Heartbeat, now: Instant) -> bool {
        let Some(worker) = self.workers.get_mut(&id) else { return false };
        let was_overdue = worker.heartbeat.is_overdue;
        let is_news = worker.hear(heartbeat, now);
        let is_training = worker.holding().is_some_and(|held| held.phase() == Phase::Training);
        let ticket = worker.assigned.as_ref().and_then(|run| self.by_run.get(run));
        if let Some((gang, claim)) =
            ticket.and_then(|own| self.gangs.get_mut(own).zip(self.claims.get_mut(own)))
        {
            // The end of a generation is told with every heartbeat, and counts once.
            if is_news || is_training {
                gang.hear(id, claim, &mut self.workers, now);
            }
            let worker = &self.workers[&id];
            if worker.heartbeat.is_overdue && !was_overdue {
                gang.lose(id, worker, "has stalled");
            }
        }
        is_news
    }

    /// Unless it is of another generation.
    pub fn take_course(&mut self, id: WorkerId, course: Course) {
        let ticket = self.workers.get(&id).and_then(|own| self.by_run.get(own.assigned.as_ref()?));
        if let Some(gang) = ticket.and_then(|ticket| self.gangs.get_mut(ticket))
            && gang.generation.as_ref().is_some_and(|own| own.id == course.gang)
        {
            gang.course = Some(course.history_json.into());
        }
    }

    pub fn lose(&mut self, id: WorkerId, how: &str) {
        let Some(worker) = self.workers.remove(&id) else { return };
        if let Some(gang) =
            worker.assigned.as_ref().and_then(|run| self.gangs.get_mut(self.by_run.get(run)?))
        {
            gang.lose(id, &worker, how);
        }
        for job in &worker.jobs {
            self.decks.entry(job.deck).and_modify(|deck| deck.take_back(job, &worker));
        }
    }

    pub fn deliver(&mut self, answer: JobDone, now: Instant) {
        let id = answer.worker;
        let Some(worker) = self.workers.get_mut(&id) else { return };
        let Some(job) = worker.jobs.extract_if(.., |job| job.ticket == answer.ticket).next() else {
            return;
        };
        let Some(deck) = self.decks.get_mut(&job.deck) else { return };
        let mut others = 0;
        if answer.failure.is_some() {
            let is_other = |(other, worker): &(&WorkerId, &Worker)| {
                **other != id
                    && !deck.avoid.contains(other)
                    && !self.drained.contains_key(&worker.offer.name)
            };
            others = self.workers.iter().filter(is_other).count();
            if let Some(claim) = self.claims.get_mut(&job.deck) {
                claim.wants.avoid.insert(id);
                others = others.min(count_fitting(&self.workers, claim, now));
            }
        }
        deck.take(&job, answer, &self.workers[&id].offer.name, others, now);
        self.deal(now);
    }

    /// To be called after every change, and several times a second.
    pub fn reconcile(&mut self, now: Instant) {
        if self.reconciled.replace(now).is_some_and(|last| now.duration_since(last) > SILENCE / 2) {
            // It was this process that stood still.
            self.workers.values_mut().for_each(|worker| worker.heard = now);
            self.quiet_until = Some(now + QUIET);
        }
        let is_silent =
            |(_, worker): &(&WorkerId, &Worker)| now.duration_since(worker.heard) > SILENCE;
        for id in Vec::from_iter(self.workers.iter().filter(is_silent).map(|(&id, _)| id)) {
            self.lose(id, "has fallen silent");
        }
        if self.quiet_until.is_some_and(|end| now < end) {
            return;
        }
        self.adopt();
        self.schedule(now);
        self.release_surplus();
        self.steer(now);
        self.deal(now);
    }

    fn is_available(&self, worker: &Worker, now: Instant) -> bool {
        !(worker.heartbeat.is_leaving || worker.is_stalled(now) || self.is_drained(worker))
    }

    fn is_drained(&self, worker: &Worker) -> bool {
        self.drained.contains_key(&worker.offer.name)
    }

    fn is_left_alone(&self, worker: &Worker) -> bool {
        !self.is_drained(worker)
            && worker.assigned.as_ref().is_some_and(|run| self.starting.contains(&run.study))
    }

    /// Makes workers that already train a run its members, unless it has got further without them.
    fn adopt(&mut self) {
        for (&id, worker) in &self.workers {
            let Some(run) = &worker.assigned else { continue };
            let Some(ticket) = self.by_run.get(run) else { continue };
            let (Some(gang), Some(claim)) = (self.gangs.get(ticket), self.claims.get_mut(ticket))
            else {
                continue;
            };
            let is_unplaced = worker.has_no_orders() || gang.number == 0;
            let is_useful = claim.members.is_empty() || worker.step_in(run) >= gang.latest.step;
            if is_unplaced && is_useful && !gang.has_ended() && !claim.members.contains(&id) {
                claim.members.insert(0, id);
            }
        }
    }

    fn schedule(&mut self, now: Instant) {
        let among_remote = self.workers.values().any(Worker::is_remote);
        let available =
            |worker: &Worker| self.is_available(worker, now) && !self.is_left_alone(worker);
        let ids: Vec<_> = self
            .workers
            .iter()
            .filter(|(_, worker)| available(worker))
            .map(|(&id, _)| id)
            .collect();
        let hands: BTreeMap<_, Hand> =
            ids.into_iter().map(|id| (id, self.workers[&id].hand(among_remote, now))).collect();
        for (ticket, deck) in &self.decks {
            self.claims.entry(*ticket).and_modify(|claim| claim.groups = deck.open_jobs().max(1));
        }
        // Their workers are not among the hands yet.
        let is_starting = |ticket| {
            self.gangs
                .get(ticket)
                .is_some_and(|gang: &Gang| self.starting.contains(&gang.training.key.study))
        };
        let claims = self
            .claims
            .iter_mut()
            .filter(|(ticket, _)| self.starting.is_empty() || !is_starting(*ticket));
        schedule::decide(
            &hands,
            &mut Vec::from_iter(claims.map(|(_, claim)| claim)),
            &mut self.turns,
        );
    }

    fn release_surplus(&mut self) {
        let mut released = Vec::new();
        for (&id, worker) in self.workers.iter().filter(|(_, worker)| !self.is_left_alone(worker)) {
            let Some(run) = &worker.assigned else { continue };
            let ticket = self.by_run.get(run);
            match ticket.and_then(|own| self.gangs.get(own).zip(self.claims.get(own))) {
                Some((_, claim)) if claim.members.contains(&id) => {}
                Some((gang, claim)) => {
                    released.push((
                        id,
                        worker
                            .holding()
                            .is_none_or(|held| !gang.has_as_much(held, claim, &self.workers)),
                    ));
                }
                // With a ticket, the run is past its training.
                None => released.push((id, ticket.is_none())),
            }
        }
        for (id, save) in released {
            self.workers.get_mut(&id).expect("it was just seen").release(save);
        }
    }

    fn steer(&mut self, now: Instant) {
        let is_saving = |worker: &&Worker| {
            worker.assigned.is_none() && worker.must_save && !worker.heartbeat.is_overdue
        };
        let saved = self
            .workers
            .values()
            .filter(is_saving)
            .filter_map(Worker::holding)
            .filter(|held| held.step.is_some());
        let being_saved: HashMap<_, _> =
            saved.filter_map(|held| Some((held.run.clone()?, held.clone()))).collect();
        for (ticket, gang) in &mut self.gangs {
            let claim = self.claims.get_mut(ticket).expect("a gang has a claim");
            gang.check_prospects(claim, now);
            if claim.members.is_empty() || self.starting.contains(&gang.training.key.study) {
                gang.generation = None;
            } else {
                gang.review_pace(claim, &mut self.workers, now);
                gang.steer(claim, &mut self.workers, being_saved.get(&gang.training.key), now);
            }
        }
    }

    fn deal(&mut self, now: Instant) {
        for job in self.workers.values_mut().flat_map(|worker| &mut worker.jobs) {
            match self.decks.get_mut(&job.deck) {
                Some(deck) => deck.check_on(job, now),
                None => job.check_orphan(now),
            }
        }
        for ticket in Vec::from_iter(
            self.decks.iter().filter(|(_, deck)| deck.has_pending()).map(|(&own, _)| own),
        ) {
            let mut drawing: Vec<_> = match self.claims.get(&ticket) {
                Some(claim) => claim.members.clone(),
                None => self.workers.keys().copied().collect(),
            };
            drawing.retain(|id| {
                self.workers.get(id).is_some_and(|worker| self.is_available(worker, now))
            });
            drawing.sort_by_key(|id| !self.workers[id].is_idle());
            let deck = self.decks.get_mut(&ticket).expect("it was just seen");
            while !drawing.is_empty() {
                drawing.retain(|id| {
                    deck.deal_to(
                        ticket,
                        *id,
                        self.workers.get_mut(id).expect("it is available"),
                        now,
                    )
                });
            }
        }
    }

    fn next_ticket(&mut self) -> TicketId {
        self.last_ticket += 1;
        self.last_ticket
    }

    fn withdraw(&mut self, ticket: TicketId, run: Option<&RunKey>) {
        self.claims.remove(&ticket);
        self.gangs.remove(&ticket);
        self.decks.remove(&ticket);
        if let Some(run) = run.filter(|run| self.by_run.get(*run) == Some(&ticket)) {
            self.by_run.remove(run);
        }
    }
}

/// The connected workers that suit a claim, busy or not.
fn count_fitting(workers: &Workers, claim: &Claim, now: Instant) -> usize {
    workers
        .iter()
        .filter(|(id, worker)| claim.wants.lack(**id, &worker.hand(false, now)).is_none())
        .count()
}
