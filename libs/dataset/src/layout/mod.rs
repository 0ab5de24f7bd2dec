//! Recognising a dataset from the names of its files.

mod decathlon;
mod named;
mod nnunet;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use willis_imaging::{Connectivity, Labelling};
use willis_store::{Folder, Roots};

pub(crate) use self::nnunet::split_number;
pub use self::nnunet::{Description, Reader};
use crate::slices::Plane;
use crate::{CaseFiles, Problem, Problems, Source};

/// A run's assignment lists its cases, and a worker maps each into memory; Linux allows a
/// process 65,530 mappings by default.
const MAX_CASES: usize = 50_000;
const DESCRIPTION: &str = "dataset.json";
/// The ends of the names of nnU-Net's folders, such as `imagesTr`.
const TRAINING_PART: &str = "Tr";
const TEST_PART: &str = "Ts";

/// How a public dataset arranges its files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Layout {
    /// ISLES 2022.
    Isles,
    /// ATLAS v2.0.
    Atlas,
    /// A task of the Medical Segmentation Decathlon.
    Decathlon,
    /// CrossMoDA 2021.
    Crossmoda,
    /// A folder of `nnUNet_raw`.
    Nnunet,
}

impl Layout {
    /// The planes that the stroke paper slices this kind of dataset in.
    pub fn default_planes(self) -> Vec<Plane> {
        match self {
            Self::Isles => Plane::ALL.into(),
            _ => vec![Plane::Axial],
        }
    }

    /// What makes one lesion in this dataset's own challenge.
    pub fn connectivity(self) -> Connectivity {
        if self == Self::Atlas { Connectivity::Faces } else { Connectivity::Corners }
    }

    /// Whether files tell channels apart by number, not by name.
    pub fn numbers_channels(self) -> bool {
        matches!(self, Self::Decathlon | Self::Nnunet)
    }
}

impl FromStr for Layout {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// One scan with its mask. File names are relative to the dataset's folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Case {
    /// Unique, and usable as a file name.
    pub id: String,
    /// The person, who may have several cases.
    pub subject: String,
    /// By channel name.
    pub images: BTreeMap<String, Source>,
    /// The mask's file.
    pub mask: String,
}

/// A case whose files are missing or ambiguous.
#[derive(Clone, Debug)]
struct Incomplete {
    id: String,
    subject: String,
    problem: Problem,
}

/// The cases of a folder or bucket. No scan has been read yet.
#[derive(Clone)]
pub struct Dataset {
    /// Where the files are.
    pub folder: Folder,
    /// How they are arranged.
    pub layout: Layout,
    /// Every channel that a case may have.
    pub channels: Vec<String>,
    /// Those that are used unless a study names others.
    pub default_channels: Vec<String>,
    /// What its masks hold.
    pub labelling: Labelling,
    /// The labelled cases, sorted by id.
    pub cases: Vec<Case>,
    incomplete: Vec<Incomplete>,
    /// The file of the split that comes with it.
    pub split_file: Option<String>,
    /// Scans of a test set, which have no masks and are left out.
    pub unlabelled: usize,
    /// Files like macOS's `._scan.nii.gz`, which are left out.
    pub hidden_files: usize,
}

/// Whether a file, or a folder on the way to it, is one that file managers do not show.
pub fn is_hidden(name: &str) -> bool {
    name.split('/').any(|part| part.starts_with('.') || part == "__MACOSX")
}

impl Dataset {
    /// Lists a folder or bucket and recognises its layout. The `imagesTs` folder of an nnU-Net raw
    /// dataset stands for its test cases, whose masks are in `labelsTs`.
    pub async fn open(address: &str, roots: &Roots) -> anyhow::Result<Self> {
        let (folder, part) = match roots.open(address)?.to_string().strip_suffix("/imagesTs") {
            Some(parent) => (roots.open(parent)?, TEST_PART),
            None => (roots.open(address)?, TRAINING_PART),
        };
        let files = folder.list("").await?;
        ensure!(!files.is_empty(), "{folder} does not exist or holds no files");
        Self::recognise_part(&folder, &files, part).await?.with_context(|| {
            let hint = match files.iter().find(|name| name.ends_with("/dataset.json")) {
                Some(nested) => format!("did you mean the folder of {}?", folder.address(nested)),
                None => "expected ISLES 2022 (sub-*_dwi.nii.gz and sub-*_msk.nii.gz), ATLAS v2.0 \
                         (sub-*_T1w.nii.gz and sub-*_mask.nii.gz), CrossMoDA (*_ceT1.nii.gz and *_Label.nii.gz) \
                         or a Decathlon task or nnU-Net raw dataset (dataset.json)"
                    .into(),
            };
            format!("{folder} is not a dataset in a known layout; {hint}")
        })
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
        let found = if visible.contains(&DESCRIPTION) {
            let json = folder.read(DESCRIPTION).await?;
            let dataset = match nnunet::describes(&json) {
                true => nnunet::recognise(folder, &json, &visible, part),
                false => decathlon::recognise(folder, &json, &visible),
            };
            Some(dataset.with_context(|| folder.address(DESCRIPTION))?)
        } else {
            named::recognise(folder, &visible)
        };
        let Some(mut dataset) = found else { return Ok(None) };
        ensure!(
            part == TRAINING_PART || dataset.layout == Layout::Nnunet,
            "{folder}/imagesTs has no masks; only an nnU-Net raw dataset can have them, in labelsTs"
        );
        let count = dataset.cases.len();
        ensure!(count <= MAX_CASES, "{folder} has {count} cases; the limit is {MAX_CASES}");
        dataset.cases.sort_by(|a, b| a.id.cmp(&b.id));
        dataset.hidden_files = files.len() - visible.len();
        Ok(Some(dataset))
    }

    /// The case with this id.
    pub fn case(&self, id: &str) -> Option<&Case> {
        let index = self.cases.binary_search_by(|case| case.id.as_str().cmp(id)).ok()?;
        Some(&self.cases[index])
    }

    /// The ids of the case with this name, or of this subject's cases, complete or not.
    pub fn ids_named(&self, name: &str) -> Vec<String> {
        let complete = self.cases.iter().map(|case| (&case.id, &case.subject));
        let all = complete.chain(self.incomplete.iter().map(|case| (&case.id, &case.subject)));
        all.filter(|&(id, subject)| id == name || subject == name)
            .map(|(id, _)| id.clone())
            .collect()
    }

    /// Leaves out the named cases or subjects, with their problems. Returns the cases' ids.
    pub fn exclude(&mut self, names: &[String]) -> anyhow::Result<BTreeSet<String>> {
        let mut excluded = BTreeSet::new();
        for name in names {
            let ids = self.ids_named(name);
            ensure!(!ids.is_empty(), "{} has no case or subject {name:?}", self.folder);
            excluded.extend(ids);
        }
        self.cases.retain(|case| !excluded.contains(&case.id));
        self.incomplete.retain(|case| !excluded.contains(&case.id));
        Ok(excluded)
    }

    /// The dataset's own spelling of these channels.
    pub fn find_channels(&self, names: &[String]) -> anyhow::Result<Vec<String>> {
        let find = |name: &String| match self
            .channels
            .iter()
            .find(|channel| channel.eq_ignore_ascii_case(name))
        {
            Some(channel) => Ok(channel.clone()),
            None => bail!("the dataset has no channel {name:?}; it has {:?}", self.channels),
        };
        names.iter().map(find).collect()
    }

    /// The files that make up a case with these channels.
    pub fn files(&self, case: &Case, channels: &[String]) -> Result<CaseFiles, Problem> {
        let source = |channel: &String| {
            case.images.get(channel).cloned().ok_or_else(|| {
                let message = format!("case {} has this mask but no {channel} image", case.id);
                Problem::new(self.folder.address(&case.mask), message)
            })
        };
        Ok(CaseFiles {
            images: channels.iter().map(source).collect::<Result<_, _>>()?,
            mask: case.mask.clone(),
            labelling: self.labelling.clone(),
        })
    }

    /// The problems that show without reading any scan.
    pub fn layout_problems(&self) -> Problems {
        Problems(self.incomplete.iter().map(|case| case.problem.clone()).collect())
    }
}
