//! `worker`, and the command line that starts one.

use std::path::Path;
use std::process::Command;

use anyhow::Context;
use willis_coordinator::WorkerLaunch;
use willis_engine::{Compute, DeviceKind, Hardware};
use willis_proto::TOKEN_VARIABLE;

use crate::arguments::Worker;

pub fn command(willis: &Path, launch: WorkerLaunch, device: DeviceKind, threads: usize) -> Command {
    let mut command = Command::new(willis);
    command.args(["worker", "--coordinator", &launch.coordinator, "--name", &launch.name]);
    command.args(["--device", &device.to_string(), "--gpu", &launch.index.to_string()]);
    command.args(["--threads", &threads.to_string()]);
    command
}

pub async fn work(arguments: Worker) -> anyhow::Result<()> {
    let Worker { coordinator, name, device, gpu, threads } = arguments;
    let working = async {
        let leave = crate::signals::interrupt()?;
        let token = std::env::var(TOKEN_VARIABLE).context(TOKEN_VARIABLE)?;
        let device = Hardware::detect().choose(device.wish())?;
        let options = willis_worker::Options {
            coordinator,
            token,
            name: name.clone(),
            compute: Compute::open(device, gpu, threads)?,
            device: if device == DeviceKind::Cpu {
                format!("cpu × {threads}")
            } else {
                device.to_string()
            },
            threads,
            release_memory: || mimalloc::collect(true),
        };
        willis_worker::work(options, leave).await
    };
    working.await.context(name)
}
