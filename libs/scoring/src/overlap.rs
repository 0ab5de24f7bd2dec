//! Counting where truth and prediction agree.

use std::collections::BTreeMap;
use std::ops::Add;

use serde::{Deserialize, Serialize};
use willis_imaging::{Connectivity, IGNORED, Label, OUTSIDE, Orientation, Region, SparseMask};

use crate::Lesions;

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
    pub(crate) fn of([truth, prediction]: &[Region; 2]) -> Self {
        let missed = truth.minus(prediction).count() as u64;
        let tp = truth.count() as u64 - missed;
        Self { tp, fp: prediction.count() as u64 - tp, r#fn: missed }
    }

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
    for (&actual, &predicted) in truth.iter().zip(prediction).filter(|pair| *pair.0 != IGNORED) {
        let actual = if actual == OUTSIDE { 0 } else { actual };
        if actual == predicted {
            counts[usize::from(actual)].tp += 1;
        } else {
            counts[usize::from(predicted)].fp += 1;
            counts[usize::from(actual)].r#fn += 1;
        }
    }
    let scores: Vec<_> = counts.into_iter().filter_map(Counts::dice).collect();
    scores.iter().sum::<f64>() / scores.len().max(1) as f64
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

/// What is scored, and how.
#[derive(Clone, Debug)]
pub struct Rules {
    /// Each gets its own figures.
    pub labels: Vec<Label>,
    /// Where the truth has this value, nothing counts.
    pub ignore: Option<u16>,
    /// What makes one lesion.
    pub connectivity: Connectivity,
}

/// Two masks on one grid.
#[derive(Clone, Debug)]
pub struct Pair {
    /// The dataset's.
    pub truth: SparseMask,
    /// A model's.
    pub prediction: SparseMask,
}

impl Rules {
    /// The true and the predicted voxels of a label.
    pub(crate) fn regions(
        &self,
        label: &Label,
        truth: &SparseMask,
        prediction: &SparseMask,
    ) -> [Region; 2] {
        let ignored = truth.select(self.ignore.as_slice());
        [truth.select(label.covers()), prediction.select(label.covers()).minus(&ignored)]
    }
}

/// How one prediction overlaps its truth.
#[derive(Clone, Debug)]
pub struct Overlap {
    counted: BTreeMap<u16, (Tally, Lesions)>,
    /// The tally of any label that neither mask holds.
    absent: Tally,
}

impl Overlap {
    /// Compares the masks. Labels that the rules leave out count as absent from both.
    pub fn count(Pair { truth, prediction }: &Pair, rules: &Rules) -> Self {
        let (shape, axial_axis) =
            (truth.grid().shape(), Orientation::of(truth.grid()).axial_axis());
        // For each axis, the voxels in each slice across it.
        let profile = |region: &Region| {
            let mut axes = shape.map(|side| vec![0; side]);
            for (columns, row, slice) in region.rows() {
                axes[1][row] += columns.len() as u64;
                axes[2][slice] += columns.len() as u64;
                axes[0][columns].iter_mut().for_each(|count| *count += 1);
            }
            axes
        };
        let tally = |regions @ [truth, prediction]: &[Region; 2]| {
            let [actual, missed, fp] =
                [truth, &truth.minus(prediction), &prediction.minus(truth)].map(profile);
            let axes = [0, 1, 2].map(|axis| -> Vec<_> {
                let (actual, missed, fp) = (&actual[axis], &missed[axis], &fp[axis]);
                (0..shape[axis])
                    .map(|i| Counts { tp: actual[i] - missed[i], fp: fp[i], r#fn: missed[i] })
                    .collect()
            });
            Tally {
                counts: Counts::of(regions),
                axial: Slices::of(&axes[axial_axis]),
                all_planes: Slices::of(&axes.concat()),
            }
        };
        let of_label = |label: &Label| {
            let regions = rules.regions(label, truth, prediction);
            (label.value, (tally(&regions), Lesions::count(&regions, rules.connectivity)))
        };
        Self {
            counted: rules.labels.iter().map(of_label).collect(),
            absent: tally(&[Region::empty(shape), Region::empty(shape)]),
        }
    }

    pub(crate) fn of_label(&self, label: u16) -> (Tally, Lesions) {
        self.counted.get(&label).copied().unwrap_or((self.absent, Lesions::default()))
    }
}
