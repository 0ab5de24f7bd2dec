//! Medical Segmentation Decathlon tasks, whose `dataset.json` lists the cases.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::Value;
use willis_imaging::nifti_stem;
use willis_store::Folder;

use super::{Case, Dataset, Incomplete, Layout, Unlabelled, label_table};
use crate::{Problem, Source};

#[derive(Deserialize)]
struct Description {
    /// By the index along the images' fourth axis.
    modality: BTreeMap<usize, String>,
    labels: BTreeMap<u16, String>,
    training: Vec<Pair>,
    #[serde(default)]
    /// Paths, or objects like those of `training`.
    test: Vec<Value>,
}

#[derive(Deserialize)]
struct Pair {
    image: String,
    label: String,
}

/// `names` is sorted.
pub(super) fn recognise(folder: &Folder, json: &[u8], names: &[&str]) -> anyhow::Result<Dataset> {
    let description: Description = crate::parse_json(json)
        .context("not a Decathlon description with \"modality\", \"labels\" and \"training\"")?;
    let labelling = label_table::plain(description.labels).context("\"labels\"")?;
    let channels: Vec<String> =
        description.modality.values().map(|own| own.trim().into()).collect();
    let distinct: BTreeSet<_> = channels.iter().map(|name| name.to_ascii_lowercase()).collect();
    ensure!(
        !channels.is_empty()
            && distinct.len() == channels.len()
            && description.modality.keys().copied().eq(0..channels.len()),
        "\"modality\" must give distinct names to channels numbered from 0; found {:?}",
        description.modality
    );

    let (mut cases, mut incomplete, mut seen) = (Vec::new(), Vec::new(), BTreeSet::new());
    for pair in &description.training {
        let [image, mask] = [&pair.image, &pair.label].map(|path| relative(path));
        let file_name = image.rsplit('/').next().unwrap_or_default();
        let id = nifti_stem(file_name).with_context(|| format!("{image:?} is not a NIfTI file"))?;
        ensure!(seen.insert(id.to_owned()), "\"training\" lists case {id} twice");
        ensure!(seen.insert(mask.clone()), "\"training\" lists the mask {mask} twice");

        let missing: Vec<_> = ([&image, &mask].into_iter())
            .filter(|name| names.binary_search(&name.as_str()).is_err())
            .map(|name| {
                Problem::new(folder.address(name), "dataset.json lists it, but it is missing")
            })
            .collect();
        if missing.is_empty() {
            let source = |frame| Source { file: image.clone(), frame, frames: channels.len() };
            let images = channels.iter().cloned().zip((0..).map(source)).collect();
            cases.push(Case { id: id.into(), subject: id.into(), images, mask });
        }
        incomplete.extend(missing.into_iter().map(|problem| Incomplete {
            id: id.into(),
            subject: id.into(),
            problem,
        }));
    }
    let unlabelled = |entry: &Value| {
        let file = relative(entry.get("image").unwrap_or(entry).as_str()?);
        let id = nifti_stem(file.rsplit('/').next()?)?.to_owned();
        Some(Unlabelled { subject: id.clone(), id, files: vec![file] })
    };
    Ok(Dataset {
        cases,
        incomplete,
        unlabelled: description.test.iter().filter_map(unlabelled).collect(),
        ..Dataset::new(folder, Layout::Decathlon, channels, labelling)
    })
}

/// Copies in use write `./imagesTr/a.nii.gz`, `/imagesTr/a.nii.gz` or `.\imagesTr\a.nii.gz`.
pub(super) fn relative(path: &str) -> String {
    let parts = path.split(['/', '\\']).filter(|part| !matches!(*part, "" | "."));
    parts.collect::<Vec<_>>().join("/")
}
