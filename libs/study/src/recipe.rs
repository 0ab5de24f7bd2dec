//! The recipes and their defaults. `docs/study.md` gives the source of each value.

use std::fmt;

use serde::{Deserialize, Serialize};
use willis_dataset::patches::WindowStyle;
use willis_dataset::slices::Plane;
use willis_dataset::{Interpolation, Normalisation};

use crate::plan::DEFAULT_GPU_MEMORY_GB;
use crate::{
    Architecture, Encoder, Length, Optimiser, PatchMerging, PatchSettings, Precision, Sampling,
    Schedule, Settings, SliceSettings,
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
    /// Patches, planned from the data as by nnU-Net (Isensee et al.).
    Nnunet,
}

impl Recipe {
    /// The recipe that is only for networks with this many spatial axes.
    pub fn for_axes(axes: usize) -> Self {
        if axes == 2 { Self::Slices } else { Self::Cats }
    }

    /// The settings of a model that changes none, given the dataset's channels and planes. Those
    /// that follow from the scans have stand-ins.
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
            recipe: self,
            length: Length::Epochs(100),
            precision: Precision::F32,
            width: traits.width,
            size: vec![224, 224],
            batch: 24,
            channels,
            normalisation: Normalisation::ZScore,
            augment_probability: 0.2,
            rotation: 40.0,
            flips: true,
            dice_weight,
            cross_entropy_weight,
            batch_dice: true,
            squared_dice: true,
            dice_background: true,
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
            post_processing: false,
            encoder: architecture.is_unet().then_some(Encoder::Plain),
            gpu_memory_gb: None,
            kernels: None,
            strides: None,
            norm_group: traits.batch_norm.then_some(NORM_GROUP),
            deep_supervision: traits.deep_supervision,
            patch_merging: (architecture == Architecture::CatsV2)
                .then_some(PatchMerging::Published),
            sampling: Sampling::Slices(SliceSettings {
                planes,
                prediction_planes: vec![Plane::Axial],
                empty_slices: 1.0,
                max_components: 0,
                scale: [0.5, 2.0],
                shear: 16.0,
                translation: 0.2,
            }),
        };
        let plain_patches = PatchSettings {
            axes: [Plane::Sagittal, Plane::Coronal, Plane::Axial],
            spacing: Vec::new(),
            crop: false,
            interpolation: Interpolation::Linear,
            foreground: 0.5,
            field_of_view: [0.7, 1.4],
            noise: 0.0,
            blur: 0.0,
            brightness: 0.0,
            contrast: 0.0,
            low_resolution: 0.0,
            inverted_gamma: 0.0,
            gamma: 0.0,
            windows: WindowStyle::Flat,
            mirroring: false,
            overlap: 0.25,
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
                augment_probability: 0.0,
                flips: false,
                sampling: Sampling::Patches(plain_patches),
                ..slices
            },
            Self::Nnunet => Settings {
                length: Length::Epochs(1000),
                size: vec![128; traits.axes],
                normalisation: Normalisation::Planned,
                dice_weight: 1.0,
                cross_entropy_weight: 1.0,
                squared_dice: false,
                dice_background: false,
                optimiser: Optimiser::Nesterov,
                learning_rate: 0.01,
                momentum: 0.99,
                weight_decay: 3e-5,
                clip_norm: 12.0,
                schedule: Schedule::Polynomial,
                post_processing: true,
                deep_supervision: traits.deep_supervision.map(|_| true),
                gpu_memory_gb: Some(DEFAULT_GPU_MEMORY_GB),
                kernels: architecture.is_unet().then(Vec::new),
                strides: architecture.is_unet().then(Vec::new),
                sampling: Sampling::Patches(PatchSettings {
                    crop: true,
                    interpolation: Interpolation::Cubic,
                    foreground: 0.33,
                    noise: 0.1,
                    blur: 0.2,
                    brightness: 0.15,
                    contrast: 0.15,
                    low_resolution: 0.25,
                    inverted_gamma: 0.1,
                    gamma: 0.3,
                    windows: WindowStyle::Gaussian,
                    mirroring: true,
                    overlap: 0.5,
                    ..plain_patches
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
