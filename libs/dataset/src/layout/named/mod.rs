//! BIDS, ISLES 2022, ATLAS v2.0 and CrossMoDA. Their releases differ in folders but agree in file
//! names, which start with the subject and end in `_SUFFIX.nii.gz`. So folders are ignored.

mod file;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use willis_imaging::Labelling;
use willis_store::Folder;

use self::file::{Marks, NamedFile};
use super::{Case, Dataset, Incomplete, Layout, Unlabelled};
use crate::{Problem, Source};

/// A public dataset that is known by its names.
struct Convention {
    layout: Layout,
    mask_suffix: &'static str,
    /// Suffixes in lower case; the first is the default channel.
    channels: &'static [&'static str],
    /// Numbered from 1.
    labels: &'static [&'static str],
    /// What a mask's name must show besides its suffix.
    is_own: fn(&NamedFile) -> bool,
}

const CONVENTIONS: [Convention; 3] = [
    Convention {
        layout: Layout::Isles,
        mask_suffix: "msk",
        channels: &["dwi", "adc", "flair"],
        labels: &["lesion"],
        is_own: |_| true,
    },
    Convention {
        layout: Layout::Atlas,
        mask_suffix: "mask",
        channels: &["t1w"],
        labels: &["lesion"],
        is_own: |mask| {
            mask.value("desc") == Some("T1lesion") || atlas_cohort(mask.subject).is_some()
        },
    },
    Convention {
        layout: Layout::Crossmoda,
        mask_suffix: "label",
        channels: &["cet1"],
        labels: &["schwannoma", "cochlea"],
        is_own: |mask| mask.subject.starts_with("crossmoda"),
    },
];

/// Of channels with an equal claim to be the default, the earlier here wins.
const USUAL_CHANNELS: [&str; 5] = ["t1w", "flair", "t2w", "dwi", "ct"];

/// `R001` for `sub-r001s002`.
pub(crate) fn atlas_cohort(subject: &str) -> Option<String> {
    let (cohort, member) = subject.strip_prefix("sub-r")?.split_once('s')?;
    [cohort, member].iter().all(|own| own.parse::<u32>().is_ok()).then(|| format!("R{cohort}"))
}

/// The files of one subject and session.
#[derive(Default)]
struct Visit<'a> {
    masks: Vec<&'a NamedFile<'a>>,
    images: Vec<&'a NamedFile<'a>>,
}

pub(super) fn recognise(folder: &Folder, names: &[&str]) -> anyhow::Result<Option<Dataset>> {
    // BIDS keeps there what the scans were converted from.
    let names = names.iter().filter(|name| !name.starts_with("sourcedata/"));
    let files: Vec<_> = names.filter_map(|name| NamedFile::parse(name)).collect();
    let (mut masks, images): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.is_mask);
    let convention = CONVENTIONS.iter().find(|own| {
        masks.iter().any(|mask| mask.suffix == own.mask_suffix && (own.is_own)(mask))
            && images.iter().any(|image| own.channels.contains(&&*image.suffix))
    });
    let marks = match convention {
        // These datasets' masks are what is meant, whether or not their names say what they mark.
        Some(own) => {
            masks.retain(|mask| mask.suffix == own.mask_suffix && mask.marks() != Marks::Brain);
            Some(Marks::Lesion)
        }
        None => {
            let marks = masks.iter().map(|mask| mask.marks()).max();
            masks.retain(|mask| Some(mask.marks()) == marks);
            marks
        }
    };
    let Some(marks) = marks.filter(|_| !images.is_empty()) else { return Ok(None) };
    let mut dataset = match convention {
        Some(own) => {
            let channels = own.channels.iter().map(|&name| name.into()).collect();
            Dataset::new(folder, own.layout, channels, Labelling::numbered(own.labels))
        }
        None => {
            let labelling = Labelling::numbered(&[structure(folder, marks, &masks)?]);
            Dataset::new(folder, Layout::Bids, Vec::new(), labelling)
        }
    };

    let mut visits: BTreeMap<&str, Visit> = BTreeMap::new();
    for mask in masks {
        visits.entry(&mask.visit).or_default().masks.push(mask);
    }
    for image in images {
        visits.entry(&image.visit).or_default().images.push(image);
    }
    // For each channel, the masks that mention it and the cases that have it.
    let mut claims: BTreeMap<String, [usize; 2]> = BTreeMap::new();
    for (id, Visit { masks, images }) in visits {
        if masks.is_empty() {
            let files = images.iter().map(|image| image.name.into()).collect();
            dataset.unlabelled.push(Unlabelled {
                id: id.into(),
                subject: images[0].subject.into(),
                files,
            });
        }
        let mut scans: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for mask in masks {
            scans.entry(mask.scan()).or_default().push(mask);
        }
        for (scan, masks) in &scans {
            let id = if scans.len() == 1 { id } else { scan };
            for (channel, image) in add_case(&mut dataset, id, masks, &images) {
                let [mentions, cases] = claims.entry(channel).or_default();
                (*mentions, *cases) =
                    (*mentions + usize::from(masks[0].mentions(image)), *cases + 1);
            }
        }
    }

    let usual = |channel: &str| USUAL_CHANNELS.iter().rev().position(|&own| own == channel);
    let likeliest = claims.iter().max_by_key(|&(own, claim)| (claim, usual(own), Reverse(own)));
    let own = dataset.channels.first().filter(|&first| claims.contains_key(first));
    let default = own.or(likeliest.map(|own| own.0)).or(dataset.channels.first());
    dataset.default_channels = vec![default.map_or(USUAL_CHANNELS[0].into(), String::clone)];
    let others: Vec<_> = claims.into_keys().filter(|own| !dataset.channels.contains(own)).collect();
    dataset.channels.extend(others);
    Ok(Some(dataset))
}

/// The name of what these masks mark, which must be one thing.
fn structure<'a>(
    folder: &Folder,
    marks: Marks,
    masks: &[&NamedFile<'a>],
) -> anyhow::Result<&'a str> {
    let labels: BTreeSet<_> = masks.iter().filter_map(|mask| mask.value("label")).collect();
    Ok(match marks {
        Marks::Brain => "brain",
        Marks::Lesion => "lesion",
        Marks::Other => {
            ensure!(
                labels.len() <= 1,
                "{folder} has masks of several structures, {labels:?}; name those to learn in a list \
                 with the columns image, mask and subject"
            );
            labels.first().copied().unwrap_or(super::UNNAMED_LABEL)
        }
    })
}

/// Pairs a scan's mask with the best image of each channel, and returns those.
fn add_case<'a>(
    dataset: &mut Dataset,
    id: &str,
    masks: &[&NamedFile],
    images: &[&'a NamedFile<'a>],
) -> BTreeMap<String, &'a NamedFile<'a>> {
    let (mask, mut chosen, folder) = (masks[0], BTreeMap::new(), &dataset.folder);
    let doubled = |kind: &str, [first, second]: [&NamedFile; 2]| {
        let message = format!(
            "case {id} has a second {kind} file, {}; keep one of them, or name the files in a list",
            folder.address(first.name)
        );
        Problem::new(folder.address(second.name), message)
    };
    if let [_, second, ..] = masks {
        let problem = doubled("mask", [mask, second]);
        dataset.incomplete.push(Incomplete {
            id: id.into(),
            subject: mask.subject.into(),
            problem,
        });
        return chosen;
    }
    let mut candidates: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for &image in images {
        let is_bids = dataset.layout == Layout::Bids;
        let channel = if is_bids { image.contrast() } else { image.suffix.clone() };
        if let Some(fit) = mask.fit(image) {
            candidates.entry(channel).or_default().push((Reverse(fit), image));
        }
    }
    for (channel, mut own) in candidates {
        own.sort_by_key(|own| own.0);
        if let [(best, first), (next, second), ..] = own[..]
            && best == next
        {
            dataset
                .ambiguous
                .insert((id.into(), channel.clone()), doubled(&channel, [first, second]));
        }
        chosen.insert(channel, own[0].1);
    }
    dataset.cases.push(Case {
        id: id.into(),
        subject: mask.subject.into(),
        images: chosen
            .iter()
            .map(|(own, image)| (own.clone(), Source::whole(image.name)))
            .collect(),
        mask: mask.name.into(),
    });
    chosen
}
