//! What each slot of each step of a run holds, under any recipe.

use anyhow::Context;
use serde::Serialize;
use willis_dataset::patches::{Patches, is_forced};
use willis_dataset::slices::{self, Plane};
use willis_dataset::{CaseSummary, CaseVoxels, Line, Sample};
use willis_random::Key;

use crate::{Length, RunSpec, Sampling, Settings};

/// Patches are drawn at random, so their epoch is nnU-Net's.
const PATCH_STEPS_PER_EPOCH: u64 = 250;

/// A slice of a case, or the case as a whole.
type Item = Option<(Plane, usize)>;

/// How much training a model gets on one fold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Budget {
    /// The slices that are trained on, if the recipe has slices.
    pub training_slices: Option<usize>,
    /// The steps that count as an epoch.
    pub steps_per_epoch: u64,
    /// Updates in all.
    pub steps: u64,
    /// Steps times the batch.
    pub samples_seen: u64,
}

impl Settings {
    /// The budget for these training cases. It does not depend on the seed.
    pub(crate) fn budget(&self, training: &[&CaseSummary]) -> anyhow::Result<Budget> {
        let line = self.line(training, Key::new(0))?;
        let (training_slices, steps_per_epoch) = match self.sampling {
            Sampling::Slices(_) => (Some(line.item_count()), line.steps_per_round()),
            Sampling::Cats(_) => (None, PATCH_STEPS_PER_EPOCH),
        };
        let steps = match self.length {
            Length::Epochs(epochs) => epochs * steps_per_epoch,
            Length::Steps(steps) => steps,
        };
        Ok(Budget {
            training_slices,
            steps_per_epoch,
            steps,
            samples_seen: steps * self.batch as u64,
        })
    }

    fn line(&self, training: &[&CaseSummary], key: Key) -> anyhow::Result<Line<Item>> {
        let items = |case: usize, key| match &self.sampling {
            Sampling::Slices(slices) => {
                slices.selection().slices(training[case], key).into_iter().map(Some).collect()
            }
            Sampling::Cats(_) => vec![None],
        };
        Line::new(training.len(), items, self.batch, key)
            .context("empty_slices and max_components leave no slice to train on")
    }

    /// How a case is cut, if the recipe has patches. The spacing has been settled.
    pub fn patches(&self, case: &CaseSummary) -> Option<Patches> {
        let Sampling::Cats(patches) = &self.sampling else { return None };
        Some(Patches::new(case, *patches.spacing.first_chunk()?, *self.size.first_chunk()?))
    }
}

/// The samples of a run, as a pure function of step and slot.
#[derive(Clone, Debug)]
pub struct Samples<'a> {
    run: &'a RunSpec,
    line: Line<Item>,
}

impl<'a> Samples<'a> {
    /// Of this run.
    pub fn new(run: &'a RunSpec) -> anyhow::Result<Self> {
        let training: Vec<_> = run.training.iter().map(|(_, case)| &case.summary).collect();
        Ok(Self { run, line: run.settings.line(&training, run.id.key().named("sampling"))? })
    }

    /// The index among the run's training cases of the one that a slot draws from.
    pub fn case(&self, step: u64, slot: usize) -> usize {
        self.line.draw(step, slot).0
    }

    /// Names the sample, for a message.
    pub fn describe(&self, step: u64, slot: usize) -> String {
        match self.line.draw(step, slot) {
            (case, Some((plane, index))) => {
                format!("{} {plane} {index}", self.run.training[case].0)
            }
            (case, None) => self.run.training[case].0.clone(),
        }
    }

    /// Cuts the sample from the voxels of [`Self::case`].
    pub fn cut(&self, step: u64, slot: usize, voxels: &CaseVoxels) -> Sample {
        let ((case, item), settings) = (self.line.draw(step, slot), &self.run.settings);
        let key = self.run.id.key().named("augmentation").at(step).at(slot as u64);
        match &settings.sampling {
            Sampling::Slices(own) => {
                let (plane, index) = item.expect("this recipe's items are slices");
                let (slice, size) =
                    (plane.slice(voxels.shape(), index), [settings.size[0], settings.size[1]]);
                slices::sample(voxels, slice, &own.augmentation().warp(key), size)
            }
            Sampling::Cats(own) => {
                let summary = &self.run.training[case].1.summary;
                let patches = settings.patches(summary).expect("the spacing is settled");
                let forced = is_forced(step, slot, settings.batch, own.foreground);
                patches.cut(voxels, patches.choose(voxels, summary, forced, key))
            }
        }
    }
}
