//! The recipes and their defaults. `docs/study.md` gives the source of each value.

use serde::{Deserialize, Serialize};
use willis_dataset::Normalisation;
use willis_dataset::slices::Plane;

use crate::{Architecture, Length, Optimiser, Precision, Schedule, Settings};

/// How a network is fed, trained and applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Recipe {
    /// Whole resized slices, as in the stroke paper of Soliman et al.
    Slices,
}

impl Recipe {
    /// The settings of a model that changes none, given the dataset's channels and planes.
    pub fn defaults(
        self,
        architecture: Architecture,
        channels: Vec<String>,
        planes: Vec<Plane>,
    ) -> Settings {
        match self {
            Self::Slices => Settings {
                architecture,
                recipe: self,
                length: Length::Epochs(100),
                precision: Precision::F32,
                width: architecture.default_width(),
                size: [224, 224],
                batch: 24,
                channels,
                normalisation: Normalisation::ZScore,
                planes,
                prediction_planes: vec![Plane::Axial],
                empty_slices: 1.0,
                augment_probability: 0.2,
                rotation: 40.0,
                scale: [0.5, 2.0],
                shear: 16.0,
                translation: 0.2,
                flips: true,
                dice_weight: 0.6,
                cross_entropy_weight: 0.4,
                optimiser: Optimiser::Sgd,
                learning_rate: 0.05,
                momentum: 0.9,
                weight_decay: 1e-4,
                clip_norm: 0.0,
                schedule: Schedule::MultiStep,
                decay_at: vec![0.6, 0.85],
                decay_factor: 0.1,
                warmup_steps: 0,
            },
        }
    }
}
