//! A coordinator's studies, whether it is the service or is there for one.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Instant;

use tokio_util::sync::CancellationToken;
use tonic::Status;
use willis_proto::{Claims, LogLine, StudyStatus};
use willis_store::Folder;
use willis_study::Study;

use crate::Interrupted;
use crate::pool::Cluster;
use crate::service::{Record, Service, refusal};
use crate::tracker::{Tracker, stop_runs};

/// A single study's log is kept in memory, and so only its end.
const MOST_LINES: usize = 10_000;

#[derive(Clone)]
pub(crate) enum Studies {
    Service(Arc<Service>),
    Single(Arc<Single>),
}

/// The study of `train` or `job`.
pub(crate) struct Single {
    pub tracker: Arc<Tracker>,
    study: Arc<Study>,
    cluster: Cluster,
    store: Folder,
    interrupt: CancellationToken,
    since: Instant,
    ended: OnceLock<StudyStatus>,
    log: Mutex<VecDeque<LogLine>>,
}

/// A study that its caller may read, until it is next submitted, resumed or ended.
pub(super) enum Revision {
    Service(Arc<Service>, Arc<Record>),
    Single(Arc<Single>),
}

impl Single {
    pub fn new(
        study: &Study,
        owner: &str,
        cluster: &Cluster,
        store: &Folder,
        interrupt: &CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self {
            tracker: Tracker::new(&study.name, owner, willis_proto::now().as_secs()).into(),
            study: study.clone().into(),
            cluster: cluster.clone(),
            store: store.clone(),
            interrupt: interrupt.clone(),
            since: Instant::now(),
            ended: OnceLock::new(),
            log: Mutex::default(),
        })
    }

    fn status(&self) -> StudyStatus {
        self.ended.get().cloned().unwrap_or_else(|| self.tracker.status(&self.cluster))
    }

    fn lines(&self) -> MutexGuard<'_, VecDeque<LogLine>> {
        self.log.lock().expect("no holder of the lock panics")
    }
}

impl Studies {
    pub fn log(&self, line: LogLine) {
        match self {
            Self::Service(service) => service.log(line),
            Self::Single(single) => {
                let (mut lines, now) = (single.lines(), willis_proto::now().as_micros() as u64);
                let time = lines.back().map_or(now, |last| now.max(last.time + 1));
                if lines.len() == MOST_LINES {
                    lines.pop_front();
                }
                lines.push_back(LogLine { time, ..line });
            }
        }
    }

    pub(super) fn cluster(&self) -> &Cluster {
        match self {
            Self::Service(service) => &service.cluster,
            Self::Single(single) => &single.cluster,
        }
    }

    pub(super) fn store(&self) -> &Folder {
        match self {
            Self::Service(service) => &service.term.store,
            Self::Single(single) => &single.store,
        }
    }

    /// A command that is refused leaves the study of that name as it was.
    pub(super) fn are_its_own(&self) -> bool {
        match self {
            Self::Service(_) => true,
            Self::Single(single) => single.tracker.is_claimed(),
        }
    }

    /// Without their runs.
    pub(super) fn summaries(&self, caller: &Claims) -> Vec<StudyStatus> {
        match self {
            Self::Service(service) => service.summaries(caller),
            Self::Single(single) => vec![StudyStatus { runs: Vec::new(), ..single.status() }],
        }
    }

    pub(super) fn to_read(&self, caller: &Claims, study: &str) -> Result<Revision, Status> {
        match self {
            Self::Service(own) => Ok(Revision::Service(own.clone(), own.to_read(caller, study)?)),
            Self::Single(own) if own.study.name == study => Ok(Revision::Single(own.clone())),
            Self::Single(_) => Err(Status::not_found(format!("there is no study {study:?}"))),
        }
    }

    /// Those that the caller may read and that have not ended, with their runs.
    pub(super) async fn under_way(&self, caller: &Claims) -> Vec<StudyStatus> {
        let mut all = Vec::new();
        for summary in self.summaries(caller).iter().filter(|own| !own.has_ended()) {
            if let Ok(revision) = self.to_read(caller, &summary.study) {
                all.push(revision.status().await);
            }
        }
        all
    }

    /// A single study ends with its coordinator. Those of the service outlive theirs.
    pub(super) fn end(&self, error: Option<&anyhow::Error>) {
        let Self::Single(single) = self else { return };
        let (state, reason) = match error {
            None => ("finished", String::new()),
            Some(error) if error.is::<Interrupted>() => ("cancelled", error.to_string()),
            Some(error) => ("failed", format!("{error:#}")),
        };
        single.ended.get_or_init(|| {
            let status = single.tracker.status(&single.cluster);
            stop_runs(StudyStatus { state: state.into(), reason, ..status })
        });
    }
}

impl Revision {
    /// Tells it from every other revision of any study.
    pub fn key(&self) -> (String, Instant) {
        match self {
            Self::Service(_, record) => (record.name.clone(), record.since),
            Self::Single(single) => (single.study.name.clone(), single.since),
        }
    }

    /// With its runs.
    pub async fn status(&self) -> StudyStatus {
        match self {
            Self::Service(service, record) => service.progress(record).await,
            Self::Single(single) => single.status(),
        }
    }

    /// This lists its data.
    pub async fn study(&self) -> anyhow::Result<Arc<Study>> {
        match self {
            Self::Service(service, record) => {
                Ok(service.read_study(&record.submission).await?.into())
            }
            Self::Single(single) => Ok(single.study.clone()),
        }
    }

    pub async fn log_after(&self, time: u64) -> Result<Vec<LogLine>, Status> {
        match self {
            Self::Service(service, record) => {
                service.logbook.read(&record.name, time).await.map_err(refusal)
            }
            Self::Single(single) => {
                Ok(single.lines().iter().filter(|line| line.time > time).cloned().collect())
            }
        }
    }

    /// Whether the caller can cancel it, and resume it.
    pub fn allows(&self, caller: &Claims) -> [bool; 2] {
        match self {
            Self::Service(_, record) => {
                [caller.role.may_write() && record.is_changeable_by(caller); 2]
            }
            Self::Single(_) => [caller.role.may_write(), false],
        }
    }

    pub async fn cancel(&self, caller: &Claims) -> Result<(), Status> {
        match self {
            Self::Service(service, record) => drop(service.cancel(caller, &record.name).await?),
            Self::Single(single) => single.interrupt.cancel(),
        }
        Ok(())
    }

    pub async fn resume(&self, caller: &Claims) -> Result<(), Status> {
        match self {
            Self::Service(service, record) => service.resume(caller, &record.name).await.map(drop),
            Self::Single(_) => {
                Err(Status::failed_precondition("run the same command again to resume"))
            }
        }
    }
}
