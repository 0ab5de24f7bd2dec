//! The manifest of a trained model.

use serde::{Deserialize, Serialize};
use willis_imaging::Cleaning;
use willis_store::Object;

use crate::{Pipeline, Pretrained, Settings};

/// All that is needed to apply a model.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bundle {
    /// What is done to a scan.
    pub pipeline: Pipeline,
    /// The networks whose outputs are averaged.
    pub members: Vec<Member>,
    /// What is then done to the mask.
    pub post_processing: Vec<Cleaning>,
    /// How it came about, if Willis trained it.
    pub training: Option<Training>,
}

/// One fold's network.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    /// Counted from 0.
    pub fold: usize,
    /// Named relative to the manifest's folder, which can therefore be copied anywhere.
    pub weights: Object,
}

/// A bundle's origin. Prediction does not need it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Training {
    pub study: String,
    pub model: String,
    pub seed: u64,
    pub settings: Settings,
    pub pretrained: Option<Pretrained>,
}

impl Member {
    /// That of its weights, in a bundle that needs no other file.
    pub fn file_name(&self) -> String {
        format!("fold-{}.safetensors", self.fold)
    }
}

impl Bundle {
    /// The manifest's name in a bundle's own folder.
    pub const MANIFEST: &str = "bundle.json";

    /// Its name in the folder of a model's seed, once this many folds are finished.
    pub fn ensemble_name(folds: usize) -> String {
        format!("ensemble-{folds}.json")
    }

    /// The inverse of [`Self::ensemble_name`].
    pub fn ensemble_size(name: &str) -> Option<usize> {
        name.strip_prefix("ensemble-")?.strip_suffix(".json")?.parse().ok()
    }
}
