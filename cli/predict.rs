//! `predict` and `export`.

use anyhow::{Context, ensure};
use serde_json::json;
use willis_dataset::available_threads;
use willis_engine::{Compute, Hardware, Trained};
use willis_store::Folder;
use willis_worker::predict::{Request, Summary};

use crate::arguments::{Export, ModelChoice, Predict};
use crate::output::Output;
use crate::progress::Display;

async fn open(address: &str, choice: &ModelChoice) -> anyhow::Result<Trained> {
    let mut model = Trained::open(address, &choice.folds).await.context("--model")?;
    let bundle = &mut model.bundle;
    if choice.no_post_processing {
        bundle.post_processing.clear();
    }
    let folds: Vec<_> = bundle.members.iter().map(|member| member.fold).collect();
    tracing::info!(
        "{} with folds {folds:?} and channels {:?}",
        bundle.pipeline.network.architecture,
        bundle.pipeline.channels
    );
    bundle.post_processing.iter().for_each(|step| tracing::info!("post-processing: {step}"));
    Ok(model)
}

pub async fn predict(arguments: Predict, output: Output, display: Display) -> anyhow::Result<()> {
    let device = Hardware::detect().choose(arguments.device.wish())?;
    let compute = Compute::open(device, 0, arguments.threads.unwrap_or_else(available_threads))?;
    let request = Request {
        inputs: &arguments.inputs,
        out: Folder::open(&arguments.out).context("--out")?,
        channels: arguments.channels.as_deref(),
        probabilities: arguments.probabilities,
    };
    let model = open(&arguments.model, &arguments.choice).await?;
    tracing::info!("device: {device}");
    let summary =
        willis_worker::predict::predict(model, &compute, request, display.counter("predicting"))
            .await?;

    let Summary { out, table, cases, skipped, passed_over, problems } = &summary;
    output.print(&summary, || {
        let warned = cases.iter().filter(|case| !case.warnings.is_empty()).count();
        let counts = [
            ("Predicted", cases.len() - skipped),
            ("Finished already", *skipped),
            ("Unlike the training data", warned),
            ("Masks and other contrasts passed over", *passed_over),
        ];
        let counts = counts
            .iter()
            .filter(|(_, count)| *count > 0)
            .map(|(name, count)| format!("{name}: {count}\n"));
        format!("{}Masks: {out}\nLesion counts and volumes: {table}", counts.collect::<String>())
    })?;
    ensure!(problems.0.is_empty(), "these inputs have no mask:{problems}");
    Ok(())
}

pub async fn export(arguments: Export, output: Output) -> anyhow::Result<()> {
    let folder = Folder::open(&arguments.out).context("--out")?;
    let bundle = open(&arguments.model.unwrap_or_default(), &arguments.choice)
        .await?
        .export(&folder)
        .await?;
    let folds: Vec<_> = bundle.members.iter().map(|member| member.fold).collect();
    output.print(&json!({ "bundle": folder.to_string(), "folds": folds }), || {
        format!("Wrote a bundle to {folder}")
    })
}
