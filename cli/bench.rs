//! `bench`.

use std::net::{Ipv4Addr, TcpListener};
use std::time::Instant;

use anyhow::ensure;
use serde_json::json;
use willis_collective::{Collective, Membership, Ring, Wire};
use willis_dataset::available_threads;
use willis_dataset::slices::Plane;
use willis_engine::{Compute, Hardware, time_step};
use willis_study::{Precision, Recipe, Schedule, Settings};

use crate::arguments::{BenchAllReduce, BenchStep};
use crate::output::{Output, sides};

pub fn step(arguments: BenchStep, output: Output) -> anyhow::Result<()> {
    let BenchStep { model, batch, size, steps, .. } = arguments;
    let channels = || vec!["noise".into()];
    let own = Recipe::for_axes(model.traits().axes).defaults(model, channels(), vec![Plane::Axial]);
    // The step of the PyTorch baseline: the loss and optimiser of `slices`, on the finest head.
    let mut settings = Settings {
        batch,
        size: size.unwrap_or(own.size),
        sampling: own.sampling,
        dice_weight: 0.6,
        cross_entropy_weight: 0.4,
        learning_rate: 0.01,
        schedule: Schedule::Constant,
        norm_group: Some(batch),
        deep_supervision: None,
        ..Recipe::Slices.defaults(model, channels(), Vec::new())
    };
    settings.check()?;
    let device = Hardware::detect().choose(arguments.device.wish())?;
    let threads = arguments.threads.unwrap_or_else(available_threads);
    let compute = Compute::open(device, 0, threads)?;
    settings.precision = match &*arguments.precision {
        "f32" => Precision::F32,
        "bf16" => Precision::Bf16,
        _ => compute.fastest_precision(),
    };
    ensure!(
        compute.precisions().contains(&settings.precision),
        "--precision bf16 needs a GPU of compute capability 8.0 or more"
    );
    let timing = time_step(compute, &settings, steps as u64)?;

    let json = json!({
        "model": model,
        "device": device.to_string(),
        "precision": settings.precision,
        "size": sides(&settings.size),
        "batch": batch,
        "threads": threads,
        "steps": steps,
        "median_step_ms": timing.median_step_ms,
        "samples_per_s": timing.samples_per_s,
        "peak_memory_mib": timing.peak_memory_mib,
        "parameters": timing.parameters,
        "graphs": timing.is_replayed,
    });
    output.print(&json, || {
        format!(
            "{model} on {device}, batch {batch} of {}: {:.1} ms a step, {:.2} samples/s, {} MiB at the peak",
            sides(&settings.size),
            timing.median_step_ms,
            timing.samples_per_s,
            timing.peak_memory_mib
        )
    })
}

pub fn all_reduce(arguments: &BenchAllReduce, output: Output) -> anyhow::Result<()> {
    /// As in the peer's benchmark.
    const WARMUP_STEPS: usize = 3;
    let &BenchAllReduce { workers, megabytes, bf16, steps } = arguments;
    let listeners = (0..workers)
        .map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))
        .collect::<Result<Vec<_>, _>>()?;
    let peers = listeners
        .iter()
        .map(|own| Ok(own.local_addr()?.to_string()))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let (secret, wire) = (willis_proto::random_name(), if bf16 { Wire::Bf16 } else { Wire::F32 });
    let member = |rank: usize| {
        let membership = Membership { rank, peers: peers.clone(), secret: secret.clone() };
        let (mut ring, mut values) = (
            Ring::form(&listeners[rank], &membership, Default::default())?,
            vec![0.0; megabytes << 18],
        );
        let time = |_| {
            // A barrier.
            ring.all_reduce(&mut vec![0.0; workers], Wire::F32)?;
            let start = Instant::now();
            ring.all_reduce(&mut values, wire).map(|()| start.elapsed())
        };
        (0..WARMUP_STEPS + steps).map(time).collect::<Result<Vec<_>, _>>()
    };
    let times = std::thread::scope(|scope| {
        let members = Vec::from_iter((0..workers).map(|rank| scope.spawn(move || member(rank))));
        members
            .into_iter()
            .map(|member| member.join().expect("timing does not panic"))
            .collect::<Result<Vec<_>, _>>()
    })?;
    let mut slowest: Vec<_> = (0..steps)
        .filter_map(|step| times.iter().map(|own| own[WARMUP_STEPS + step]).max())
        .collect();
    slowest.sort();
    let median_ms = 1e3 * slowest[steps / 2].as_secs_f64();
    let gb_per_s = (megabytes << 20) as f64 / median_ms / 1e6;
    let json = json!({ "workers": workers, "megabytes": megabytes, "wire": wire, "median_ms": median_ms, "gb_per_s": gb_per_s });
    output.print(&json, || {
        format!("{megabytes} MiB over {workers} workers: {median_ms:.2} ms, {gb_per_s:.2} GB/s")
    })
}
