//! A dataset as the planner sees it. Field names are the keys of `dataset_fingerprint.json`.

use std::collections::BTreeMap;

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use willis_imaging::percentile;

use crate::Survey;

/// What a case gives to the pooled intensities. They are its quantiles, so all cases weigh equally
/// and no random draw is needed.
const QUANTILES: usize = 500;

/// The sizes and intensities of a dataset's cases. Triples are in row-major order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fingerprint {
    /// Of each case, in millimetres.
    pub spacings: Vec<[f64; 3]>,
    /// Of each case, without the zeros around it.
    pub shapes_after_crop: Vec<[usize; 3]>,
    /// The share of a typical case that is left then.
    pub median_relative_size_after_cropping: f64,
    /// By the channel's index.
    pub foreground_intensity_properties_per_channel: BTreeMap<usize, Intensities>,
}

/// Of the labelled voxels in one channel. Every case weighs the same, whatever its lesions' size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Intensities {
    pub max: f64,
    pub mean: f64,
    pub median: f64,
    pub min: f64,
    pub percentile_00_5: f64,
    pub percentile_99_5: f64,
    pub std: f64,
}

/// The values of one case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Distribution {
    range: [f32; 2],
    mean: f64,
    variance: f64,
    quantiles: Vec<f32>,
}

impl Distribution {
    /// `None` without values.
    pub fn of(mut values: Vec<f32>) -> Option<Self> {
        values.sort_unstable_by(f32::total_cmp);
        let range = [*values.first()?, *values.last()?];
        let mean = mean_of(values.iter().map(|&value| value.into()));
        let variance = mean_of(values.iter().map(|&value| (f64::from(value) - mean).powi(2)));
        let quantile = |index| values[(2 * index + 1) * values.len() / (2 * QUANTILES)];
        Some(Self { range, mean, variance, quantiles: (0..QUANTILES).map(quantile).collect() })
    }
}

impl Intensities {
    fn pooled(cases: &[&Distribution]) -> Self {
        if cases.is_empty() {
            return Self::default();
        }
        let quantiles = || cases.iter().flat_map(|case| &case.quantiles).map(|&value| value.into());
        let ends = || cases.iter().flat_map(|case| case.range).map(f64::from);
        let mean = mean_of(cases.iter().map(|case| case.mean));
        Self {
            max: percentile(ends(), 100.0),
            mean,
            median: percentile(quantiles(), 50.0),
            min: percentile(ends(), 0.0),
            percentile_00_5: percentile(quantiles(), 0.5),
            percentile_99_5: percentile(quantiles(), 99.5),
            std: mean_of(cases.iter().map(|case| case.variance + (case.mean - mean).powi(2)))
                .sqrt(),
        }
    }
}

impl Fingerprint {
    /// Of one or more cases with this many channels.
    pub fn of(cases: &[&Survey], channels: usize) -> Self {
        let voxels = |extent: [usize; 3]| extent.iter().product::<usize>() as f64;
        let kept = cases.iter().map(|case| voxels(case.look.cropped) / voxels(case.look.extent));
        let intensities = |channel| {
            let labelled: Vec<_> =
                cases.iter().filter_map(|case| case.foreground.get(channel)).collect();
            (channel, Intensities::pooled(&labelled))
        };
        Self {
            spacings: cases.iter().map(|case| case.look.spacing).collect(),
            shapes_after_crop: cases.iter().map(|case| case.look.cropped).collect(),
            median_relative_size_after_cropping: percentile(kept, 50.0),
            foreground_intensity_properties_per_channel: (0..channels).map(intensities).collect(),
        }
    }

    /// Refuses what no dataset can be, as in a file that was edited.
    pub fn check(&self) -> anyhow::Result<()> {
        let (spacings, shapes) = (&self.spacings, &self.shapes_after_crop);
        ensure!(
            !spacings.is_empty() && spacings.len() == shapes.len(),
            "it has {} spacings and {} shapes, but needs one of each for every case",
            spacings.len(),
            shapes.len()
        );
        ensure!(
            spacings.as_flattened().iter().all(|side| (1e-6..=1e6).contains(side)),
            "its spacings must be between 0.000001 and 1000000 mm"
        );
        ensure!(
            shapes.as_flattened().iter().all(|side| (1..=1 << 20).contains(side)),
            "its shapes must have sides from 1 to {}",
            1 << 20
        );
        Ok(())
    }
}

fn mean_of(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_case_weighs_the_same_whatever_the_size_of_its_lesion() {
        let large = Distribution::of((0..100_000).map(|i| i as f32 / 1000.0).collect()).unwrap();
        let small = Distribution::of(vec![150.0; 3]).unwrap();
        let pooled = Intensities::pooled(&[&large, &small]);
        assert_eq!([pooled.min, pooled.max, pooled.percentile_99_5], [0.0, 150.0, 150.0]);
        assert!((pooled.mean - 100.0).abs() < 1e-3 && (pooled.percentile_00_5 - 1.0).abs() < 0.11);
        // Half of the uniform's variance, and that between the two means.
        assert!((pooled.std.powi(2) - (1e4 / 24.0 + 2500.0)).abs() < 0.1, "{pooled:?}");
    }
}
