//! `train` and `demo`.

use std::net::Ipv4Addr;

use anyhow::{Context, ensure};
use serde_json::json;
use tokio::sync::mpsc::Receiver;
use willis_coordinator::{LocalCluster, Monitoring};
use willis_dataset::phantom::{Lesions, Phantoms};
use willis_dataset::{Layout, available_threads};
use willis_engine::{Compute, Hardware, match_pretrained};
use willis_proto::LogLine;
use willis_store::{Folder, Roots};
use willis_study::{Budget, DeviceKind, Matched, Model, Origin, Pretrained, Study, StudyFile};

use crate::arguments::{Demo, Resources, Train, Watching};
use crate::logging::LogFormat;
use crate::output::{Output, table};
use crate::progress::Display;
use crate::service::Machine;

const DEMO_STUDY: &str = include_str!("demo.toml");
const DEMO_DATA: Phantoms = Phantoms {
    layout: Layout::Isles,
    cases: 24,
    shape: Phantoms::DEFAULT_SHAPE,
    lesions: Lesions::Mixed,
    seed: 0,
};

pub async fn train(
    arguments: Train,
    output: Output,
    display: Display,
    format: LogFormat,
    logs: Receiver<LogLine>,
) -> anyhow::Result<()> {
    let resolved = async {
        let mut study =
            Study::resolve(&StudyFile::parse(&Origin::read(&arguments.study)?)?, &Roots::default())
                .await?;
        match_pretrained(&mut study).await?;
        anyhow::Ok(study)
    };
    let study = resolved.await.with_context(|| arguments.study.display().to_string())?;
    study.models.iter().for_each(log_pretrained);
    match arguments.store {
        Some(store) if !arguments.dry_run => {
            let store = Folder::open(&store).context("--store")?;
            run(
                study,
                &store,
                machine(&arguments.resources, format)?,
                &arguments.watching,
                logs,
                output,
                display,
            )
            .await
        }
        _ => dry_run(study, output).await,
    }
}

pub async fn demo(
    arguments: Demo,
    output: Output,
    display: Display,
    format: LogFormat,
    logs: Receiver<LogLine>,
) -> anyhow::Result<()> {
    let mut resources = Resources { workers: None, threads: None, device: arguments.device };
    if Hardware::detect().choose(arguments.device.wish())? == DeviceKind::Cpu {
        resources.workers = Some(2);
    }
    let store = match arguments.store {
        Some(store) => store,
        None => {
            tempfile::Builder::new().prefix("willis-demo-").tempdir()?.keep().display().to_string()
        }
    };
    let store = Folder::open(&store).context("--store")?;
    tracing::info!("to resume or repeat this demo, add --store {store}");
    // The study names its data relative to the store.
    let file = StudyFile::parse(&Origin {
        text: DEMO_STUDY.into(),
        base: store.to_string().into(),
        home: None,
    })?;
    tracing::info!("writing {} synthetic scans to {}", DEMO_DATA.cases, file.data_address());
    DEMO_DATA.write(&Folder::open(file.data_address())?).await?;
    run(
        Study::resolve(&file, &Roots::default()).await?,
        &store,
        machine(&resources, format)?,
        &arguments.watching,
        logs,
        output,
        display,
    )
    .await
}

fn log_pretrained(model: &Model) {
    let Some(Pretrained { file, matched, .. }) = &model.pretrained else { return };
    let (name, Matched { tensors, values, network_values, missing, other_shape }) =
        (&model.name, matched);
    tracing::info!(
        "{name}: {file} sets {tensors} tensors, {values} of the network's {network_values} values"
    );
    if let Some(first) = missing.first() {
        tracing::info!(
            "{name}: it lacks {} tensors, which start at random; the first is {first}",
            missing.len()
        );
    }
    other_shape
        .iter()
        .for_each(|difference| tracing::info!("{name}: {difference}, and starts at random"));
}

fn machine(resources: &Resources, log_format: LogFormat) -> anyhow::Result<Machine> {
    let hardware = Hardware::detect();
    let device = hardware.choose(resources.device.wish())?;
    let on_gpus = device == DeviceKind::Cuda;
    let workers = resources.workers.unwrap_or(if on_gpus { hardware.gpus } else { 1 });
    ensure!(
        !on_gpus || workers <= hardware.gpus,
        "--workers {workers}, but each worker needs a GPU and CUDA finds {}",
        hardware.gpus
    );
    let threads = resources.threads.unwrap_or((available_threads() / workers).max(1));
    let memory_bytes =
        if on_gpus { None } else { Some(Compute::cpu().inspect()?.1 / workers as u64) };
    Ok(Machine { device, workers, threads, memory_bytes, log_format })
}

async fn run(
    study: Study,
    store: &Folder,
    machine: Machine,
    Watching { stay, web, tracking }: &Watching,
    logs: Receiver<LogLine>,
    output: Output,
    display: Display,
) -> anyhow::Result<()> {
    let Machine { device, workers, threads, .. } = machine;
    tracing::info!("device: {device}; workers: {workers}; threads per worker: {threads}");
    let willis =
        std::env::current_exe().context("cannot find the willis program, to start workers")?;
    let observer = display.observer();
    let cluster = LocalCluster {
        workers,
        command: &|launch| machine.command(&willis, launch),
        observer: &observer,
        interrupt: crate::signals::interrupt()?,
    };
    let mut http = web.bind(web.http.unwrap_or((Ipv4Addr::LOCALHOST, 0).into())).await?;
    http.stay = stay.then(|| cluster.interrupt.clone());
    let monitoring = Monitoring { http: Some(http), mlflow: tracking.server()?, logs };
    let (report, findings) = cluster.run(study, store, monitoring).await?;
    drop(observer);
    output.print(&report, || crate::report::describe(&report, &findings))
}

async fn dry_run(mut study: Study, output: Output) -> anyhow::Result<()> {
    let runs = study.preview().await?.runs;
    let json = json!({ "study": study.name, "report": null, "models": study.models, "runs": runs });
    output.print(&json, || {
        let header = [
            "model",
            "fold",
            "seed",
            "training\ncases",
            "scored\ncases",
            "training\nslices",
            "steps",
            "samples\nseen",
        ];
        let rows = runs.iter().map(|run| {
            let Budget { training_slices, steps, samples_seen, .. } = run.budget;
            let counts = [
                run.id.fold as u64,
                run.id.seed,
                run.training_cases as u64,
                run.scored_cases as u64,
            ]
            .map(|n| n.to_string());
            let budget = [
                training_slices.map_or("-".into(), |n| n.to_string()),
                steps.to_string(),
                samples_seen.to_string(),
            ];
            [run.id.model.clone()].into_iter().chain(counts).chain(budget).collect()
        });
        study.models.iter().map(describe_model).collect::<String>() + &table(&header, 1, rows)
    })
}

/// As it would stand in a study file.
fn describe_model(model: &Model) -> String {
    let mut text = format!("[[model]]\nname = {:?}\nseeds = {:?}\n", model.name, model.seeds);
    if let Some(steps) = model.checkpoint_every {
        text += &format!("checkpoint_every = {steps}\n");
    }
    if let Some(pretrained) = &model.pretrained {
        text +=
            &format!("init = {}\ninit_part = {}\n", json!(pretrained.file), json!(pretrained.part));
    }
    for (key, value) in model.settings.by_key() {
        text += &format!("{key} = {value}");
        text += &match model.departures.iter().find(|departure| departure.key == key) {
            Some(departure) if departure.reference.is_null() => {
                "  # departs from the recipe\n".into()
            }
            Some(departure) => format!("  # departs from the recipe's {}\n", departure.reference),
            None if key == "precision" && model.takes_any_precision() => {
                "  # but \"bf16\" on GPUs that have it\n".into()
            }
            None => "\n".to_owned(),
        };
    }
    text + "\n"
}
