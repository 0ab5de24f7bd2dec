//! A worker, as the coordinator knows it.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;
use tonic::Status;
use willis_proto::holding::Phase;
use willis_proto::{Assign, Heartbeat, Holding, Offer, Order, Release, RunKey, order};

use super::deck::Dealt;
use super::pacing::MEMORY;
use crate::schedule::Hand;

/// How long a worker that others cannot reach is first kept out of gangs. Each further time doubles it.
const ISOLATION: Duration = Duration::from_secs(30);
const MOST_DOUBLINGS: u32 = 7;
/// How long a worker gets no run after it has stalled.
const REST: Duration = Duration::from_secs(30);

/// Never long: an order replaces the one before, and a worker holds few jobs. Dropping it ends the call.
pub type Orders = UnboundedSender<Result<Order, Status>>;

pub struct Worker {
    pub offer: Offer,
    /// The user of its token.
    pub owner: String,
    /// Tells this call from earlier ones of the same process.
    pub call: u64,
    pub heartbeat: Heartbeat,
    pub heard: Instant,
    /// The run that it has or was told to take, until it is released.
    pub assigned: Option<RunKey>,
    pub jobs: Vec<Dealt>,
    /// At first a guess. Gangs then measure their members against each other.
    pub speed: f64,
    /// When that was.
    pub measured: Option<Instant>,
    /// Whether it has taken a step since it last failed. If not, a failure says nothing of the run.
    pub is_proven: bool,
    /// Whether its last release asked for a checkpoint. One from before this call may have.
    pub must_save: bool,
    is_remote: bool,
    orders: Orders,
    orders_sent: u64,
    isolated_until: Option<Instant>,
    isolations: u32,
    rests_until: Option<Instant>,
}

fn guess_speed(offer: &Offer) -> f64 {
    if offer.device == "cpu" { offer.threads.max(1).into() } else { 1.0 }
}

impl Worker {
    pub fn new(offer: Offer, owner: String, call: u64, orders: Orders, now: Instant) -> Self {
        Self {
            speed: guess_speed(&offer),
            measured: None,
            is_proven: false,
            must_save: true,
            is_remote: !offer
                .ring_address
                .parse()
                .is_ok_and(|own: SocketAddr| own.ip().is_loopback()),
            offer,
            owner,
            call,
            heartbeat: Heartbeat::default(),
            heard: now,
            assigned: None,
            jobs: Vec::new(),
            orders,
            orders_sent: 0,
            isolated_until: None,
            isolations: 0,
            rests_until: None,
        }
    }

    /// Returns whether that changes what it can be given.
    pub fn hear(&mut self, heartbeat: Heartbeat, now: Instant) -> bool {
        let news = |own: &Heartbeat| {
            let run =
                own.holding.as_ref().map(|held| (held.generation, held.phase, held.step.is_some()));
            (own.orders_taken, own.is_leaving, own.is_overdue, run)
        };
        let is_news = news(&heartbeat) != news(&self.heartbeat);
        if heartbeat.is_overdue {
            self.rests_until = Some(now + REST);
        }
        (self.heartbeat, self.heard) = (heartbeat, now);
        self.is_proven |= self
            .holding()
            .is_some_and(|held| held.phase() == Phase::Training && held.loss.is_some());
        if self.measured.take_if(|then| now.duration_since(*then) > MEMORY).is_some() {
            self.speed = guess_speed(&self.offer);
        }
        if self.has_no_orders() {
            self.assigned = self
                .holding()
                .filter(|held| held.phase() != Phase::Saving)
                .and_then(|held| held.run.clone());
        }
        is_news
    }

    /// What it does, it was told by an earlier coordinator or in an earlier call.
    pub fn has_no_orders(&self) -> bool {
        self.orders_sent == 0
    }

    pub fn holding(&self) -> Option<&Holding> {
        self.heartbeat.holding.as_ref()
    }

    /// The steps of its replica of this run.
    pub fn step_in(&self, run: &RunKey) -> Option<u64> {
        self.holding().filter(|held| held.run.as_ref() == Some(run))?.step
    }

    /// It has no run, and no order on its way.
    pub fn is_idle(&self) -> bool {
        self.assigned.is_none()
            && self.holding().is_none()
            && self.heartbeat.orders_taken == Some(self.orders_sent)
    }

    pub fn is_predicting(&self) -> bool {
        self.jobs.iter().any(|job| job.is_prediction)
    }

    pub fn is_stalled(&self, now: Instant) -> bool {
        self.rests_until.is_some_and(|end| now < end)
            || self.jobs.iter().any(|job| job.is_prediction && job.is_late)
    }

    pub fn is_remote(&self) -> bool {
        self.is_remote
    }

    /// Among remote workers, one that listens on loopback cannot be reached.
    pub fn hand(&self, among_remote: bool, now: Instant) -> Hand<'_> {
        let is_solitary =
            self.isolated_until.is_some_and(|end| now < end) || among_remote && !self.is_remote;
        Hand {
            offer: &self.offer,
            memory_mib: self.heartbeat.memory_mib,
            speed: self.speed,
            is_solitary,
        }
    }

    /// Keeps it out of gangs for a while, and returns how long.
    pub fn isolate(&mut self, now: Instant) -> Duration {
        let time = ISOLATION * (1 << self.isolations.min(MOST_DOUBLINGS));
        (self.isolated_until, self.isolations) = (Some(now + time), self.isolations + 1);
        time
    }

    pub fn assign(&mut self, order: Assign) {
        (self.assigned, self.orders_sent) = (order.run.clone(), self.orders_sent + 1);
        self.send(order::Body::Assign(order));
    }

    pub fn release(&mut self, save: bool) {
        self.must_save = save;
        (self.assigned, self.orders_sent) = (None, self.orders_sent + 1);
        self.send(order::Body::Release(Release { save }));
    }

    /// A worker that is gone shows when its call ends.
    pub fn send(&self, body: order::Body) {
        let _ = self.orders.send(Ok(Order { body: Some(body) }));
    }

    /// For reports.
    pub fn device(&self) -> String {
        match &*self.offer.device {
            "cpu" => format!("cpu × {}", self.offer.threads),
            _ => self.offer.model.clone(),
        }
    }
}
