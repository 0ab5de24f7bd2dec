//! Dealing jobs to workers. They draw as they become free, so a faster one does more.

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::bail;
use futures::future::try_join_all;
use serde::de::DeserializeOwned;
use willis_dataset::{Outcome, Problems, cases_at_once};
use willis_proto::worker_message::Body;
use willis_proto::{DoJob, order};
use willis_store::Folder;
use willis_study::{Job, Study};

use crate::server::Worker;
use crate::{Observer, Progress};

/// One is predicted while the next is read.
const PREDICTIONS_AT_ONCE: usize = 2;

/// The workers of a study, while they have no run.
pub(crate) struct Dealer<'a> {
    pub workers: &'a mut [Worker],
    pub observer: &'a Observer,
}

/// The answers to some jobs.
pub(crate) struct Done<T> {
    /// In the order of the jobs.
    pub results: Vec<T>,
    /// How many of them the store did not hold yet.
    pub fresh: usize,
}

struct Deck<'a> {
    data: String,
    jobs: &'a [Job],
    dealt: AtomicUsize,
    done: AtomicUsize,
    observer: &'a Observer,
}

impl Dealer<'_> {
    /// Has every job done on cases in `data`, or lists the problems of all that are unusable, after
    /// those that are known already.
    pub async fn deal<T: DeserializeOwned>(
        &mut self,
        data: &Folder,
        jobs: &[Job],
        mut problems: Problems,
    ) -> anyhow::Result<Done<T>> {
        let deck = Deck {
            data: data.to_string(),
            jobs,
            dealt: 0.into(),
            done: 0.into(),
            observer: self.observer,
        };
        let hands =
            try_join_all(self.workers.iter_mut().map(|worker| deck.deal_to(worker))).await?;
        let mut outcomes: Vec<_> = hands.into_iter().flatten().collect();
        outcomes.sort_by_key(|(ticket, _)| *ticket);
        let mut done = Done { results: Vec::new(), fresh: 0 };
        for (_, outcome) in outcomes {
            done.fresh += usize::from(matches!(outcome, Outcome::Now(_)));
            match outcome {
                Outcome::Now(result) | Outcome::Earlier(result) => done.results.push(result),
                Outcome::Unusable(own) => problems.0.extend(own.0),
            }
        }
        problems.into_result().map_err(Study::unusable)?;
        Ok(done)
    }
}

impl Deck<'_> {
    async fn deal_to<T: DeserializeOwned>(
        &self,
        worker: &mut Worker,
    ) -> anyhow::Result<Vec<(u32, Outcome<T>)>> {
        let for_processor = cases_at_once(worker.hello.threads as usize);
        let (stage, at_once) = match self.jobs.first() {
            None | Some(Job::Survey(_)) => ("surveying", for_processor),
            Some(Job::Prepare(_)) => ("preparing", for_processor),
            Some(Job::Predict { .. }) => ("predicting", PREDICTIONS_AT_ONCE),
        };
        let (mut outcomes, mut held) = (Vec::new(), 0);
        loop {
            while held < at_once
                && let ticket = self.dealt.fetch_add(1, Ordering::Relaxed)
                && let Some(job) = self.jobs.get(ticket)
            {
                let job = DoJob {
                    ticket: ticket as u32,
                    data: self.data.clone(),
                    job_json: serde_json::to_vec(job)?,
                };
                worker.send(order::Body::DoJob(job));
                held += 1;
            }
            if held == 0 {
                return Ok(outcomes);
            }
            let Body::JobDone(answer) = worker.receive().await? else {
                bail!("{} answered out of turn", worker.hello.name);
            };
            held -= 1;
            outcomes.push((answer.ticket, serde_json::from_slice(&answer.outcome_json)?));
            let done = self.done.fetch_add(1, Ordering::Relaxed) + 1;
            (self.observer)(Progress::Dealt { stage, done, total: self.jobs.len() });
        }
    }
}
