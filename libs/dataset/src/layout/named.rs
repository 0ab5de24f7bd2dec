//! ISLES 2022, ATLAS v2.0 and CrossMoDA. Their releases differ in folders but agree in file names,
//! which start with the subject and end in `_SUFFIX.nii.gz`. So folders are ignored.

use std::collections::BTreeMap;

use willis_imaging::{Labelling, nifti_stem};
use willis_store::Folder;

use super::{Case, Dataset, Incomplete, Layout};
use crate::{Problem, Source};

struct Convention {
    layout: Layout,
    mask_suffix: &'static str,
    /// Suffixes in lower case; the first is the default channel.
    channels: &'static [&'static str],
    /// Numbered from 1.
    labels: &'static [&'static str],
}

const CONVENTIONS: [Convention; 3] = [
    Convention {
        layout: Layout::Isles,
        mask_suffix: "msk",
        channels: &["dwi", "adc", "flair"],
        labels: &["lesion"],
    },
    Convention {
        layout: Layout::Atlas,
        mask_suffix: "mask",
        channels: &["t1w"],
        labels: &["lesion"],
    },
    Convention {
        layout: Layout::Crossmoda,
        mask_suffix: "label",
        channels: &["cet1"],
        labels: &["schwannoma", "cochlea"],
    },
];

struct NamedFile<'a> {
    name: &'a str,
    subject: &'a str,
    case_id: String,
    suffix: String,
}

impl<'a> NamedFile<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (entities, suffix) = nifti_stem(name.rsplit('/').next()?)?.rsplit_once('_')?;
        let subject = match entities.split('_').next()? {
            first if first.starts_with("sub-") => first,
            first if first.starts_with("crossmoda") => entities,
            _ => return None,
        };
        let case_id = match entities.split('_').find(|entity| entity.starts_with("ses-")) {
            Some(session) => format!("{subject}_{session}"),
            None => subject.into(),
        };
        Some(Self { name, subject, case_id, suffix: suffix.to_ascii_lowercase() })
    }

    /// ATLAS ships its unlabelled scans in `Testing`, which its makers' script renames `test`.
    fn in_test_set(&self) -> bool {
        self.name.split('/').any(|folder| matches!(folder, "Testing" | "test"))
    }
}

pub(super) fn recognise(folder: &Folder, names: &[&str]) -> Option<Dataset> {
    let files: Vec<_> = names.iter().filter_map(|name| NamedFile::parse(name)).collect();
    let has = |suffix: &str| files.iter().any(|file| file.suffix == suffix);
    let convention = CONVENTIONS.iter().find(|convention| {
        has(convention.mask_suffix) && convention.channels.iter().any(|channel| has(channel))
    })?;

    let mut by_case: BTreeMap<&str, Vec<&NamedFile>> = BTreeMap::new();
    for file in &files {
        if file.suffix == convention.mask_suffix || convention.channels.contains(&&*file.suffix) {
            by_case.entry(&file.case_id).or_default().push(file);
        }
    }
    let channels: Vec<String> = convention.channels.iter().map(|&name| name.into()).collect();
    let mut dataset = Dataset {
        folder: folder.clone(),
        layout: convention.layout,
        default_channels: channels[..1].into(),
        channels,
        labelling: Labelling::numbered(convention.labels),
        split_file: None,
        cases: Vec::new(),
        incomplete: Vec::new(),
        unlabelled: 0,
        hidden_files: 0,
    };
    for (id, files) in by_case {
        match assemble(folder, convention, &files) {
            Ok(Some(case)) => dataset.cases.push(case),
            Ok(None) => dataset.unlabelled += 1,
            Err(problem) => dataset.incomplete.push(Incomplete {
                id: id.into(),
                subject: files[0].subject.into(),
                problem,
            }),
        }
    }
    Some(dataset)
}

/// The case that these files form; `None` for one of the test set.
fn assemble(
    folder: &Folder,
    convention: &Convention,
    files: &[&NamedFile],
) -> Result<Option<Case>, Problem> {
    let (first, id) = (files[0], &files[0].case_id);
    let mut by_suffix = BTreeMap::new();
    for file in files {
        if let Some(other) = by_suffix.insert(file.suffix.clone(), file.name) {
            let message = format!(
                "case {id} has a second {} file, {}; keep one of them",
                file.suffix,
                folder.address(other)
            );
            return Err(Problem::new(folder.address(file.name), message));
        }
    }
    let Some(mask) = by_suffix.remove(convention.mask_suffix) else {
        if first.in_test_set() {
            return Ok(None);
        }
        let message = format!("case {id} has no mask (*_{}.nii.gz)", convention.mask_suffix);
        return Err(Problem::new(folder.address(first.name), message));
    };
    let whole_file = |name: &str| Source { file: name.into(), frame: 0, frames: 1 };
    Ok(Some(Case {
        id: id.clone(),
        subject: first.subject.into(),
        images: by_suffix.into_iter().map(|(suffix, name)| (suffix, whole_file(name))).collect(),
        mask: mask.into(),
    }))
}
