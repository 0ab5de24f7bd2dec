//! Where a volume's voxels lie in the world.

/// Two grids are the same if no corner moves by more than this share of the smallest voxel side.
/// Headers of one scan differ by rounding, which stays far below it.
const TOLERANCE_VOXELS: f64 = 0.1;

/// A voxel-to-world matrix without its last row. World axes point right, anterior and superior.
pub(crate) type Affine = [[f64; 4]; 3];

/// A shape with a finite, invertible voxel-to-world transform in millimetres.
#[derive(Clone, Debug, PartialEq)]
pub struct Grid {
    shape: [usize; 3],
    affine: Affine,
    spacing: [f64; 3],
}

/// Why a grid is unusable, or differs from another.
#[derive(Debug, thiserror::Error)]
pub enum GridError {
    /// The transform places no volume in the world.
    #[error("its voxel-to-world transform {0:?} is singular or not finite")]
    Degenerate(Affine),
    /// The numbers of voxels differ.
    #[error("the shapes are {0:?} and {1:?}, and their corners lie up to {2:.3} mm apart")]
    Shapes([usize; 3], [usize; 3], f64),
    /// The same voxel lies in two places, this many millimetres apart.
    #[error("their corners lie up to {0:.3} mm apart")]
    Distance(f64),
    /// Only this share of the smaller volume lies within the other.
    #[error("they overlap by only {:.0}%", 100.0 * .0)]
    Apart(f64),
}

impl Grid {
    /// Checks the transform.
    pub fn new(shape: [usize; 3], affine: Affine) -> Result<Self, GridError> {
        let grid = Self {
            shape,
            affine,
            spacing: [0, 1, 2].map(|axis| length(affine.map(|row| row[axis]))),
        };
        let [a, b, c] = [0, 1, 2].map(|axis| grid.direction(axis));
        let determinant = dot(a, cross(b, c));
        if affine.as_flattened().iter().all(|v| v.is_finite()) && determinant.abs() > 1e-6 {
            Ok(grid)
        } else {
            Err(GridError::Degenerate(affine))
        }
    }

    /// Takes a header's own spacing where it agrees with the transform, whose rounding differs from
    /// scan to scan once the grid is oblique.
    pub(crate) fn with_stated_spacing(mut self, stated: [f64; 3]) -> Self {
        for (measured, stated) in self.spacing.iter_mut().zip(stated) {
            *measured =
                if (stated - *measured).abs() < 1e-4 * *measured { stated } else { *measured };
        }
        self
    }

    /// Voxels along each axis.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    /// The number of voxels.
    pub fn voxel_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The voxel-to-world matrix without its last row.
    pub fn affine(&self) -> &Affine {
        &self.affine
    }

    /// Millimetres between neighbouring voxels along each axis.
    pub fn spacing(&self) -> [f64; 3] {
        self.spacing
    }

    /// The volume of a voxel in millilitres.
    pub fn voxel_ml(&self) -> f64 {
        self.spacing().iter().product::<f64>() / 1000.0
    }

    /// The unit vector in the world along which an axis runs.
    pub(crate) fn direction(&self, axis: usize) -> [f64; 3] {
        let column = self.affine.map(|row| row[axis]);
        column.map(|component| component / length(column))
    }

    /// Succeeds if both grids place every voxel at the same point, up to rounding.
    pub fn check_same(&self, other: &Self) -> Result<(), GridError> {
        // The displacement is linear in the voxel's position, so it is largest at a corner.
        let distance = (0..8)
            .map(|corner| {
                let [here, there] = [self, other].map(|grid| {
                    grid.world([0, 1, 2].map(|axis| (corner >> axis & 1) * grid.shape[axis]))
                });
                length([0, 1, 2].map(|i| here[i] - there[i]))
            })
            .fold(0.0, f64::max);
        if self.shape != other.shape {
            return Err(GridError::Shapes(self.shape, other.shape, distance));
        }
        let smallest_side = self.spacing().into_iter().fold(f64::INFINITY, f64::min);
        if distance > TOLERANCE_VOXELS * smallest_side {
            return Err(GridError::Distance(distance));
        }
        Ok(())
    }

    /// Where the centre of a voxel lies.
    pub(crate) fn world(&self, voxel: [usize; 3]) -> [f64; 3] {
        self.affine.map(|row| row[3] + (0..3).map(|i| row[i] * voxel[i] as f64).sum::<f64>())
    }
}

pub(crate) fn dot(a: [f64; 3], b: [f64; 3]) -> f64 {
    (0..3).map(|i| a[i] * b[i]).sum()
}

pub(crate) fn cross(a: [f64; 3], b: [f64; 3]) -> [f64; 3] {
    [0, 1, 2].map(|i| a[(i + 1) % 3] * b[(i + 2) % 3] - a[(i + 2) % 3] * b[(i + 1) % 3])
}

fn length(vector: [f64; 3]) -> f64 {
    dot(vector, vector).sqrt()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grid(x_step: f64, x_origin: f64) -> Result<Grid, GridError> {
        let affine = [[x_step, 0., 0., x_origin], [0., 2., 0., 0.], [0., 0., 5., 0.]];
        Grid::new([100, 80, 20], affine)
    }

    #[test]
    fn rounding_is_accepted_but_shifts_and_flips_are_not() {
        let compare = |step, origin| grid(2., 0.)?.check_same(&grid(step, origin)?);
        assert!(compare(2. + 1e-6, 1e-3).is_ok());
        assert!(matches!(compare(2., 1.), Err(GridError::Distance(1.0))));
        assert!(matches!(compare(-2., 0.), Err(GridError::Distance(400.0))));
    }

    #[test]
    fn degenerate_transforms_are_refused() {
        assert!(grid(0., 0.).is_err());
        assert!(grid(2., f64::NAN).is_err());
    }
}
