//! Bringing a scan's intensities to a common scale.

use serde::{Deserialize, Serialize};

use crate::{Fingerprint, Intensities};

/// If cropping leaves less than this of a typical scan, its zeros are kept out of the z-score.
const MASK_BELOW: f64 = 0.75;

/// A study's rule for its channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Normalisation {
    /// As nnU-Net chooses: by each channel's name, and the fingerprint.
    Planned,
    ZScore,
    ZScoreNonzero,
    MinMax,
    None,
}

/// How one channel of each volume is scaled. No rule that goes by the volume has a fixed epsilon:
/// ADC maps come in units that differ by a factor of 1000.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scaling {
    /// Mean 0 and standard deviation 1 over the whole volume.
    ZScore,
    /// The same over the voxels that are not 0, which stay 0. For skull-stripped scans.
    ZScoreNonzero,
    /// The same over the anatomy: where any channel is not 0, with holes filled.
    ZScoreMasked,
    /// The smallest value becomes 0 and the largest 1.
    MinMax,
    /// Clamped and z-scored by the training data's labelled voxels.
    Ct(Intensities),
    /// Divided by 255.
    Rgb,
    /// Intensities as they are.
    None,
}

impl Normalisation {
    /// The rule for each of these channels. A `#` and a number may follow a name.
    pub fn scalings(self, channels: &[String], fingerprint: &Fingerprint) -> Vec<Scaling> {
        let intensities = &fingerprint.foreground_intensity_properties_per_channel;
        let is_masked = fingerprint.median_relative_size_after_cropping < MASK_BELOW;
        let scaling = |(index, name): (usize, &String)| match (
            self,
            name.to_lowercase().split('#').next().unwrap_or_default(),
        ) {
            (Self::Planned, "ct") => {
                Scaling::Ct(intensities.get(&index).copied().unwrap_or_default())
            }
            (Self::Planned, "rgb_to_0_1") => Scaling::Rgb,
            (Self::None, _) | (Self::Planned, "nonorm") => Scaling::None,
            (Self::MinMax, _) | (Self::Planned, "rescale_to_0_1") => Scaling::MinMax,
            (Self::Planned, _) if is_masked => Scaling::ZScoreMasked,
            (Self::Planned | Self::ZScore, _) => Scaling::ZScore,
            (Self::ZScoreNonzero, _) => Scaling::ZScoreNonzero,
        };
        channels.iter().enumerate().map(scaling).collect()
    }
}

impl Scaling {
    /// `voxels` are finite and not all 0. `anatomy` is only read by the masked rule.
    pub(crate) fn apply(self, voxels: &mut [f32], anatomy: &[bool]) -> Result<(), String> {
        let counts = |index: usize, value: f32| match self {
            Self::ZScoreNonzero => value != 0.0,
            Self::ZScoreMasked => anatomy[index],
            _ => true,
        };
        if let Self::Ct(known) = self {
            let [low, high] = [known.percentile_00_5, known.percentile_99_5].map(|end| end as f32);
            voxels.iter_mut().for_each(|voxel| *voxel = voxel.max(low).min(high));
        }
        let values = || {
            (voxels.iter().enumerate()).filter(|&(i, &v)| counts(i, v)).map(|(_, &v)| f64::from(v))
        };
        let (offset, range) = match self {
            Self::None => return Ok(()),
            Self::Ct(known) => (known.mean, known.std.max(1e-8)),
            Self::Rgb => match values().find(|value| !(0.0..=255.0).contains(value)) {
                Some(value) => {
                    return Err(format!("it holds {value}, but an RGB channel has 0 to 255"));
                }
                None => (0.0, 255.0),
            },
            Self::MinMax => {
                let low = values().fold(f64::INFINITY, f64::min);
                (low, (values().fold(low, f64::max) - low).max(f64::MIN_POSITIVE))
            }
            Self::ZScore | Self::ZScoreNonzero | Self::ZScoreMasked => {
                let count = values().count() as f64;
                let mean = values().sum::<f64>() / count;
                match values().map(|v| (v - mean).powi(2)).sum::<f64>() / count {
                    // The voxels that count can all be equal. They then become 1.
                    0.0 => (0.0, mean),
                    variance => (mean, variance.sqrt()),
                }
            }
        };
        for (_, voxel) in voxels.iter_mut().enumerate().filter(|(i, v)| counts(*i, **v)) {
            *voxel = ((f64::from(*voxel) - offset) / range) as f32;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Scaling::*;

    #[test]
    fn every_rule_gives_the_same_in_any_unit() {
        for unit in [1e-6, 1.0, 1e6] {
            for (rule, voxels, expected) in [
                (ZScore, [0., 0., 4., 4.], [-1., -1., 1., 1.]),
                (ZScoreNonzero, [0., 0., 2., 6.], [0., 0., -1., 1.]),
                (ZScoreNonzero, [0., 0., 2., 2.], [0., 0., 1., 1.]),
                (ZScoreMasked, [0., 0., 2., 0.], [0., -1., 1., 0.]),
                (MinMax, [-4., 0., 2., 4.], [0., 0.5, 0.75, 1.]),
            ] {
                let mut voxels = voxels.map(|v: f32| v * unit);
                rule.apply(&mut voxels, &[false, true, true, false]).unwrap();
                let close = voxels.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6);
                assert!(close, "{rule:?} in units of {unit}: {voxels:?}");
            }
        }
    }
}
