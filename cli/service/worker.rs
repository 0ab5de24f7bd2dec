//! `worker`, the command line that starts one, and `drain`.

use std::path::Path;
use std::process::Command;

use anyhow::Context;
use clap::ValueEnum;
use serde_json::json;
use tokio::sync::mpsc::Receiver;
use willis_coordinator::WorkerLaunch;
use willis_dataset::available_threads;
use willis_engine::{Compute, Hardware};
use willis_proto::{DrainRequest, LogLine};
use willis_study::DeviceKind;

use super::arguments::{Drain, Named, Worker};
use super::client::POLL_INTERVAL;
use crate::logging::LogFormat;
use crate::output::Output;

/// The workers that `train` starts.
#[derive(Clone, Copy)]
pub struct Machine {
    pub device: DeviceKind,
    pub workers: usize,
    pub threads: usize,
    /// Each one's share, unless it has a device to itself.
    pub memory_bytes: Option<u64>,
    pub log_format: LogFormat,
}

impl Machine {
    pub fn command(&self, willis: &Path, launch: WorkerLaunch) -> Command {
        let mut command = Command::new(willis);
        command.args([
            "worker",
            "--attached",
            "--coordinator",
            &launch.coordinator,
            "--name",
            &launch.name,
        ]);
        command.args(["--device", self.device.name(), "--gpu", &launch.index.to_string()]);
        command.args(["--threads", &self.threads.to_string()]);
        command.args(
            self.memory_bytes
                .map(|bytes| format!("--memory-gb={}", bytes as f64 / f64::from(1 << 30))),
        );
        command.args(
            self.log_format
                .to_possible_value()
                .map(|format| format!("--log-format={}", format.get_name())),
        );
        command
    }
}

pub async fn work(arguments: Worker, logs: Receiver<LogLine>) -> anyhow::Result<()> {
    let Worker {
        remote,
        name,
        device,
        gpu,
        threads,
        memory_gb,
        cache_gb,
        listen,
        advertise,
        attached,
    } = arguments;
    // A child, so that a signal after the end of stdin does not count as a second one.
    let leave = crate::signals::interrupt()?.child_token();
    if attached {
        let leave = leave.clone();
        tokio::spawn(async move {
            let _leave = leave.drop_guard();
            tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await
        });
    }
    let (coordinator, device) = (remote.address()?, Hardware::detect().choose(device.wish())?);
    let name = name.unwrap_or_else(|| {
        let host = sysinfo::System::host_name().unwrap_or_else(|| "worker".into());
        if device == DeviceKind::Cuda { format!("{host}-gpu{gpu}") } else { host }
    });
    let threads = threads.unwrap_or_else(available_threads);
    if !attached {
        tracing::info!(
            "{name} works for {coordinator}, with the device {device}, {threads} threads and build {}",
            crate::BUILD
        );
    }
    let options = willis_worker::Options {
        coordinator,
        name: name.clone(),
        build: crate::BUILD.into(),
        compute: Compute::open(device, gpu, threads)?,
        threads,
        memory_bytes: memory_gb,
        cache_bytes: cache_gb,
        listen,
        advertise,
        release_memory: || mimalloc::collect(true),
    };
    willis_worker::work(options, logs, leave).await.context(name)
}

pub async fn drain(
    Drain { worker: Named { worker, remote }, no_wait }: Drain,
    output: Output,
) -> anyhow::Result<()> {
    let (client, request) =
        (remote.client()?, DrainRequest { worker: worker.clone(), undo: false });
    let drain = async |calls: &mut super::client::Calls| calls.drain(request.clone()).await;
    let mut is_free = client.call(drain).await?.is_free;
    while !(is_free || no_wait) {
        tokio::time::sleep(POLL_INTERVAL).await;
        is_free = client.persist(drain).await?.is_free;
    }
    output.print(&json!({ "worker": worker, "is_drained": true, "is_free": is_free }), || {
        format!(
            "{worker} is {}; `willis undrain` lets it work again",
            if is_free { "drained" } else { "draining" }
        )
    })
}

pub async fn undrain(Named { worker, remote }: Named, output: Output) -> anyhow::Result<()> {
    remote
        .client()?
        .call(async |calls| calls.drain(DrainRequest { worker: worker.clone(), undo: true }).await)
        .await?;
    output.print(&json!({ "worker": worker, "is_drained": false }), || {
        format!("{worker} works again")
    })
}
