//! `phantom` and `inspect`.

mod summary;
mod tables;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use willis_dataset::phantom::Phantoms;
use willis_dataset::{
    Case, CaseSummary, Dataset, Inspection, LoadedCase, Problem, Sites, Survey, inspect_with, split,
};
use willis_imaging::{Connectivity, Label};
use willis_report::{OVERLAYS_TITLE, Picture, Stack, Volume, overlays};
use willis_store::{Folder, Roots, read_file};

use self::summary::Summary;
use self::tables::{case_table, component_histograms, empty_share, histogram_table};
use crate::arguments::Phantom;
use crate::output::{Output, printable};

#[derive(clap::Args)]
pub struct Inspect {
    /// The dataset: a folder, or a .csv or .tsv file that lists its cases
    pub data: String,
    /// The channels to check, separated by commas [default: those that a study uses by default]
    #[arg(long, value_delimiter = ',')]
    pub channels: Vec<String>,
    /// Write a page that shows each case's mask on its scan
    #[arg(long, value_name = "FILE.html")]
    pub overlays: Option<PathBuf>,
}

/// A usable case.
type Checked = (Case, (Survey, Details));

/// What `inspect` tells of a case beyond its survey.
struct Details {
    /// For each label, the millilitres of each of its separate pieces.
    lesions: Vec<Vec<f64>>,
    resampled: Vec<String>,
    picture: Option<Picture>,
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
    let sheet = arguments.overlays.as_deref();
    sheet.map(check_replaceable).transpose()?;
    let (labels, connectivity) = (dataset.labelling.labels.clone(), dataset.layout.connectivity());
    let is_drawn = sheet.is_some();
    let examine = move |case: &Case, loaded: &LoadedCase| Details {
        lesions: labels.iter().map(|label| lesions(loaded, label, connectivity)).collect(),
        resampled: loaded.images.resampled.clone(),
        picture: is_drawn.then(|| picture(case, loaded, &labels)),
    };
    let Inspection { cases, problems } = inspect_with(&dataset, &channels, examine).await;

    let mut notes: Vec<_> = cases.iter().flat_map(|case| notes(&dataset, case)).collect();
    // A study can do without these two, so their faults make no case unusable.
    let mut note =
        |error: anyhow::Error| notes.push(Problem::new(&arguments.data, format!("{error:#}")));
    let sites = dataset.sites(None).await.map_err(&mut note).unwrap_or_default();
    check_split(&dataset).await.unwrap_or_else(note);
    let is_empty = |(_, (survey, _)): &&Checked| survey.summary.labelled_ml() == 0.0;
    let empty_masks = cases.iter().filter(is_empty).count();
    let (summary, histograms) = (Summary::of(&dataset, &cases), component_histograms(&cases));
    let empty_shares: BTreeMap<_, _> =
        histograms.iter().map(|(plane, counts)| (plane, empty_share(counts))).collect();
    let unlabelled: Vec<_> = (dataset.unlabelled.iter())
        .map(|case| (&case.id, dataset.folder.address(&case.files[0])))
        .collect();
    let unused: Vec<_> =
        dataset.unused_volumes.iter().map(|own| dataset.folder.address(own)).collect();
    let json = json!({
        "layout": dataset.layout,
        "channels": channels,
        "available_channels": dataset.channels,
        "labels": dataset.labelling.labels,
        "cases": Vec::from_iter(cases.iter().map(|case| case_json(&dataset, &channels, &sites, case))),
        "summary": summary,
        "empty_masks": empty_masks,
        "slice_components": histograms,
        "empty_slice_share": empty_shares,
        "unlabelled": unlabelled.len(),
        "unlabelled_cases": Vec::from_iter(unlabelled.iter().map(|(id, file)| json!({ "id": id, "file": file }))),
        "unused_volumes": unused,
        "sidecar_files": dataset.sidecar_files,
        "hidden_files": dataset.hidden_files,
        "notes": notes,
        "problems": problems,
    });
    output.print(&json, || {
        let tables = [case_table(&dataset, &cases), histogram_table(&histograms), summary.table()];
        let tables = if cases.is_empty() { String::new() } else { tables.join("\n\n") + "\n" };
        let left_out =
            list("Unlabelled", unlabelled.iter().map(|(id, file)| format!("{id}: {file}")))
                + &list("Unused", &unused);
        let facts = [
            ("Layout", dataset.layout.to_string()),
            ("Channels", dataset.channels.join(", ")),
            ("Channels checked", channels.join(", ")),
            ("Usable cases", cases.len().to_string()),
            (
                "Subjects",
                BTreeSet::from_iter(cases.iter().map(|own| &own.0.subject)).len().to_string(),
            ),
            ("Sites", BTreeSet::from_iter(sites.values()).len().to_string()),
            ("Cases with an empty mask", empty_masks.to_string()),
            ("Unlabelled cases left out", unlabelled.len().to_string()),
            ("Volumes of no case left out", unused.len().to_string()),
            ("Sidecar files left out", dataset.sidecar_files.to_string()),
            ("Hidden files left out", dataset.hidden_files.to_string()),
        ];
        let facts = facts.map(|(name, value)| format!("\n{name}: {value}")).concat();
        printable(
            &[tables, left_out, facts, list("Note", &notes), list("Problem", &problems.0)].concat(),
        )
    })?;
    if let Some(path) = sheet {
        let pictures = cases.iter().filter_map(|(_, (_, details))| details.picture.as_ref());
        std::fs::write(path, overlays(&format!("{} of {}", channels[0], arguments.data), pictures))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let first = problems.0.first().map(Problem::to_string).unwrap_or_default();
    ensure!(problems.0.is_empty(), "problems found: {}; the first is {first}", problems.0.len());
    ensure!(!cases.is_empty(), "{} has no labelled cases", arguments.data);
    Ok(())
}

/// The split that comes with a dataset, as `train` would check it.
async fn check_split(dataset: &Dataset) -> anyhow::Result<()> {
    let Some(address) = &dataset.split_file else { return Ok(()) };
    let folds = split::from_json(&read_file(address).await?, &dataset.cases, &BTreeSet::new());
    folds.map(drop).with_context(|| address.clone())
}

/// A sheet of overlays replaces an earlier one, and no other file.
fn check_replaceable(path: &Path) -> anyhow::Result<()> {
    ensure!(
        !path.exists()
            || std::fs::read_to_string(path).is_ok_and(|own| own.contains(OVERLAYS_TITLE)),
        "--overlays: {} exists and is not a sheet of overlays; choose another name",
        path.display()
    );
    Ok(())
}

fn lesions(case: &LoadedCase, label: &Label, connectivity: Connectivity) -> Vec<f64> {
    let pieces = case.mask.select(label.covers()).components(connectivity);
    pieces.iter().map(|piece| piece.count() as f64 * case.mask.grid().voxel_ml()).collect()
}

fn picture(case: &Case, LoadedCase { images, mask, .. }: &LoadedCase, labels: &[Label]) -> Picture {
    let values: Vec<_> = labels.iter().flat_map(Label::covers).copied().collect();
    let mut truth = mask.voxels();
    truth.iter_mut().filter(|own| !values.contains(own)).for_each(|ignored| *ignored = 0);
    let (grid, image) = (images.geometry.grid(), &images.channels[0]);
    Picture::new(
        case.id.clone(),
        &Stack::new(&Volume { grid, image, truth: &truth, predictions: &[] }),
    )
}

fn notes(dataset: &Dataset, (case, (survey, details)): &Checked) -> Vec<Problem> {
    let resampled = |file| Problem::new(file, "it is resampled to the grid of the first channel");
    let binary = survey.summary.note(&dataset.folder.address(&case.mask));
    details.resampled.iter().map(resampled).chain(binary).collect()
}

fn case_json(
    dataset: &Dataset,
    channels: &[String],
    sites: &Sites,
    (case, (survey, _)): &Checked,
) -> Value {
    let CaseSummary { shape, spacing, label_voxels, .. } = &survey.summary;
    // Through text, so that 0.6 in a header does not become 0.6000000238418579.
    let spacing = spacing.map(|side| side.to_string().parse::<f64>().ok());
    let images = channels.iter().map(|own| dataset.folder.address(&case.images[own].file));
    json!({
        "id": case.id,
        "subject": case.subject,
        "site": sites.get(&case.subject),
        "shape": shape,
        "spacing": spacing,
        "label_voxels": label_voxels,
        "images": Vec::from_iter(images),
        "mask": dataset.folder.address(&case.mask),
    })
}

fn list(kind: &str, remarks: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    remarks.into_iter().map(|remark| format!("\n{kind}: {remark}")).collect()
}
