//! A coordinator with worker processes of its own, on loopback.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use futures::FutureExt;
use futures::future::{join_all, select_all};
use tokio::process::Child;
use tokio_util::sync::CancellationToken;
use willis_report::Findings;
use willis_store::Folder;
use willis_study::Study;

use crate::conduct::conduct;
use crate::halt::Halt;
use crate::server::{Server, Worker};
use crate::{Interrupted, Observer, Report};

/// How long dismissed workers get to end by themselves. All that they stored is committed by then.
const EXIT_GRACE: Duration = Duration::from_secs(2);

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
    /// The command that starts one. Its token is added to the environment.
    pub command: &'a dyn Fn(WorkerLaunch) -> Command,
    /// Told of the study's progress.
    pub observer: Observer,
    /// Cancel it to save and stop.
    pub interrupt: CancellationToken,
}

impl LocalCluster<'_> {
    /// Runs or resumes the study. No worker outlives this call, nor, since a worker ends with its
    /// connection, this process.
    pub async fn run(self, study: Study, store: &Folder) -> anyhow::Result<(Report, Findings)> {
        let mut server = Server::start()?;
        let spawn = |index| {
            let coordinator = format!("http://{}", server.address);
            let mut command =
                (self.command)(WorkerLaunch { index, name: name(index), coordinator });
            command
                .env(willis_proto::TOKEN_VARIABLE, &server.token)
                .stdin(Stdio::null())
                .stdout(Stdio::null());
            tokio::process::Command::from(command).kill_on_drop(true).spawn()
        };
        let mut children: Vec<Child> = (0..self.workers)
            .map(spawn)
            .collect::<Result<_, _>>()
            .context("cannot start a worker")?;

        let outcome = match await_workers(&mut server, &mut children, &self.interrupt).await {
            Ok(workers) => {
                let halt = Halt::new(self.interrupt.clone());
                conduct(study, store, workers, &self.observer, &halt).await
            }
            // Ctrl-C reaches the workers too, and ends those that are still starting.
            Err(_) if self.interrupt.is_cancelled() => Err(Interrupted.into()),
            Err(error) => Err(error),
        };
        drop(server);
        join_all(children.iter_mut().enumerate().map(|(index, child)| reap(index, child))).await;
        outcome
    }
}

fn name(index: usize) -> String {
    format!("worker-{index}")
}

async fn await_workers(
    server: &mut Server,
    children: &mut [Child],
    interrupt: &CancellationToken,
) -> anyhow::Result<Vec<Worker>> {
    let mut workers = Vec::new();
    while workers.len() < children.len() {
        tokio::select! {
            Some(worker) = server.joined.recv() => workers.push(worker),
            (status, index, _) = select_all(children.iter_mut().map(|child| child.wait().boxed())) => {
                bail!("{} ended before it joined ({})", name(index), status?);
            }
            () = interrupt.cancelled() => bail!(Interrupted),
        }
    }
    Ok(workers)
}

async fn reap(index: usize, child: &mut Child) {
    match tokio::time::timeout(EXIT_GRACE, child.wait()).await {
        Ok(Ok(status)) if status.code().is_none() => {
            tracing::warn!(
                "{} ended by {status}; SIGKILL often means too little memory",
                name(index)
            );
        }
        Ok(_) => {}
        // It can only fail for a process that has ended.
        Err(_) => drop(child.kill().await),
    }
}
