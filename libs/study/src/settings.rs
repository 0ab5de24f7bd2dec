//! Every setting of a model. Each is a key of `[train]` and of `[[model]]`.

use anyhow::bail;
use serde::{Deserialize, Serialize};
use willis_collective::Wire;
use willis_dataset::patches::WindowStyle;
use willis_dataset::slices::Plane;
use willis_dataset::{Interpolation, Normalisation};

use crate::needs::RequestedDevice;
use crate::{Architecture, Encoder, NetworkSpec, Part, PatchMerging, Recipe};

/// Declares each setting once: as a field where it is resolved, and as an optional one of [`Keys`].
macro_rules! settings {
    (
        every model { $($(#[doc = $doc:literal])+ $(#[alias = $alias:literal])? $name:ident: $type:ty,)+ }
        some models { $($(#[doc = $option_doc:literal])+ $option:ident: $option_type:ty,)+ }
        $(
            $(#[doc = $recipe_doc:literal])+
            sampling $recipe:ident in $group:ident { $($(#[doc = $own_doc:literal])+ $own:ident: $own_type:ty,)+ }
        )+
    ) => {
        /// All that decides what a model learns, with nothing left to a default.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub struct Settings {
            /// The network.
            pub architecture: Architecture,
            /// Where the defaults came from.
            pub recipe: Recipe,
            /// How long it trains.
            #[serde(flatten)]
            pub length: Length,
            /// The arithmetic of training.
            pub precision: Precision,
            $($(#[doc = $doc])+ pub $name: $type,)+
            $(
                $(#[doc = $option_doc])+
                #[serde(skip_serializing_if = "Option::is_none")]
                pub $option: Option<$option_type>,
            )+
            /// How samples are made.
            #[serde(flatten)]
            pub sampling: Sampling,
        }

        /// A kind of sample, with the settings that it alone has.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(untagged)]
        pub enum Sampling {
            $($(#[doc = $recipe_doc])+ $recipe($group),)+
        }

        $(
            $(#[doc = $recipe_doc])+
            #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
            pub struct $group {
                $($(#[doc = $own_doc])+ pub $own: $own_type,)+
            }
        )+

        /// One table of a study file.
        #[derive(Clone, Debug, Default, PartialEq, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub(crate) struct Keys {
            pub name: Option<String>,
            pub architecture: Option<Architecture>,
            pub recipe: Option<Recipe>,
            pub seeds: Option<Vec<u64>>,
            pub checkpoint_every: Option<u64>,
            pub quick_validation: Option<usize>,
            pub priority: Option<i8>,
            pub min_workers: Option<usize>,
            pub max_workers: Option<usize>,
            pub device: Option<RequestedDevice>,
            pub gpu: Option<String>,
            pub min_memory_gb: Option<f64>,
            pub build: Option<String>,
            pub wire: Option<Wire>,
            pub predictions: Option<String>,
            pub test_predictions: Option<String>,
            pub init: Option<String>,
            pub init_part: Option<Part>,
            pub epochs: Option<u64>,
            pub steps: Option<u64>,
            pub precision: Option<RequestedPrecision>,
            $($(#[serde(alias = $alias)])? pub $name: Option<$type>,)+
            $(pub $option: Option<$option_type>,)+
            $($(pub $own: Option<$own_type>,)+)+
        }

        impl Keys {
            /// Returns the keys that these settings have no place for.
            fn override_declared(&self, settings: &mut Settings) -> Vec<&'static str> {
                let mut unused = Vec::new();
                $(if let Some(value) = &self.$name {
                    settings.$name.clone_from(value);
                })+
                $(match (&self.$option, &mut settings.$option) {
                    (Some(value), Some(setting)) => setting.clone_from(value),
                    (Some(_), None) => unused.push(stringify!($option)),
                    (None, _) => {}
                })+
                $($(match (&self.$own, &mut settings.sampling) {
                    (Some(value), Sampling::$recipe(group)) => group.$own.clone_from(value),
                    (Some(_), _) => unused.push(stringify!($own)),
                    (None, _) => {}
                })+)+
                unused
            }
        }
    };
}

settings! {
    every model {
        /// The features of the network's first stage.
        width: usize,
        /// The sides of a sample.
        size: Vec<usize>,
        /// Samples in a step, over all workers.
        batch: usize,
        /// The network's inputs, in order.
        channels: Vec<String>,
        /// How each channel of each volume is scaled.
        #[alias = "normalization"]
        normalisation: Normalisation,
        /// The chance of each spatial augmentation but the mirroring of patches.
        augment_probability: f64,
        /// The largest angle either way, in degrees.
        rotation: f64,
        /// Whether samples may be mirrored.
        flips: bool,
        /// The weight of the Dice loss.
        dice_weight: f64,
        /// The weight of the cross-entropy.
        cross_entropy_weight: f64,
        /// Whether the Dice loss pools the batch, or is averaged over samples.
        batch_dice: bool,
        /// Whether its denominator squares the probabilities.
        squared_dice: bool,
        /// Whether the background is one of its classes.
        dice_background: bool,
        /// The update rule.
        #[alias = "optimizer"]
        optimiser: Optimiser,
        /// The rate before any decay.
        learning_rate: f64,
        /// The decay of the gradient's running sum; AdamW's first beta.
        momentum: f64,
        /// Applied to every parameter.
        weight_decay: f64,
        /// The largest norm of the whole gradient; 0 for no clipping.
        clip_norm: f64,
        /// How the rate falls.
        schedule: Schedule,
        /// The shares of training after which a multi-step schedule decays.
        decay_at: Vec<f64>,
        /// What it multiplies the rate by each time.
        decay_factor: f64,
        /// Steps over which the rate first rises.
        warmup_steps: u64,
        /// Steps between the validations that choose the weights to keep; 0 keeps the last. They
        /// take place only where a separate test set is scored.
        validate_every: u64,
        /// Whether other folds' predictions choose components to remove.
        post_processing: bool,
    }
    some models {
        /// The consecutive slots that batch norms take their statistics over.
        norm_group: usize,
        /// Whether coarser heads are trained too.
        deep_supervision: bool,
        /// Which voxels patch merging takes.
        patch_merging: PatchMerging,
        /// What a U-Net's encoder is made of.
        encoder: Encoder,
        /// The memory that the plan's patch and batch are meant for.
        gpu_memory_gb: f64,
        /// Of each stage of a planned U-Net.
        kernels: Vec<Vec<usize>>,
        /// Likewise.
        strides: Vec<Vec<usize>>,
    }
    /// Whole resized slices.
    sampling Slices in SliceSettings {
        /// The planes that are trained on.
        planes: Vec<Plane>,
        /// The planes whose probabilities are averaged to predict.
        prediction_planes: Vec<Plane>,
        /// The share of slices without any label that is trained on.
        empty_slices: f64,
        /// Slices whose mask has more separate pieces are not trained on; 0 for no limit.
        max_components: usize,
        /// See [`willis_dataset::slices::Augmentation::scale`].
        scale: [f64; 2],
        /// See [`willis_dataset::slices::Augmentation::shear`].
        shear: f64,
        /// See [`willis_dataset::slices::Augmentation::translation`].
        translation: f64,
    }
    /// Patches at a common spacing.
    sampling Patches in PatchSettings {
        /// The plane that each axis of a volume crosses. A 2D patch lies in the first.
        axes: [Plane; 3],
        /// Millimetres along a patch's axes. Empty until the scans have been surveyed.
        spacing: Vec<f64>,
        /// Whether the zeros around the anatomy are cut off.
        crop: bool,
        /// How the spacing is reached.
        interpolation: Interpolation,
        /// The share of patches that are centred on a labelled voxel.
        foreground: f64,
        /// The smallest and largest span of a scaled patch, in multiples of its size.
        field_of_view: [f64; 2],
        /// See [`willis_dataset::patches::Chances::noise`].
        noise: f64,
        /// See [`willis_dataset::patches::Chances::blur`].
        blur: f64,
        /// See [`willis_dataset::patches::Chances::brightness`].
        brightness: f64,
        /// See [`willis_dataset::patches::Chances::contrast`].
        contrast: f64,
        /// See [`willis_dataset::patches::Chances::low_resolution`].
        low_resolution: f64,
        /// See [`willis_dataset::patches::Chances::inverted_gamma`].
        inverted_gamma: f64,
        /// See [`willis_dataset::patches::Chances::gamma`].
        gamma: f64,
        /// How prediction places and weighs its windows.
        windows: WindowStyle,
        /// Whether it averages over every mirroring of a window.
        mirroring: bool,
        /// The share of their side that neighbouring windows have in common, in prediction.
        overlap: f64,
    }
}

/// How long a model trains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Length {
    /// Passes over the training slices, or 250 steps of patches.
    Epochs(u64),
    /// Updates.
    Steps(u64),
}

/// The arithmetic of training.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Precision {
    /// 32-bit floating point.
    F32,
    /// Activations and products in bfloat16, with sums, weights and updates in 32 bits.
    Bf16,
}

impl Precision {
    /// As in a study file.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum RequestedPrecision {
    Auto,
    F32,
    Bf16,
}

/// An update rule, as in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Optimiser {
    /// SGD with momentum.
    Sgd,
    /// SGD with Nesterov momentum.
    Nesterov,
    /// Adam with decoupled weight decay.
    AdamW,
}

/// How the learning rate falls. Every schedule stretches to the length of training.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Schedule {
    /// By `decay_factor` at each of `decay_at`.
    MultiStep,
    /// As the share of training that remains, to the power 0.9.
    Polynomial,
    /// Not at all.
    Constant,
}

impl Keys {
    /// Replaces the settings that this table names. Returns the keys that belong to another recipe
    /// or architecture.
    pub(crate) fn apply(&self, settings: &mut Settings) -> anyhow::Result<Vec<&'static str>> {
        match (self.epochs, self.steps) {
            (Some(_), Some(_)) => bail!("give epochs or steps, not both"),
            (Some(epochs), None) => settings.length = Length::Epochs(epochs),
            (None, Some(steps)) => settings.length = Length::Steps(steps),
            (None, None) => {}
        }
        match self.precision {
            // Until the cluster is known.
            Some(RequestedPrecision::Auto | RequestedPrecision::F32) => {
                settings.precision = Precision::F32
            }
            Some(RequestedPrecision::Bf16) => settings.precision = Precision::Bf16,
            None => {}
        }
        Ok(self.override_declared(settings))
    }
}

impl Settings {
    /// The network with this many outputs.
    pub fn network(&self, outputs: usize) -> NetworkSpec {
        let (encoder, width) = (self.encoder.unwrap_or_default(), self.width);
        let unet_stages = match (&self.kernels, &self.strides) {
            (Some(kernels), Some(strides)) => encoder.stages(width, kernels, strides),
            _ if self.architecture.is_unet() => encoder.isotropic_stages(width, &self.size),
            _ => Vec::new(),
        };
        NetworkSpec {
            width,
            deep_supervision: self.deep_supervision.unwrap_or(false),
            patch_merging: self.patch_merging.unwrap_or_default(),
            encoder,
            unet_stages,
            ..NetworkSpec::new(self.architecture, &self.size, self.channels.len(), outputs)
        }
    }

    /// The consecutive slots that must stay with one worker.
    pub fn slot_group(&self) -> usize {
        self.norm_group.unwrap_or(1).min(self.batch)
    }

    /// The number of such groups, and so the most workers that a run can use.
    pub fn slot_groups(&self) -> usize {
        self.batch.div_ceil(self.slot_group())
    }
}
