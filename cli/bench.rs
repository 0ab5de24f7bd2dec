//! `bench`.

use serde_json::json;
use willis_dataset::available_threads;
use willis_dataset::slices::Plane;
use willis_engine::{Compute, Hardware, time_step};
use willis_study::{Recipe, Schedule, Settings};

use crate::arguments::BenchStep;
use crate::output::{Output, sides};

pub fn step(arguments: BenchStep, output: Output) -> anyhow::Result<()> {
    let BenchStep { model, batch, size, steps, .. } = arguments;
    let defaults = Recipe::Slices.defaults(model, vec!["noise".into()], vec![Plane::Axial]);
    // The rate of the PyTorch baseline.
    let settings =
        Settings { batch, size, learning_rate: 0.01, schedule: Schedule::Constant, ..defaults };
    settings.check()?;
    settings.network(1).check()?;
    let device = Hardware::detect().choose(arguments.device.wish())?;
    let threads = arguments.threads.unwrap_or_else(available_threads);
    let timing = time_step(Compute::open(device, 0, threads)?, &settings, steps as u64)?;

    let json = json!({
        "model": model,
        "device": device.to_string(),
        "precision": settings.precision,
        "size": sides(&size),
        "batch": batch,
        "threads": threads,
        "steps": steps,
        "median_step_ms": timing.median_step_ms,
        "samples_per_s": timing.samples_per_s,
        "peak_memory_mib": timing.peak_memory_mib,
        "parameters": timing.parameters,
    });
    output.print(&json, || {
        format!(
            "{model} on {device}, batch {batch} of {}: {:.1} ms a step, {:.2} samples/s, {} MiB at the peak",
            sides(&size),
            timing.median_step_ms,
            timing.samples_per_s,
            timing.peak_memory_mib
        )
    })
}
