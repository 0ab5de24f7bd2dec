//! What the values of a dataset's masks mean, and the classes that stand for them in training.
//!
//! A class is one byte: 0 for background, `n` for the `n`th smallest value, or one of the two below.

use serde::{Deserialize, Serialize};

/// The class of voxels that nobody has annotated.
pub const IGNORED: u8 = 254;
/// The class of background beyond the scan, or in the zeros around the anatomy.
pub const OUTSIDE: u8 = 255;
/// The values that masks may hold besides the background.
pub const MAX_LABELS: usize = IGNORED as usize - 1;

/// A structure that is learnt and scored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    /// What is written for it in masks; never 0.
    pub value: u16,
    /// The dataset's name for it.
    pub name: String,
    /// The values that it is made of, if it is one of nnU-Net's regions, which may overlap.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub region: Vec<u16>,
}

impl Label {
    /// A label that is its value alone.
    pub fn new(value: u16, name: impl Into<String>) -> Self {
        Self { value, name: name.into(), region: Vec::new() }
    }

    /// The values of the voxels that belong to it.
    pub fn covers(&self) -> &[u16] {
        if self.region.is_empty() { std::slice::from_ref(&self.value) } else { &self.region }
    }
}

/// The labels of a dataset.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Labelling {
    /// Ascending by value; regions in the order in which they are painted over each other.
    pub labels: Vec<Label>,
    /// The value of voxels that count neither in the loss nor in scores.
    pub ignore: Option<u16>,
}

impl Labelling {
    /// The labels 1, 2 and so on.
    pub fn numbered(names: &[&str]) -> Self {
        let labels = (1..).zip(names).map(|(value, &name)| Label::new(value, name)).collect();
        Self { labels, ignore: None }
    }

    /// Whether a network decides on each label separately, or picks one of them or background.
    pub fn has_regions(&self) -> bool {
        self.labels.iter().any(|label| !label.region.is_empty())
    }

    /// The value of each class from 1 on.
    pub fn values(&self) -> Vec<u16> {
        let mut values: Vec<_> = self.labels.iter().flat_map(Label::covers).copied().collect();
        values.sort_unstable();
        values.dedup();
        values
    }

    /// The values other than 0 that a mask may hold, ascending.
    pub fn declared(&self) -> Vec<u16> {
        self.values().into_iter().chain(self.ignore).collect()
    }

    /// The classes of a mask that holds only declared values.
    pub fn to_classes(&self, voxels: &[u16]) -> Vec<u8> {
        let (values, mut classes) = (self.values(), Vec::with_capacity(voxels.len()));
        for run in voxels.chunk_by(|a, b| a == b) {
            let class = match values.binary_search(&run[0]) {
                Ok(index) => index as u8 + 1,
                Err(_) if Some(run[0]) == self.ignore => IGNORED,
                Err(_) => 0,
            };
            classes.resize(classes.len() + run.len(), class);
        }
        classes
    }

    /// The mask of predicted classes.
    pub fn to_values(&self, classes: &[u8]) -> Vec<u16> {
        let values = [vec![0], self.values()].concat();
        classes.iter().map(|&class| values[usize::from(class)]).collect()
    }

    /// The classes of each label.
    pub fn classes_of_labels(&self) -> Vec<Vec<u8>> {
        self.labels.iter().map(|label| self.to_classes(label.covers())).collect()
    }

    /// The classes that each output of a network stands for.
    pub fn outputs(&self) -> Vec<Vec<u8>> {
        let background = (!self.has_regions()).then(|| vec![0]);
        background.into_iter().chain(self.classes_of_labels()).collect()
    }

    /// The class of each voxel, given the logits of each output.
    pub fn decide(&self, logits: &[Vec<f32>]) -> Vec<u8> {
        let mut classes = vec![0; logits[0].len()];
        if self.has_regions() {
            for (label, logits) in self.labels.iter().zip(logits) {
                let own = self.to_classes(&[label.value])[0];
                for (class, &logit) in classes.iter_mut().zip(logits) {
                    *class = if logit > 0.0 { own } else { *class };
                }
            }
            return classes;
        }
        let mut highest = logits[0].clone();
        for (own, logits) in (1..).zip(&logits[1..]) {
            for ((class, highest), &logit) in classes.iter_mut().zip(&mut highest).zip(logits) {
                (*class, *highest) =
                    if logit > *highest { (own, logit) } else { (*class, *highest) };
            }
        }
        classes
    }

    /// The probability of each label, given the logits of each output.
    pub fn probabilities(&self, logits: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let of_output = |own: &Vec<f32>| {
            let odds_against = |(voxel, logit): (usize, &f32)| match self.has_regions() {
                true => 1.0 + (-logit).exp(),
                false => logits.iter().map(|other| (other[voxel] - logit).exp()).sum(),
            };
            own.iter().enumerate().map(odds_against).map(f32::recip).collect()
        };
        logits[logits.len() - self.labels.len()..].iter().map(of_output).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_with_gaps_become_classes_and_come_back() {
        let labelling =
            Labelling { labels: vec![Label::new(2, "a"), Label::new(300, "b")], ignore: Some(301) };
        assert_eq!(labelling.to_classes(&[0, 300, 2, 301]), [0, 2, 1, IGNORED]);
        assert_eq!(labelling.to_values(&[0, 2, 1]), [0, 300, 2]);
        let logits = [vec![1., 0., 5.], vec![1., 2., 0.], vec![0., 2., 200.]];
        assert_eq!(labelling.decide(&logits), [0, 1, 2]);
        assert_eq!(labelling.probabilities(&logits)[1][2], 1.0);
    }

    #[test]
    fn later_regions_are_painted_over_earlier_ones() {
        let region =
            |value, region: &[u16]| Label { region: region.into(), ..Label::new(value, "") };
        let labelling =
            Labelling { labels: vec![region(2, &[1, 2]), region(1, &[1])], ignore: None };
        assert_eq!(labelling.outputs(), [vec![1, 2], vec![1]]);
        assert_eq!(
            labelling.decide(&[vec![-1., 1., 1., -1.], vec![0., -1., 1., 1.]]),
            [0, 2, 1, 1]
        );
        assert_eq!(labelling.probabilities(&[vec![0.], vec![0.]]), [[0.5], [0.5]]);
    }
}
