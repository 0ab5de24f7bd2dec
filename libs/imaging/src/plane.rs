//! The three anatomical planes of a volume in canonical orientation.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A direction to slice in.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Plane {
    /// Rows run to the front, columns to the right.
    #[default]
    Axial,
    /// Rows run upwards, columns to the right.
    Coronal,
    /// Rows run upwards, columns to the front.
    Sagittal,
}

impl Plane {
    /// Every plane, in the order of the row-major axes that cross their slices.
    pub const ALL: [Self; 3] = [Self::Axial, Self::Coronal, Self::Sagittal];

    /// The canonical axes that cross the slices, the rows and the columns.
    pub fn axes(self) -> [usize; 3] {
        match self {
            Self::Axial => [2, 1, 0],
            Self::Coronal => [1, 2, 0],
            Self::Sagittal => [0, 2, 1],
        }
    }

    /// The number of slices in a volume of this canonical shape.
    pub fn slice_count(self, shape: [usize; 3]) -> usize {
        shape[self.axes()[0]]
    }

    /// One of those slices.
    pub fn slice(self, shape: [usize; 3], index: usize) -> Slice {
        let strides = [1, shape[0], shape[0] * shape[1]];
        let [across, rows, columns] = self.axes();
        Slice {
            size: [shape[rows], shape[columns]],
            start: index * strides[across],
            strides: [strides[rows], strides[columns]],
        }
    }
}

impl fmt::Display for Plane {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Where a slice's pixels lie in its volume.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    /// Rows and columns.
    pub size: [usize; 2],
    start: usize,
    strides: [usize; 2],
}

impl Slice {
    /// The index in the volume of the pixel at a row and column.
    pub fn voxel(&self, [row, column]: [usize; 2]) -> usize {
        self.start + row * self.strides[0] + column * self.strides[1]
    }
}
