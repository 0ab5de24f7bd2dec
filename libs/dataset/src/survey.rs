//! What one reading of a case finds out, before anything is planned.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use willis_imaging::{IGNORED, Orientation};
use willis_store::{Digest, Folder};

use crate::case::{FetchedCase, LoadedCase};
use crate::fingerprint::Distribution;
use crate::slices::{Plane, components_per_slice};
use crate::{CaseFiles, Look, Outcome, Problem, compute};

/// Part of every stored survey's name. Raise it when the same files would be surveyed differently.
const METHOD: &str = "survey-1";

/// A case's size and labels.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CaseSummary {
    /// In the file's axis order.
    pub shape: [usize; 3],
    /// Millimetres, in the file's axis order.
    pub spacing: [f32; 3],
    /// For every value of the dataset's labels.
    pub label_voxels: BTreeMap<u16, u64>,
    /// See [`willis_imaging::Labels::read_as_one`].
    pub read_as_one: Option<f32>,
    /// For each plane and slice, the number of separate labelled pieces, 8-connected.
    pub components: BTreeMap<Plane, Vec<usize>>,
}

impl CaseSummary {
    /// Of all its labels.
    pub fn labelled_ml(&self) -> f64 {
        self.label_voxels.values().sum::<u64>() as f64
            * f64::from(self.spacing.iter().product::<f32>())
            / 1000.0
    }

    /// What a user should know of how the mask at this address was read.
    pub fn note(&self, mask_address: &str) -> Option<Problem> {
        self.read_as_one.map(|value| Problem::read_as_one(mask_address, value))
    }

    /// Entry `k` is the number of these cases' slices whose mask has `k` separate pieces.
    pub fn histogram<'a>(plane: Plane, cases: impl IntoIterator<Item = &'a Self>) -> Vec<usize> {
        let mut counts = vec![0];
        for &components in cases.into_iter().flat_map(|case| &case.components[&plane]) {
            counts.resize(counts.len().max(components + 1), 0);
            counts[components] += 1;
        }
        counts
    }
}

/// All that is known of a usable case without its voxels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    /// Of all its files, wherever they lie and whatever their names.
    pub content: Digest,
    /// Of the mask's file, so that scoring can tell if it has changed.
    pub mask_digest: Digest,
    /// Of the channels' voxels in canonical order, so that a copy shows however it is stored.
    pub scan_digest: Digest,
    /// Its size and labels.
    pub summary: CaseSummary,
    /// In canonical orientation.
    pub look: Look,
    /// Of each channel where the mask has a label; empty if it has none.
    pub(crate) foreground: Vec<Distribution>,
}

impl Survey {
    /// The name in the store of the survey of this content, without its extension.
    pub fn stem(content: &Digest) -> String {
        format!("surveys/{}", Digest::of_value(&(METHOD, content)))
    }

    /// Surveys a case, unless the store has a survey of the same content. An error is the store's.
    pub async fn through(
        store: &Folder,
        data: &Folder,
        files: CaseFiles,
    ) -> willis_store::Result<Outcome<Self>> {
        let fetched = match FetchedCase::fetch(data, files).await {
            Ok(fetched) => fetched,
            Err(problems) => return Ok(Outcome::Unusable(problems)),
        };
        let (content, fetched) = compute(move || (fetched.content_digest(), fetched)).await;
        let name = Self::stem(&content) + ".json";
        if let Some(survey) = store.manifest(&name).await? {
            return Ok(Outcome::Earlier(survey));
        }
        match compute(move || fetched.load().map(|case| Self::of(&fetched, case))).await {
            // Whoever wins a race commits the same manifest.
            Ok(survey) => store.commit(&name, &survey).await.map(|_| Outcome::Now(survey)),
            Err(problems) => Ok(Outcome::Unusable(problems)),
        }
    }

    pub(crate) fn of(fetched: &FetchedCase, case: LoadedCase) -> Self {
        let LoadedCase { images, mut classes, read_as_one, .. } = case;
        classes.iter_mut().for_each(|class| *class = if *class == IGNORED { 0 } else { *class });
        let (grid, mut counts) = (images.geometry.grid(), [0; 256]);
        for run in classes.chunk_by(|a, b| a == b) {
            counts[usize::from(run[0])] += run.len() as u64;
        }
        let orientation = Orientation::of(grid);
        let summary = CaseSummary {
            shape: grid.shape(),
            spacing: grid.spacing().map(|side| side as f32),
            label_voxels: fetched
                .files
                .labelling
                .values()
                .into_iter()
                .zip(counts[1..].to_vec())
                .collect(),
            read_as_one,
            components: components_per_slice(
                orientation.canonical_shape(),
                &orientation.to_canonical(&classes),
            ),
        };
        let labelled = |channel: &Vec<f32>| {
            let voxels = channel.iter().zip(&classes).filter(|voxel| *voxel.1 != 0);
            Distribution::of(voxels.map(|voxel| *voxel.0).collect())
        };
        let digest = |channel: &Vec<f32>| {
            Digest::of(bytemuck::cast_slice(&orientation.to_canonical(channel)))
        };
        Self {
            content: fetched.content_digest(),
            mask_digest: fetched.mask_digest(),
            scan_digest: Digest::of_value(&images.channels.iter().map(digest).collect::<Vec<_>>()),
            summary,
            look: images.look(orientation),
            foreground: images.channels.iter().filter_map(labelled).collect(),
        }
    }
}
