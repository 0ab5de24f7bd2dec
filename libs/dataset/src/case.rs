//! Reading one case and checking that it can be trained on.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use willis_imaging::{Geometry, Labelling, Labels, Runs, SparseMask};
use willis_store::{Digest, Folder};

use crate::{Frames, ImageFile, Images, Problem, Problems, read_volume};

/// Where one channel of a case is stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    /// Relative to the dataset's folder.
    pub file: String,
    /// The index along the file's fourth axis.
    pub frame: usize,
    /// The length that this axis must have.
    pub frames: usize,
}

impl Source {
    /// A file that holds one channel.
    pub(crate) fn whole(file: impl Into<String>) -> Self {
        Self { file: file.into(), frame: 0, frames: 1 }
    }
}

/// All that is needed to read a case from a dataset's folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaseFiles {
    /// One for each channel.
    pub images: Vec<Source>,
    /// The mask's file.
    pub mask: String,
    /// What the mask may hold.
    pub labelling: Labelling,
}

impl CaseFiles {
    /// The channels, without looking at the mask.
    pub async fn images(self, folder: &Folder) -> Result<Images, Problems> {
        let fetched = FetchedCase::fetch(folder, self).await?;
        crate::compute(move || Images::decode(&fetched.image_files(), None)).await
    }
}

/// A label volume in file order.
#[derive(Clone, Debug)]
pub struct Mask {
    /// Its place in the world.
    pub geometry: Geometry,
    /// With one entry for each stretch of equal voxels.
    pub labels: Labels,
    /// Of those stretches.
    lengths: Vec<u32>,
}

impl Mask {
    /// Decodes the bytes of the file at `address`.
    pub fn decode(address: &str, bytes: &[u8]) -> Result<Self, Problem> {
        let runs = Runs::decode(bytes).map_err(|error| Problem::new(address, error))?;
        if runs.frames() != 1 {
            return Err(Problem::new(
                address,
                format!("it holds {} 3D volumes, where 1 belongs", runs.frames()),
            ));
        }
        let labels =
            Labels::from_voxels(&runs.values).map_err(|error| Problem::new(address, error))?;
        Ok(Self { geometry: runs.geometry, labels, lengths: runs.lengths })
    }

    /// As [`Self::decode`], for a dataset that declares its labels.
    pub fn decode_declared(address: &str, bytes: &[u8], declared: &[u16]) -> Result<Self, Problem> {
        let mut mask = Self::decode(address, bytes)?;
        let labels = &mut mask.labels;
        if let [label] = declared {
            labels.make_binary(*label);
        }
        let found = match labels.read_as_one {
            Some(value) if declared.len() != 1 => Some(value.to_string()),
            _ if labels.present.iter().all(|label| declared.contains(label)) => None,
            _ => Some(format!("{:?}", labels.present)),
        };
        if let Some(found) = found {
            let message = format!(
                "it holds {found}, but the dataset's labels are {declared:?}; correct the mask, or \
                 declare the labels in the dataset's dataset.json or else in a dseg.tsv"
            );
            return Err(Problem::new(address, message));
        }
        Ok(mask)
    }

    /// In the form that is scored.
    pub fn sparse(&self) -> SparseMask {
        let runs = self
            .labels
            .voxels
            .iter()
            .zip(&self.lengths)
            .map(|(&value, &length)| (value, length as usize));
        SparseMask::from_runs(self.geometry.grid(), runs)
    }
}

/// A case's files, not yet decoded.
pub(crate) struct FetchedCase {
    folder: Folder,
    pub files: CaseFiles,
    /// By name; channels may share a file.
    contents: BTreeMap<String, Bytes>,
}

/// A checked case, in the order of its first channel's file.
pub struct LoadedCase {
    /// Its channels.
    pub images: Images,
    /// Its labels.
    pub mask: SparseMask,
    /// The class of each voxel.
    pub(crate) classes: Vec<u8>,
    /// See [`Labels::read_as_one`].
    pub(crate) read_as_one: Option<f32>,
}

impl FetchedCase {
    pub async fn fetch(folder: &Folder, files: CaseFiles) -> Result<Self, Problems> {
        let mut names: Vec<_> = files.images.iter().map(|source| source.file.clone()).collect();
        names.dedup();
        names.push(files.mask.clone());
        let reads = names.iter().map(|name| read_volume(folder, name));
        let outcomes = futures::future::join_all(reads).await;
        let (mut contents, mut problems) = (BTreeMap::new(), Problems::default());
        for (name, outcome) in names.into_iter().zip(outcomes) {
            contents.extend(problems.check(outcome).map(|bytes| (name, bytes)));
        }
        problems.into_result()?;
        Ok(Self { folder: folder.clone(), files, contents })
    }

    pub fn mask_digest(&self) -> Digest {
        Digest::of(&self.contents[&self.files.mask])
    }

    /// Identifies the case by what its files hold, wherever they lie and whatever their names.
    pub fn content_digest(&self) -> Digest {
        let image = |source: &Source| {
            (Digest::of(&self.contents[&source.file]), source.frame, source.frames)
        };
        let images: Vec<_> = self.files.images.iter().map(image).collect();
        Digest::of_value(&(images, self.mask_digest(), &self.files.labelling))
    }

    fn image_files(&self) -> Vec<ImageFile> {
        let file = |sources: &[Source]| ImageFile {
            address: self.folder.address(&sources[0].file),
            bytes: self.contents[&sources[0].file].clone(),
            readings: vec![Frames {
                count: sources[0].frames,
                used: sources.iter().map(|source| source.frame).collect(),
            }],
        };
        self.files.images.chunk_by(|a, b| a.file == b.file).map(file).collect()
    }

    /// Reports the problems of every file, not only the first.
    pub fn load(&self) -> Result<LoadedCase, Problems> {
        let CaseFiles { mask, labelling, .. } = &self.files;
        let (address, mut problems) = (self.folder.address(mask), Problems::default());
        let mask = problems.check(Mask::decode_declared(
            &address,
            &self.contents[mask],
            &labelling.declared(),
        ));
        let reference =
            mask.as_ref().map(|mask| (format!("its mask {address}"), mask.geometry.grid().clone()));
        let images = problems.check(Images::decode(&self.image_files(), reference));
        problems.into_result()?;
        let (images, mask) = images.zip(mask).expect("what is missing is a problem");
        let aligned = mask.sparse().aligned_to(images.geometry.grid());
        let aligned = aligned.expect("the images were checked against it");
        Ok(LoadedCase {
            images,
            classes: labelling.to_classes(&aligned.voxels()),
            mask: aligned,
            read_as_one: mask.labels.read_as_one,
        })
    }
}
