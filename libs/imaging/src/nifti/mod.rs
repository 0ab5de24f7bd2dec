//! NIfTI-1 and NIfTI-2, plain or gzipped, from bytes; and NIfTI-1 to bytes.

mod geometry;
mod header;
mod runs;

use std::io::{self, Read};

use flate2::read::MultiGzDecoder;
use nifti::{InMemNiftiVolume, NiftiType};

pub use self::geometry::Geometry;
use self::header::Header;
pub use self::header::join_pair;
pub use self::runs::Runs;
use crate::{Grid, GridError};

/// Over all frames of a file. A 1024 x 1024 x 1024 volume has this many.
const MAX_VOXELS: usize = 1 << 30;
/// The longest side that NIfTI-1, in which masks are written, can state.
const MAX_SIDE: usize = i16::MAX as usize;

/// A file's name without its ending, if it is a single NIfTI file or the header of a pair.
pub fn nifti_stem(name: &str) -> Option<&str> {
    let lower = name.to_ascii_lowercase();
    let plain = lower.strip_suffix(".gz").unwrap_or(&lower);
    let stem = plain.strip_suffix(".nii").or(plain.strip_suffix(".hdr"))?;
    Some(&name[..stem.len()])
}

/// Why bytes could not be read or written as a volume.
#[derive(Debug, thiserror::Error)]
pub enum NiftiError {
    /// Too short, or without the format's marks.
    #[error("it is not a NIfTI file, or ends within its header")]
    NotNifti,
    /// NIfTI's predecessor.
    #[error(
        "it is in the Analyze format, which does not tell left from right; convert it to NIfTI"
    )]
    Analyze,
    /// The header of a pair, by itself.
    #[error("it is a header with no image file; a pair is named NAME.hdr and NAME.img")]
    NoImage,
    /// A valid file whose voxels are of this kind.
    #[error("its voxels are {0}; save it with one real number of up to 64 bits for each")]
    Unsupported(&'static str),
    /// The header's `dim` is no number of axes followed by their lengths.
    #[error("its header is invalid (dim = {0:?} is not a shape)")]
    Shape([i64; 8]),
    /// More voxels than any scan has.
    #[error(
        "its shape {0:?} exceeds the limit of {MAX_VOXELS} voxels, or of {MAX_SIDE} along an axis"
    )]
    TooLarge(Vec<i64>),
    /// The file ends early.
    #[error("it is cut short: the header promises {expected} bytes of voxels, but {found} follow")]
    Truncated {
        /// Bytes by the header.
        expected: usize,
        /// Bytes in the file.
        found: usize,
    },
    /// Decompression failed.
    #[error("it is damaged or cut short ({0})")]
    Damaged(io::Error),
    /// The temporary file that writing needs failed.
    #[error("a temporary file failed ({0})")]
    Temporary(io::Error),
    /// The header contradicts the format.
    #[error("its header is invalid ({0})")]
    Format(nifti::NiftiError),
    /// The header places the volume nowhere.
    #[error(transparent)]
    Grid(#[from] GridError),
}

/// The contents of a NIfTI file: one or more frames on one grid.
#[derive(Clone, Debug)]
pub struct Scan {
    geometry: Geometry,
    /// Scaled by the header's slope and intercept; frame after frame.
    voxels: Vec<f32>,
}

/// A file's voxels as it stores them.
struct Stored {
    header: Header,
    geometry: Geometry,
    data_type: NiftiType,
    raw: Vec<u8>,
}

impl Stored {
    /// Memory follows what the file holds, not what its header claims.
    fn decode(bytes: &[u8]) -> Result<Self, NiftiError> {
        let mut file = decompressed(bytes);
        let header = Header::read(&mut file)?;
        if header.is_of_pair {
            return Err(NiftiError::NoImage);
        }
        let (geometry, data_type) = (Geometry::of(&header)?, header.data_type()?);

        skip(&mut file, header.gap())?;
        let voxel_count: usize = header.sides().iter().map(|&side| usize::from(side)).product();
        let (expected, mut raw) = (voxel_count * data_type.size_of(), Vec::new());
        match file.by_ref().take(expected as u64).read_to_end(&mut raw) {
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                return Err(NiftiError::Damaged(error));
            }
            _ if raw.len() < expected => {
                return Err(NiftiError::Truncated { expected, found: raw.len() });
            }
            _ => {}
        }
        // Gzip's checksum is only verified at the end of the stream.
        skip(&mut file, u64::MAX)?;
        Ok(Self { header, geometry, data_type, raw })
    }
}

impl Scan {
    /// Reads a file's bytes.
    pub fn decode(bytes: &[u8]) -> Result<Self, NiftiError> {
        let Stored { header, geometry, data_type, raw } = Stored::decode(bytes)?;
        Ok(Self { geometry, voxels: scaled_voxels(&header, data_type, raw)? })
    }

    /// The header's geometry, for writing another volume on the same grid.
    pub fn geometry(&self) -> &Geometry {
        &self.geometry
    }

    /// The grid of every frame.
    pub fn grid(&self) -> &Grid {
        self.geometry.grid()
    }

    /// The volumes along the fourth and later axes; one for a 3D file.
    pub fn frames(&self) -> impl ExactSizeIterator<Item = &[f32]> {
        self.voxels.chunks_exact(self.grid().voxel_count())
    }
}

impl Geometry {
    /// Reads no further than a file's header.
    pub fn decode(bytes: &[u8]) -> Result<Self, NiftiError> {
        Self::of(&Header::read(decompressed(bytes))?)
    }
}

fn decompressed(bytes: &[u8]) -> Box<dyn Read + '_> {
    if bytes.starts_with(&[0x1f, 0x8b]) {
        Box::new(MultiGzDecoder::new(bytes))
    } else {
        Box::new(bytes)
    }
}

fn read_up_to(file: impl Read, limit: usize) -> Result<Vec<u8>, NiftiError> {
    let mut bytes = Vec::new();
    file.take(limit as u64).read_to_end(&mut bytes).map_err(NiftiError::Damaged)?;
    Ok(bytes)
}

fn skip(file: impl Read, count: u64) -> Result<u64, NiftiError> {
    io::copy(&mut file.take(count), &mut io::sink()).map_err(NiftiError::Damaged)
}

/// Scales in 64-bit floating point. The `nifti` crate's own conversions cast to the target type
/// first, which empties masks that are stored as scaled integers.
fn scaled_voxels(
    header: &Header,
    data_type: NiftiType,
    raw: Vec<u8>,
) -> Result<Vec<f32>, NiftiError> {
    // Writers mark "no scaling" with a slope of 0 or NaN.
    let [slope, intercept] = match header.scaling {
        [slope, _] if slope == 0.0 || !slope.is_finite() => [1.0, 0.0],
        [slope, intercept] if !intercept.is_finite() => [slope, 0.0],
        scaling => scaling,
    };
    let volume =
        InMemNiftiVolume::from_raw_data(&header.fields, raw).map_err(NiftiError::Format)?;
    macro_rules! scale {
        ($stored:ty) => {{
            let stored = volume.into_nifti_typed_data::<$stored>().map_err(NiftiError::Format)?;
            Ok(stored.into_iter().map(|v| (v as f64 * slope + intercept) as f32).collect())
        }};
    }
    match data_type {
        NiftiType::Uint8 => scale!(u8),
        NiftiType::Int8 => scale!(i8),
        NiftiType::Uint16 => scale!(u16),
        NiftiType::Int16 => scale!(i16),
        NiftiType::Uint32 => scale!(u32),
        NiftiType::Int32 => scale!(i32),
        NiftiType::Uint64 => scale!(u64),
        NiftiType::Int64 => scale!(i64),
        NiftiType::Float32 => scale!(f32),
        NiftiType::Float64 => scale!(f64),
        other => unreachable!("the header refuses {other:?}"),
    }
}
