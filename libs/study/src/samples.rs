//! What each slot of each step of a run holds, under any recipe.

use anyhow::Context;
use serde::Serialize;
use willis_dataset::patches::{Chances, Motion, Patches, is_forced};
use willis_dataset::slices::{self, Augmentation, Plane, Selection};
use willis_dataset::{CaseSummary, CaseVoxels, Line, Sample, Scaling};
use willis_random::Key;

use crate::{Length, PatchSettings, RunSpec, Sampling, Settings, in_3d};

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
            Sampling::Patches(_) => (None, PATCH_STEPS_PER_EPOCH),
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

    /// How its patches are cut. `own` is its sampling, and `masked` is as in [`Patches`].
    pub fn patches(&self, own: &PatchSettings, masked: Vec<bool>) -> Patches {
        let Self { augment_probability: probability, rotation, flips, .. } = *self;
        let PatchSettings {
            noise,
            blur,
            brightness,
            contrast,
            low_resolution,
            inverted_gamma,
            gamma,
            ..
        } = *own;
        Patches {
            size: in_3d(&self.size),
            motion: Motion { probability, rotation, field_of_view: own.field_of_view, flips },
            chances: Chances {
                noise,
                blur,
                brightness,
                contrast,
                low_resolution,
                inverted_gamma,
                gamma,
            },
            masked,
        }
    }

    fn line(&self, training: &[&CaseSummary], key: Key) -> anyhow::Result<Line<Item>> {
        let items = |case: usize, key| match &self.sampling {
            Sampling::Slices(slices) => {
                let selection = Selection {
                    planes: slices.planes.clone(),
                    empty_share: slices.empty_slices,
                    max_components: (slices.max_components > 0).then_some(slices.max_components),
                };
                selection.slices(training[case], key).into_iter().map(Some).collect()
            }
            Sampling::Patches(_) => vec![None],
        };
        Line::new(training.len(), items, self.batch, key)
            .context("empty_slices and max_components leave no slice to train on")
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

    /// Whether a slot's patch is centred on a labelled voxel, if its case has one.
    pub fn is_forced(&self, step: u64, slot: usize) -> bool {
        let Settings { sampling, batch, .. } = &self.run.settings;
        matches!(sampling, Sampling::Patches(own) if is_forced(step, slot, *batch, own.foreground))
    }

    /// Cuts the sample from the voxels of [`Self::case`].
    pub fn cut(&self, step: u64, slot: usize, voxels: &CaseVoxels) -> Sample {
        let ((_, item), RunSpec { settings, pipeline, .. }) =
            (self.line.draw(step, slot), self.run);
        let Settings { augment_probability: probability, rotation, flips, .. } = *settings;
        let key = self.run.id.key().named("augmentation").at(step).at(slot as u64);
        match &settings.sampling {
            Sampling::Slices(own) => {
                let (plane, index) = item.expect("this recipe's items are slices");
                let (slice, size) =
                    (plane.slice(voxels.shape(), index), [settings.size[0], settings.size[1]]);
                let augmentation = Augmentation {
                    probability,
                    rotation,
                    scale: own.scale,
                    shear: own.shear,
                    translation: own.translation,
                    flips,
                };
                slices::sample(voxels, slice, &augmentation.warp(key), size)
            }
            Sampling::Patches(own) => {
                let scalings = pipeline.preprocessing.scalings.iter();
                let masked = scalings.map(|&scaling| scaling == Scaling::ZScoreMasked).collect();
                let patches = settings.patches(own, masked);
                patches.sample(voxels, self.is_forced(step, slot), key)
            }
        }
    }
}
