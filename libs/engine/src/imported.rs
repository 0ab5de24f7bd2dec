//! An nnU-Net results folder as a bundle.

use std::sync::Arc;

use anyhow::{Context, ensure};
use willis_dataset::{Description, Fingerprint, parse_json};
use willis_models::{Network, NnunetCheckpoint};
use willis_store::{Digest, Folder, Object};
use willis_study::plan::{Results, read_post_processing};
use willis_study::{Bundle, Member};

use crate::Trained;
use crate::trained::choose_folds;

pub const PLANS: &str = "plans.json";
pub const CHECKPOINT: &str = "checkpoint_final.pth";
const DESCRIPTION: &str = "dataset.json";
const FINGERPRINT: &str = "dataset_fingerprint.json";

/// `names` are the folder's files.
pub async fn read(folder: &Folder, names: &[String], wanted: &[usize]) -> anyhow::Result<Trained> {
    let has = |name: &str| names.iter().any(|own| own == name);
    let number = |name: &String| {
        name.strip_prefix("fold_")?.strip_suffix(CHECKPOINT)?.strip_suffix('/')?.parse().ok()
    };
    let mut numbered: Vec<usize> = names.iter().filter_map(number).collect();
    numbered.sort_unstable();
    let folds = choose_folds(&numbered, wanted)?;
    let mut files: Vec<_> =
        folds.iter().map(|&fold| (fold, format!("fold_{fold}/{CHECKPOINT}"))).collect();
    if files.is_empty() {
        files.push((0, format!("fold_all/{CHECKPOINT}")));
        ensure!(
            has(&files[0].1),
            "{folder} has no fold_N/{CHECKPOINT}; its training has not finished"
        );
    }

    let (mut members, mut checkpoints) = (Vec::new(), Vec::new());
    for (fold, name) in files {
        let file = folder.read(&name).await?;
        checkpoints.push(NnunetCheckpoint::read(&file).with_context(|| folder.address(&name))?);
        members.push(Member { fold, weights: Object { name, digest: Digest::of(&file) } });
    }
    let NnunetCheckpoint { configuration, mirror_axes, .. } = &checkpoints[0];
    let is_alike = |own: &NnunetCheckpoint| {
        (&own.configuration, &own.mirror_axes) == (configuration, mirror_axes)
    };
    ensure!(
        checkpoints.iter().all(is_alike),
        "the folds of {folder} differ in configuration or mirroring"
    );

    let description = Description::parse(&folder.read(DESCRIPTION).await?)
        .with_context(|| folder.address(DESCRIPTION))?;
    let fingerprint = match has(FINGERPRINT) {
        // It only serves for warnings, and holds NaN if no case has a label.
        true => parse_json(&folder.read(FINGERPRINT).await?)
            .ok()
            .filter(|own: &Fingerprint| own.check().is_ok()),
        false => None,
    };
    let plans = &folder.read(PLANS).await?;
    let results = Results { plans, description, fingerprint, configuration, mirror_axes };
    let pipeline = results.pipeline().with_context(|| folder.address(PLANS))?;

    let numbers: Vec<_> = folds.iter().map(usize::to_string).collect();
    let chosen = format!("crossval_results_folds_{}/postprocessing.json", numbers.join("_"));
    let post_processing = match has(&chosen) {
        true => read_post_processing(&folder.read(&chosen).await?)
            .with_context(|| folder.address(&chosen))?,
        false => Vec::new(),
    };
    let network = Arc::new(Network::new(pipeline.network.clone()));
    let values_of = |(checkpoint, member): (NnunetCheckpoint, &Member)| {
        checkpoint.values(&network).with_context(|| folder.address(&member.weights.name))
    };
    let values =
        checkpoints.into_iter().zip(&members).map(values_of).collect::<anyhow::Result<_>>()?;
    Ok(Trained {
        bundle: Bundle { pipeline, members, post_processing, training: None },
        network,
        values,
    })
}
