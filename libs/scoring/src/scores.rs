//! The figures of cases and of datasets. Field names are the keys of the JSON output.

use std::collections::BTreeMap;
use std::ops::Add;

use serde::{Deserialize, Serialize};
use willis_imaging::{Connectivity, Grid, Region};

use crate::figure::mean;
use crate::{Counts, Lesions, Metric, Overlap, SliceDice, Spread, SurfaceDistances};

/// Every figure for a set of cases.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scores {
    /// By label.
    pub dataset: BTreeMap<u16, DatasetFigures>,
    /// By case.
    pub cases: BTreeMap<String, CaseScores>,
}

/// The figures of one case.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CaseScores {
    /// By label.
    pub labels: BTreeMap<u16, CaseFigures>,
}

impl CaseScores {
    /// Over its labels.
    pub fn mean_dice(&self) -> f64 {
        self.labels.values().map(|label| label.dice).sum::<f64>() / self.labels.len() as f64
    }
}

/// One label in one case.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CaseFigures {
    /// Voxel counts.
    #[serde(flatten)]
    pub counts: Counts,
    /// 1 when both masks are empty, as in ISLES 2022.
    pub dice: f64,
    /// Over this case's slices.
    #[serde(flatten)]
    pub slices: SliceDice,
    /// Between the two surfaces.
    #[serde(flatten)]
    pub distances: SurfaceDistances,
    /// Lesion by lesion.
    #[serde(flatten)]
    pub lesions: Lesions,
    /// In millilitres.
    pub volume_truth_ml: f64,
    /// Likewise.
    pub volume_prediction_ml: f64,
    /// Between those two.
    pub abs_volume_difference_ml: f64,
}

/// One label over all cases.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DatasetFigures {
    /// The number of cases.
    pub cases: usize,
    /// How many of them are empty in both masks.
    pub empty_cases: usize,
    /// Voxel counts, added over the cases.
    #[serde(flatten)]
    pub counts: Counts,
    /// The Dice of those counts.
    pub aggregated_dice: Option<f64>,
    /// The mean of the cases' Dice, an empty case scoring 1.
    pub volume_dice: Option<f64>,
    /// The same without empty cases, as in nnU-Net.
    pub volume_dice_without_empty: Option<f64>,
    /// Over the pooled slices of all cases.
    #[serde(flatten)]
    pub slices: SliceDice,
    /// Each figure of a case.
    pub over_cases: BTreeMap<Metric, Spread>,
}

impl Scores {
    /// Scores every case for every label, whether or not the case holds it.
    pub fn new(labels: &[u16], cases: &BTreeMap<String, Overlap>) -> Self {
        let over_cases = |label| {
            DatasetFigures::of(&Vec::from_iter(cases.values().map(|case| case.of_label(label))))
        };
        let of_case = |case: &Overlap| CaseScores {
            labels: labels.iter().map(|&label| (label, *case.of_label(label))).collect(),
        };
        Self {
            dataset: labels.iter().map(|&label| (label, over_cases(label))).collect(),
            cases: cases.iter().map(|(name, case)| (name.clone(), of_case(case))).collect(),
        }
    }
}

impl CaseFigures {
    /// Of the true and the predicted voxels.
    pub(crate) fn between(grid: &Grid, regions: &[Region; 2], connectivity: Connectivity) -> Self {
        let (counts, volume) = (Counts::of(regions), |voxels: u64| voxels as f64 * grid.voxel_ml());
        Self {
            counts,
            dice: counts.dice().unwrap_or(1.0),
            slices: SliceDice::between(grid, regions),
            distances: SurfaceDistances::between(regions, grid.spacing()),
            lesions: Lesions::count(regions, connectivity),
            volume_truth_ml: volume(counts.tp + counts.r#fn),
            volume_prediction_ml: volume(counts.tp + counts.fp),
            abs_volume_difference_ml: volume(counts.fp.abs_diff(counts.r#fn)),
        }
    }
}

impl DatasetFigures {
    /// Of these cases.
    pub fn of(cases: &[&CaseFigures]) -> Self {
        let counts = cases.iter().map(|case| case.counts).fold(Counts::default(), Counts::add);
        let defined = || cases.iter().filter_map(|case| case.counts.dice());
        let spread = |metric: Metric| {
            (metric, Spread::of(&Vec::from_iter(cases.iter().map(|case| metric.of(case)))))
        };
        Self {
            cases: cases.len(),
            empty_cases: cases.len() - defined().count(),
            counts,
            aggregated_dice: counts.dice(),
            volume_dice: mean(cases.iter().map(|case| case.dice)),
            volume_dice_without_empty: mean(defined()),
            slices: SliceDice::pooled(cases.iter().map(|case| case.slices)),
            over_cases: Metric::ALL.map(spread).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use willis_imaging::{Label, SparseMask};

    use super::*;
    use crate::{Pair, Rules};

    #[test]
    fn the_mean_over_classes_counts_background_and_skips_absent_ones() {
        assert_eq!(crate::mean_class_dice(&[0, 0, 0, 5], &[0, 0, 5, 5]), (0.8 + 2.0 / 3.0) / 2.0);
    }

    fn overlap_under(label: Label, truth: [u16; 6], prediction: [u16; 6]) -> Overlap {
        let grid = Grid::new([2, 1, 3], [[1., 0., 0., 0.], [0., 1., 0., 0.], [0., 0., 1., 0.]]);
        let [truth, prediction] =
            [truth, prediction].map(|voxels| SparseMask::new(grid.as_ref().unwrap(), &voxels));
        let rules =
            Rules { labels: vec![label], ignore: Some(9), connectivity: Connectivity::Corners };
        Overlap::count(&Pair { truth, prediction }, &rules)
    }

    #[test]
    fn a_region_is_one_mask_and_ignored_voxels_do_not_count() {
        let whole = Label { region: vec![1, 2], ..Label::new(1, "whole") };
        let overlap = overlap_under(whole, [1, 2, 0, 0, 9, 9], [2, 0, 0, 0, 1, 2]);
        let case = overlap.of_label(1);
        assert_eq!((case.counts, case.lesions.lesion_f1), (Counts { tp: 1, fp: 0, r#fn: 1 }, 1.0));
    }

    #[test]
    fn the_three_averages_differ_as_defined() {
        let overlap = |truth, prediction| overlap_under(Label::new(1, "lesion"), truth, prediction);
        // Slices: two thirds right, only a false positive, null. Then an empty case.
        let cases = BTreeMap::from([
            ("a".into(), overlap([1, 1, 0, 0, 0, 0], [1, 0, 1, 0, 0, 0])),
            ("b".into(), overlap([0; 6], [0; 6])),
        ]);
        let scores = Scores::new(&[1, 2], &cases);

        let lesion = &scores.dataset[&1];
        assert_eq!(lesion.aggregated_dice, Some(0.5));
        assert_eq!((lesion.volume_dice, lesion.volume_dice_without_empty), (Some(0.75), Some(0.5)));
        assert_eq!(lesion.slices.slice_dice_without_null, Some(1.0 / 3.0));
        assert_eq!(lesion.slices.slice_dice_with_null, Some((2.0 / 3.0 + 4.0) / 6.0));
        let absent = &scores.dataset[&2];
        assert_eq!((absent.aggregated_dice, absent.empty_cases), (None, 2));
    }
}
