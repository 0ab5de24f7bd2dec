//! `worker`, the command line that starts one, and `drain`.

use std::path::Path;
use std::process::Command;

use anyhow::Context;
use clap::ValueEnum;
use serde_json::json;
use tokio::sync::mpsc::Receiver;
use tokio_util::sync::CancellationToken;
use willis_coordinator::WorkerLaunch;
use willis_dataset::available_threads;
use willis_engine::{Compute, Hardware};
use willis_proto::{DrainRequest, LogLine};
use willis_study::DeviceKind;

use super::arguments::{Drain, Named, Worker};
use super::client::POLL_INTERVAL;
use super::{keeper, slurm};
use crate::logging::LogFormat;
use crate::output::Output;

/// The workers that `train` or `worker --processes` starts.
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
        command.args(self.memory_bytes.map(|bytes| format!("--memory-gb={}", gibibytes(bytes))));
        command.args(
            self.log_format
                .to_possible_value()
                .map(|format| format!("--log-format={}", format.get_name())),
        );
        command
    }
}

fn gibibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}

pub async fn work(
    mut arguments: Worker,
    format: LogFormat,
    logs: Receiver<LogLine>,
) -> anyhow::Result<()> {
    if arguments.slurm {
        let task = slurm::Task::read(|name| std::env::var(name).ok())?;
        tracing::info!(
            "Slurm gives {} the GPU {}",
            task.name,
            task.gpu_id.as_deref().unwrap_or("none")
        );
        arguments.gpu = task.gpu;
        arguments.name.get_or_insert(task.name);
        arguments.threads = arguments.threads.or(task.threads);
    }
    // A child, so that a signal after the end of stdin does not count as a second one.
    let leave = crate::signals::interrupt()?.child_token();
    if arguments.attached {
        let leave = leave.clone();
        tokio::spawn(async move {
            let _leave = leave.drop_guard();
            tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await
        });
    }
    let coordinator = arguments.remote.address()?;
    let device = Hardware::detect().choose(arguments.device.wish())?;
    if let Some(processes) = arguments.processes {
        return keep_processes(&arguments, processes, device, format, leave).await;
    }
    let Worker { name, gpu, threads, memory_gb, cache_gb, listen, advertise, attached, .. } =
        arguments;
    let name = name.unwrap_or_else(|| default_name(device, gpu));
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

fn default_name(device: DeviceKind, gpu: usize) -> String {
    let host = sysinfo::System::host_name().unwrap_or_else(|_| "worker".into());
    if device == DeviceKind::Cuda { format!("{host}-gpu{gpu}") } else { host }
}

async fn keep_processes(
    arguments: &Worker,
    workers: usize,
    device: DeviceKind,
    log_format: LogFormat,
    leave: CancellationToken,
) -> anyhow::Result<()> {
    let threads = (arguments.threads.unwrap_or_else(available_threads) / workers).max(1);
    let mut memory_bytes = arguments.memory_gb;
    if device == DeviceKind::Cpu {
        let free = Compute::cpu().inspect()?.1;
        memory_bytes = Some(memory_bytes.unwrap_or(free) / workers as u64);
    }
    let machine = Machine { device, workers, threads, memory_bytes, log_format };
    let (willis, url) = (std::env::current_exe()?, arguments.remote.url()?);
    let launch = |index| {
        let name = match arguments.name.clone() {
            None if device == DeviceKind::Cuda => default_name(device, index),
            name => {
                let stem = name.unwrap_or_else(|| default_name(device, index));
                if workers == 1 { stem } else { format!("{stem}-{index}") }
            }
        };
        tracing::info!("{name} works for {url}, with the device {device} and {threads} threads");
        let launch = WorkerLaunch { index, name: name.clone(), coordinator: url.into() };
        let mut command = machine.command(&willis, launch);
        command.arg(format!("--cache-gb={}", gibibytes(arguments.cache_gb / workers as u64)));
        (name, command)
    };
    keeper::keep_all((arguments.gpu..).take(workers).map(launch).collect(), leave).await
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
