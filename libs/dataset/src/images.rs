//! A case's channels, read and checked.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use willis_imaging::{Geometry, Grid, GridError, Orientation, Region, Scan, reversed};

use crate::{Problem, Problems};

/// Which volumes of a file are channels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frames {
    /// The length that the file's fourth axis must have.
    pub count: usize,
    /// Indices along it.
    pub used: Vec<usize>,
}

/// A file with one or more channels.
#[derive(Clone, Debug)]
pub struct ImageFile {
    /// Its path or URL.
    pub address: String,
    /// Its contents.
    pub bytes: Bytes,
    /// The first of these that fits the file counts.
    pub readings: Vec<Frames>,
}

/// The channels of a scan, on the grid of the first and in the order of its file.
#[derive(Clone, Debug)]
pub struct Images {
    /// The first channel's.
    pub geometry: Geometry,
    /// Finite, and not constant.
    pub channels: Vec<Vec<f32>>,
    /// The addresses of the files that lay on another grid.
    pub resampled: Vec<String>,
}

/// The measures of a scan that planning goes by. Triples are in row-major order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Look {
    /// In millimetres.
    pub spacing: [f64; 3],
    /// In voxels.
    pub extent: [usize; 3],
    /// Of the box around the voxels where any channel is not 0.
    pub cropped: [usize; 3],
    /// The share of voxels where all are 0.
    pub zero_share: f64,
}

impl Images {
    /// Reports the problems of every file. The first must have the voxels of `reference`, given
    /// with the words that name it, in any axis order.
    pub fn decode(
        files: &[ImageFile],
        reference: Option<(String, Grid)>,
    ) -> Result<Self, Problems> {
        let (mut first, mut problems) = (None::<Geometry>, Problems::default());
        let (mut channels, mut resampled) = (Vec::new(), Vec::new());
        for (index, ImageFile { address, bytes, readings }) in files.iter().enumerate() {
            let Some((scan, used)) = problems.check(decode_scan(address, bytes, readings)) else {
                continue;
            };
            let problem = |why: String| Problem::new(address, why);
            if index == 0 {
                first = Some(scan.geometry().clone());
                if let Some((name, grid)) = &reference {
                    problems.check(check_reference(scan.grid(), name, grid).map_err(problem));
                }
            }
            // If the first file is unreadable, the others are only checked.
            let target = first.as_ref().unwrap_or(scan.geometry());
            for &frame in used {
                let voxels = scan.frames().nth(frame).expect("the frames were counted");
                let channel = check_intensities(voxels).and_then(|()| {
                    if let Some(voxels) = reordered(voxels, scan.grid(), target.grid()) {
                        return Ok(voxels);
                    }
                    resampled.push(address.clone());
                    resample(voxels, scan.geometry(), target).map_err(|why| {
                        format!("it cannot be brought onto the grid of {}: {why}", files[0].address)
                    })
                });
                channels.extend(problems.check(channel.map_err(problem)));
            }
        }
        problems.into_result()?;
        resampled.dedup();
        Ok(Self { geometry: first.expect("a scan has a channel"), channels, resampled })
    }

    /// Its measures, once it is turned.
    pub fn look(&self, orientation: Orientation) -> Look {
        let grid = self.geometry.grid();
        let marked = nonzero(grid.shape(), &self.channels);
        let cropped = bounds(&marked).map(|range| range.len());
        Look {
            spacing: reversed(orientation.per_canonical_axis(grid.spacing())),
            extent: reversed(orientation.canonical_shape()),
            cropped: reversed(orientation.per_canonical_axis(cropped)),
            zero_share: 1.0 - marked.count() as f64 / grid.voxel_count() as f64,
        }
    }
}

/// The voxels where any channel is not 0.
pub(crate) fn nonzero(shape: [usize; 3], channels: &[Vec<f32>]) -> Region {
    let each: Vec<_> =
        channels.iter().map(|own| Region::from_fn(shape, |i| own[i] != 0.0)).collect();
    Region::union(shape, &each)
}

/// The box around a region that is not empty; the first axis varies fastest.
pub(crate) fn bounds(region: &Region) -> [std::ops::Range<usize>; 3] {
    let boxes =
        region.rows().map(|(columns, row, slice)| [columns, row..row + 1, slice..slice + 1]);
    let around =
        boxes.reduce(|a, b| [0, 1, 2].map(|i| a[i].start.min(b[i].start)..a[i].end.max(b[i].end)));
    around.expect("a channel that is not constant has a voxel that is not 0")
}

fn decode_scan<'a>(
    address: &str,
    bytes: &[u8],
    readings: &'a [Frames],
) -> Result<(Scan, &'a [usize]), Problem> {
    let scan = Scan::decode(bytes).map_err(|error| Problem::new(address, error))?;
    let found = scan.frames().len();
    match readings.iter().find(|reading| reading.count == found) {
        Some(reading) => Ok((scan, &reading.used)),
        None => {
            let message =
                format!("it holds {found} 3D volumes, where {} belong", readings[0].count);
            Err(Problem::new(address, message))
        }
    }
}

fn check_reference(grid: &Grid, name: &str, reference: &Grid) -> Result<(), String> {
    Orientation::towards(reference, grid).map(drop).map_err(|error| {
        let advice = match error {
            GridError::Shapes(..) => "; the first channel must be one that the mask was drawn on",
            _ => "",
        };
        format!("it is not on the grid of {name}: {error}{advice}")
    })
}

/// In the order of `target`, if that has the same voxels.
fn reordered(voxels: &[f32], grid: &Grid, target: &Grid) -> Option<Vec<f32>> {
    if grid.check_same(target).is_ok() {
        return Some(voxels.into());
    }
    Some(Orientation::towards(grid, target).ok()?.to_canonical(voxels))
}

fn resample(voxels: &[f32], own: &Geometry, target: &Geometry) -> Result<Vec<f32>, String> {
    if !own.has_transform() || !target.has_transform() {
        return Err("one of them has neither a qform nor an sform to say where it lies".into());
    }
    let voxels = own.grid().resample(voxels, target.grid()).map_err(|error| error.to_string())?;
    check_intensities(&voxels).map(|()| voxels)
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
