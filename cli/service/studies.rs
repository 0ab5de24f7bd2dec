//! The client's commands on studies.

use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use indicatif::HumanBytes;
use serde_json::json;
use tokio::time::timeout;
use tonic::Response;
use willis_coordinator::Interrupted;
use willis_proto::{Empty, GarbageRequest, LogsRequest, StudyRequest, StudyStatus, SubmitRequest};
use willis_study::{Origin, StudyFile};

use super::arguments::{Gc, Logs, Status, Study, Submit};
use super::client::{Calls, Client, POLL_INTERVAL};
use super::describe;
use crate::output::Output;
use crate::progress::{Display, summarise};
use crate::report::study_name;

/// How long a Job waits for its first answer, as when it is applied along with the chart.
const JOB_PATIENCE: Duration = Duration::from_secs(900);

impl Study {
    fn open(&self) -> anyhow::Result<(Client, StudyRequest)> {
        Ok((self.remote.client()?, StudyRequest { study: study_name(&self.study)? }))
    }
}

pub async fn submit(arguments: Submit, output: Output, display: Display) -> anyhow::Result<()> {
    let client = arguments.remote.client()?;
    if arguments.as_job {
        // The first process of a container ignores the signals that it has no handler for.
        let interrupt = crate::signals::interrupt()?;
        let work = submit_as_job(&client, &arguments.study, output, &display);
        return interrupt.run_until_cancelled(work).await.ok_or(Interrupted)?;
    }
    let submission = async {
        let origin = Origin::read(&arguments.study)?;
        StudyFile::parse(&origin)?;
        let text = |path: &Path| path.to_string_lossy().into();
        let (base, home) =
            (text(&origin.base), origin.home.as_deref().map(text).unwrap_or_default());
        client
            .call(async |calls| calls.submit(SubmitRequest { toml: origin.text, base, home }).await)
            .await
    };
    let status = submission.await.with_context(|| arguments.study.display().to_string())?;
    if arguments.wait {
        tracing::info!("{} is submitted, and goes on if this command ends", status.study);
        return follow(&client, status, output, &display).await;
    }
    print_briefly(&status, output)
}

async fn submit_as_job(
    client: &Client,
    file: &Path,
    output: Output,
    display: &Display,
) -> anyhow::Result<()> {
    let request = SubmitRequest { toml: Origin::read(file)?.text, ..SubmitRequest::default() };
    let contact = client.persist(async |calls| calls.get_token(Empty {}).await);
    timeout(JOB_PATIENCE, contact).await.context("the coordinator has never answered")??;
    let status = client.persist(async |calls| calls.submit(request.clone()).await).await?;
    tracing::info!("{} is submitted, and goes on if this Job is deleted", status.study);
    follow(client, status, output, display).await
}

pub async fn status(
    Status { study, watch, remote }: Status,
    output: Output,
    display: Display,
) -> anyhow::Result<()> {
    let Some(study) = study else { return overview(&remote.client()?, watch, output).await };
    let (client, request) = Study { study, remote }.open()?;
    let status = client.call(async |calls| calls.get_study(request).await).await?;
    match watch {
        true => follow(&client, status, output, &display).await,
        false => output
            .print(&describe::study_json(&status)?, || describe::study(&status, &status.reason)),
    }
}

async fn overview(client: &Client, watch: bool, output: Output) -> anyhow::Result<()> {
    ensure!(
        !watch || matches!(output, Output::Text),
        "--watch never ends without a study, so it has no --json"
    );
    let ask = async |calls: &mut Calls| calls.get_overview(Empty {}).await;
    let mut overview = client.call(ask).await?;
    if !watch {
        return output
            .print(&describe::overview_json(&overview)?, || describe::overview(&overview));
    }
    let (clear, mut shown) =
        (if std::io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" }, String::new());
    loop {
        let text = describe::overview(&overview);
        if text != shown {
            // Unlike a result, this has to end when its reader does.
            std::io::Write::write_all(
                &mut std::io::stdout(),
                format!("{clear}{text}\n\n").as_bytes(),
            )?;
            shown = text;
        }
        tokio::time::sleep(2 * POLL_INTERVAL).await;
        overview = client.persist(ask).await?;
    }
}

/// Ends as the study does.
async fn follow(
    client: &Client,
    mut status: StudyStatus,
    output: Output,
    display: &Display,
) -> anyhow::Result<()> {
    let (show, request) = (display.observer(), StudyRequest { study: status.study.clone() });
    while !status.has_ended() {
        show(&status);
        tokio::time::sleep(POLL_INTERVAL).await;
        status = client.persist(async |calls| calls.get_study(request.clone()).await).await?;
    }
    drop(show);
    let json = describe::study_json(&status)?;
    let reason = std::mem::take(&mut status.reason);
    output.print(&json, || describe::study(&status, &reason))?;
    if status.state != "finished" {
        bail!("{} has not finished: {reason}", status.study);
    }
    Ok(())
}

pub async fn logs(Logs { study, follow }: Logs, output: Output) -> anyhow::Result<()> {
    let ((client, request), mut all) = (study.open()?, Vec::new());
    let mut has_ended =
        client.call(async |calls| calls.get_study(request.clone()).await).await?.has_ended();
    loop {
        let after = all.last().map_or(0, |line: &willis_proto::LogLine| line.time);
        let read = async |calls: &mut Calls| {
            let mut stream = calls
                .get_logs(LogsRequest { study: request.study.clone(), after })
                .await?
                .into_inner();
            let mut lines = Vec::new();
            while let Some(line) = stream.message().await? {
                lines.push(line);
            }
            Ok(Response::new(lines))
        };
        let lines = client.persist(read).await?;
        if matches!(output, Output::Text) && !lines.is_empty() {
            output
                .print(&(), || Vec::from_iter(lines.iter().map(describe::log_line)).join("\n"))?;
        }
        all.extend(lines);
        if has_ended || !follow {
            break;
        }
        tokio::time::sleep(2 * POLL_INTERVAL).await;
        has_ended =
            client.persist(async |calls| calls.get_study(request.clone()).await).await?.has_ended();
    }
    match output {
        Output::Json => output.print(&json!({ "lines": all }), String::new),
        Output::Text => Ok(()),
    }
}

pub async fn cancel(arguments: Study, output: Output) -> anyhow::Result<()> {
    let (client, request) = arguments.open()?;
    print_briefly(&client.call(async |calls| calls.cancel(request).await).await?, output)
}

pub async fn resume(arguments: Study, output: Output) -> anyhow::Result<()> {
    let (client, request) = arguments.open()?;
    print_briefly(&client.call(async |calls| calls.resume(request).await).await?, output)
}

pub async fn delete(arguments: Study, output: Output) -> anyhow::Result<()> {
    let (client, request) = arguments.open()?;
    let reclaimed = client.call(async |calls| calls.delete(request).await).await?;
    output.print(&reclaimed, || {
        let (files, bytes) = (reclaimed.files, HumanBytes(reclaimed.bytes));
        format!("Deleted {files} files, {bytes}. Its prepared cases stay until an admin runs `willis gc`.")
    })
}

pub async fn collect_garbage(Gc { dry_run, remote }: Gc, output: Output) -> anyhow::Result<()> {
    let reclaimed = remote
        .client()?
        .call(async |calls| calls.collect_garbage(GarbageRequest { dry_run }).await)
        .await?;
    output.print(&reclaimed, || {
        format!(
            "{} {} files, {}",
            if dry_run { "Would delete" } else { "Deleted" },
            reclaimed.files,
            HumanBytes(reclaimed.bytes)
        )
    })
}

fn print_briefly(status: &StudyStatus, output: Output) -> anyhow::Result<()> {
    output.print(&describe::study_json(status)?, || {
        format!("{}: {}", status.study, summarise(status))
    })
}
