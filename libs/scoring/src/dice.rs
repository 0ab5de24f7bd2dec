//! The figures of cases and of datasets. Field names are the keys of the JSON output.

use std::collections::BTreeMap;
use std::ops::Add;

use serde::{Deserialize, Serialize};

use crate::Lesions;
use crate::overlap::{Counts, Overlap, Slices, Tally};

/// Every figure for a set of cases.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scores {
    /// By label.
    pub dataset: BTreeMap<u16, DatasetDice>,
    /// By case.
    pub cases: BTreeMap<String, CaseScores>,
}

/// The figures of one case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CaseScores {
    /// By label.
    pub labels: BTreeMap<u16, CaseDice>,
}

/// One label in one case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CaseDice {
    /// Voxel counts.
    #[serde(flatten)]
    pub counts: Counts,
    /// 1 when both masks are empty, as in ISLES 2022.
    pub dice: f64,
    /// Over this case's slices.
    #[serde(flatten)]
    pub slices: SliceDice,
    /// Lesion counts.
    #[serde(flatten)]
    pub lesions: Lesions,
    /// Of those counts; 1 when both masks are empty.
    pub lesion_f1: f64,
}

/// One label over all cases.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatasetDice {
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
    /// The mean of the cases' lesion F1.
    pub lesion_f1: Option<f64>,
    /// Over the pooled slices of all cases.
    #[serde(flatten)]
    pub slices: SliceDice,
}

/// Means of Dice over slices. A slice is null when both masks are empty in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SliceDice {
    /// The number of axial slices.
    pub slices: u64,
    /// How many of them are null.
    pub null_slices: u64,
    /// A null slice scores 1.
    pub slice_dice_with_null: Option<f64>,
    /// Null slices are left out.
    pub slice_dice_without_null: Option<f64>,
    /// The number of slices across all three axes.
    pub slices_all_planes: u64,
    /// How many of them are null.
    pub null_slices_all_planes: u64,
    /// A null slice scores 1.
    pub slice_dice_with_null_all_planes: Option<f64>,
    /// Null slices are left out.
    pub slice_dice_without_null_all_planes: Option<f64>,
}

impl Scores {
    /// Scores every case for every label, whether or not the case holds it.
    pub fn new(labels: &[u16], cases: &BTreeMap<String, Overlap>) -> Self {
        let over_cases =
            |label| cases.values().map(|case| case.of_label(label)).collect::<Vec<_>>();
        let of_case = |case: &Overlap| CaseScores {
            labels: labels
                .iter()
                .map(|&label| (label, CaseDice::of(case.of_label(label))))
                .collect(),
        };
        Self {
            dataset: labels
                .iter()
                .map(|&label| (label, DatasetDice::of(&over_cases(label))))
                .collect(),
            cases: cases.iter().map(|(name, case)| (name.clone(), of_case(case))).collect(),
        }
    }
}

impl CaseDice {
    fn of((tally, lesions): (Tally, Lesions)) -> Self {
        Self {
            lesions,
            lesion_f1: lesions.f1(),
            counts: tally.counts,
            dice: tally.counts.dice().unwrap_or(1.0),
            slices: SliceDice::of(tally),
        }
    }
}

impl DatasetDice {
    fn of(cases: &[(Tally, Lesions)]) -> Self {
        let pooled = cases.iter().map(|case| case.0).fold(Tally::default(), Tally::add);
        let defined: Vec<f64> = cases.iter().filter_map(|case| case.0.counts.dice()).collect();
        let (sum, empty_cases) = (defined.iter().sum::<f64>(), cases.len() - defined.len());
        Self {
            cases: cases.len(),
            empty_cases,
            counts: pooled.counts,
            aggregated_dice: pooled.counts.dice(),
            volume_dice: mean(sum + empty_cases as f64, cases.len() as u64),
            volume_dice_without_empty: mean(sum, defined.len() as u64),
            lesion_f1: mean(cases.iter().map(|case| case.1.f1()).sum(), cases.len() as u64),
            slices: SliceDice::of(pooled),
        }
    }
}

impl SliceDice {
    fn of(Tally { axial, all_planes, .. }: Tally) -> Self {
        let with_null = |slices: Slices| mean(slices.dice_sum + slices.null as f64, slices.total);
        let without_null = |slices: Slices| mean(slices.dice_sum, slices.total - slices.null);
        Self {
            slices: axial.total,
            null_slices: axial.null,
            slice_dice_with_null: with_null(axial),
            slice_dice_without_null: without_null(axial),
            slices_all_planes: all_planes.total,
            null_slices_all_planes: all_planes.null,
            slice_dice_with_null_all_planes: with_null(all_planes),
            slice_dice_without_null_all_planes: without_null(all_planes),
        }
    }
}

fn mean(sum: f64, count: u64) -> Option<f64> {
    (count > 0).then(|| sum / count as f64)
}

#[cfg(test)]
mod tests {
    use willis_imaging::{Connectivity, Grid, Label, SparseMask};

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
        let case = CaseDice::of(overlap.of_label(1));
        assert_eq!((case.counts, case.lesion_f1), (Counts { tp: 1, fp: 0, r#fn: 1 }, 1.0));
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
