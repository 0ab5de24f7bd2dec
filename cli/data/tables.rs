//! `inspect`'s tables of cases and of slices.

use std::collections::BTreeMap;

use willis_dataset::slices::Plane;
use willis_dataset::{CaseSummary, Dataset, Survey};
use willis_imaging::Label;

use super::Checked;
use crate::output::{sides, table};

pub fn case_table(dataset: &Dataset, cases: &[Checked]) -> String {
    let labels: Vec<_> =
        dataset.labelling.labels.iter().map(|label| format!("{} voxels", label.name)).collect();
    let header = ["case", "subject", "shape", "spacing (mm)"]
        .into_iter()
        .chain(labels.iter().map(String::as_str));
    let row = |(case, (Survey { summary, .. }, _)): &Checked| {
        let spacing = summary.spacing.map(|side| (side * 100.0).round() / 100.0);
        let cells = [case.id.clone(), case.subject.clone(), sides(&summary.shape), sides(&spacing)];
        let voxels = |label: &Label| {
            label.covers().iter().map(|value| summary.label_voxels[value]).sum::<u64>()
        };
        cells
            .into_iter()
            .chain(dataset.labelling.labels.iter().map(|label| voxels(label).to_string()))
            .collect()
    };
    table(&header.collect::<Vec<_>>(), 4, cases.iter().map(row))
}

/// For each plane, entry `k` is the number of slices whose mask has `k` separate pieces.
pub type Histograms = BTreeMap<Plane, Vec<usize>>;

pub fn component_histograms(cases: &[Checked]) -> Histograms {
    Plane::ALL
        .map(|plane| {
            (plane, CaseSummary::histogram(plane, cases.iter().map(|(_, own)| &own.0.summary)))
        })
        .into()
}

pub fn empty_share(histogram: &[usize]) -> f64 {
    histogram[0] as f64 / histogram.iter().sum::<usize>() as f64
}

pub fn histogram_table(histograms: &Histograms) -> String {
    let row = |name: String, cell: &dyn Fn(&[usize]) -> String| {
        [name].into_iter().chain(histograms.values().map(|counts| cell(counts))).collect()
    };
    let count = |counts: &[usize], components: usize| counts.get(components).copied().unwrap_or(0);
    let most = histograms.values().map(Vec::len).max().unwrap_or(0);
    let occurring = (0..most).filter(|&k| histograms.values().any(|counts| count(counts, k) > 0));
    let rows = occurring.map(|k| row(k.to_string(), &|counts| count(counts, k).to_string()));
    let shares =
        row("share empty".into(), &|counts| format!("{:.1}%", 100.0 * empty_share(counts)));
    table(
        &["components\nin a slice", "axial\nslices", "coronal\nslices", "sagittal\nslices"],
        1,
        rows.chain([shares]),
    )
}
