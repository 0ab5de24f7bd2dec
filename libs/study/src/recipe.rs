//! The recipes and their defaults. `docs/study.md` gives the source of each value.

use std::fmt;

use serde::{Deserialize, Serialize};
use willis_dataset::Normalisation;
use willis_dataset::slices::Plane;

use crate::{
    Architecture, Length, Optimiser, PatchMerging, PatchSettings, Precision, Sampling, Schedule,
    Settings, SliceSettings,
};

const NORM_GROUP: usize = 4;

/// How a network is fed, trained and applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Recipe {
    /// Whole resized slices, as in the stroke paper of Soliman et al.
    Slices,
    /// 3D patches, as in the CATS v2 paper of Li et al.
    Cats,
}

impl Recipe {
    /// A recipe for networks with this many spatial axes.
    pub fn for_axes(axes: usize) -> Self {
        if axes == 2 { Self::Slices } else { Self::Cats }
    }

    /// The spatial axes of its samples.
    pub fn axes(self) -> usize {
        match self {
            Self::Slices => 2,
            Self::Cats => 3,
        }
    }

    /// The settings of a model that changes none, given the dataset's channels and planes.
    pub fn defaults(
        self,
        architecture: Architecture,
        channels: Vec<String>,
        planes: Vec<Plane>,
    ) -> Settings {
        let traits = architecture.traits();
        let [dice_weight, cross_entropy_weight] =
            if architecture == Architecture::Fct { [0.0, 1.0] } else { [0.6, 0.4] };
        let slices = Settings {
            architecture,
            length: Length::Epochs(100),
            precision: Precision::F32,
            width: traits.width,
            size: vec![224, 224],
            batch: 24,
            channels,
            normalisation: Normalisation::ZScore,
            dice_weight,
            cross_entropy_weight,
            batch_dice: true,
            squared_dice: true,
            optimiser: Optimiser::Sgd,
            learning_rate: 0.05,
            momentum: 0.9,
            weight_decay: 1e-4,
            clip_norm: 0.0,
            schedule: Schedule::MultiStep,
            decay_at: vec![0.6, 0.85],
            decay_factor: 0.1,
            warmup_steps: 0,
            validate_every: 0,
            norm_group: traits.batch_norm.then_some(NORM_GROUP),
            deep_supervision: traits.deep_supervision,
            patch_merging: (architecture == Architecture::CatsV2)
                .then_some(PatchMerging::Published),
            sampling: Sampling::Slices(SliceSettings {
                planes,
                prediction_planes: vec![Plane::Axial],
                empty_slices: 1.0,
                max_components: 0,
                augment_probability: 0.2,
                rotation: 40.0,
                scale: [0.5, 2.0],
                shear: 16.0,
                translation: 0.2,
                flips: true,
            }),
        };
        match self {
            Self::Slices => slices,
            Self::Cats => Settings {
                length: Length::Steps(25_000),
                size: vec![128, 128, 64],
                batch: 2,
                normalisation: Normalisation::MinMax,
                dice_weight: 1.0,
                cross_entropy_weight: 1.0,
                batch_dice: false,
                squared_dice: false,
                optimiser: Optimiser::AdamW,
                learning_rate: 1e-4,
                weight_decay: 1e-5,
                schedule: Schedule::Constant,
                validate_every: 500,
                sampling: Sampling::Cats(PatchSettings {
                    spacing: Vec::new(),
                    foreground: 0.5,
                    overlap: 0.25,
                }),
                ..slices
            },
        }
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
