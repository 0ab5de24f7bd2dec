//! One model on one fold with one seed.

use std::fmt;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use willis_dataset::slices::{Draw, Sampler, Warp};
use willis_dataset::{CaseSummary, PreparedCase};
use willis_random::Key;

use crate::{Length, NetworkSpec, Settings};

/// Names a run within its study.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunId {
    /// The model's name.
    pub model: String,
    /// Counted from 0.
    pub fold: usize,
    /// Chooses the initial weights, the samples and their augmentation.
    pub seed: u64,
}

impl fmt::Display for RunId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} fold {} seed {}", self.model, self.fold, self.seed)
    }
}

/// How much training a model gets on one fold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Budget {
    /// The slices that are trained on.
    pub training_slices: usize,
    /// The steps that draw each of them.
    pub steps_per_epoch: u64,
    /// Updates in all.
    pub steps: u64,
    /// Steps times the batch.
    pub samples_seen: u64,
}

impl Settings {
    /// The budget for these training cases. It does not depend on the seed.
    pub fn budget(&self, training: &[&CaseSummary]) -> anyhow::Result<Budget> {
        let sampler = self.sampler(training, Key::new(0))?;
        let steps = match self.length {
            Length::Epochs(epochs) => epochs * sampler.steps_per_epoch(),
            Length::Steps(steps) => steps,
        };
        Ok(Budget {
            training_slices: sampler.slice_count(),
            steps_per_epoch: sampler.steps_per_epoch(),
            steps,
            samples_seen: steps * self.batch as u64,
        })
    }

    fn sampler(&self, training: &[&CaseSummary], key: Key) -> anyhow::Result<Sampler> {
        Sampler::new(training, &self.selection(), self.batch, key)
            .context("every training mask is empty, and empty_slices leaves none of their slices")
    }
}

/// All that decides a run's result. Nothing in it depends on who computes the run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunSpec {
    /// Which run.
    pub id: RunId,
    /// Its model's settings.
    pub settings: Settings,
    /// Its network.
    pub network: NetworkSpec,
    /// Updates in all.
    pub steps: u64,
    /// The cases to train on, with their ids, sorted.
    pub training: Vec<(String, PreparedCase)>,
    /// The cases to predict, likewise.
    pub validation: Vec<(String, PreparedCase)>,
}

impl RunSpec {
    /// The run's samples.
    pub fn samples(&self) -> anyhow::Result<Samples> {
        let key = Key::new(self.id.seed).named("fold").at(self.id.fold as u64);
        let training: Vec<_> = self.training.iter().map(|(_, case)| &case.summary).collect();
        Ok(Samples {
            sampler: self.settings.sampler(&training, key.named("sampling"))?,
            augmentation: self.settings.augmentation(),
            augmentation_key: key.named("augmentation"),
        })
    }
}

/// What each slot of each step of a run holds.
#[derive(Clone, Debug)]
pub struct Samples {
    sampler: Sampler,
    augmentation: willis_dataset::slices::Augmentation,
    augmentation_key: Key,
}

impl Samples {
    /// The slice, whose case is an index into [`RunSpec::training`], and its augmentation.
    pub fn at(&self, step: u64, slot: usize) -> (Draw, Warp) {
        let warp = self.augmentation.warp(self.augmentation_key.at(step).at(slot as u64));
        (self.sampler.draw(step, slot), warp)
    }
}
