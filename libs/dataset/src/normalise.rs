//! Bringing a scan's intensities to a common scale.

use serde::{Deserialize, Serialize};

/// How each channel of each volume is scaled. No rule has a fixed epsilon: ADC maps come in units
/// that differ by a factor of 1000.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Normalisation {
    /// Mean 0 and standard deviation 1 over the whole volume.
    ZScore,
    /// The same over the voxels that are not 0, which stay 0. For skull-stripped scans.
    ZScoreNonzero,
    /// The smallest value becomes 0 and the largest 1.
    MinMax,
    /// Intensities as they are.
    None,
}

impl Normalisation {
    /// `voxels` are finite and not all equal.
    pub(crate) fn apply(self, voxels: &mut [f32]) {
        let counts = |value: f32| self != Self::ZScoreNonzero || value != 0.0;
        let values = || voxels.iter().filter(|&&v| counts(v)).map(|&v| f64::from(v));
        let (offset, range) = match self {
            Self::None => return,
            Self::MinMax => {
                let low = values().fold(f64::INFINITY, f64::min);
                (low, values().fold(low, f64::max) - low)
            }
            Self::ZScore | Self::ZScoreNonzero => {
                let count = values().count() as f64;
                let mean = values().sum::<f64>() / count;
                match values().map(|v| (v - mean).powi(2)).sum::<f64>() / count {
                    // The voxels that are not 0 can all be equal. They then become 1.
                    0.0 => (0.0, mean),
                    variance => (mean, variance.sqrt()),
                }
            }
        };
        for voxel in voxels.iter_mut().filter(|v| counts(**v)) {
            *voxel = ((f64::from(*voxel) - offset) / range) as f32;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Normalisation::*;

    #[test]
    fn every_rule_gives_the_same_in_any_unit() {
        for unit in [1e-6, 1.0, 1e6] {
            for (rule, voxels, expected) in [
                (ZScore, [0., 0., 4., 4.], [-1., -1., 1., 1.]),
                (ZScoreNonzero, [0., 0., 2., 6.], [0., 0., -1., 1.]),
                (ZScoreNonzero, [0., 0., 2., 2.], [0., 0., 1., 1.]),
                (MinMax, [-4., 0., 2., 4.], [0., 0.5, 0.75, 1.]),
            ] {
                let mut voxels = voxels.map(|v: f32| v * unit);
                rule.apply(&mut voxels);
                let close = voxels.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6);
                assert!(close, "{rule:?} in units of {unit}: {voxels:?}");
            }
        }
    }
}
