//! Telling when a scan is unlike those that a model learnt from.

use serde::{Deserialize, Serialize};

use crate::{Fingerprint, Look};

/// Lengths may lie beyond the training data's by this factor.
const LENGTH_MARGIN: f64 = 1.25;
/// And the share of zeros by this much.
const ZERO_MARGIN: f64 = 0.2;

/// The smallest and the largest.
type Range = [f64; 2];

/// The range of the training scans' measures. Triples are in row-major order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Appearance {
    /// In millimetres.
    pub spacing: [Range; 3],
    /// Millimetres across the voxels that are not 0.
    pub extent: [Range; 3],
    /// The share of voxels that are 0.
    pub zero_share: Range,
}

fn range(values: impl IntoIterator<Item = f64>) -> Range {
    values
        .into_iter()
        .fold([f64::MAX, f64::MIN], |[low, high], value| [low.min(value), high.max(value)])
}

impl Appearance {
    /// Of a fingerprint's cases, which have these shares of zeros.
    pub fn new(fingerprint: &Fingerprint, zero_shares: impl IntoIterator<Item = f64>) -> Self {
        let cases = || fingerprint.spacings.iter().zip(&fingerprint.shapes_after_crop);
        Self {
            spacing: [0, 1, 2].map(|i| range(cases().map(|(spacing, _)| spacing[i]))),
            extent: [0, 1, 2]
                .map(|i| range(cases().map(|(spacing, shape)| spacing[i] * shape[i] as f64))),
            zero_share: range(zero_shares),
        }
    }

    /// How a scan falls outside.
    pub fn warnings(&self, look: &Look) -> Vec<String> {
        let extent = [0, 1, 2].map(|i| look.spacing[i] * look.cropped[i] as f64);
        let mut warnings = Vec::new();
        for (name, found, known) in
            [("spacing", look.spacing, self.spacing), ("extent", extent, self.extent)]
        {
            let fits = |i: usize| {
                (known[i][0] / LENGTH_MARGIN..=known[i][1] * LENGTH_MARGIN).contains(&found[i])
            };
            if !(0..3).all(fits) {
                let [low, high] = [0, 1].map(|end| lengths(known.map(|range| range[end])));
                let found = lengths(found);
                warnings.push(format!(
                    "its {name} is {found} mm, but the training scans have {low} to {high}"
                ));
            }
        }
        let [low, high] = self.zero_share;
        if !(low - ZERO_MARGIN..=high + ZERO_MARGIN).contains(&look.zero_share) {
            let [found, low, high] =
                [look.zero_share, low, high].map(|share| (100.0 * share).round());
            let cause =
                if found < low { "they may be skull-stripped" } else { "it may be skull-stripped" };
            warnings.push(format!(
                "its background differs: {found}% of its voxels are 0, but {low}% to {high}% of the training scans'; {cause}"
            ));
        }
        warnings
    }
}

/// With the fastest axis first, as viewers show it.
fn lengths(sides: [f64; 3]) -> String {
    willis_imaging::reversed(sides)
        .map(|side| ((side * 100.0).round() / 100.0).to_string())
        .join("x")
}
