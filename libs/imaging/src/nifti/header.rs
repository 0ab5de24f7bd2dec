//! The headers of NIfTI-1 and NIfTI-2, and joining one to its image file.

use std::array::from_fn;
use std::io::{Read, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use nifti::{Endianness, NiftiHeader, NiftiType};

use super::{MAX_SIDE, MAX_VOXELS, NiftiError, decompressed, read_up_to};

const VERSION_1_BYTES: usize = 348;
const VERSION_2_BYTES: usize = 540;
/// In a single file, these follow the header and announce extensions.
const EXTENDER_BYTES: usize = 4;

/// A header whose shape is within the limits.
pub(super) struct Header {
    /// As NIfTI-1 holds them, whatever the file's version.
    pub fields: NiftiHeader,
    /// The slope and the intercept as stated, since NIfTI-2's have 64 bits.
    pub scaling: [f64; 2],
    /// Whether the voxels are in a file of their own.
    pub is_of_pair: bool,
    /// Where the voxels start in their file.
    offset: u64,
    bytes: Vec<u8>,
}

impl Header {
    /// Reads no further than its end.
    pub fn read(mut file: impl Read) -> Result<Self, NiftiError> {
        let mut bytes = read_up_to(&mut file, VERSION_1_BYTES)?;
        match (bytes.get(4..8), bytes.get(344..348)) {
            (_, Some(b"n+1\0" | b"ni1\0")) => Self::of_version_1(bytes),
            (Some(b"n+2\0" | b"ni2\0"), _) => {
                bytes.extend(read_up_to(file, VERSION_2_BYTES - VERSION_1_BYTES)?);
                Self::of_version_2(bytes)
            }
            (_, Some(_)) if byte_order(&bytes, VERSION_1_BYTES).is_some() => {
                Err(NiftiError::Analyze)
            }
            _ => Err(NiftiError::NotNifti),
        }
    }

    fn of_version_1(bytes: Vec<u8>) -> Result<Self, NiftiError> {
        let fields = NiftiHeader::from_reader(&bytes[..]).map_err(NiftiError::Format)?;
        // The format's sides are signed, and the crate's are not.
        checked_dim(fields.dim.map(|side| (side as i16).into()))?;
        Ok(Self {
            scaling: [fields.scl_slope, fields.scl_inter].map(f64::from),
            is_of_pair: fields.magic[1] == b'i',
            offset: fields.vox_offset as u64,
            fields,
            bytes,
        })
    }

    /// The places are those of `nifti2.h`. The transforms lose no more than in any NIfTI-1 file.
    fn of_version_2(bytes: Vec<u8>) -> Result<Self, NiftiError> {
        let order = byte_order(&bytes, VERSION_2_BYTES)
            .filter(|_| bytes.len() == VERSION_2_BYTES)
            .ok_or(NiftiError::NotNifti)?;
        macro_rules! at {
            ($type:ty, $place:expr) => {
                <$type>::from_le_bytes(swapped(from_fn(|byte| bytes[$place + byte]), order))
            };
        }
        let real = |place: usize| at!(f64, place) as f32;
        let [srow_x, srow_y, srow_z] = [400, 432, 464].map(|row| from_fn(|i| real(row + 8 * i)));
        let [quatern_b, quatern_c, quatern_d, quatern_x, quatern_y, quatern_z] =
            from_fn(|i| real(352 + 8 * i));
        let fields = NiftiHeader {
            datatype: at!(i16, 12),
            bitpix: at!(i16, 14),
            dim: checked_dim(from_fn(|i| at!(i64, 16 + 8 * i)))?,
            pixdim: from_fn(|i| real(104 + 8 * i)),
            qform_code: at!(i32, 344) as i16,
            sform_code: at!(i32, 348) as i16,
            quatern_b,
            quatern_c,
            quatern_d,
            quatern_x,
            quatern_y,
            quatern_z,
            srow_x,
            srow_y,
            srow_z,
            xyzt_units: at!(i32, 500) as u8,
            endianness: order,
            ..NiftiHeader::default()
        };
        Ok(Self {
            fields,
            scaling: [at!(f64, 176), at!(f64, 184)],
            is_of_pair: bytes[5] == b'i',
            offset: at!(i64, 168).max(0) as u64,
            bytes,
        })
    }

    /// The length of each axis.
    pub fn sides(&self) -> &[u16] {
        &self.fields.dim[1..=self.fields.dim[0].into()]
    }

    /// In a single file, the bytes between the header and the voxels.
    pub fn gap(&self) -> u64 {
        self.offset.saturating_sub(self.bytes.len() as u64).max(EXTENDER_BYTES as u64)
    }

    /// The type of the voxels, if each is one real number.
    pub fn data_type(&self) -> Result<NiftiType, NiftiError> {
        use NiftiType::{Complex64, Complex128, Complex256, Float128, Rgb24, Rgba32};
        match self.fields.data_type().map_err(NiftiError::Format)? {
            Rgb24 | Rgba32 => Err(NiftiError::Unsupported("colours")),
            Complex64 | Complex128 | Complex256 => Err(NiftiError::Unsupported("complex numbers")),
            // Its layout is that of the machine that wrote it.
            Float128 => Err(NiftiError::Unsupported("128-bit numbers")),
            real => Ok(real),
        }
    }
}

/// The single file that holds the same as a `.hdr` file and its `.img` file. Voxels may start
/// like gzip's own mark, so the caller says whether they are compressed.
pub fn join_pair(header: &[u8], image: &[u8], is_gzipped: bool) -> Result<Vec<u8>, NiftiError> {
    let Header { fields, offset, mut bytes, .. } = Header::read(decompressed(header))?;
    let (offset, order) =
        (offset.saturating_add((bytes.len() + EXTENDER_BYTES) as u64), fields.endianness);
    if bytes.len() == VERSION_1_BYTES {
        bytes[345] = b'+';
        bytes[108..112].copy_from_slice(&swapped((offset as f32).to_le_bytes(), order));
    } else {
        bytes[5] = b'+';
        bytes[168..176].copy_from_slice(&swapped(offset.to_le_bytes(), order));
    }
    bytes.extend([0; EXTENDER_BYTES]);
    if is_gzipped {
        // Gzip streams that follow each other are one stream.
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        bytes = encoder.write_all(&bytes).and_then(|()| encoder.finish()).expect("it is in memory");
    }
    bytes.extend(image);
    Ok(bytes)
}

/// A header starts with its own length, which shows the byte order.
fn byte_order(bytes: &[u8], length: usize) -> Option<Endianness> {
    [Endianness::Little, Endianness::Big]
        .into_iter()
        .find(|&order| bytes.starts_with(&swapped((length as u32).to_le_bytes(), order)))
}

/// From little-endian to this order, or back.
fn swapped<const N: usize>(mut bytes: [u8; N], order: Endianness) -> [u8; N] {
    if order == Endianness::Big {
        bytes.reverse();
    }
    bytes
}

/// The number of axes, and then the length of each.
fn checked_dim(dim: [i64; 8]) -> Result<[u16; 8], NiftiError> {
    let sides = usize::try_from(dim[0]).ok().and_then(|axes| dim.get(1..=axes));
    let sides = sides
        .filter(|sides| !sides.is_empty() && sides.iter().all(|&side| side > 0))
        .ok_or(NiftiError::Shape(dim))?;
    let voxels = sides.iter().copied().fold(1, i64::saturating_mul);
    if voxels > MAX_VOXELS as i64 || sides.iter().any(|&side| side > MAX_SIDE as i64) {
        return Err(NiftiError::TooLarge(sides.into()));
    }
    Ok(dim.map(|side| side as u16))
}
