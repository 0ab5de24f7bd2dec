//! `phantom` and `inspect`.

use anyhow::{Context, ensure};
use serde_json::json;
use willis_dataset::phantom::Phantoms;
use willis_dataset::{Case, CaseSummary, Dataset, Inspection, Problem};
use willis_store::Folder;

use crate::arguments::{Inspect, Phantom};
use crate::output::{Output, sides, table};

pub async fn phantom(arguments: Phantom, output: Output) -> anyhow::Result<()> {
    let Phantom { folder, cases, layout, seed, shape } = arguments;
    let folder = Folder::open(&folder)?;
    Phantoms { layout, cases, shape: shape.unwrap_or(Phantoms::DEFAULT_SHAPE), seed }
        .write(&folder)
        .await?;
    let json = json!({ "data": folder.to_string(), "layout": layout, "cases": cases });
    output.print(&json, || format!("Wrote {cases} cases in the {layout} layout to {folder}"))
}

pub async fn inspect(arguments: Inspect, output: Output) -> anyhow::Result<()> {
    let dataset = Dataset::open(&arguments.data).await?;
    let channels = match &arguments.channels[..] {
        [] => dataset.default_channels.clone(),
        names => dataset.find_channels(names).context("--channels")?,
    };
    let Inspection { cases, problems } = willis_dataset::inspect(&dataset, &channels).await;
    let notes: Vec<_> = cases
        .iter()
        .filter_map(|(case, summary)| summary.note(&dataset.folder.address(&case.mask)))
        .collect();
    let empty_masks =
        cases.iter().filter(|(_, summary)| summary.label_voxels.values().all(|&n| n == 0)).count();

    let case_json = |(case, summary): &(Case, CaseSummary)| {
        let CaseSummary { shape, spacing, label_voxels, .. } = summary;
        // Through text, so that 0.6 in a header does not become 0.6000000238418579.
        let spacing = spacing.map(|side| side.to_string().parse::<f64>().ok());
        json!({ "id": case.id, "subject": case.subject, "shape": shape, "spacing": spacing, "label_voxels": label_voxels })
    };
    let json = json!({
        "layout": dataset.layout,
        "channels": channels,
        "labels": dataset.labels,
        "cases": cases.iter().map(case_json).collect::<Vec<_>>(),
        "empty_masks": empty_masks,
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
        format!("{}\n{facts}{remarks}", case_table(&dataset, &cases))
    })?;
    let first = problems.0.first().map(Problem::to_string).unwrap_or_default();
    ensure!(problems.0.is_empty(), "problems found: {}; the first is {first}", problems.0.len());
    ensure!(!cases.is_empty(), "{} has no labelled cases", dataset.folder);
    Ok(())
}

fn case_table(dataset: &Dataset, cases: &[(Case, CaseSummary)]) -> String {
    let labels: Vec<_> =
        dataset.labels.iter().map(|label| format!("{} voxels", label.name)).collect();
    let header = ["case", "subject", "shape", "spacing (mm)"]
        .into_iter()
        .chain(labels.iter().map(String::as_str));
    let row = |(case, summary): &(Case, CaseSummary)| {
        let spacing = summary.spacing.map(|side| (side * 100.0).round() / 100.0);
        let cells = [case.id.clone(), case.subject.clone(), sides(&summary.shape), sides(&spacing)];
        cells.into_iter().chain(summary.label_voxels.values().map(u64::to_string)).collect()
    };
    table(&header.collect::<Vec<_>>(), 4, cases.iter().map(row))
}

fn list(kind: &str, remarks: &[Problem]) -> String {
    remarks.iter().map(|remark| format!("\n{kind}: {remark}")).collect()
}
