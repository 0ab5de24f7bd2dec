//! Turning a volume so that its axes follow the anatomy, however the file stores them.

use serde::{Deserialize, Serialize};

use crate::Grid;

/// The swaps and flips between a file's axes and the canonical ones, which run as nearly as
/// possible to the right, to the front and upwards. Nothing is interpolated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orientation {
    file_shape: [usize; 3],
    /// For each canonical axis, the file's axis.
    file_axes: [usize; 3],
    /// For each canonical axis, whether the file runs the other way.
    reversed: [bool; 3],
}

impl Orientation {
    /// The orientation of a grid.
    pub fn of(grid: &Grid) -> Self {
        let along = |file_axis: usize, world_axis: usize| grid.direction(file_axis)[world_axis];
        // The axial axis is settled first, because slice scores are defined by it alone.
        let z =
            (1..3).fold(
                0,
                |best, axis| {
                    if along(axis, 2).abs() > along(best, 2).abs() { axis } else { best }
                },
            );
        let (a, b) = ((z + 1) % 3, (z + 2) % 3);
        let fit = |x, y| along(x, 0).abs() + along(y, 1).abs();
        let file_axes = if fit(a, b) >= fit(b, a) { [a, b, z] } else { [b, a, z] };
        Self {
            file_shape: grid.shape(),
            file_axes,
            reversed: [0, 1, 2].map(|axis| along(file_axes[axis], axis) < 0.0),
        }
    }

    /// Takes the file's own axes as canonical, as nnU-Net's default reader does.
    pub fn as_stored(grid: &Grid) -> Self {
        Self { file_shape: grid.shape(), file_axes: [0, 1, 2], reversed: [false; 3] }
    }

    /// With the canonical axes reordered as by NumPy's `transpose`: axis `a` of the new extent is
    /// axis `axes[a]` of the old.
    #[must_use]
    pub fn transposed(self, axes: [usize; 3]) -> Self {
        let old = crate::reversed(axes).map(|axis| 2 - axis);
        Self {
            file_axes: old.map(|axis| self.file_axes[axis]),
            reversed: old.map(|axis| self.reversed[axis]),
            ..self
        }
    }

    /// The file's axis that runs most nearly from feet to head.
    pub fn axial_axis(&self) -> usize {
        self.file_axes[2]
    }

    /// The shape after turning.
    pub fn canonical_shape(&self) -> [usize; 3] {
        self.per_canonical_axis(self.file_shape)
    }

    /// Reorders values that belong to the file's axes.
    pub fn per_canonical_axis<T: Copy>(&self, values: [T; 3]) -> [T; 3] {
        self.file_axes.map(|axis| values[axis])
    }

    /// Reorders a file's voxels into canonical order.
    pub fn to_canonical<T: Copy>(&self, voxels: &[T]) -> Vec<T> {
        let mut canonical = Vec::with_capacity(voxels.len());
        self.for_each_file_index(|index| canonical.push(voxels[index]));
        canonical
    }

    /// The inverse of [`Self::to_canonical`].
    pub fn to_file<T: Copy>(&self, canonical: &[T]) -> Vec<T> {
        let mut voxels = canonical.to_vec();
        let mut next = 0;
        self.for_each_file_index(|index| {
            voxels[index] = canonical[next];
            next += 1;
        });
        voxels
    }

    /// Visits the voxels in canonical order.
    fn for_each_file_index(&self, mut visit: impl FnMut(usize)) {
        let [xs, ys, zs] = [0, 1, 2].map(|axis| {
            let file_axis = self.file_axes[axis];
            let stride: usize = self.file_shape[..file_axis].iter().product();
            let mut offsets: Vec<_> = (0..self.file_shape[file_axis]).map(|i| i * stride).collect();
            if self.reversed[axis] {
                offsets.reverse();
            }
            offsets
        });
        for z in &zs {
            for y in &ys {
                xs.iter().for_each(|x| visit(x + y + z));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_storage_order_gives_the_same_anatomy() {
        let canonical_shape = [2, 3, 4];
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        for (world_axes, flips) in orders.into_iter().flat_map(|o| (0..8).map(move |f| (o, f))) {
            let shape = world_axes.map(|axis| canonical_shape[axis]);
            // A little obliquity, which must not change the answer.
            let mut affine = [[0.2; 4]; 3];
            for axis in 0..3 {
                affine[world_axes[axis]][axis] = if flips >> axis & 1 == 1 { -1.5 } else { 1.5 };
            }
            // Each voxel holds the index that it has in canonical order.
            let stored: Vec<usize> = (0..24)
                .map(|i| {
                    let at = [i % shape[0], i / shape[0] % shape[1], i / shape[0] / shape[1]];
                    let term = |axis: usize| {
                        let flipped = flips >> axis & 1 == 1;
                        let place = if flipped { shape[axis] - 1 - at[axis] } else { at[axis] };
                        place * [1, 2, 6][world_axes[axis]]
                    };
                    (0..3).map(term).sum()
                })
                .collect();

            let orientation = Orientation::of(&Grid::new(shape, affine).unwrap());
            let canonical = orientation.to_canonical(&stored);
            assert_eq!(orientation.canonical_shape(), canonical_shape);
            assert!(canonical.iter().copied().eq(0..24));
            assert_eq!(orientation.to_file(&canonical), stored);
        }
    }
}
