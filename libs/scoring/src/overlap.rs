//! Counting where truth and prediction agree.

use std::collections::BTreeMap;
use std::ops::Add;

use serde::{Deserialize, Serialize};
use willis_imaging::{Grid, Orientation};

/// True positives, false positives and false negatives, in voxels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    /// In both masks.
    pub tp: u64,
    /// Only predicted.
    pub fp: u64,
    /// Only in the truth.
    pub r#fn: u64,
}

impl Counts {
    /// Undefined when both masks are empty.
    pub(crate) fn dice(self) -> Option<f64> {
        let total = 2 * self.tp + self.fp + self.r#fn;
        (total > 0).then(|| (2 * self.tp) as f64 / total as f64)
    }
}

impl Add for Counts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { tp: self.tp + other.tp, fp: self.fp + other.fp, r#fn: self.r#fn + other.r#fn }
    }
}

/// The mean Dice over the classes that either mask holds, background included. CATS v2's authors
/// choose their weights by it.
pub fn mean_class_dice(truth: &[u8], prediction: &[u8]) -> f64 {
    let mut counts = [Counts::default(); 256];
    for (&actual, &predicted) in truth.iter().zip(prediction) {
        if actual == predicted {
            counts[usize::from(actual)].tp += 1;
        } else {
            counts[usize::from(predicted)].fp += 1;
            counts[usize::from(actual)].r#fn += 1;
        }
    }
    let scores: Vec<_> = counts.into_iter().filter_map(Counts::dice).collect();
    scores.iter().sum::<f64>() / scores.len() as f64
}

/// A set of slices. One is null when both masks are empty in it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Slices {
    pub total: u64,
    pub null: u64,
    /// Over the slices that are not null.
    pub dice_sum: f64,
}

impl Slices {
    fn of(counts: &[Counts]) -> Self {
        let scores = || counts.iter().filter_map(|slice| slice.dice());
        Self {
            total: counts.len() as u64,
            null: (counts.len() - scores().count()) as u64,
            dice_sum: scores().fold(0.0, f64::add),
        }
    }
}

impl Add for Slices {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            total: self.total + other.total,
            null: self.null + other.null,
            dice_sum: self.dice_sum + other.dice_sum,
        }
    }
}

/// All that the Dice figures need to know of one label, in one case or pooled over several.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tally {
    pub counts: Counts,
    pub axial: Slices,
    pub all_planes: Slices,
}

impl Add for Tally {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            counts: self.counts + other.counts,
            axial: self.axial + other.axial,
            all_planes: self.all_planes + other.all_planes,
        }
    }
}

/// How one prediction overlaps its truth.
#[derive(Clone, Debug)]
pub struct Overlap {
    present: BTreeMap<u16, Tally>,
    /// The tally of any label that neither mask holds.
    absent: Tally,
}

impl Overlap {
    /// Compares two masks on one grid, in file order, with 0 as background.
    pub fn count(grid: &Grid, truth: &[u16], prediction: &[u16]) -> Self {
        assert_eq!([truth.len(), prediction.len()], [grid.voxel_count(); 2]);
        let shape = grid.shape();
        let no_counts = || shape.map(|side| vec![Counts::default(); side]);
        // For each label and axis, the counts in each slice across that axis.
        let mut per_slice: BTreeMap<u16, [Vec<Counts>; 3]> = BTreeMap::new();
        let rows = truth.chunks_exact(shape[0]).zip(prediction.chunks_exact(shape[0]));
        for (row, (truth, prediction)) in rows.enumerate() {
            // Most rows are background, and this test is vectorised.
            if truth.iter().zip(prediction).fold(0, |any, (t, p)| any | t | p) == 0 {
                continue;
            }
            for (i, (&actual, &predicted)) in truth.iter().zip(prediction).enumerate() {
                let mut add = |label, tp, fp, r#fn| {
                    if label != 0 {
                        let axes = per_slice.entry(label).or_insert_with(no_counts);
                        for (slices, at) in axes.iter_mut().zip([i, row % shape[1], row / shape[1]])
                        {
                            slices[at] = slices[at] + Counts { tp, fp, r#fn };
                        }
                    }
                };
                if actual == predicted {
                    add(actual, 1, 0, 0);
                } else {
                    add(predicted, 0, 1, 0);
                    add(actual, 0, 0, 1);
                }
            }
        }

        let axial_axis = Orientation::of(grid).axial_axis();
        let tally = |axes: [Vec<Counts>; 3]| Tally {
            counts: axes[0].iter().copied().fold(Counts::default(), Counts::add),
            axial: Slices::of(&axes[axial_axis]),
            all_planes: Slices::of(&axes.concat()),
        };
        Self {
            present: per_slice.into_iter().map(|(label, axes)| (label, tally(axes))).collect(),
            absent: tally(no_counts()),
        }
    }

    pub(crate) fn tally(&self, label: u16) -> Tally {
        self.present.get(&label).copied().unwrap_or(self.absent)
    }
}
