//! Choosing the cases that a report shows, and reading them.

use std::collections::BTreeMap;

use anyhow::Context;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use willis_dataset::{Dataset, Mask, available_threads, compute};
use willis_report::{Picture, Stack, Volume};
use willis_store::Digest;
use willis_study::Study;

use crate::cohort::{Cohort, Entrant};
use crate::evaluation::read_truth;

/// Each holds a mask of every model, so few are made at once.
const MOST_AT_ONCE: usize = 4;

/// Over the labels, under the first seed.
fn dice(entrant: &Entrant, case: usize) -> f64 {
    entrant.row.trials[0].cases[case].mean_dice()
}

/// The best, the median and the worst case of each entrant that has masks.
pub(crate) async fn pictures(
    cohort: &Cohort<'_>,
    entrants: &[Entrant],
) -> anyhow::Result<Vec<Picture>> {
    let shown: Vec<_> = entrants.iter().filter(|own| !own.masks.is_empty()).collect();
    // By case: its first rank, and why it is shown.
    let mut chosen: BTreeMap<usize, (usize, Vec<String>)> = BTreeMap::new();
    for entrant in &shown {
        // A case that is empty in both masks scores 1, and shows nothing.
        let is_marked = |&case: &usize| {
            entrant.row.trials[0].cases[case]
                .labels
                .values()
                .any(|own| own.volume_truth_ml + own.volume_prediction_ml > 0.0)
        };
        let mut cases: Vec<_> = (0..cohort.cases.len()).filter(is_marked).collect();
        cases.sort_by(|&a, &b| dice(entrant, b).total_cmp(&dice(entrant, a)));
        let picks = [
            ("best", cases.first()),
            ("median", cases.get(cases.len() / 2)),
            ("worst", cases.last()),
        ];
        for (rank, (word, case)) in picks
            .into_iter()
            .enumerate()
            .filter_map(|(rank, (word, case))| Some((rank, (word, *case?))))
        {
            chosen
                .entry(case)
                .or_insert((rank, Vec::new()))
                .1
                .push(format!("{word} of {}", entrant.row.name));
        }
    }
    let mut chosen: Vec<_> = chosen.into_iter().collect();
    chosen.sort_by_key(|(_, (rank, _))| *rank);
    let pictures = futures::stream::iter(chosen)
        .map(|(case, (_, reasons))| picture(cohort, &shown, case, reasons));
    pictures.buffered(available_threads().min(MOST_AT_ONCE)).try_collect().await
}

async fn picture(
    cohort: &Cohort<'_>,
    entrants: &[&Entrant],
    case: usize,
    reasons: Vec<String>,
) -> anyhow::Result<Picture> {
    let (Cohort { study, dataset, surveys, .. }, id) = (cohort, &cohort.cases[case].id);
    let mut masks = Vec::new();
    for entrant in entrants {
        let (caption, address) = (
            format!("{}: {:.3}", entrant.row.name, dice(entrant, case)),
            entrant.masks[case].clone(),
        );
        masks.push(MaskFile { caption, bytes: cohort.read_mask(&address).await?, address });
    }
    let (channel, stack) = read_stack(study, dataset, id, &surveys[id].mask_digest, masks).await?;
    let caption = format!("{id} ({channel}): {}", reasons.join(", "));
    Ok(compute(move || Picture::new(caption, &stack)).await)
}

/// A prediction that is to be drawn.
pub(crate) struct MaskFile {
    pub caption: String,
    pub address: String,
    pub bytes: Bytes,
}

/// The name of a case's first channel, and that with its truth and these masks.
pub(crate) async fn read_stack(
    study: &Study,
    dataset: &Dataset,
    id: &str,
    surveyed: &Digest,
    masks: Vec<MaskFile>,
) -> anyhow::Result<(String, Stack)> {
    let mut channels =
        dataset.find_channels(&study.channel_lists().pop_first().expect("a study has channels"))?;
    let files =
        dataset.files(dataset.case(id).context("it is not in the dataset")?, &channels[..1])?;
    let (images, truth) =
        (files.images(&dataset.folder).await?, read_truth(dataset, id, surveyed).await?);
    let scored: Vec<_> =
        study.scored_labels.iter().flat_map(|label| label.covers()).copied().collect();
    let labelling = dataset.labelling.clone();
    compute(move || {
        let grid = images.geometry.grid();
        let truth = truth.aligned_to(grid)?.voxels();
        let counted = |mask: &[u16]| {
            let counts =
                |own: &u16, truth: &u16| scored.contains(own) && Some(*truth) != labelling.ignore;
            Vec::from_iter(
                mask.iter()
                    .zip(&truth)
                    .map(|(own, truth)| if counts(own, truth) { *own } else { 0 }),
            )
        };
        let mut predictions = Vec::new();
        for MaskFile { caption, address, bytes } in masks {
            let mask = Mask::decode_declared(&address, &bytes, &labelling.values())?.sparse();
            predictions.push((caption, counted(&mask.aligned_to(grid)?.voxels())));
        }
        let (image, truth) = (&images.channels[0], &counted(&truth));
        Ok((
            channels.remove(0),
            Stack::new(&Volume { grid, image, truth, predictions: &predictions }),
        ))
    })
    .await
}
