//! The studies that the service knows: who may see them, and what is told of them.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use tonic::Status;

use willis_proto::{Claims, Role, StudyStatus};
use willis_report::PAGE;
use willis_store::Roots;

use super::journal::{self, Submission};
use super::{Service, refusal};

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
    pub since: Instant,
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
    pub fn is_readable_by(&self, caller: &Claims) -> bool {
        let is_covered =
            |roots: Roots| self.submission.data.iter().all(|address| roots.allow(address));
        caller.data_roots.is_empty() || Roots::new(&caller.data_roots).is_ok_and(is_covered)
    }

    pub fn bytes(&self) -> MutexGuard<'_, (u64, Option<Instant>)> {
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

    /// With its runs, but without their results.
    pub async fn progress(&self, record: &Record) -> StudyStatus {
        let mut status = self.recorded(record).await;
        status.runs.iter_mut().for_each(|run| run.result_json = None);
        status
    }

    async fn recorded(&self, record: &Record) -> StudyStatus {
        let status = match &record.standing {
            Standing::Live { tracker, .. } => tracker.status(&self.cluster),
            Standing::Ended(summary) => journal::read(&self.store, &record.name, record.entry)
                .await
                .ok()
                .and_then(|entry| entry.ended)
                .unwrap_or_else(|| *summary.clone()),
        };
        StudyStatus { bytes: record.bytes().0, ..status }
    }

    /// With its runs and their results.
    pub async fn status(&self, record: &Record) -> Result<StudyStatus, Status> {
        let read = async {
            let mut status = self.recorded(record).await;
            let own = format!("/{}/reports/", records::study_folder(&record.name));
            if let Some((then, page)) =
                status.report.clone().as_deref().and_then(|page| page.rsplit_once(&own))
            {
                let outcome = format!("{}{}", &own[1..], page.replace(PAGE, records::OUTCOME));
                status.result_json =
                    Some(String::from_utf8(self.store.read(&outcome).await?.into())?);
                status.report = Some(format!("{}{own}{page}", self.store));
                // The store may have moved since.
                let start = |store: String| {
                    serde_json::json!(store + "/").to_string().trim_end_matches('"').to_owned()
                };
                let (then, now) = (start(then.into()), start(self.store.to_string()));
                let results = status.runs.iter_mut().flat_map(|run| &mut run.result_json);
                results
                    .chain(&mut status.result_json)
                    .for_each(|json| *json = json.replace(&then, &now));
            }
            anyhow::Ok(status)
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
