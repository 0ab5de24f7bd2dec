//! One model on one fold with one seed.

use std::fmt;

use serde::{Deserialize, Serialize};
use willis_dataset::{CaseSummary, Placement};
use willis_random::Key;
use willis_store::{Digest, Folder, Object, Roots};

use crate::{Pipeline, Pretrained, Settings};

/// Names a run within its study.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunId {
    /// The model's name.
    pub model: String,
    /// Counted from 0.
    pub fold: usize,
    /// Chooses the initial weights, the samples, their augmentation and dropout.
    pub seed: u64,
}

impl RunId {
    /// The root of the run's randomness, but for the initial weights. It leaves out the model, so
    /// that models under one recipe see the same samples.
    pub fn key(&self) -> Key {
        Key::new(self.seed).named("fold").at(self.fold as u64)
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} fold {} seed {}", self.model, self.fold, self.seed)
    }
}

/// A case as a run needs it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PreparedCase {
    /// Its channels and classes in the store.
    pub voxels: Object,
    /// Where they lie in the scan.
    pub placement: Placement,
    /// The scan's size and labels.
    pub summary: CaseSummary,
    /// Of the mask's file, so that scoring can tell if it has changed.
    pub mask_digest: Digest,
}

/// A run's place in the store.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunHome {
    /// Its folder.
    pub folder: String,
    /// The name of the manifest that holds its study's identity, for as long as the study exists.
    pub identity_name: String,
    /// Tells the study from any that had its name before.
    pub identity: String,
}

impl RunHome {
    /// The last part of [`Self::events`].
    pub const EVENTS: &str = "events";

    /// The folder of its checkpoints.
    pub fn checkpoints(&self) -> String {
        format!("{}/checkpoints", self.folder)
    }

    /// The folder of its event files for TensorBoard.
    pub fn events(&self) -> String {
        format!("{}/{}", self.folder, Self::EVENTS)
    }

    /// The step of a checkpoint's file, by its name.
    pub fn checkpoint_step(name: &str) -> Option<u64> {
        name.rsplit_once("-step-")?.1.split('.').next()?.parse().ok()
    }

    /// The manifest that ends its training.
    pub fn trained_name(&self) -> String {
        format!("{}/trained.json", self.folder)
    }

    /// Whether its study still exists.
    pub async fn exists(&self, store: &Folder) -> willis_store::Result<bool> {
        Ok(store.manifest::<String>(&self.identity_name).await?.as_ref() == Some(&self.identity))
    }

    /// Whether it exists, and its training has not ended.
    pub async fn is_open(&self, store: &Folder) -> willis_store::Result<bool> {
        Ok(self.exists(store).await?
            && store.manifest::<serde::de::IgnoredAny>(&self.trained_name()).await?.is_none())
    }
}

/// All that a gang needs to train a run. Nothing in it depends on who computes the run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunSpec {
    /// Where its checkpoints and weights go.
    pub home: RunHome,
    /// Where its pretrained weights may lie.
    pub roots: Roots,
    /// Which run.
    pub id: RunId,
    /// Its model's settings.
    pub settings: Settings,
    /// Its network, and how that is applied.
    pub pipeline: Pipeline,
    /// The weights that it starts from, unless they are random.
    pub pretrained: Option<Pretrained>,
    /// Updates in all.
    pub steps: u64,
    /// The cases to train on, with their ids, sorted.
    pub training: Vec<(String, PreparedCase)>,
    /// The cases that the best weights are chosen on, likewise. With none, the last are kept.
    pub selection: Vec<(String, PreparedCase)>,
    /// The cases of the quick validation, on which nothing is chosen.
    #[serde(default)]
    pub watched: Vec<(String, PreparedCase)>,
}
