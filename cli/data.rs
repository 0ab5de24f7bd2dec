//! `phantom` and `inspect`.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde_json::json;
use willis_dataset::phantom::Phantoms;
use willis_dataset::slices::Plane;
use willis_dataset::{Case, CaseSummary, Dataset, Inspection, Problem};
use willis_imaging::Label;
use willis_store::{Folder, Roots};

use crate::arguments::Phantom;
use crate::output::{Output, sides, table};

#[derive(clap::Args)]
pub struct Inspect {
    /// The dataset
    pub data: String,
    /// The channels to check, separated by commas [default: those that a study uses by default]
    #[arg(long, value_delimiter = ',')]
    pub channels: Vec<String>,
}

pub async fn phantom(arguments: Phantom, output: Output) -> anyhow::Result<()> {
    let Phantom { folder, cases, layout, lesions, seed, shape } = arguments;
    let folder = Folder::open(&folder)?;
    let shape = shape
        .map_or(Ok(Phantoms::DEFAULT_SHAPE), TryInto::try_into)
        .ok()
        .context("--shape needs three sides")?;
    Phantoms { layout, cases, shape, lesions, seed }.write(&folder).await?;
    let json = json!({ "data": folder.to_string(), "layout": layout, "cases": cases });
    output.print(&json, || format!("Wrote {cases} cases in the {layout} layout to {folder}"))
}

/// Those of `--channels`, or else the dataset's default.
pub fn chosen_channels(dataset: &Dataset, names: &[String]) -> anyhow::Result<Vec<String>> {
    match names {
        [] => Ok(dataset.default_channels.clone()),
        names => dataset.find_channels(names).context("--channels"),
    }
}

pub async fn inspect(arguments: Inspect, output: Output) -> anyhow::Result<()> {
    let dataset = Dataset::open(&arguments.data, &Roots::default()).await?;
    let channels = chosen_channels(&dataset, &arguments.channels)?;
    let Inspection { cases, problems } = willis_dataset::inspect(&dataset, &channels).await;
    let cases: Vec<_> = cases.into_iter().map(|(case, survey)| (case, survey.summary)).collect();
    let notes: Vec<_> = cases
        .iter()
        .filter_map(|(case, summary)| summary.note(&dataset.folder.address(&case.mask)))
        .collect();
    let empty_masks =
        cases.iter().filter(|(_, summary)| summary.label_voxels.values().all(|&n| n == 0)).count();

    let histograms = component_histograms(&cases);
    let empty_shares: BTreeMap<_, _> =
        histograms.iter().map(|(plane, counts)| (plane, empty_share(counts))).collect();

    let case_json = |(case, summary): &(Case, CaseSummary)| {
        let CaseSummary { shape, spacing, label_voxels, .. } = summary;
        // Through text, so that 0.6 in a header does not become 0.6000000238418579.
        let spacing = spacing.map(|side| side.to_string().parse::<f64>().ok());
        json!({ "id": case.id, "subject": case.subject, "shape": shape, "spacing": spacing, "label_voxels": label_voxels })
    };
    let json = json!({
        "layout": dataset.layout,
        "channels": channels,
        "labels": dataset.labelling.labels,
        "cases": cases.iter().map(case_json).collect::<Vec<_>>(),
        "empty_masks": empty_masks,
        "slice_components": histograms,
        "empty_slice_share": empty_shares,
        "unlabelled": dataset.unlabelled,
        "hidden_files": dataset.hidden_files,
        "notes": notes,
        "problems": problems,
    });
    output.print(&json, || {
        let facts = [
            ("Layout", dataset.layout.to_string()),
            ("Channels checked", channels.join(", ")),
            ("Usable cases", cases.len().to_string()),
            ("Of those with an empty mask", empty_masks.to_string()),
            ("Unlabelled scans left out", dataset.unlabelled.to_string()),
            ("Hidden files left out", dataset.hidden_files.to_string()),
        ];
        let facts: String = facts.map(|(name, value)| format!("\n{name}: {value}")).concat();
        let remarks = list("Note", &notes) + &list("Problem", &problems.0);
        format!(
            "{}\n\n{}\n{facts}{remarks}",
            case_table(&dataset, &cases),
            histogram_table(&histograms)
        )
    })?;
    let first = problems.0.first().map(Problem::to_string).unwrap_or_default();
    ensure!(problems.0.is_empty(), "problems found: {}; the first is {first}", problems.0.len());
    ensure!(!cases.is_empty(), "{} has no labelled cases", dataset.folder);
    Ok(())
}

fn case_table(dataset: &Dataset, cases: &[(Case, CaseSummary)]) -> String {
    let labels: Vec<_> =
        dataset.labelling.labels.iter().map(|label| format!("{} voxels", label.name)).collect();
    let header = ["case", "subject", "shape", "spacing (mm)"]
        .into_iter()
        .chain(labels.iter().map(String::as_str));
    let row = |(case, summary): &(Case, CaseSummary)| {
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
type Histograms = BTreeMap<Plane, Vec<usize>>;

fn component_histograms(cases: &[(Case, CaseSummary)]) -> Histograms {
    Plane::ALL.map(|plane| (plane, plane.histogram(cases.iter().map(|case| &case.1)))).into()
}

fn empty_share(histogram: &[usize]) -> f64 {
    histogram[0] as f64 / histogram.iter().sum::<usize>() as f64
}

fn histogram_table(histograms: &Histograms) -> String {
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

fn list(kind: &str, remarks: &[Problem]) -> String {
    remarks.iter().map(|remark| format!("\n{kind}: {remark}")).collect()
}
