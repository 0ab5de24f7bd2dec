//! The commands of a cluster: its coordinator, its workers and their users.

mod arguments;
mod client;
mod describe;
mod export;
mod job;
mod keeper;
mod kubernetes;
mod secret;
mod slurm;
mod studies;
mod token;
mod worker;

use anyhow::Context;
use futures::FutureExt;
use tokio::sync::mpsc::Receiver;
use willis_coordinator::{Monitoring, ServiceOptions};
use willis_proto::LogLine;
use willis_store::{Folder, Roots};

pub use self::arguments::{Command, Remote, socket};
pub use self::export::export;
pub use self::worker::Machine;
use crate::logging::LogFormat;
use crate::output::Output;
use crate::progress::Display;

pub async fn run(
    command: Command,
    output: Output,
    display: Display,
    format: LogFormat,
    logs: Receiver<LogLine>,
) -> anyhow::Result<()> {
    match command {
        Command::Coordinator(arguments) => coordinate(arguments, logs).await,
        Command::Worker(arguments) => worker::work(arguments, format, logs).await,
        Command::Job(arguments) => job::run(arguments, output, display, logs).await,
        Command::Token(command) => token::run(command, output).await,
        Command::Submit(arguments) if arguments.kubernetes => kubernetes::print_job(&arguments),
        Command::Submit(arguments) => studies::submit(arguments, output, display).await,
        Command::Status(arguments) => studies::status(arguments, output, display).await,
        Command::Logs(arguments) => studies::logs(arguments, output).await,
        Command::Cancel(arguments) => studies::cancel(arguments, output).await,
        Command::Resume(arguments) => studies::resume(arguments, output).await,
        Command::Delete(arguments) => studies::delete(arguments, output).await,
        Command::Gc(arguments) => studies::collect_garbage(arguments, output).await,
        Command::Drain(arguments) => worker::drain(arguments, output).await,
        Command::Undrain(arguments) => worker::undrain(arguments, output).await,
    }
}

async fn coordinate(
    arguments: arguments::Coordinator,
    logs: Receiver<LogLine>,
) -> anyhow::Result<()> {
    let store = Folder::open(&arguments.store).context("--store")?;
    for root in arguments.data_root.iter().filter(|root| !root.contains("://")) {
        std::fs::read_dir(root).with_context(|| format!("--data-root {root}"))?;
    }
    let secret = secret::read_or_make(&arguments.secret, Some(&store))?;
    let file = secret::file(&arguments.secret)?;
    let hidden = file.iter().cloned().chain([store.to_string()]).collect();
    let http = match arguments.web.http {
        Some(address) => Some(arguments.web.bind(address).await?),
        None => None,
    };
    let options = ServiceOptions {
        roots: Roots::new(&arguments.data_root).context("--data-root")?.hiding(hidden),
        secret,
        beside_secret: file.map(|file| Folder::open(&format!("{file}.revocations"))).transpose()?,
        store,
        listen: arguments.listen,
        match_pretrained: |study| willis_engine::match_pretrained(study).boxed_local(),
        monitoring: Monitoring { http, mlflow: arguments.tracking.server()?, logs },
    };
    tracing::info!("build {}", crate::BUILD);
    willis_coordinator::serve(options, crate::signals::interrupt()?).await
}
