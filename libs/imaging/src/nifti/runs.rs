//! Reading a mask without ever holding a number for each voxel.

use super::{Geometry, MAX_SIDE, NiftiError, Stored, scaled_voxels};

/// Bytes that are compared at once.
const BLOCK: usize = 128;

/// The contents of a NIfTI file as stretches of equal voxels, over all its frames.
#[derive(Clone, Debug)]
pub struct Runs {
    /// Of every frame.
    pub geometry: Geometry,
    /// Of each stretch, scaled as in [`super::Scan`].
    pub values: Vec<f32>,
    /// Of each stretch, in voxels.
    pub lengths: Vec<u32>,
}

impl Runs {
    /// Reads a file's bytes.
    pub fn decode(bytes: &[u8]) -> Result<Self, NiftiError> {
        let Stored { mut header, geometry, data_type, raw } = Stored::decode(bytes)?;
        let (size, mut rest) = (data_type.size_of(), &raw[..]);
        let (mut firsts, mut lengths) = (Vec::new(), Vec::new());
        while !rest.is_empty() {
            // A stretch goes on for as long as the bytes equal those one voxel later.
            let length = common_prefix(rest, &rest[size..]) / size + 1;
            firsts.extend(&rest[..size]);
            lengths.push(length as u32);
            rest = &rest[length * size..];
        }
        let mut values = Vec::with_capacity(lengths.len());
        for row in firsts.chunks(MAX_SIDE * size) {
            header.fields.dim = [1, (row.len() / size) as u16, 1, 1, 1, 1, 1, 1];
            values.extend(scaled_voxels(&header, data_type, row.into())?);
        }
        Ok(Self { geometry, values, lengths })
    }

    /// The number of 3D volumes.
    pub fn frames(&self) -> usize {
        self.lengths.iter().map(|&length| length as usize).sum::<usize>()
            / self.geometry.grid().voxel_count()
    }
}

fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let blocks = a.as_chunks::<BLOCK>().0.iter().zip(b.as_chunks::<BLOCK>().0);
    let start = BLOCK * blocks.take_while(|(a, b)| a == b).count();
    start + a[start..].iter().zip(&b[start..]).take_while(|(a, b)| a == b).count()
}
