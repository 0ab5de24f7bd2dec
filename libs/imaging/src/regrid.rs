//! Bringing an image onto another grid, by where both lie in the world.

use crate::grid::{cross, dot};
use crate::resample::linear_taps;
use crate::{Grid, GridError};

/// Two scans of one session show the same anatomy. With less of the smaller within the other, one
/// has been moved to another space, and its values would land in the wrong places.
const LEAST_OVERLAP: f64 = 0.5;

impl Grid {
    /// The values of an image on this grid at the voxels of `target`: linear between the centres
    /// of its voxels, constant in the half voxel beyond the outermost, and 0 outside, as in ITK.
    pub fn resample(&self, voxels: &[f32], target: &Self) -> Result<Vec<f32>, GridError> {
        let (shape, [columns, rows, slices]) = (self.shape(), target.shape());
        let place_of = |voxel| self.place(target.world(voxel));
        let (origin, next) = (place_of([0; 3]), place_of([1, 0, 0]));
        let (mut values, mut inside) = (Vec::with_capacity(target.voxel_count()), 0);
        for row in 0..rows * slices {
            let start = place_of([0, row % rows, row / rows]);
            values.extend((0..columns).map(|column| {
                let place = [0, 1, 2].map(|i| start[i] + (next[i] - origin[i]) * column as f64);
                if !(0..3).all(|i| (-0.5..shape[i] as f64 - 0.5).contains(&place[i])) {
                    return 0.0;
                }
                inside += 1;
                let [xs, ys, zs] = [0, 1, 2].map(|i| linear_taps(place[i], shape[i]));
                let weighted = |corner: usize| {
                    let (x, y, z) = (xs[corner & 1], ys[corner >> 1 & 1], zs[corner >> 2]);
                    x.1 * y.1 * z.1 * f64::from(voxels[x.0 + shape[0] * (y.0 + shape[1] * z.0)])
                };
                (0..8).map(weighted).sum::<f64>() as f32
            }));
        }
        let [own_ml, target_ml] =
            [self, target].map(|grid| grid.voxel_count() as f64 * grid.voxel_ml());
        let overlap = f64::from(inside) * target.voxel_ml() / own_ml.min(target_ml);
        if overlap < LEAST_OVERLAP { Err(GridError::Apart(overlap)) } else { Ok(values) }
    }

    /// Where a point of the world lies among the voxels, by Cramer's rule.
    fn place(&self, point: [f64; 3]) -> [f64; 3] {
        let [a, b, c, origin] = [0, 1, 2, 3].map(|axis| self.affine().map(|row| row[axis]));
        let offset = [0, 1, 2].map(|i| point[i] - origin[i]);
        [cross(b, c), cross(c, a), cross(a, b)]
            .map(|normal| dot(normal, offset) / dot(a, cross(b, c)))
    }
}
