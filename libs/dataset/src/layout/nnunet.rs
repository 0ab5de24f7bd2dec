//! nnU-Net's `dataset.json`, and its raw folders: `imagesTr/CASE_0000.nii.gz`, `labelsTr/CASE.nii.gz`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use willis_imaging::{Label, Labelling, MAX_LABELS, nifti_stem};
use willis_store::Folder;

use super::decathlon::relative;
use super::{Case, Dataset, Incomplete, Layout, TEST_PART, TRAINING_PART, Unlabelled, check_id};
use crate::{Problem, Source, parse_json};

const SPLIT: &str = "splits_final.json";

#[derive(Deserialize)]
struct Written {
    #[serde(alias = "modality")]
    channel_names: BTreeMap<usize, String>,
    /// In the order of the file, which is that of the regions.
    labels: Map<String, Value>,
    #[serde(rename = "numTraining")]
    cases: usize,
    file_ending: String,
    regions_class_order: Option<Vec<u16>>,
    overwrite_image_reader_writer: Option<String>,
    dataset: Option<BTreeMap<String, Files>>,
}

#[derive(Clone, Debug, Deserialize)]
struct Files {
    images: Vec<String>,
    label: String,
}

/// The name of the class that nnU-Net reads a dataset's files with.
#[derive(Clone, Debug, Deserialize)]
pub struct Reader(pub String);

impl Reader {
    /// The one that turns scans as Willis does.
    pub fn reorienting() -> Self {
        Self("NibabelIOWithReorient".into())
    }

    /// Whether it turns scans to (right, front, up), or takes them as they are stored.
    pub fn reorients(&self) -> anyhow::Result<bool> {
        match &*self.0 {
            "SimpleITKIO" | "NibabelIO" => Ok(false),
            "SimpleITKIOWithReorient" | "NibabelIOWithReorient" => Ok(true),
            other => bail!("image_reader_writer is {other}, but only NIfTI files can be read"),
        }
    }
}

/// What an nnU-Net `dataset.json` says.
#[derive(Clone, Debug)]
pub struct Description {
    /// By number. They need not be distinct.
    pub channels: Vec<String>,
    /// Its labels or regions.
    pub labelling: Labelling,
    /// `numTraining`.
    pub cases: usize,
    /// As named, or as nnU-Net chooses by the files' ending.
    pub reader: Reader,
    file_ending: String,
    listed: Option<BTreeMap<String, Files>>,
}

/// Whether this is nnU-Net's file, and not the Decathlon's of the same name.
pub(super) fn describes(json: &[u8]) -> bool {
    parse_json::<Value>(json)
        .is_ok_and(|json| json.get("channel_names").or(json.get("file_ending")).is_some())
}

impl Description {
    /// Reads and checks the file.
    pub fn parse(json: &[u8]) -> anyhow::Result<Self> {
        let written: Written = parse_json(json).context("not an nnU-Net dataset.json")?;
        // A channel's name chooses its normalisation, which a stray space must not change.
        let channels: Vec<String> =
            written.channel_names.values().map(|own| own.trim().into()).collect();
        ensure!(
            !channels.is_empty() && written.channel_names.keys().copied().eq(0..channels.len()),
            "\"channel_names\" must be numbered from 0; found {:?}",
            written.channel_names
        );
        let by_ending = match &*written.file_ending {
            ".png" | ".bmp" => "NaturalImage2DIO",
            ".tif" | ".tiff" => "Tiff3DIO",
            _ => "SimpleITKIO",
        };
        Ok(Self {
            channels,
            labelling: labelling(&written.labels, written.regions_class_order)
                .context("\"labels\"")?,
            cases: written.cases,
            reader: Reader(written.overwrite_image_reader_writer.unwrap_or(by_ending.into())),
            file_ending: written.file_ending,
            listed: written.dataset,
        })
    }

    /// The channels' names, with its number after any that is used twice.
    pub fn distinct_channels(&self) -> Vec<String> {
        let name = |(number, own): (usize, &String)| match self
            .channels
            .iter()
            .filter(|name| name.eq_ignore_ascii_case(own))
            .count()
        {
            1 => own.clone(),
            _ => format!("{own}#{number}"),
        };
        self.channels.iter().enumerate().map(name).collect()
    }
}

fn labelling(entries: &Map<String, Value>, order: Option<Vec<u16>>) -> anyhow::Result<Labelling> {
    let (mut labels, mut ignore) = (Vec::new(), None);
    for (name, value) in entries {
        // nnU-Net also takes numbers in quotes, which its converters write.
        let number = |value: &Value| value.to_string().trim_matches('"').parse::<u16>().ok();
        let values = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let values: Vec<_> =
            (values.iter().map(number).collect::<Option<_>>()).with_context(|| {
                format!("{name:?} is {value}, but it must be a whole number or a list of them")
            })?;
        match (&**name, &values[..]) {
            (_, [0]) => {}
            ("ignore", &[value]) => ignore = Some(value),
            ("ignore" | "background", _) | (_, []) => bail!("{name:?} cannot be {value}"),
            _ if values.contains(&0) => bail!("the region {name:?} includes the background"),
            _ => labels.push(Label { value: values[0], name: name.clone(), region: values }),
        }
    }
    if labels.iter().any(|label| label.region.len() > 1) {
        let order = order.context("it has regions, but there is no \"regions_class_order\"")?;
        ensure!(
            order.len() == labels.len(),
            "it has {} regions, but \"regions_class_order\" is {order:?}",
            labels.len()
        );
        labels.iter_mut().zip(order).for_each(|(label, value)| label.value = value);
    } else {
        labels.iter_mut().for_each(|label| label.region.clear());
        labels.sort_by_key(|label| label.value);
    }
    let labelling = Labelling { labels, ignore };
    let (values, written) = (labelling.values(), labelling.labels.iter().map(|label| label.value));
    ensure!(
        (1..=MAX_LABELS).contains(&values.len()),
        "it names {} values besides the background; 1 to {MAX_LABELS} are possible",
        values.len()
    );
    ensure!(
        written.filter(|value| values.contains(value)).collect::<BTreeSet<_>>().len()
            == labelling.labels.len(),
        "each label, or entry of \"regions_class_order\", needs a value of its own among {values:?}"
    );
    ensure!(
        ignore.is_none_or(|ignore| values.iter().all(|&value| value < ignore)),
        "\"ignore\" must be the highest value"
    );
    Ok(labelling)
}

/// `names` is sorted. `part` is the end of the folders' names.
pub(super) fn recognise(
    folder: &Folder,
    json: &[u8],
    names: &[&str],
    part: &str,
) -> anyhow::Result<Dataset> {
    let description = Description::parse(json)?;
    let (ending, channels) = (&description.file_ending, description.distinct_channels());
    ensure!(
        nifti_stem(ending).is_some(),
        "its file_ending is {ending:?}, but only NIfTI files can be read"
    );
    let within = |kind: &str, part: &str| -> Vec<&str> {
        let prefix = format!("{kind}{part}/");
        let stems =
            names.iter().filter_map(|name| name.strip_prefix(&prefix)?.strip_suffix(&**ending));
        stems.filter(|stem| !stem.contains('/')).collect()
    };
    let scans = |part| -> BTreeSet<&str> {
        within("images", part)
            .into_iter()
            .map(|stem| split_number(stem).map_or(stem, |(id, _)| id))
            .collect()
    };
    let images_of = |part: &str, id: &str| -> Vec<_> {
        (0..channels.len()).map(|number| format!("images{part}/{id}_{number:04}{ending}")).collect()
    };
    let by_name = |id: &str| {
        (
            id.into(),
            Files { images: images_of(part, id), label: format!("labels{part}/{id}{ending}") },
        )
    };
    let expected: BTreeMap<String, Files> =
        match description.listed.filter(|_| part == TRAINING_PART) {
            Some(listed) => listed,
            None => scans(part).into_iter().chain(within("labels", part)).map(by_name).collect(),
        };

    let (mut cases, mut incomplete) = (Vec::new(), Vec::new());
    for (id, Files { images, label }) in expected {
        ensure!(
            images.len() == channels.len(),
            "case {id} lists {} images for {channels:?}",
            images.len()
        );
        check_id(&id)?;
        let inside =
            |path: &String| relative(path.strip_prefix(&folder.to_string()).unwrap_or(path));
        let (images, mask): (Vec<_>, _) = (images.iter().map(inside).collect(), inside(&label));
        let is_missing = |name: &&String| names.binary_search(&name.as_str()).is_err();
        let missing = images.iter().chain([&mask]).find(is_missing);
        match missing {
            Some(name) => {
                let problem = Problem::new(
                    folder.address(name),
                    format!("case {id} needs it, but it is missing"),
                );
                incomplete.push(Incomplete { subject: id.clone(), id, problem });
            }
            None => {
                let sources = images.into_iter().map(Source::whole);
                cases.push(Case {
                    subject: id.clone(),
                    id,
                    images: channels.iter().cloned().zip(sources).collect(),
                    mask,
                });
            }
        }
    }
    let unlabelled = |id: &str| Unlabelled {
        id: id.into(),
        subject: id.into(),
        files: images_of(TEST_PART, id),
    };
    let test = scans(TEST_PART).into_iter().filter(|_| part == TRAINING_PART);
    Ok(Dataset {
        cases,
        incomplete,
        split_file: names.contains(&SPLIT).then(|| folder.address(SPLIT)),
        unlabelled: test.map(unlabelled).collect(),
        ..Dataset::new(folder, Layout::Nnunet, channels.clone(), description.labelling)
    })
}

/// The case and the channel of a name like `CASE_0000`.
pub(crate) fn split_number(stem: &str) -> Option<(&str, usize)> {
    let (id, number) = stem.rsplit_once('_')?;
    let is_number = number.len() == 4 && number.bytes().all(|byte| byte.is_ascii_digit());
    Some((id, number.parse().ok().filter(|_| is_number)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labelling(labels: &str) -> anyhow::Result<Labelling> {
        let json = format!(
            r#"{{"channel_names": {{"0": "CT"}}, "numTraining": 1, "file_ending": ".nii", "labels": {labels}}}"#
        );
        Ok(Description::parse(json.as_bytes())?.labelling)
    }

    #[test]
    fn labels_regions_and_the_ignore_label_are_read() {
        let plain = labelling(r#"{"background": 0, "b": "2", "a": [1], "ignore": 3}"#).unwrap();
        assert_eq!(plain, Labelling { ignore: Some(3), ..Labelling::numbered(&["a", "b"]) });
        let regions = labelling(
            r#"{"background": 0, "whole": [1, 2], "core": 1}, "regions_class_order": [2, 1]"#,
        )
        .unwrap();
        let found: Vec<_> =
            regions.labels.iter().map(|label| (label.value, label.covers())).collect();
        assert_eq!(found, [(2, &[1, 2][..]), (1, &[1])]);
    }

    #[test]
    fn what_cannot_be_meant_is_named() {
        for (labels, cause) in [
            (r#"{"0": "background", "1": "lesion"}"#, "whole number"),
            (r#"{"background": 0, "whole": [1, 2]}"#, "regions_class_order"),
            (r#"{"background": 0, "a": 1, "b": 1}"#, "of its own"),
            (r#"{"background": 0, "ignore": 1, "a": 2}"#, "highest"),
            (r#"{"background": 1, "a": 2}"#, "background"),
        ] {
            let error = format!("{:#}", labelling(labels).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }
}
