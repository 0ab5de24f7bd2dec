//! The studies that the service knows: running them, ending them, and telling of them.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use futures::FutureExt;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tracing::Instrument;
use willis_proto::{Claims, Role, StudyStatus};
use willis_store::{Error, Roots};
use willis_study::{Study, StudyFile};

use super::journal::{self, Entry, Submission};
use super::{Service, refusal};
use crate::conduct::{Mode, Venue, conduct};
use crate::pool::Starting;
use crate::records;
use crate::tracker::Tracker;

/// A study's size is measured this often while it runs, and for this long after it has changed.
const MEASURE_INTERVAL: Duration = Duration::from_secs(30);

/// A study as of one entry of its journal.
pub(crate) struct Record {
    pub name: String,
    pub entry: u64,
    pub submission: Submission,
    pub standing: Standing,
    since: Instant,
    /// Its size in the store, and when that was measured.
    bytes: Mutex<(u64, Option<Instant>)>,
}

pub(crate) enum Standing {
    Live {
        tracker: Arc<Tracker>,
        stop: CancellationToken,
        stopped: CancellationToken,
    },
    /// Without its runs, which stay in the journal.
    Ended(Box<StudyStatus>),
}

impl Record {
    pub fn ended(&self) -> Option<&StudyStatus> {
        match &self.standing {
            Standing::Ended(summary) => Some(summary),
            Standing::Live { .. } => None,
        }
    }

    /// One whose end could not be recorded is neither running nor ended.
    pub fn is_running(&self) -> bool {
        matches!(&self.standing, Standing::Live { stopped, .. } if !stopped.is_cancelled())
    }

    pub fn is_being_deleted(&self) -> bool {
        self.ended().is_some_and(|summary| summary.state == "deleting")
    }

    /// Returns once its thread has withdrawn all of its work.
    pub async fn stop(&self) {
        if let Standing::Live { stop, stopped, .. } = &self.standing {
            stop.cancel();
            stopped.cancelled().await;
        }
    }

    pub fn is_changeable_by(&self, caller: &Claims) -> bool {
        caller.role == Role::Admin || caller.user == self.submission.owner
    }

    /// Its results tell of its scans, so a token with data roots sees only studies within those.
    fn is_readable_by(&self, caller: &Claims) -> bool {
        let is_covered =
            |roots: Roots| self.submission.data.iter().all(|address| roots.allow(address));
        self.is_changeable_by(caller)
            || caller.data_roots.is_empty()
            || Roots::new(&caller.data_roots).is_ok_and(is_covered)
    }

    fn bytes(&self) -> MutexGuard<'_, (u64, Option<Instant>)> {
        self.bytes.lock().expect("no holder of the lock panics")
    }
}

impl Service {
    pub(super) fn studies(
        &self,
    ) -> MutexGuard<'_, std::collections::BTreeMap<String, Arc<Record>>> {
        self.studies.lock().expect("no holder of the lock panics")
    }

    pub(super) fn record(&self, study: &str) -> Option<Arc<Record>> {
        self.studies().get(study).cloned()
    }

    pub fn to_read(&self, caller: &Claims, study: &str) -> Result<Arc<Record>, Status> {
        match self.record(study) {
            None => Err(Status::not_found(format!(
                "there is no study {study:?}; `willis status` lists them"
            ))),
            Some(record) if record.is_readable_by(caller) => Ok(record),
            Some(_) => Err(Status::permission_denied(format!(
                "the data of {study} is outside this token's data roots"
            ))),
        }
    }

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

    pub(super) fn remember(
        &self,
        name: String,
        entry: u64,
        submission: Submission,
        standing: Standing,
    ) {
        let mut studies = self.studies();
        let bytes = studies.get(&name).map_or(0, |earlier| earlier.bytes().0);
        if studies.get(&name).is_none_or(|earlier| earlier.entry < entry) {
            let record = Record {
                name: name.clone(),
                entry,
                submission,
                standing,
                since: Instant::now(),
                bytes: (bytes, None).into(),
            };
            studies.insert(name, record.into());
        }
    }

    pub(super) async fn resolve(&self, submission: &Submission) -> anyhow::Result<Study> {
        let roots = self.roots.narrowed_to(&submission.roots);
        let mut study = Study::resolve(&StudyFile::parse(&submission.origin)?, &roots).await?;
        (self.match_pretrained)(&mut study).await?;
        Ok(study)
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
                    None => service.resolve(&submission).await?,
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
        mut status: StudyStatus,
    ) -> anyhow::Result<()> {
        anyhow::ensure!(!self.term.is_superseded().await, "a newer coordinator has taken over");
        for run in
            status.runs.iter_mut().filter(|run| !matches!(&*run.state, "finished" | "failed"))
        {
            (run.state, run.reason, run.seconds_left, run.samples_per_s) =
                ("cancelled".into(), String::new(), None, None);
            run.workers.clear();
        }
        (status.workers, status.seconds_left) = (0, None);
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

    /// With its runs.
    pub async fn status(&self, record: &Record) -> Result<StudyStatus, Status> {
        let read = async {
            let mut status = match &record.standing {
                Standing::Live { tracker, .. } => tracker.status(&self.cluster),
                Standing::Ended(summary) => journal::read(&self.store, &record.name, record.entry)
                    .await
                    .ok()
                    .and_then(|entry| entry.ended)
                    .unwrap_or_else(|| *summary.clone()),
            };
            if status.report.is_some()
                && let Some(folder) = records::latest_report(&self.store, &record.name).await?
            {
                let outcome = self.store.read(&format!("{folder}/{}", records::OUTCOME)).await?;
                status.result_json = Some(String::from_utf8(outcome.into())?);
            }
            anyhow::Ok(StudyStatus { bytes: record.bytes().0, ..status })
        };
        read.await.map_err(refusal)
    }

    /// Of all studies, without their runs and without asking the store.
    pub fn summaries(&self, caller: &Claims) -> Vec<StudyStatus> {
        let records: Vec<_> = self.studies().values().cloned().collect();
        let summary = |record: &Arc<Record>| {
            let mut status = match &record.standing {
                Standing::Live { tracker, .. } => {
                    StudyStatus { runs: Vec::new(), ..tracker.status(&self.cluster) }
                }
                Standing::Ended(summary) => *summary.clone(),
            };
            if !record.is_readable_by(caller) {
                status.reason.clear();
            }
            StudyStatus { bytes: record.bytes().0, ..status }
        };
        records.iter().map(summary).collect()
    }

    /// The number of a study's files, and their bytes.
    pub(super) async fn measure(&self, study: &str) -> willis_store::Result<(u64, u64)> {
        let files = self.store.list_files(&records::study_folder(study)).await?;
        Ok((files.len() as u64, files.iter().map(|file| file.bytes).sum()))
    }

    pub(super) async fn measure_studies(&self) {
        let records: Vec<_> = self.studies().values().cloned().collect();
        for record in records {
            let is_old =
                |then: Instant| record.ended().is_none() && then.elapsed() > MEASURE_INTERVAL;
            let is_due =
                record.bytes().1.is_none_or(is_old) || record.since.elapsed() < MEASURE_INTERVAL;
            if is_due && let Ok((_, bytes)) = self.measure(&record.name).await {
                *record.bytes() = (bytes, Some(Instant::now()));
            }
        }
    }
}

pub(super) fn summary(status: StudyStatus) -> Standing {
    Standing::Ended(Box::new(StudyStatus { runs: Vec::new(), ..status }))
}
