//! The three anatomical planes of a volume in canonical orientation.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use willis_imaging::{Connectivity, Region};

/// A direction to slice in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Plane {
    /// Rows run to the front, columns to the right.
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
    fn axes(self) -> [usize; 3] {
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

/// For each plane and slice, the number of separate pieces that all classes but background form.
pub(crate) fn components_per_slice(
    shape: [usize; 3],
    classes: &[u8],
) -> BTreeMap<Plane, Vec<usize>> {
    // Most slices are empty, which this finds with vector instructions.
    let mut marked = shape.map(|side| vec![0u8; side]);
    for (row, classes) in classes.chunks_exact(shape[0]).enumerate() {
        marked[0].iter_mut().zip(classes).for_each(|(mark, class)| *mark |= class);
        let any = classes.iter().fold(0, |any, class| any | class);
        marked[1][row % shape[1]] |= any;
        marked[2][row / shape[1]] |= any;
    }
    let counts = |plane: Plane| {
        let count = |(index, &mark): (usize, &u8)| {
            let slice = plane.slice(shape, index);
            if mark == 0 {
                0
            } else {
                let [rows, columns] = slice.size;
                let is_set =
                    |pixel: usize| classes[slice.voxel([pixel / columns, pixel % columns])] != 0;
                Region::from_fn([columns, rows, 1], is_set).components(Connectivity::Corners).len()
            }
        };
        (plane, marked[plane.axes()[0]].iter().enumerate().map(count).collect())
    };
    Plane::ALL.map(counts).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreground_is_found_in_the_slices_that_show_it() {
        let shape = [5, 4, 3];
        let mut classes = [0; 60];
        for [x, y, z] in [[0, 1, 2], [4, 2, 2]] {
            classes[x + 5 * (y + 4 * z)] = 2;
        }
        let found: Vec<_> = components_per_slice(shape, &classes).into_values().collect();
        assert_eq!(found, [vec![0, 0, 2], vec![0, 1, 1, 0], vec![1, 0, 0, 0, 1]]);
        assert_eq!(classes[Plane::Axial.slice(shape, 2).voxel([2, 4])], 2);
        assert_eq!(classes[Plane::Coronal.slice(shape, 2).voxel([2, 4])], 2);
        assert_eq!(classes[Plane::Sagittal.slice(shape, 0).voxel([2, 1])], 2);
    }
}
