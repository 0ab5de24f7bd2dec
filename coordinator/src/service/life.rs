//! A study's life in the service: taken up, run on its thread, and ended.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use futures::FutureExt;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use willis_proto::StudyStatus;
use willis_store::Error;
use willis_study::{Study, StudyFile};

use super::Service;
use super::journal::{self, Entry, Submission};
use super::studies::{Standing, summary};
use crate::conduct::{Mode, Venue, conduct};
use crate::pool::Starting;
use crate::records;
use crate::tracker::{Tracker, stop_runs};

const DATA_PATIENCE: Duration = Duration::from_secs(1800);
const DATA_POLL: Duration = Duration::from_secs(2);

impl Service {
    /// Reads the journal, and takes up the studies that were running. Returns their number.
    pub(super) async fn recover(self: &Arc<Self>) -> anyhow::Result<usize> {
        let mut running = 0;
        for (name, number) in journal::last_entries(&self.store).await? {
            let mut entry = journal::read(&self.store, &name, number).await;
            let is_damaged =
                |error: &anyhow::Error| matches!(error.downcast_ref(), Some(Error::Damaged { .. }));
            if let Err(error) = &entry
                && is_damaged(error)
            {
                tracing::error!("{error}; the entry before it counts, if there is one");
                entry = journal::read(&self.store, &name, number - 1).await;
                if entry.is_err() {
                    continue;
                }
            }
            match entry? {
                Entry { submission, ended: Some(status) } => {
                    self.remember(name, number, submission, summary(status))
                }
                Entry { submission, ended: None } => {
                    self.start(&name, number, submission, None, self.cluster.starting(&name))?;
                    running += 1;
                }
            }
        }
        Ok(running)
    }

    /// Without looking at its pretrained weights.
    pub async fn read_study(&self, submission: &Submission) -> anyhow::Result<Study> {
        let roots = self.roots.narrowed_to(&submission.roots);
        Study::resolve(&StudyFile::parse(&submission.origin)?, &roots).await
    }

    pub(super) async fn resolve(&self, submission: &Submission) -> anyhow::Result<Study> {
        let mut study = self.read_study(submission).await?;
        (self.match_pretrained)(&mut study).await?;
        Ok(study)
    }

    /// After a restart, when the data's file system may come later than the coordinator.
    async fn resolve_again(
        &self,
        submission: &Submission,
        tracker: &Tracker,
    ) -> anyhow::Result<Study> {
        let deadline = Instant::now() + DATA_PATIENCE;
        loop {
            match self.resolve(submission).await {
                Err(error) if Instant::now() < deadline => {
                    tracker.set_stage("preparing", format!("waiting for its data: {error:#}"))
                }
                outcome => return outcome,
            }
            tokio::time::sleep(DATA_POLL).await;
        }
    }

    /// On a thread of its own, where its planning and scoring keep nobody waiting.
    pub(super) fn start(
        self: &Arc<Self>,
        name: &str,
        entry: u64,
        submission: Submission,
        study: Option<Study>,
        starting: Starting,
    ) -> anyhow::Result<()> {
        let tracker = Arc::new(Tracker::new(name, &submission.owner, submission.time));
        study.iter().for_each(|study| tracker.list_runs(study));
        let venue = Venue {
            cluster: self.cluster.clone(),
            store: self.store.clone(),
            owner: submission.owner.as_str().into(),
            tracker: tracker.clone(),
            mode: Mode::Service { revision: entry, has_had_gpu: self.has_had_gpu.clone() },
            collecting: self.collecting.clone(),
        };
        let (stop, stopped) = (CancellationToken::new(), CancellationToken::new());
        let standing = Standing::Live {
            tracker: tracker.clone(),
            stop: stop.clone(),
            stopped: stopped.clone(),
        };
        self.remember(name.into(), entry, submission.clone(), standing);
        let (service, runtime, span) =
            (self.clone(), Handle::current(), tracing::error_span!("study", study = name));
        let thread = move || {
            let _stopped = stopped.drop_guard();
            let work = async {
                let study = match study {
                    Some(study) => study,
                    None => service.resolve_again(&submission, &tracker).await?,
                };
                conduct(study, venue, starting).await.map(|(report, _)| report.report)
            };
            let life = async {
                let outcome = AssertUnwindSafe(work)
                    .catch_unwind()
                    .await
                    .unwrap_or_else(|_| Err(anyhow!("the coordinator panicked")));
                let mut status = tracker.status(&service.cluster);
                (status.state, status.reason, status.report) = match outcome {
                    Ok(report) => ("finished".into(), String::new(), Some(report)),
                    Err(error) => ("failed".into(), format!("{error:#}"), None),
                };
                match &status.report {
                    Some(report) => tracing::info!("finished; the report is {report}"),
                    None => tracing::error!("failed: {}", status.reason),
                }
                let (state, reason) = (status.state.clone(), status.reason.clone());
                if let Err(error) = service.conclude(entry, &submission, status).await {
                    tracing::error!("cannot record that: {error:#}");
                    tracker.set_stage(
                        "failed",
                        if state == "failed" { reason } else { format!("{error:#}") },
                    );
                }
            };
            runtime.block_on(stop.run_until_cancelled(life.instrument(span)));
        };
        std::thread::Builder::new().name("study".into()).spawn(thread)?;
        Ok(())
    }

    /// Ends the revision with this entry, unless something else has come after that.
    pub(super) async fn conclude(
        &self,
        entry: u64,
        submission: &Submission,
        status: StudyStatus,
    ) -> anyhow::Result<()> {
        anyhow::ensure!(!self.term.is_superseded().await, "a newer coordinator has taken over");
        let status = stop_runs(status);
        let (name, ours) =
            (status.study.clone(), Entry { submission: submission.clone(), ended: Some(status) });
        self.store.delete_all(&records::dealt_folder(&name)).await?;
        let bytes = self.measure(&name).await?.1;
        let _ = journal::follow(&self.store, &name, entry, &ours).await?;
        if let Entry { submission, ended: Some(status) } =
            journal::read(&self.store, &name, entry + 1).await?
        {
            self.record(&name).iter().for_each(|record| record.bytes().0 = bytes);
            self.remember(name, entry + 1, submission, summary(status));
        }
        Ok(())
    }
}
