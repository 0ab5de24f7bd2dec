//! Keeping worker processes running.

use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, bail};
use tokio_util::sync::CancellationToken;

const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// Runs these `worker --attached` commands, each under its name, until `leave` is cancelled or one of
/// them gives up. Returns once all have saved and ended.
pub async fn keep_all(
    workers: Vec<(String, Command)>,
    leave: CancellationToken,
) -> anyhow::Result<()> {
    let keepers = workers.into_iter().map(async |(name, command)| {
        let _dismiss_the_others = leave.clone().drop_guard();
        keep(&name, command.into(), &leave).await
    });
    futures::future::join_all(keepers).await.into_iter().collect()
}

async fn keep(
    name: &str,
    mut command: tokio::process::Command,
    leave: &CancellationToken,
) -> anyhow::Result<()> {
    while !leave.is_cancelled() {
        let mut child = command.stdin(Stdio::piped()).spawn().context("cannot start a worker")?;
        let lifeline = child.stdin.take();
        leave.run_until_cancelled(child.wait()).await;
        drop(lifeline);
        let status = child.wait().await?;
        // It has said why: a refused token or a missing GPU, which a restart would not mend.
        if matches!(status.code(), Some(1 | 2)) {
            bail!("{name} has failed");
        }
        if leave.run_until_cancelled(tokio::time::sleep(RESTART_PAUSE)).await.is_some() {
            tracing::warn!("{name} ended by {status}, and is started again");
        }
    }
    Ok(())
}
