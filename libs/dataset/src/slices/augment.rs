//! Random rotation, scaling, shear, translation and flips, combined into one affine map.

use willis_random::Key;

/// The ranges that augmentations are drawn from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Augmentation {
    /// The chance of each kind, drawn separately.
    pub probability: f64,
    /// The largest angle either way, in degrees.
    pub rotation: f64,
    /// The smallest and largest magnification, drawn per axis and evenly in the logarithm.
    pub scale: [f64; 2],
    /// The largest angle either way, in degrees.
    pub shear: f64,
    /// The largest shift either way, as a share of the side.
    pub translation: f64,
    /// Whether axes may be mirrored. A chosen axis is, half of the time.
    pub flips: bool,
}

/// A map from a point of the sample to the point of the slice that it shows. Points are (row,
/// column), and both images span -0.5 to 0.5.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Warp {
    matrix: [[f64; 2]; 2],
    shift: [f64; 2],
}

impl Warp {
    /// Shows the slice as it is.
    pub const IDENTITY: Self = Self { matrix: [[1.0, 0.0], [0.0, 1.0]], shift: [0.0; 2] };

    pub(super) fn apply(&self, [row, column]: [f64; 2]) -> [f64; 2] {
        [0, 1].map(|i| self.matrix[i][0] * row + self.matrix[i][1] * column + self.shift[i])
    }
}

impl Augmentation {
    /// The warp that belongs to a key. Each kind has its own key below it, so changing one
    /// setting leaves the other draws as they were.
    pub fn warp(&self, key: Key) -> Warp {
        let draw = |kind: &str, low: f64, high: f64| {
            let mut stream = key.named(kind).stream();
            let chosen = stream.chance(self.probability);
            [(); 2].map(|()| if chosen { stream.between(low, high) } else { 0.0 })
        };
        let (sin, cos) = draw("rotation", -self.rotation, self.rotation)[0].to_radians().sin_cos();
        let shear = draw("shear", -self.shear, self.shear)[0].to_radians().tan();
        let log_scale = draw("scale", self.scale[0].ln(), self.scale[1].ln());
        let sign = ["flip rows", "flip columns"]
            .map(|kind| if self.flips && draw(kind, -1.0, 1.0)[0] < 0.0 { -1.0 } else { 1.0 });
        // To magnify the image, the map from sample to slice shrinks.
        let [rows, columns] = [0, 1].map(|axis| sign[axis] * (-log_scale[axis]).exp());
        Warp {
            matrix: [
                [rows * (cos - sin * shear), columns * -sin],
                [rows * (sin + cos * shear), columns * cos],
            ],
            shift: draw("translation", -self.translation, self.translation),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NEUTRAL: Augmentation = Augmentation {
        probability: 0.5,
        rotation: 0.0,
        scale: [1.0; 2],
        shear: 0.0,
        translation: 0.0,
        flips: false,
    };

    /// The smallest and largest value of a measure, and the share of warps that change anything.
    fn survey(augmentation: Augmentation, measure: impl Fn(&Warp) -> f64) -> [f64; 3] {
        let warps: Vec<_> = (0..4000).map(|seed| augmentation.warp(Key::new(seed))).collect();
        let changed = warps.iter().filter(|&warp| *warp != Warp::IDENTITY).count();
        let values = || warps.iter().map(&measure);
        [values().fold(9.0, f64::min), values().fold(-9.0, f64::max), changed as f64 / 4000.0]
    }

    #[test]
    fn each_kind_spans_its_range_as_often_as_asked() {
        let angle = |warp: &Warp| warp.matrix[1][0].atan2(warp.matrix[0][0]).to_degrees();
        let stretch = |warp: &Warp| 1.0 / warp.matrix[1][1];
        for (found, expected) in [
            (survey(NEUTRAL, angle), [0.0, 0.0, 0.0]),
            (survey(Augmentation { rotation: 40.0, ..NEUTRAL }, angle), [-40.0, 40.0, 0.5]),
            (survey(Augmentation { shear: 16.0, ..NEUTRAL }, angle), [-16.0, 16.0, 0.5]),
            (survey(Augmentation { scale: [0.8, 2.0], ..NEUTRAL }, stretch), [0.8, 2.0, 0.5]),
            (
                survey(Augmentation { translation: 0.2, ..NEUTRAL }, |w| w.shift[1]),
                [-0.2, 0.2, 0.5],
            ),
            (survey(Augmentation { flips: true, ..NEUTRAL }, stretch), [-1.0, 1.0, 0.4375]),
        ] {
            let close = |(a, b): (&f64, f64)| (a - b).abs() <= 0.05 * b.abs();
            assert!(found.iter().zip(expected).all(close), "{found:?} is not {expected:?}");
        }
    }
}
