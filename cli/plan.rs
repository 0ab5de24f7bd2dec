//! `plan`.

use anyhow::{Context, anyhow, ensure};
use willis_dataset::{Dataset, Description, Fingerprint, Reader, inspect, parse_json};
use willis_imaging::Labelling;
use willis_store::{Roots, read_file};
use willis_study::plan::{Planner, Reason};

use crate::arguments::Plan;
use crate::output::{Output, table};

/// All that a plan is made from.
struct Facts {
    name: String,
    fingerprint: Fingerprint,
    channels: Vec<String>,
    labelling: Labelling,
    cases: usize,
    reader: Reader,
}

pub async fn plan(arguments: Plan, output: Output) -> anyhow::Result<()> {
    let facts = match (&arguments.data, &arguments.fingerprint, &arguments.dataset_json) {
        (Some(data), ..) => survey(data, &arguments.channels).await?,
        (None, Some(fingerprint), Some(description)) => read(fingerprint, description).await?,
        _ => unreachable!("the arguments require one or the other"),
    };
    let Facts { name, fingerprint, channels, labelling, cases, reader } = &facts;
    let Plan { encoder, gpu_memory_gb, .. } = arguments;
    let planner = Planner { fingerprint, labelling, cases: *cases, encoder, gpu_memory_gb };
    output.print(&planner.plans_json(name, channels, reader), || {
        let axes = match reader.reorients() {
            Ok(true) => ["axial", "coronal", "sagittal"],
            _ => ["third", "second", "first"],
        };
        let row =
            |Reason { scope, subject, value, because }| vec![scope.into(), subject, value, because];
        table(
            &["for", "choice", "value", "reason"],
            4,
            planner.reasons(channels, axes).into_iter().map(row),
        )
    })
}

/// nnU-Net names a dataset after its folder.
fn last_part(address: &str) -> String {
    address.rsplit('/').next().unwrap_or(address).into()
}

async fn survey(address: &str, channels: &[String]) -> anyhow::Result<Facts> {
    let dataset = Dataset::open(address, &Roots::default()).await?;
    let channels = crate::data::chosen_channels(&dataset, channels)?;
    let inspection = inspect(&dataset, &channels).await;
    inspection
        .problems
        .into_result()
        .map_err(|problems| anyhow!("fix these files first:{problems}"))?;
    let surveys: Vec<_> = inspection.cases.iter().map(|(_, survey)| survey).collect();
    ensure!(!surveys.is_empty(), "{} has no labelled cases", dataset.folder);
    Ok(Facts {
        name: last_part(&dataset.folder.to_string()),
        fingerprint: Fingerprint::of(&surveys, channels.len()),
        channels,
        labelling: dataset.labelling,
        cases: surveys.len(),
        reader: Reader::reorienting(),
    })
}

async fn read(fingerprint_file: &str, description_file: &str) -> anyhow::Result<Facts> {
    let checked = |json: &[u8]| {
        let fingerprint: Fingerprint = parse_json(json).context("not an nnU-Net fingerprint")?;
        fingerprint.check().map(|()| fingerprint)
    };
    let fingerprint = checked(&read_file(fingerprint_file).await?)
        .with_context(|| fingerprint_file.to_owned())?;
    let description = Description::parse(&read_file(description_file).await?)
        .with_context(|| description_file.to_owned())?;
    let Description { channels, labelling, cases, reader, .. } = description;
    let measured = fingerprint.foreground_intensity_properties_per_channel.len();
    ensure!(
        measured == channels.len(),
        "{fingerprint_file} has {measured} channels, but {description_file} has {channels:?}"
    );
    let folder = willis_store::folder_and_name(description_file)?.0;
    Ok(Facts {
        name: last_part(&folder.to_string()),
        fingerprint,
        channels,
        labelling,
        cases,
        reader,
    })
}
