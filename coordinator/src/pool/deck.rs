//! Dealing jobs to workers. They draw as they become free, so a faster one does more.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use tokio::sync::mpsc::UnboundedSender;
use willis_dataset::cases_at_once;
use willis_proto::{DoJob, JobDone, order, random_number};
use willis_study::Job;

use super::TicketId;
use super::worker::Worker;
use crate::schedule::WorkerId;

/// One is predicted while the next is read.
const PREDICTIONS_AT_ONCE: usize = 2;
/// A job that was with so many workers when they died is taken for the cause.
const MOST_LOSSES: u32 = 6;
/// Jobs fail on so many workers that have done others before that counts as their own fault.
const MOST_FAILURES: usize = 3;
/// A job is dealt once more after so many times the longest so far, and no sooner than the minimum.
const LATE_FACTOR: u32 = 10;
const LEAST_ALLOWANCE: Duration = Duration::from_secs(60);
const FIRST_ALLOWANCE: Duration = Duration::from_secs(3600);

/// Each job's index with its answer, once. An error ends them.
pub type Answers = UnboundedSender<anyhow::Result<(usize, JobDone)>>;

pub struct Deck {
    /// What all of its orders have in common.
    pub order: DoJob,
    jobs: Vec<Job>,
    answers: Answers,
    pending: VecDeque<usize>,
    open: BTreeSet<usize>,
    losses: HashMap<usize, u32>,
    /// Where a job has failed.
    pub avoid: BTreeSet<WorkerId>,
    /// Where one has succeeded.
    proven: BTreeSet<WorkerId>,
    longest: Option<Duration>,
}

/// A job that a worker holds.
pub struct Dealt {
    pub ticket: u64,
    pub deck: TicketId,
    pub is_prediction: bool,
    pub is_late: bool,
    index: usize,
    since: Instant,
}

impl Dealt {
    /// For a job whose deck is gone, and which may still block its worker.
    pub fn check_orphan(&mut self, now: Instant) {
        self.is_late |= now.duration_since(self.since) > LEAST_ALLOWANCE;
    }
}

impl Deck {
    pub fn new(order: DoJob, jobs: Vec<Job>, answers: Answers) -> Self {
        let ((pending, open), (losses, avoid, proven, longest)) =
            ((0..jobs.len()).map(|index| (index, index)).unzip(), Default::default());
        Self { order, jobs, answers, pending, open, losses, avoid, proven, longest }
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn open_jobs(&self) -> usize {
        self.open.len()
    }

    /// Gives a worker one more job, if it has room. One that trains prepares a case at a time, so
    /// that a full cluster still takes in new studies.
    pub fn deal_to(
        &mut self,
        deck: TicketId,
        id: WorkerId,
        worker: &mut Worker,
        now: Instant,
    ) -> bool {
        let Some(&index) = self.pending.front() else { return false };
        let is_prediction = matches!(self.jobs[index], Job::Predict { .. });
        let room = match (is_prediction, worker.is_idle()) {
            (true, true) => PREDICTIONS_AT_ONCE,
            (true, false) => 0,
            (false, true) => cases_at_once(worker.offer.threads as usize),
            (false, false) => 1,
        };
        let held = || worker.jobs.iter().filter(|job| job.is_prediction == is_prediction);
        if held().count() >= room || self.avoid.contains(&id) || held().any(|job| job.is_late) {
            return false;
        }
        self.pending.pop_front();
        let (ticket, job_json) =
            (random_number(), serde_json::to_vec(&self.jobs[index]).expect("jobs serialise"));
        worker.send(order::Body::DoJob(DoJob { ticket, job_json, ..self.order.clone() }));
        worker.jobs.push(Dealt { ticket, deck, is_prediction, is_late: false, index, since: now });
        true
    }

    /// Only the first answer to a job counts. `others` is the number of other workers that may do it.
    pub fn take(&mut self, job: &Dealt, answer: JobDone, name: &str, others: usize, now: Instant) {
        if let Some(failure) = &answer.failure {
            self.avoid.insert(answer.worker);
            if self.avoid.intersection(&self.proven).count() >= MOST_FAILURES || others == 0 {
                return self.send(Err(anyhow!("{name}: {failure}")));
            }
            tracing::warn!(study = self.order.study, "{name}: {failure}; trying other workers");
            self.put_back(job);
        } else if self.open.remove(&job.index) {
            self.proven.insert(answer.worker);
            self.pending.retain(|&index| index != job.index);
            self.longest = self.longest.max(Some(now.duration_since(job.since)));
            self.send(Ok((job.index, answer)));
        }
    }

    /// Its worker is gone.
    pub fn take_back(&mut self, job: &Dealt, worker: &Worker) {
        let losses = self.losses.entry(job.index).or_default();
        *losses += u32::from(!worker.heartbeat.is_leaving);
        if *losses >= MOST_LOSSES {
            let (data, file) = (&self.order.data, &self.jobs[job.index].files().images[0].file);
            return self.send(Err(anyhow!(
                "{MOST_LOSSES} workers were lost while they had {data}/{file}, and last {}. A killed worker often had too little memory",
                worker.offer.name
            )));
        }
        self.put_back(job);
    }

    /// Deals a job that takes too long once more. Its worker may still answer first.
    pub fn check_on(&mut self, job: &mut Dealt, now: Instant) {
        let allowance = self
            .longest
            .map_or(FIRST_ALLOWANCE, |longest| (longest * LATE_FACTOR).max(LEAST_ALLOWANCE));
        if !job.is_late && now.duration_since(job.since) > allowance {
            job.is_late = true;
            self.put_back(job);
        }
    }

    fn put_back(&mut self, job: &Dealt) {
        if self.open.contains(&job.index) && !self.pending.contains(&job.index) {
            self.pending.push_back(job.index);
        }
    }

    fn send(&self, answer: anyhow::Result<(usize, JobDone)>) {
        // Nobody listens if its study is just being stopped.
        let _ = self.answers.send(answer);
    }
}
