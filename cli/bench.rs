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
    let channels = || vec!["noise".into()];
    let own = Recipe::for_axes(model.traits().axes).defaults(model, channels(), vec![Plane::Axial]);
    // The step of the PyTorch baseline: the loss and optimiser of `slices`, on the finest head.
    let settings = Settings {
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
    let timing = time_step(Compute::open(device, 0, threads)?, &settings, steps as u64)?;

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
