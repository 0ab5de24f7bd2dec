//! The pool as studies and connections share it.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::sync::{Notify, mpsc, oneshot};
use willis_proto::{DoJob, JobDone, RunKey};
use willis_study::Job;

use super::deck::Deck;
use super::gang::Gang;
use super::{Pool, TicketId, Training};
use crate::schedule::Claim;

/// Between reconciliations when nothing happens.
const TICK: Duration = Duration::from_millis(100);
/// After one, the pool is left to others for so many times as long.
const BREATHER: u32 = 4;

#[derive(Clone, Default)]
pub struct Cluster(Arc<Shared>);

#[derive(Default)]
struct Shared {
    pool: Mutex<Pool>,
    changed: Notify,
}

/// Has the pool reconciled when it is dropped.
pub struct Changing<'a>(MutexGuard<'a, Pool>, &'a Notify);

/// A place in the pool. Dropping it withdraws its work.
pub struct Ticket {
    cluster: Cluster,
    id: TicketId,
    run: Option<RunKey>,
}

/// While it lives, workers that hold a run of its study are left alone.
pub struct Starting(Cluster, String);

impl Cluster {
    pub fn look(&self) -> MutexGuard<'_, Pool> {
        self.0.pool.lock().expect("no holder of the lock panics")
    }

    pub fn change(&self) -> Changing<'_> {
        Changing(self.look(), &self.0.changed)
    }

    /// Has the pool reconciled soon.
    pub fn wake(&self) {
        self.0.changed.notify_one();
    }

    /// Keeps the pool reconciled.
    pub async fn tend(&self) -> std::convert::Infallible {
        loop {
            let began = Instant::now();
            self.look().reconcile(began);
            tokio::time::sleep((began.elapsed() * BREATHER).min(5 * TICK)).await;
            let _ = tokio::time::timeout(TICK, self.0.changed.notified()).await;
        }
    }

    pub fn starting(&self, study: &str) -> Starting {
        self.change().starting.push(study.into());
        Starting(self.clone(), study.into())
    }

    /// Without a claim, its jobs go to any worker.
    pub fn ticket(&self, run: Option<RunKey>) -> Ticket {
        let mut pool = self.look();
        let id = pool.next_ticket();
        pool.by_run.extend(run.clone().map(|run| (run, id)));
        Ticket { cluster: self.clone(), id, run }
    }
}

impl Ticket {
    /// Queues a run at once. It yields what the leader has stored, and keeps its workers until the
    /// ticket is used again.
    pub fn train(
        &self,
        claim: Claim,
        training: Training,
    ) -> impl Future<Output = anyhow::Result<Vec<u8>>> + use<> {
        let (sender, outcome) = oneshot::channel();
        let mut pool = self.cluster.change();
        pool.claims.insert(self.id, claim);
        pool.gangs.insert(self.id, Gang::new(training, sender));
        async { outcome.await.context("it was withdrawn")? }
    }

    /// Keeps a place in the queue for jobs that are about to be dealt.
    pub fn reserve(&self, claim: Claim) {
        self.cluster.change().claims.insert(self.id, claim);
    }

    /// Deals jobs. With a claim they go to its members, which are at first those of the ticket's gang.
    pub fn deal(
        &self,
        claim: Option<Claim>,
        order: DoJob,
        jobs: Vec<Job>,
    ) -> mpsc::UnboundedReceiver<anyhow::Result<(usize, JobDone)>> {
        let (sender, answers) = mpsc::unbounded_channel();
        let mut pool = self.cluster.change();
        pool.gangs.remove(&self.id);
        let members = pool.claims.remove(&self.id).map(|own| own.members).unwrap_or_default();
        pool.claims.extend(claim.map(|claim| (self.id, Claim { members, ..claim })));
        pool.decks.insert(self.id, Deck::new(order, jobs, sender));
        answers
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.cluster.change().withdraw(self.id, self.run.as_ref());
    }
}

impl Drop for Starting {
    fn drop(&mut self) {
        let starting = &mut self.0.change().starting;
        if let Some(index) = starting.iter().position(|study| *study == self.1) {
            starting.swap_remove(index);
        }
    }
}

impl Deref for Changing<'_> {
    type Target = Pool;

    fn deref(&self) -> &Pool {
        &self.0
    }
}

impl DerefMut for Changing<'_> {
    fn deref_mut(&mut self) -> &mut Pool {
        &mut self.0
    }
}

impl Drop for Changing<'_> {
    fn drop(&mut self) {
        self.1.notify_one();
    }
}
