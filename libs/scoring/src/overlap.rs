//! Counting where truth and prediction agree.

use std::collections::BTreeMap;
use std::ops::Add;

use serde::{Deserialize, Serialize};
use willis_imaging::{Connectivity, IGNORED, Label, OUTSIDE, Region, SparseMask};

use crate::CaseFigures;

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
    mean_dice(&count_classes(truth, prediction)).unwrap_or(0.0)
}

/// The same without the background, and so undefined if both masks are empty.
pub fn mean_foreground_dice(truth: &[u8], prediction: &[u8]) -> Option<f64> {
    mean_dice(&count_classes(truth, prediction)[1..])
}

fn mean_dice(classes: &[Counts]) -> Option<f64> {
    let scores: Vec<_> = classes.iter().filter_map(|own| own.dice()).collect();
    (!scores.is_empty()).then(|| scores.iter().sum::<f64>() / scores.len() as f64)
}

fn count_classes(truth: &[u8], prediction: &[u8]) -> [Counts; 256] {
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
    counts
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

/// How one prediction agrees with its truth.
#[derive(Clone, Debug)]
pub struct Overlap {
    counted: BTreeMap<u16, CaseFigures>,
    /// The figures of any label that neither mask holds.
    absent: CaseFigures,
}

impl Overlap {
    /// Compares the masks. Labels that the rules leave out count as absent from both.
    pub fn count(Pair { truth, prediction }: &Pair, rules: &Rules) -> Self {
        let figures = |regions| CaseFigures::between(truth.grid(), &regions, rules.connectivity);
        let of_label =
            |label: &Label| (label.value, figures(rules.regions(label, truth, prediction)));
        Self {
            counted: rules.labels.iter().map(of_label).collect(),
            absent: figures([(); 2].map(|()| Region::empty(truth.grid().shape()))),
        }
    }

    pub(crate) fn of_label(&self, label: u16) -> &CaseFigures {
        self.counted.get(&label).unwrap_or(&self.absent)
    }
}
