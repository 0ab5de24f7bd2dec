//! The header fields that place a volume in the world, and writing volumes under them.

use ndarray::{ArrayView, ShapeBuilder};
use nifti::writer::WriterOptions;
use nifti::{DataElement, NiftiHeader};

use super::{Header, NiftiError};
use crate::grid::{Affine, Grid};

const UNITS_MILLIMETRE: u8 = 2;
const TRANSFORM_SCANNER: i16 = 1;

/// A grid together with the exact header fields that state it. Tools disagree on whether the
/// qform or the sform wins, so a mask lines up with its scan everywhere only if it copies both.
#[derive(Clone, Debug)]
pub struct Geometry {
    grid: Grid,
    header: Box<NiftiHeader>,
}

impl Geometry {
    /// States a grid through the sform.
    pub fn new(grid: Grid) -> Self {
        let [srow_x, srow_y, srow_z] = grid.affine().map(|row| row.map(|v| v as f32));
        let [x, y, z] = grid.spacing().map(|v| v as f32);
        let header = Box::new(NiftiHeader {
            pixdim: [1.0, x, y, z, 1.0, 1.0, 1.0, 1.0],
            xyzt_units: UNITS_MILLIMETRE,
            qform_code: 0,
            sform_code: TRANSFORM_SCANNER,
            srow_x,
            srow_y,
            srow_z,
            ..NiftiHeader::default()
        });
        Self { grid, header }
    }

    /// Takes the geometry alone: a header's free text can name the patient.
    pub(super) fn of(header: &Header) -> Result<Self, NiftiError> {
        let (source, dims) = (&header.fields, header.sides());
        let shape = [0, 1, 2].map(|axis| dims.get(axis).map_or(1, |&side| side.into()));
        let header = Box::new(NiftiHeader {
            pixdim: source.pixdim,
            xyzt_units: source.xyzt_units,
            qform_code: source.qform_code,
            sform_code: source.sform_code,
            quatern_b: source.quatern_b,
            quatern_c: source.quatern_c,
            quatern_d: source.quatern_d,
            quatern_x: source.quatern_x,
            quatern_y: source.quatern_y,
            quatern_z: source.quatern_z,
            srow_x: source.srow_x,
            srow_y: source.srow_y,
            srow_z: source.srow_z,
            ..NiftiHeader::default()
        });
        let stated = [1, 2, 3].map(|axis| source.pixdim[axis].into());
        Ok(Self { grid: Grid::new(shape, affine(source))?.with_stated_spacing(stated), header })
    }

    /// The grid.
    pub fn grid(&self) -> &Grid {
        &self.grid
    }

    /// Whether the header says where the volume lies, and not only how large its voxels are.
    pub fn has_transform(&self) -> bool {
        self.header.sform_code > 0 || self.header.qform_code > 0
    }

    /// The bytes of a `.nii.gz` file that holds one or more frames of `voxels` on this grid.
    pub fn encode<T>(&self, voxels: &[T]) -> Result<Vec<u8>, NiftiError>
    where
        T: DataElement + bytemuck::Pod,
    {
        let mut dims = self.grid.shape().to_vec();
        dims.extend(Some(voxels.len() / self.grid.voxel_count()).filter(|&frames| frames != 1));
        let array = ArrayView::from_shape(dims.f(), voxels).expect("the frames fill the grid");
        // The `nifti` crate writes to paths only.
        let file =
            tempfile::Builder::new().suffix(".nii.gz").tempfile().map_err(NiftiError::Temporary)?;
        WriterOptions::new(file.path())
            .reference_header(&self.header)
            .write_nifti(&array)
            .map_err(|error| NiftiError::Temporary(std::io::Error::other(error)))?;
        std::fs::read(file.path()).map_err(NiftiError::Temporary)
    }

    /// As [`Self::encode`], in the narrowest type that holds the labels.
    pub fn encode_labels(&self, labels: &[u16]) -> Result<Vec<u8>, NiftiError> {
        if labels.iter().all(|&label| label <= u8::MAX.into()) {
            self.encode(&labels.iter().map(|&label| label as u8).collect::<Vec<_>>())
        } else {
            self.encode(labels)
        }
    }
}

/// The sform if there is one, else the qform, else the voxel sizes alone; in millimetres.
fn affine(header: &NiftiHeader) -> Affine {
    let side = |axis: usize| match f64::from(header.pixdim[axis + 1]).abs() {
        0.0 => 1.0,
        side => side,
    };
    let affine = if header.sform_code > 0 {
        [header.srow_x, header.srow_y, header.srow_z].map(|row| row.map(f64::from))
    } else if header.qform_code > 0 {
        let handedness = if header.pixdim[0] < 0.0 { -1.0 } else { 1.0 };
        let rotation = rotation([header.quatern_b, header.quatern_c, header.quatern_d]);
        let origin = [header.quatern_x, header.quatern_y, header.quatern_z];
        [0, 1, 2].map(|row| {
            let [x, y, z] = rotation[row];
            [x * side(0), y * side(1), z * side(2) * handedness, origin[row].into()]
        })
    } else {
        [0, 1, 2].map(|row| [0, 1, 2, 3].map(|axis| if axis == row { side(row) } else { 0.0 }))
    };
    let millimetres = match header.xyzt_units & 0b111 {
        1 => 1e3,
        3 => 1e-3,
        _ => 1.0,
    };
    affine.map(|row| row.map(|value| value * millimetres))
}

/// The matrix of a unit quaternion whose real part is left implicit.
fn rotation(imaginary: [f32; 3]) -> [[f64; 3]; 3] {
    let [b, c, d] = imaginary.map(f64::from);
    // For a half turn the real part is 0, and the root would magnify 32-bit rounding into an angle.
    let a = match 1.0 - (b * b + c * c + d * d) {
        square if square < 3.0 * f64::from(f32::EPSILON) => 0.0,
        square => square.sqrt(),
    };
    [
        [a * a + b * b - c * c - d * d, 2.0 * (b * c - a * d), 2.0 * (b * d + a * c)],
        [2.0 * (b * c + a * d), a * a + c * c - b * b - d * d, 2.0 * (c * d - a * b)],
        [2.0 * (b * d - a * c), 2.0 * (c * d + a * b), a * a + d * d - b * b - c * c],
    ]
}
