//! Synthetic stroke datasets, for trying Willis and for tests.

mod brain;

use std::str::FromStr;

use anyhow::{bail, ensure};
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::json;
use willis_random::Key;
use willis_store::Folder;

use self::brain::{Brain, Contrast};
use crate::{Layout, available_threads, cases_at_once, compute, is_hidden};

/// Case numbers have four digits, as in ISLES 2022.
const MAX_CASES: usize = 9999;
const SIDES: std::ops::RangeInclusive<usize> = 16..=512;

/// A synthetic dataset. The same values always give the same files.
#[derive(Clone, Copy, Debug)]
pub struct Phantoms {
    /// How the files are named, and which contrasts they show.
    pub layout: Layout,
    /// The number of subjects, each with one case.
    pub cases: usize,
    /// Voxels from right to left, back to front and bottom to top.
    pub shape: [usize; 3],
    /// What the subjects suffer from.
    pub lesions: Lesions,
    /// Chooses the anatomy, the lesions and the noise.
    pub seed: u64,
}

/// A pattern of lesions.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Lesions {
    /// One infarct of a territory, and up to four small ones.
    Mixed,
    /// Up to twelve, 4 to 10 mm across. A fifth of the subjects have none.
    Embolic,
}

impl FromStr for Lesions {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

#[derive(Clone, Copy)]
enum Content {
    Image(Contrast),
    Mask,
    /// Label 1 for the rim of each lesion and 2 for its core.
    RimAndCoreMask,
}

impl Phantoms {
    /// The shape unless another is asked for.
    pub const DEFAULT_SHAPE: [usize; 3] = [56, 64, 32];

    /// Writes the dataset, or completes it. A folder that holds anything else is refused, so that
    /// phantoms never mix with real scans.
    pub async fn write(self, folder: &Folder) -> anyhow::Result<()> {
        let Self { cases, shape, .. } = self;
        ensure!((1..=MAX_CASES).contains(&cases), "{cases} cases; 1 to {MAX_CASES} are possible");
        ensure!(
            shape.iter().all(|side| SIDES.contains(side)),
            "the shape {shape:?} has a side outside {} to {}",
            SIDES.start(),
            SIDES.end()
        );
        let mut ours: Vec<_> = (1..=cases).flat_map(|n| self.files(n)).map(|file| file.0).collect();
        ours.extend(self.description().map(|file| file.0));
        ours.sort();
        let existing = folder.list("").await?;
        if let Some(other) =
            existing.iter().find(|n| !is_hidden(n) && ours.binary_search(n).is_err())
        {
            bail!("{folder} already holds {other}; choose an empty folder");
        }

        if let Some((name, text)) = self.description() {
            folder.put_object(&name, text.into()).await?;
        }
        futures::stream::iter(1..=cases)
            .map(|number| self.write_case(folder, number))
            .buffered(cases_at_once(available_threads()))
            .try_collect()
            .await
    }

    async fn write_case(self, folder: &Folder, number: usize) -> anyhow::Result<()> {
        let files = compute(move || {
            let key = Key::new(self.seed).named("phantom").at(number as u64);
            let brain = Brain::grow(self.shape, self.lesions, key);
            let encode = |(name, content)| {
                let bytes = match content {
                    Content::Image(contrast) => brain.geometry.encode(&brain.image(contrast)),
                    Content::Mask => brain.geometry.encode(&brain.mask(1)),
                    Content::RimAndCoreMask => brain.geometry.encode(&brain.mask(2)),
                };
                bytes.map(|bytes| (name, bytes))
            };
            self.files(number).into_iter().map(encode).collect::<Result<Vec<_>, _>>()
        });
        for (name, bytes) in files.await? {
            folder.put_object(&name, bytes.into()).await?;
        }
        Ok(())
    }

    fn files(self, number: usize) -> Vec<(String, Content)> {
        match self.layout {
            Layout::Isles => {
                let subject = format!("sub-strokecase{number:04}");
                let (folder, case) = (format!("{subject}/ses-0001"), format!("{subject}_ses-0001"));
                vec![
                    (format!("{folder}/dwi/{case}_dwi.nii.gz"), Content::Image(Contrast::Dwi)),
                    (format!("{folder}/dwi/{case}_adc.nii.gz"), Content::Image(Contrast::Adc)),
                    (format!("{folder}/anat/{case}_FLAIR.nii.gz"), Content::Image(Contrast::Flair)),
                    (format!("derivatives/{folder}/{case}_msk.nii.gz"), Content::Mask),
                ]
            }
            Layout::Atlas => {
                let (cohort, member) = ((number - 1) / 20 + 1, (number - 1) % 20 + 1);
                let subject = format!("sub-r{cohort:03}s{member:03}");
                let stem = format!(
                    "Training/R{cohort:03}/{subject}/ses-1/anat/{subject}_ses-1_space-MNI152NLin2009aSym"
                );
                vec![
                    (format!("{stem}_T1w.nii.gz"), Content::Image(Contrast::T1)),
                    (format!("{stem}_label-L_desc-T1lesion_mask.nii.gz"), Content::Mask),
                ]
            }
            Layout::Crossmoda => vec![
                (
                    format!("source_training/crossmoda_{number}_ceT1.nii.gz"),
                    Content::Image(Contrast::Flair),
                ),
                (
                    format!("source_training/crossmoda_{number}_Label.nii.gz"),
                    Content::RimAndCoreMask,
                ),
            ],
            Layout::Decathlon => vec![
                (format!("imagesTr/phantom_{number:04}.nii.gz"), Content::Image(Contrast::Flair)),
                (format!("labelsTr/phantom_{number:04}.nii.gz"), Content::RimAndCoreMask),
            ],
            Layout::Bids => {
                let stem = format!("sub-{number:04}/anat/sub-{number:04}");
                vec![
                    (format!("{stem}_FLAIR.nii.gz"), Content::Image(Contrast::Flair)),
                    (format!("derivatives/manual/{stem}_label-lesion_mask.nii.gz"), Content::Mask),
                ]
            }
            Layout::List => vec![
                (format!("scans/phantom_{number:04}.nii.gz"), Content::Image(Contrast::Flair)),
                (format!("masks/phantom_{number:04}.nii.gz"), Content::Mask),
            ],
            Layout::Nnunet => vec![
                (
                    format!("imagesTr/phantom_{number:04}_0000.nii.gz"),
                    Content::Image(Contrast::Dwi),
                ),
                (format!("labelsTr/phantom_{number:04}.nii.gz"), Content::Mask),
            ],
        }
    }

    fn description(self) -> Option<(String, String)> {
        let pair = |number| {
            let files = self.files(number);
            json!({ "image": format!("./{}", files[0].0), "label": format!("./{}", files[1].0) })
        };
        let description = match self.layout {
            Layout::Decathlon => json!({
                "name": "Phantom",
                "description": "Synthetic brains with lesions",
                "tensorImageSize": "3D",
                "modality": { "0": "FLAIR" },
                "labels": { "0": "background", "1": "rim", "2": "core" },
                "numTraining": self.cases,
                "numTest": 0,
                "training": (1..=self.cases).map(pair).collect::<Vec<_>>(),
                "test": [],
            }),
            Layout::Nnunet => json!({
                "channel_names": { "0": "DWI" },
                "labels": { "background": 0, "lesion": 1 },
                "numTraining": self.cases,
                "file_ending": ".nii.gz",
            }),
            Layout::List => {
                let row = |number| {
                    let (files, site) = (self.files(number), ["north", "south"][number % 2]);
                    format!("{},{},P{number:04},{site}\n", files[0].0, files[1].0)
                };
                let rows: String = (1..=self.cases).map(row).collect();
                return Some(("cases.csv".into(), format!("image,mask,subject,site\n{rows}")));
            }
            _ => return None,
        };
        Some(("dataset.json".into(), format!("{description:#}\n")))
    }
}
