//! Single-file NIfTI-1, plain or gzipped, from and to bytes.

mod geometry;
mod runs;

use std::io::{self, Read};

use flate2::read::MultiGzDecoder;
use nifti::{InMemNiftiVolume, NiftiHeader, NiftiType};

pub use self::geometry::Geometry;
pub use self::runs::Runs;
use crate::{Grid, GridError};

const HEADER_BYTES: usize = 348;
/// The header, and the four bytes that announce extensions.
const FIRST_VOXEL_OFFSET: usize = 352;
/// Over all frames of a file. A 1024 x 1024 x 1024 volume has this many.
const MAX_VOXELS: u128 = 1 << 30;

/// A file's name without `.nii` or `.nii.gz`, if it ends so.
pub fn nifti_stem(name: &str) -> Option<&str> {
    let lower = name.to_ascii_lowercase();
    let stem = lower.strip_suffix(".nii.gz").or(lower.strip_suffix(".nii"))?;
    Some(&name[..stem.len()])
}

/// Why bytes could not be read or written as a volume.
#[derive(Debug, thiserror::Error)]
pub enum NiftiError {
    /// Too short, or without the format's marks.
    #[error("it is not a NIfTI-1 file")]
    NotNifti,
    /// A valid file of a kind that cannot be read.
    #[error("{0} cannot be read; save it as a single NIfTI-1 file of real numbers")]
    Unsupported(String),
    /// More voxels than any scan has.
    #[error("its shape {0:?} exceeds the limit of {MAX_VOXELS} voxels")]
    TooLarge(Vec<u16>),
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
    header: NiftiHeader,
    geometry: Geometry,
    data_type: NiftiType,
    raw: Vec<u8>,
}

impl Stored {
    /// Memory follows what the file holds, not what its header claims.
    fn decode(bytes: &[u8]) -> Result<Self, NiftiError> {
        let mut file = decompressed(bytes);
        let header = parse_header(&read_up_to(&mut file, HEADER_BYTES)?)?;
        let dims = header.dim().map_err(NiftiError::Format)?;
        let voxel_count: u128 = dims.iter().map(|&side| u128::from(side)).product();
        if voxel_count > MAX_VOXELS {
            return Err(NiftiError::TooLarge(dims.to_vec()));
        }
        let geometry = Geometry::of(&header, dims)?;
        let data_type = header.data_type().map_err(NiftiError::Format)?;

        let extensions = (header.vox_offset as usize).max(FIRST_VOXEL_OFFSET) - HEADER_BYTES;
        skip(&mut file, extensions as u64)?;
        let expected = voxel_count as usize * data_type.size_of();
        let raw = read_up_to(&mut file, expected)?;
        if raw.len() < expected {
            return Err(NiftiError::Truncated { expected, found: raw.len() });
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
        let header = parse_header(&read_up_to(decompressed(bytes), HEADER_BYTES)?)?;
        Self::of(&header, header.dim().map_err(NiftiError::Format)?)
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

fn parse_header(bytes: &[u8]) -> Result<NiftiHeader, NiftiError> {
    let unsupported = |kind: &str| Err(NiftiError::Unsupported(kind.into()));
    match (bytes.get(4..8), bytes.get(344..348)) {
        (_, Some(b"n+1\0")) => NiftiHeader::from_reader(bytes).map_err(NiftiError::Format),
        (_, Some(b"ni1\0")) => unsupported("a header and image pair"),
        (Some(b"n+2\0" | b"ni2\0"), _) => unsupported("NIfTI-2"),
        _ => Err(NiftiError::NotNifti),
    }
}

/// Scales in 64-bit floating point. The `nifti` crate's own conversions cast to the target type
/// first, which empties masks that are stored as scaled integers.
fn scaled_voxels(
    header: &NiftiHeader,
    data_type: NiftiType,
    raw: Vec<u8>,
) -> Result<Vec<f32>, NiftiError> {
    // Writers mark "no scaling" with a slope of 0 or NaN.
    let (slope, intercept) = match (f64::from(header.scl_slope), f64::from(header.scl_inter)) {
        (slope, _) if slope == 0.0 || !slope.is_finite() => (1.0, 0.0),
        (slope, intercept) if !intercept.is_finite() => (slope, 0.0),
        scaling => scaling,
    };
    let volume = InMemNiftiVolume::from_raw_data(header, raw).map_err(NiftiError::Format)?;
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
        other => Err(NiftiError::Unsupported(format!("voxels of type {other:?}"))),
    }
}
