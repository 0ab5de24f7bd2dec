//! Reading one case and checking that it can be trained on.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use willis_imaging::{Geometry, Labels, Orientation, Scan};
use willis_store::{Digest, Folder};

use crate::slices::{Plane, components_per_slice};
use crate::{Problem, Problems};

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

/// All that is needed to read a case from a dataset's folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CaseFiles {
    /// One for each channel.
    pub images: Vec<Source>,
    /// The mask's file.
    pub mask: String,
    /// The labels that the mask may hold, ascending.
    pub labels: Vec<u16>,
}

/// What is known of a case without its voxels.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CaseSummary {
    /// In the file's axis order.
    pub shape: [usize; 3],
    /// Millimetres, in the file's axis order.
    pub spacing: [f32; 3],
    /// For every label of the dataset.
    pub label_voxels: BTreeMap<u16, u64>,
    /// See [`Labels::read_as_one`].
    pub read_as_one: Option<f32>,
    /// Right, anterior, superior.
    pub canonical_shape: [usize; 3],
    /// Millimetres, likewise.
    pub canonical_spacing: [f32; 3],
    /// For each plane and slice, the number of separate labelled pieces, 8-connected.
    pub components: BTreeMap<Plane, Vec<usize>>,
}

impl CaseSummary {
    /// What a user should know of how the mask at this address was read.
    pub fn note(&self, mask_address: &str) -> Option<Problem> {
        self.read_as_one.map(|value| Problem::read_as_one(mask_address, value))
    }
}

/// A label volume in file order.
#[derive(Clone, Debug)]
pub struct Mask {
    /// Its place in the world.
    pub geometry: Geometry,
    /// Its voxels.
    pub labels: Labels,
}

impl Mask {
    /// Decodes the bytes of the file at `address`.
    pub fn decode(address: &str, bytes: &[u8]) -> Result<Self, Problem> {
        let scan = decode_scan(address, bytes, 1)?;
        let voxels = scan.frames().next().expect("there is one frame");
        let labels = Labels::from_voxels(voxels).map_err(|error| Problem::new(address, error))?;
        Ok(Self { geometry: scan.geometry().clone(), labels })
    }

    /// As [`Self::decode`], for a dataset that declares its labels.
    pub fn decode_declared(address: &str, bytes: &[u8], declared: &[u16]) -> Result<Self, Problem> {
        let mut mask = Self::decode(address, bytes)?;
        let labels = &mut mask.labels;
        let binary = declared == [1];
        if binary {
            labels.make_binary();
        }
        let found = match labels.read_as_one {
            Some(value) if !binary => Some(value.to_string()),
            _ if labels.present.iter().all(|label| declared.contains(label)) => None,
            _ => Some(format!("{:?}", labels.present)),
        };
        if let Some(found) = found {
            let message = format!("it holds {found}, but the dataset's labels are {declared:?}");
            return Err(Problem::new(address, message));
        }
        Ok(mask)
    }
}

/// A case's files, not yet decoded.
pub(crate) struct FetchedCase {
    folder: Folder,
    files: CaseFiles,
    /// By name; channels may share a file.
    contents: BTreeMap<String, Bytes>,
}

/// A checked case, turned to canonical orientation.
pub(crate) struct LoadedCase {
    pub summary: CaseSummary,
    pub channels: Vec<Vec<f32>>,
    /// 0 for background, and `n` for the dataset's `n`th label.
    pub classes: Vec<u8>,
}

impl FetchedCase {
    pub async fn fetch(folder: &Folder, files: CaseFiles) -> Result<Self, Problems> {
        let mut names: Vec<_> = files.images.iter().map(|source| source.file.clone()).collect();
        names.dedup();
        names.push(files.mask.clone());
        let outcomes = futures::future::join_all(names.iter().map(|name| folder.read(name))).await;
        let (mut contents, mut problems) = (BTreeMap::new(), Problems::default());
        for (name, outcome) in names.into_iter().zip(outcomes) {
            let outcome = outcome.map_err(|error| Problem::new(folder.address(&name), error));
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
        Digest::of_value(&(images, self.mask_digest(), &self.files.labels))
    }

    /// Reports the problems of every file, not only the first.
    pub fn load(&self) -> Result<LoadedCase, Problems> {
        let CaseFiles { images, mask, labels } = &self.files;
        let mask_address = self.folder.address(mask);
        let mut problems = Problems::default();
        let mask =
            problems.check(Mask::decode_declared(&mask_address, &self.contents[mask], labels));
        let orientation = mask.as_ref().map(|mask| Orientation::of(mask.geometry.grid()));

        let mut channels = Vec::new();
        for sources in images.chunk_by(|a, b| a.file == b.file) {
            let address = self.folder.address(&sources[0].file);
            let scan = decode_scan(&address, &self.contents[&sources[0].file], sources[0].frames);
            let Some(scan) = problems.check(scan) else { continue };
            let same_grid = mask.as_ref().and_then(|mask| {
                problems.check(scan.grid().check_same(mask.geometry.grid()).map_err(|error| {
                    let message =
                        format!("it is not on the grid of its mask {mask_address}: {error}");
                    Problem::new(&address, message)
                }))
            });
            for source in sources {
                let voxels = scan.frames().nth(source.frame).expect("the frames were counted");
                problems
                    .check(check_intensities(voxels).map_err(|why| Problem::new(&address, why)));
                channels.extend(same_grid.and(orientation).map(|turn| turn.to_canonical(voxels)));
            }
        }
        problems.into_result()?;
        let (mask, orientation) = mask.zip(orientation).expect("a missing mask is a problem");

        let mut label_voxels: BTreeMap<u16, u64> = labels.iter().map(|&label| (label, 0)).collect();
        let mut classes = Vec::with_capacity(mask.labels.voxels.len());
        for run in mask.labels.voxels.chunk_by(|a, b| a == b) {
            label_voxels.entry(run[0]).and_modify(|count| *count += run.len() as u64);
            let class = labels.binary_search(&run[0]).map_or(0, |index| index as u8 + 1);
            classes.resize(classes.len() + run.len(), class);
        }
        let classes = orientation.to_canonical(&classes);
        let grid = mask.geometry.grid();
        let spacing = grid.spacing().map(|side| side as f32);
        let summary = CaseSummary {
            shape: grid.shape(),
            spacing,
            label_voxels,
            read_as_one: mask.labels.read_as_one,
            canonical_shape: orientation.canonical_shape(),
            canonical_spacing: orientation.per_canonical_axis(spacing),
            components: components_per_slice(orientation.canonical_shape(), &classes),
        };
        Ok(LoadedCase { summary, channels, classes })
    }
}

fn decode_scan(address: &str, bytes: &[u8], frames: usize) -> Result<Scan, Problem> {
    let scan = Scan::decode(bytes).map_err(|error| Problem::new(address, error))?;
    let found = scan.frames().len();
    if found != frames {
        let message = format!("it holds {found} 3D volumes, where {frames} belong");
        return Err(Problem::new(address, message));
    }
    Ok(scan)
}

fn check_intensities(voxels: &[f32]) -> Result<(), String> {
    match voxels.iter().filter(|value| !value.is_finite()).count() {
        0 if voxels.iter().all(|&value| value == voxels[0]) => {
            Err(format!("every voxel is {}, so it shows nothing", voxels[0]))
        }
        0 => Ok(()),
        count => Err(format!("{count} of its voxels are NaN or infinite; replace them")),
    }
}
