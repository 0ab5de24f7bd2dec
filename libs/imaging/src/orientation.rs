//! Turning a volume so that its axes follow the anatomy, however the file stores them.

use serde::{Deserialize, Serialize};

use crate::grid::dot;
use crate::{Grid, GridError};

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
        // At exactly 45 degrees two axes fit equally well. The choice then goes by where they point,
        // not by their order or their sense in the file.
        let pointing = |file_axis, world_axis| {
            grid.direction(file_axis).map(|part| part * along(file_axis, world_axis).signum())
        };
        // The axial axis is settled first, because slice scores are defined by it alone.
        let upwards = |axis| (along(axis, 2).abs(), pointing(axis, 2));
        let z =
            (1..3).fold(0, |best, axis| if upwards(axis) > upwards(best) { axis } else { best });
        let (a, b) = ((z + 1) % 3, (z + 2) % 3);
        let fit = |x, y| (along(x, 0).abs() + along(y, 1).abs(), pointing(x, 0));
        let file_axes = if fit(a, b) >= fit(b, a) { [a, b, z] } else { [b, a, z] };
        Self {
            file_shape: grid.shape(),
            file_axes,
            reversed: [0, 1, 2].map(|axis| along(file_axes[axis], axis) < 0.0),
        }
    }

    /// Takes the axes of `target` as canonical, if `grid` has the same voxels in any order.
    pub fn towards(grid: &Grid, target: &Grid) -> Result<Self, GridError> {
        let along = |file_axis, axis| dot(grid.direction(file_axis), target.direction(axis));
        let file_axes = [0, 1, 2].map(|axis| {
            let fit = |file_axis| along(file_axis, axis).abs();
            (1..3).fold(0, |best, own| if fit(own) > fit(best) { own } else { best })
        });
        let reversed = [0, 1, 2].map(|axis| along(file_axes[axis], axis) < 0.0);
        let orientation = match (0..3).all(|axis| file_axes.contains(&axis)) {
            true => Self { file_shape: grid.shape(), file_axes, reversed },
            false => Self::as_stored(grid),
        };
        orientation.turn(grid).check_same(target).map(|()| orientation)
    }

    /// The grid of [`Self::to_canonical`]'s voxels, given the file's.
    pub(crate) fn turn(&self, grid: &Grid) -> Grid {
        let (mut first, mut affine) = ([0; 3], *grid.affine());
        for (axis, (file_axis, reversed)) in
            self.file_axes.into_iter().zip(self.reversed).enumerate()
        {
            first[file_axis] = if reversed { self.file_shape[file_axis] - 1 } else { 0 };
            for (row, own) in affine.iter_mut().zip(grid.affine()) {
                row[axis] = if reversed { -own[file_axis] } else { own[file_axis] };
            }
        }
        affine.iter_mut().zip(grid.world(first)).for_each(|(row, origin)| row[3] = origin);
        Grid::new(self.canonical_shape(), affine)
            .expect("swaps and flips keep a transform invertible")
            .with_stated_spacing(self.per_canonical_axis(grid.spacing()))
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
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::SparseMask;

    /// The same volume stored with other axes, and for each of its voxels the index in the original.
    fn stored_as(grid: &Grid, axes: [usize; 3], flips: [bool; 3]) -> (Grid, Vec<usize>) {
        let ([columns, rows, _], shape) = (grid.shape(), axes.map(|axis| grid.shape()[axis]));
        let original = |at: [usize; 3]| {
            let mut voxel = [0; 3];
            (0..3)
                .for_each(|i| voxel[axes[i]] = if flips[i] { shape[i] - 1 - at[i] } else { at[i] });
            voxel
        };
        let origin = grid.world(original([0; 3]));
        let affine = [0, 1, 2].map(|row| {
            let [x, y, z] =
                [0, 1, 2].map(|i| grid.affine()[row][axes[i]] * if flips[i] { -1.0 } else { 1.0 });
            [x, y, z, origin[row]]
        });
        let index = |i: usize| {
            let [x, y, z] =
                original([i % shape[0], i / shape[0] % shape[1], i / shape[0] / shape[1]]);
            x + columns * (y + rows * z)
        };
        (Grid::new(shape, affine).unwrap(), (0..grid.voxel_count()).map(index).collect())
    }

    fn every_order() -> impl Iterator<Item = ([usize; 3], [bool; 3])> {
        let orders = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];
        let flips = |bits: u8| [0, 1, 2].map(|axis| bits >> axis & 1 == 1);
        orders.into_iter().flat_map(move |axes| (0..8).map(move |bits| (axes, flips(bits))))
    }

    #[test]
    fn every_storage_order_gives_the_same_anatomy() {
        // A little obliquity, which must not change the answer.
        let affine = [[1.5, 0.2, 0.2, 1.], [0.2, 1.5, 0.2, 2.], [0.2, 0.2, 1.5, 3.]];
        for (axes, flips) in every_order() {
            let (grid, stored) = stored_as(&Grid::new([2, 3, 4], affine).unwrap(), axes, flips);
            let orientation = Orientation::of(&grid);
            let canonical = orientation.to_canonical(&stored);
            assert_eq!(orientation.canonical_shape(), [2, 3, 4]);
            assert!(canonical.iter().copied().eq(0..24));
            assert_eq!(orientation.to_file(&canonical), stored);
        }
    }

    /// Rotated about two axes, in steps that reach exactly 45 degrees, and a little sheared or not.
    fn grids() -> impl Strategy<Value = Grid> {
        let turn = || (-3..=3, 1..=3).prop_map(|(sine, cosine)| [sine, cosine].map(f64::from));
        let shear = prop::sample::select(&[0.0, 1e-3, 0.2][..]);
        (prop::array::uniform3(1usize..5), turn(), turn(), shear).prop_map(
            |(shape, [s, c], [t, d], shear)| {
                let affine = [
                    [c, -s * d + shear, s * t, 7.],
                    [s, c * d, -c * t, -9.],
                    [0., t * s.hypot(c), d * s.hypot(c), 4.],
                ];
                Grid::new(shape, affine).unwrap()
            },
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn at_any_angle_the_storage_order_changes_nothing(grid in grids()) {
            let plain = Vec::from_iter(0..grid.voxel_count());
            let labels = |indices: &[usize]| Vec::from_iter(indices.iter().map(|&i| i as u16));
            for (axes, flips) in every_order() {
                let (other, stored) = stored_as(&grid, axes, flips);
                prop_assert_eq!(Orientation::of(&other).to_canonical(&stored), Orientation::of(&grid).to_canonical(&plain));
                let aligned = SparseMask::new(&other, &labels(&stored)).aligned_to(&grid).unwrap();
                prop_assert_eq!(aligned.voxels(), labels(&plain));
            }
        }

        #[test]
        fn no_order_hides_a_shift_by_a_voxel_or_a_mirroring(grid in grids(), axis in 0usize..3) {
            let (mut shifted, mut mirrored) = (*grid.affine(), *grid.affine());
            shifted.iter_mut().for_each(|row| row[3] += row[axis]);
            mirrored.iter_mut().for_each(|row| row[axis] = -row[axis]);
            // A single slice is its own mirror image.
            for affine in [shifted].into_iter().chain((grid.shape()[axis] > 1).then_some(mirrored)) {
                for (axes, flips) in every_order() {
                    let (other, _) = stored_as(&Grid::new(grid.shape(), affine).unwrap(), axes, flips);
                    prop_assert!(matches!(Orientation::towards(&other, &grid), Err(GridError::Distance(_))));
                }
            }
        }
    }
}
