//! From an address to a dataset: telling its layout, and accounting for the files that it leaves out.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Context, ensure};
use willis_imaging::nifti_stem;
use willis_store::{Folder, Roots};

use super::{
    Dataset, Layout, TEST_PART, TRAINING_PART, bids_subject, decathlon, is_hidden, label_table,
    list, named, nnunet,
};
use crate::sites::Participants;
use crate::table::is_table;
use crate::text::{Keys, check_legible, folded};
use crate::volume_file::header_name;

/// A run's assignment lists its cases, and a worker maps each into memory; Linux allows a
/// process 65,530 mappings by default.
const MAX_CASES: usize = 50_000;
const DESCRIPTION: &str = "dataset.json";
const PARTICIPANTS: [&str; 3] =
    ["participants.tsv", "participants.csv", "rawdata/participants.tsv"];
/// Those of the Decathlon and of nnU-Net, whose descriptions have one name.
const DESCRIPTION_KEYS: Keys = Keys {
    top: &[
        "modality",
        "labels",
        "training",
        "test",
        "channel_names",
        "numTraining",
        "file_ending",
        "regions_class_order",
    ],
    entries: &["image", "label"],
};

impl Dataset {
    /// Lists a folder or bucket and recognises its layout, or reads a list of cases. The `imagesTs`
    /// folder of an nnU-Net raw dataset stands for its test cases, whose masks are in `labelsTs`.
    pub async fn open(address: &str, roots: &Roots) -> anyhow::Result<Self> {
        if Self::is_list(address) {
            return list::open(address, roots).await?.checked();
        }
        let (folder, part) = match roots.open(address)?.to_string().strip_suffix("/imagesTs") {
            Some(parent) => (roots.open(parent)?, TEST_PART),
            None => (roots.open(address)?, TRAINING_PART),
        };
        let files = folder.list("").await?;
        ensure!(!files.is_empty(), "{folder} does not exist or holds no files");
        Self::recognise_part(&folder, &files, part).await?.with_context(|| {
            let hint = match files.iter().find(|name| name.ends_with("/dataset.json")) {
                Some(nested) => format!("did you mean the folder of {}?", folder.address(nested)),
                None => "expected BIDS, ISLES 2022 or ATLAS v2.0 (such as sub-*_T1w.nii.gz and sub-*_mask.nii.gz), \
                         CrossMoDA (*_ceT1.nii.gz and *_Label.nii.gz), or a Decathlon task or nnU-Net raw dataset \
                         (dataset.json). For any other, give a .csv file with the columns image, mask and subject"
                    .into(),
            };
            format!("{folder} is not a dataset in a known layout; {hint}")
        })
    }

    /// Whether an address is that of a list of cases, and not of a folder.
    pub fn is_list(address: &str) -> bool {
        is_table(address)
    }

    /// As [`Self::open`], given the folder's listing; `None` if it is in no known layout.
    pub async fn recognise(folder: &Folder, files: &[String]) -> anyhow::Result<Option<Self>> {
        Self::recognise_part(folder, files, TRAINING_PART).await
    }

    async fn recognise_part(
        folder: &Folder,
        files: &[String],
        part: &str,
    ) -> anyhow::Result<Option<Self>> {
        let visible: Vec<&str> =
            files.iter().map(String::as_str).filter(|name| !is_hidden(name)).collect();
        let find = |name: &str| visible.iter().copied().rfind(|own| own.eq_ignore_ascii_case(name));
        let description = find(DESCRIPTION);
        let found = match description {
            Some(name) => {
                let json = folder.read(name).await?;
                Some(
                    described(folder, &json, &visible, part)
                        .with_context(|| folder.address(name))?,
                )
            }
            None => by_names(folder, &visible).await?,
        };
        let Some(mut dataset) = found else { return Ok(None) };
        ensure!(
            part == TRAINING_PART || dataset.layout == Layout::Nnunet,
            "{folder}/imagesTs has no masks; only an nnU-Net raw dataset can have them, in labelsTs"
        );
        if let Some(name) = PARTICIPANTS.into_iter().find_map(find) {
            dataset.participants = Participants::File(name.into());
        }

        let images = dataset.cases.iter().flat_map(|case| case.images.values());
        let used: HashSet<_> = (images.map(|source| &source.file))
            .chain(dataset.cases.iter().map(|case| &case.mask))
            .chain(dataset.unlabelled.iter().flat_map(|case| &case.files))
            .map(String::as_str)
            .collect();
        let stems: HashSet<_> = visible.iter().copied().filter_map(nifti_stem).collect();
        for &name in
            visible.iter().filter(|&&name| !used.contains(name) && Some(name) != description)
        {
            match header_name(name) {
                // A pair goes by its header.
                Some(header) if nifti_stem(&header).is_some_and(|stem| stems.contains(stem)) => {}
                None if nifti_stem(name).is_none() => dataset.sidecar_files += 1,
                _ => dataset.unused_volumes.push(name.into()),
            }
        }
        dataset.hidden_files = files.len() - visible.len();
        dataset.checked().map(Some)
    }

    fn checked(mut self) -> anyhow::Result<Self> {
        let (folder, count) = (&self.folder, self.cases.len());
        ensure!(count <= MAX_CASES, "{folder} has {count} cases; the limit is {MAX_CASES}");
        self.cases.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(self)
    }
}

fn described(folder: &Folder, json: &[u8], names: &[&str], part: &str) -> anyhow::Result<Dataset> {
    let json = DESCRIPTION_KEYS.respell(json)?.into_bytes();
    let mut dataset = match nnunet::describes(&json) {
        true => nnunet::recognise(folder, &json, names, part),
        false => decathlon::recognise(folder, &json, names),
    }?;
    for name in dataset.labelling.labels.iter().map(|label| &label.name).chain(&dataset.channels) {
        check_legible(name)?;
    }
    // These layouts know no subjects, but cases that came from BIDS still name theirs. With one case
    // each the ids stay the subjects, since their order decides nnU-Net's folds.
    let subjects: Vec<_> = dataset.cases.iter().filter_map(|case| bids_subject(&case.id)).collect();
    if BTreeSet::from_iter(&subjects).len() < subjects.len() {
        for case in &mut dataset.cases {
            case.subject = bids_subject(&case.id).unwrap_or(&case.id).into();
        }
    }
    Ok(dataset)
}

async fn by_names(folder: &Folder, names: &[&str]) -> anyhow::Result<Option<Dataset>> {
    let Some(mut dataset) = named::recognise(folder, names)? else { return Ok(None) };
    let tables: Vec<_> = names.iter().copied().filter(|name| label_table::is_named(name)).collect();
    let used = dataset.cases.iter().filter_map(|case| label_table::nearest(&tables, &case.mask));
    // A table beside one mask may name only the labels that this has.
    let mut labels = BTreeMap::new();
    for table in BTreeSet::from_iter(used) {
        let file = folder.read(table).await?;
        for label in label_table::parse(&file).with_context(|| folder.address(table))?.labels {
            let (name, first) = labels.entry(label.value).or_insert((label.name.clone(), table));
            ensure!(
                folded(name) == folded(&label.name),
                "{} calls label {} {name:?}, but {table} calls it {:?}",
                folder.address(first),
                label.value,
                label.name
            );
        }
    }
    if !labels.is_empty() {
        let names = labels.into_iter().map(|(value, (name, _))| (value, name));
        dataset.labelling = label_table::plain(names.collect())?;
    }
    Ok(Some(dataset))
}
