//! A dataset's cases, as the names of its files or a list give them.

mod decathlon;
mod label_table;
mod list;
mod named;
mod nnunet;
mod recognition;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};
use willis_imaging::{Connectivity, Labelling};
use willis_store::Folder;

pub(crate) use self::list::SUBJECT;
pub(crate) use self::named::atlas_cohort;
pub(crate) use self::nnunet::split_number;
pub use self::nnunet::{Description, Reader};
use crate::sites::Participants;
use crate::slices::Plane;
use crate::{CaseFiles, Problem, Problems, Source};

/// The name of label 1 where a dataset gives none.
const UNNAMED_LABEL: &str = "foreground";
/// The ends of the names of nnU-Net's folders, such as `imagesTr`.
const TRAINING_PART: &str = "Tr";
const TEST_PART: &str = "Ts";

/// How a dataset arranges its files.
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
    /// Any other dataset whose files are named as in BIDS.
    Bids,
    /// A CSV or TSV file that names the files of each case.
    List,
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

/// A scan without a mask, such as one of a challenge's test set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unlabelled {
    /// As a [`Case`] would have it.
    pub id: String,
    /// Likewise.
    pub subject: String,
    /// Its images; at least one.
    pub files: Vec<String>,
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
    /// By case id and channel: images with a rival, which matters only if the channel is used.
    ambiguous: BTreeMap<(String, String), Problem>,
    pub(crate) participants: Participants,
    /// The file of the split that comes with it.
    pub split_file: Option<String>,
    /// These are left out.
    pub unlabelled: Vec<Unlabelled>,
    /// The NIfTI files that are part of no case.
    pub unused_volumes: Vec<String>,
    /// Files that are no volumes, such as BIDS's `.json` and `.bval`.
    pub sidecar_files: usize,
    /// Files like macOS's `._scan.nii.gz`, which are left out.
    pub hidden_files: usize,
}

/// Whether a file, or a folder on the way to it, is one that file managers do not show.
pub fn is_hidden(name: &str) -> bool {
    name.split('/').any(|part| part.starts_with('.') || part == "__MACOSX")
}

/// `sub-01` for a case named `sub-01_ses-2`.
fn bids_subject(id: &str) -> Option<&str> {
    id.split('_').next().filter(|first| first.starts_with("sub-"))
}

/// A case's predictions are stored under its id.
fn check_id(id: &str) -> anyhow::Result<()> {
    ensure!(
        !id.is_empty()
            && !id.starts_with('.')
            && !id.contains(|own: char| own == '/' || own.is_control()),
        "the case name {id:?} cannot name a file"
    );
    Ok(())
}

impl Dataset {
    /// Without cases, and with all channels as its default.
    fn new(folder: &Folder, layout: Layout, channels: Vec<String>, labelling: Labelling) -> Self {
        Self {
            folder: folder.clone(),
            layout,
            default_channels: channels.clone(),
            channels,
            labelling,
            cases: Vec::new(),
            incomplete: Vec::new(),
            ambiguous: BTreeMap::new(),
            participants: Participants::Absent,
            split_file: None,
            unlabelled: Vec::new(),
            unused_volumes: Vec::new(),
            sidecar_files: 0,
            hidden_files: 0,
        }
    }

    /// The case with this id.
    pub fn case(&self, id: &str) -> Option<&Case> {
        let index = self.cases.binary_search_by(|case| case.id.as_str().cmp(id)).ok()?;
        Some(&self.cases[index])
    }

    /// The ids of the case with this name, or of this subject's cases, usable or not.
    pub fn ids_named(&self, name: &str) -> Vec<String> {
        let complete = self.cases.iter().map(|case| (&case.id, &case.subject));
        let all = complete.chain(self.incomplete.iter().map(|case| (&case.id, &case.subject)));
        all.chain(self.unlabelled.iter().map(|case| (&case.id, &case.subject)))
            .filter(|&(id, subject)| {
                id == name || subject == name || bids_subject(id) == Some(name)
            })
            .map(|(id, _)| id.clone())
            .collect()
    }

    /// A person who has labelled cases in both, as far as names tell.
    pub fn subject_shared_with<'a>(&self, other: &'a Self) -> Option<&'a str> {
        fn person(case: &Case) -> &str {
            bids_subject(&case.subject).unwrap_or(&case.subject)
        }
        let own: BTreeSet<_> = self.cases.iter().map(person).collect();
        other.cases.iter().map(person).find(|subject| own.contains(subject))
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
        self.unlabelled.retain(|case| !excluded.contains(&case.id));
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
            if let Some(problem) = self.ambiguous.get(&(case.id.clone(), channel.clone())) {
                return Err(problem.clone());
            }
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
