//! A coordinator for one study, whose workers a batch system starts. It leaves the store's `cluster`
//! folder alone, so that any number of jobs and a service can share a store.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use willis_proto::{Secret, StudyStatus};
use willis_report::Findings;
use willis_store::Folder;
use willis_study::{DeviceKind, Study};

use crate::conduct::{Mode, Venue, conduct};
use crate::monitoring::{Monitoring, Single, Studies};
use crate::pool::{Cluster, QUIET, Starting};
use crate::records::{Superseded, Term, dealt_folder, study_folder};
use crate::server::{Door, Gate, Server};
use crate::tracker::Tracker;
use crate::{Interrupted, Report};

const USER: &str = "job";
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Runs one study with whichever workers join.
pub struct BatchJob<'a> {
    /// For its workers.
    pub listen: SocketAddr,
    /// Yields its TLS key, and checks its workers' tokens.
    pub secret: Secret,
    /// It fails after so long without a worker that can do what is left, and so gives its allocation back.
    pub patience: Duration,
    /// Shown the study's status now and then.
    pub observer: &'a dyn Fn(&StudyStatus),
    /// Cancel it to stop. Gangs train on, and the next job at that address adopts them.
    pub interrupt: CancellationToken,
}

impl BatchJob<'_> {
    /// Runs or resumes the study.
    pub async fn run(
        self,
        study: Study,
        store: &Folder,
        monitoring: Monitoring,
    ) -> anyhow::Result<(Report, Findings)> {
        // First, because a job that cannot listen must not displace one that does.
        let server = Server::bind(self.listen)?;
        let term = Term::claim(store, format!("{}/jobs", study_folder(&study.name))).await?;
        // Only now: a store that is out of reach from the start is more likely misspelt.
        willis_store::wait_out_outages();
        tracing::info!("listening on {}, with the store {store}", server.url()?);

        let (cluster, gate) = (Cluster::default(), Arc::new(Gate::new(self.secret)));
        let single = Single::new(&study, USER, &cluster, store, &self.interrupt);
        let (tracker, studies) = (single.tracker.clone(), Studies::Single(single));
        let door = Door {
            cluster: cluster.clone(),
            gate: gate.clone(),
            store: store.clone(),
            landmark: Some(term.landmark()),
            studies: studies.clone(),
        };
        let (name, starting) = (study.name.clone(), cluster.starting(&study.name));
        let watch = async {
            let mut last_unhindered = Instant::now();
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                let status = tracker.status(&cluster);
                (self.observer)(&status);
                match hindrance(&status, &cluster) {
                    None => last_unhindered = Instant::now(),
                    Some(_) if last_unhindered.elapsed() < self.patience => {}
                    Some(why) => return anyhow!("for {} s, {why}", self.patience.as_secs()),
                }
            }
        };
        let work = see_through(study, store, &cluster, tracker.clone(), starting);
        let whole = async {
            tokio::select! {
                outcome = work.instrument(tracing::error_span!("study", study = name)) => outcome,
                () = self.interrupt.cancelled() => Err(Interrupted.into()),
                () = term.superseded() => bail!(Superseded(format!("another job has taken over the study {name:?}"))),
                error = watch => Err(error),
                error = server.run(gate.clone(), door, None) => Err(error),
                never = cluster.tend() => match never {},
            }
        };
        monitoring.beside(&studies, gate.clone(), whole).await
    }
}

/// Why the study cannot go on with the workers that it has.
fn hindrance(status: &StudyStatus, cluster: &Cluster) -> Option<String> {
    let (pool, now) = (cluster.look(), Instant::now());
    if !pool.has_workers(now) {
        return Some("there has been no worker; see their logs".into());
    }
    let is_idle = pool.workers(now).iter().all(|own| matches!(&*own.state, "idle" | "stalled"));
    let waiting = status.runs.iter().find(|run| run.state == "waiting")?;
    (is_idle && status.state == "running")
        .then(|| format!("the workers have been idle; {}: {}", waiting.name(), waiting.reason))
}

async fn see_through(
    study: Study,
    store: &Folder,
    cluster: &Cluster,
    tracker: Arc<Tracker>,
    starting: Starting,
) -> anyhow::Result<(Report, Findings)> {
    // The workers decide what `device = "auto"` means.
    while !cluster.look().has_workers(Instant::now()) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    cluster.change().quiet_until = Some(Instant::now() + QUIET);
    let workers = cluster.look().workers(Instant::now());
    let has_gpu = workers.iter().any(|worker| worker.device == DeviceKind::Cuda.name());
    let dealt = dealt_folder(&study.name);
    let venue = Venue {
        cluster: cluster.clone(),
        store: store.clone(),
        owner: USER.into(),
        tracker,
        mode: Mode::Service {
            // A new one each time, so that failed runs are tried again, as by `train`.
            revision: willis_proto::now().as_millis() as u64,
            has_had_gpu: Arc::new(has_gpu.into()),
        },
        collecting: Arc::default(),
    };
    let outcome = conduct(study, venue, starting).await;
    let cleared = store.delete_all(&dealt).await;
    outcome.and_then(|results| Ok(cleared.map(|()| results)?))
}
