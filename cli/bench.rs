//! `bench`.

use std::hint::black_box;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Instant;

use anyhow::ensure;
use serde_json::json;
use willis_collective::{Collective, Membership, Ring, Wire};
use willis_dataset::patches::{default_rotation, is_forced};
use willis_dataset::slices::Plane;
use willis_dataset::{CaseVoxels, available_threads};
use willis_engine::{Compute, Hardware, Work, peak_gflops, time_step};
use willis_imaging::Labelling;
use willis_random::Key;
use willis_study::{
    Architecture, DeviceKind, Precision, Recipe, Sampling, Schedule, Settings, in_3d,
};

use crate::arguments::{BenchAllReduce, BenchPatches, BenchStep};
use crate::output::{Output, sides};

pub fn step(arguments: BenchStep, output: Output) -> anyhow::Result<()> {
    let BenchStep { model, batch, size, steps, infer, .. } = arguments;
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
        "bf16" => Precision::Bf16,
        "auto" if !infer => compute.fastest_precision(),
        _ => Precision::F32,
    };
    ensure!(
        compute.precisions().contains(&settings.precision),
        "--precision bf16 needs a GPU of compute capability 8.0 or more"
    );
    let work = if infer { Work::Prediction } else { Work::Training };
    let timing = time_step(compute, &settings, work, steps as u64)?;

    let json = json!({
        "model": model,
        "device": device.to_string(),
        "precision": settings.precision,
        "size": sides(&settings.size),
        "batch": batch,
        "threads": threads,
        "steps": steps,
        "infer": infer,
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

pub fn patches(BenchPatches { size, count }: BenchPatches, output: Output) -> anyhow::Result<()> {
    const MAX_VOXELS: usize = 1 << 26;
    let voxels = size.iter().fold(1usize, |product, &side| product.saturating_mul(side));
    ensure!(
        matches!(size.len(), 2 | 3) && (1..=MAX_VOXELS).contains(&voxels),
        "--size needs two or three sides, and 1 to {MAX_VOXELS} voxels"
    );
    let model = if size.len() == 2 { Architecture::Unet2d } else { Architecture::Unet3d };
    let own = Recipe::Nnunet.defaults(model, vec!["noise".into()], Vec::new());
    let settings = Settings { rotation: default_rotation(in_3d(&size)), size, ..own };
    let Sampling::Patches(sampling) = &settings.sampling else {
        unreachable!("nnU-Net has patches")
    };
    let patches = settings.patches(sampling, vec![false]);

    // As in the peer's benchmark: noise, a quarter larger than a patch, with a box in its middle.
    let (extent, mut stream) = (patches.size.map(|side| side + side / 4), Key::new(0).stream());
    let class = |index: usize| {
        let at = [index / extent[2] / extent[1], index / extent[2] % extent[1], index % extent[2]];
        u8::from((0..3).all(|i| (extent[i] / 3..=extent[i] * 2 / 3).contains(&at[i])))
    };
    let (image, classes) =
        (0..extent.iter().product()).map(|i| (stream.normal(), class(i))).unzip();
    let case =
        CaseVoxels::new(extent, image, classes).with_locations(&Labelling::numbered(&["box"]));

    let start = Instant::now();
    for step in 0..count as u64 {
        let forced = is_forced(step, 0, 1, sampling.foreground);
        black_box(patches.sample(&case, forced, Key::new(step)));
    }
    let rate = count as f64 / start.elapsed().as_secs_f64();
    let json = json!({ "size": sides(&settings.size), "count": count, "samples_per_s": rate });
    output.print(&json, || format!("patches of {}: {rate:.1} a second", sides(&settings.size)))
}

pub fn peak(threads: Option<usize>, output: Output) -> anyhow::Result<()> {
    let threads = threads.unwrap_or_else(available_threads);
    Compute::open(DeviceKind::Cpu, 0, threads)?;
    let gflops = peak_gflops();
    let json = json!({ "threads": threads, "gflop_per_s": gflops });
    output.print(&json, || format!("{threads} threads: {gflops:.0} GFLOP/s in 32 bits"))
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
