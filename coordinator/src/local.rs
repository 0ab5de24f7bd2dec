//! A coordinator with worker processes of its own, on loopback.

use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures::future::try_join_all;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
use willis_proto::{Claims, Role, Secret, StudyStatus, TOKEN_VARIABLE, random_name};
use willis_report::Findings;
use willis_store::Folder;
use willis_study::Study;

use crate::Report;
use crate::conduct::{Mode, Venue, conduct};
use crate::monitoring::{Monitoring, Single, Studies};
use crate::pool::Cluster;
use crate::server::{Door, Gate, Server};
use crate::tracker::Tracker;

const USER: &str = "train";
/// Between looks at a worker.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// A worker that the pool has lost for so many looks is replaced. Counting looks, and not time,
/// lets a study be suspended as a whole.
const MOST_ABSENCES: u32 = 300;
/// A dismissed worker ends within 20 s.
const EXIT_GRACE: Duration = Duration::from_secs(22);
const MOST_FALSE_STARTS: u32 = 3;

/// The command was stopped from outside, and can be run again.
#[derive(Debug, thiserror::Error)]
#[error("interrupted; run the same command again to resume")]
pub struct Interrupted;

/// What the command that starts a worker has to say.
#[derive(Clone, Debug)]
pub struct WorkerLaunch {
    /// Counted from 0.
    pub index: usize,
    /// The worker's name.
    pub name: String,
    /// The coordinator's URL.
    pub coordinator: String,
}

/// Runs one study on this machine.
pub struct LocalCluster<'a> {
    /// The number of worker processes.
    pub workers: usize,
    /// The command that starts one. Its token is added to the environment, and it must leave when
    /// its stdin closes.
    pub command: &'a dyn Fn(WorkerLaunch) -> Command,
    /// Shown the study's status now and then.
    pub observer: &'a dyn Fn(&StudyStatus),
    /// Cancel it to save and stop.
    pub interrupt: CancellationToken,
}

impl LocalCluster<'_> {
    /// Runs or resumes the study. A worker that dies or hangs is replaced. None outlives this call,
    /// nor for long this process.
    pub async fn run(
        self,
        study: Study,
        store: &Folder,
        monitoring: Monitoring,
    ) -> anyhow::Result<(Report, Findings)> {
        // A store that is out of reach from the start is more likely misspelt.
        store.list(&format!("{}/terms", crate::records::study_folder(&study.name))).await?;
        willis_store::wait_out_outages();
        let (cluster, secret) = (Cluster::default(), Secret::new(&random_name())?);
        let token = secret.issue(&Claims::new(USER, Role::Worker)).reveal();
        let server = Server::bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let (url, gate) = (server.url()?, Arc::new(Gate::new(secret)));
        let single = Single::new(&study, USER, &cluster, store, &self.interrupt);
        let studies = Studies::Single(single.clone());
        let door = Door {
            cluster: cluster.clone(),
            gate: gate.clone(),
            store: store.clone(),
            landmark: None,
            studies: studies.clone(),
        };
        let dismiss = self.interrupt.child_token();

        let keepers = try_join_all((0..self.workers).map(|index| {
            self.keep(
                WorkerLaunch { index, name: name(index), coordinator: url.clone() },
                &token,
                &cluster,
                &dismiss,
            )
        }));
        let work = async {
            let _dismiss = dismiss.clone().drop_guard();
            let work = self
                .interrupt
                .run_until_cancelled(self.conduct(study, store, &cluster, &single.tracker))
                .await;
            Ok(work.unwrap_or_else(|| Err(Interrupted.into())))
        };
        let whole = async {
            tokio::select! {
                both = async { tokio::try_join!(work, keepers) } => both?.0,
                error = server.run(gate.clone(), door, None) => Err(error),
                never = cluster.tend() => match never {},
            }
        };
        monitoring.beside(&studies, gate.clone(), whole).await
    }

    async fn conduct(
        &self,
        study: Study,
        store: &Folder,
        cluster: &Cluster,
        tracker: &Arc<Tracker>,
    ) -> anyhow::Result<(Report, Findings)> {
        while !(0..self.workers).all(|index| cluster.look().is_responsive(&name(index))) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        let starting = cluster.starting(&study.name);
        let venue = Venue {
            cluster: cluster.clone(),
            store: store.clone(),
            owner: USER.into(),
            tracker: tracker.clone(),
            mode: Mode::Local { workers: self.workers },
            collecting: Arc::default(),
        };
        let span = tracing::error_span!("study", study = study.name);
        let work = conduct(study, venue, starting).instrument(span);
        tokio::pin!(work);
        loop {
            tokio::select! {
                outcome = &mut work => return outcome,
                () = tokio::time::sleep(PROGRESS_INTERVAL) => (self.observer)(&tracker.status(cluster)),
            }
        }
    }

    /// Keeps one worker process alive until it is dismissed.
    async fn keep(
        &self,
        launch: WorkerLaunch,
        token: &str,
        cluster: &Cluster,
        dismiss: &CancellationToken,
    ) -> anyhow::Result<()> {
        let (name, mut false_starts) = (&launch.name, 0);
        while !dismiss.is_cancelled() {
            let mut command = tokio::process::Command::from((self.command)(launch.clone()));
            command.env(TOKEN_VARIABLE, token).stdin(Stdio::piped()).stdout(Stdio::null());
            let mut child = command.kill_on_drop(true).spawn().context("cannot start a worker")?;
            let (lifeline, mut absences) = (child.stdin.take(), None);
            let status = loop {
                tokio::select! {
                    biased;
                    () = dismiss.cancelled() => {
                        drop(lifeline);
                        // Otherwise it is killed as it is dropped.
                        let _ = tokio::time::timeout(EXIT_GRACE, child.wait()).await;
                        return Ok(());
                    }
                    status = child.wait() => break status?,
                    () = tokio::time::sleep(POLL_INTERVAL) => {}
                }
                absences = if cluster.look().is_responsive(name) {
                    Some(0)
                } else {
                    absences.map(|count| count + 1)
                };
                if absences == Some(MOST_ABSENCES) {
                    child.start_kill()?;
                }
            };
            false_starts = if absences.is_none() { false_starts + 1 } else { 0 };
            if false_starts > 0 && status.code().is_some_and(|code| code != 0)
                || false_starts == MOST_FALSE_STARTS
            {
                bail!("{name} ended before it joined ({status})");
            }
            if !status.success() {
                tracing::warn!("{name} ended by {status}, and is started again");
            }
        }
        Ok(())
    }
}

fn name(index: usize) -> String {
    format!("worker-{index}")
}
