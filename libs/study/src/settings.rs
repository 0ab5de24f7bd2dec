//! Every setting of a model. Each is a key of `[train]` and of `[[model]]`.

use anyhow::bail;
use serde::{Deserialize, Serialize};
use willis_dataset::Normalisation;
use willis_dataset::slices::{Augmentation, Plane, Selection};

use crate::{Architecture, NetworkSpec, Part, PatchMerging, Recipe};

/// Declares each setting once: as a field where it is resolved, and as an optional one of [`Keys`].
macro_rules! settings {
    (
        every model { $($(#[doc = $doc:literal])+ $(#[alias = $alias:literal])? $name:ident: $type:ty,)+ }
        some architectures { $($(#[doc = $option_doc:literal])+ $option:ident: $option_type:ty,)+ }
        $(
            $(#[doc = $recipe_doc:literal])+
            recipe $recipe:ident in $group:ident { $($(#[doc = $own_doc:literal])+ $own:ident: $own_type:ty,)+ }
        )+
    ) => {
        /// All that decides what a model learns, with nothing left to a default.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub struct Settings {
            /// The network.
            pub architecture: Architecture,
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

        /// A recipe, with the settings that it alone has.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(tag = "recipe", rename_all = "kebab-case")]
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
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub(crate) struct Keys {
            pub name: Option<String>,
            pub architecture: Option<Architecture>,
            pub recipe: Option<Recipe>,
            pub seeds: Option<Vec<u64>>,
            pub checkpoint_every: Option<u64>,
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
                $(match (self.$option, &mut settings.$option) {
                    (Some(value), Some(setting)) => *setting = value,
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
        /// The weight of the Dice loss.
        dice_weight: f64,
        /// The weight of the cross-entropy.
        cross_entropy_weight: f64,
        /// Whether the Dice loss pools the batch, or is averaged over samples.
        batch_dice: bool,
        /// Whether its denominator squares the probabilities.
        squared_dice: bool,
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
    }
    some architectures {
        /// The consecutive slots that batch norms take their statistics over.
        norm_group: usize,
        /// Whether coarser heads are trained too.
        deep_supervision: bool,
        /// Which voxels patch merging takes.
        patch_merging: PatchMerging,
    }
    /// Whole resized slices.
    recipe Slices in SliceSettings {
        /// The planes that are trained on.
        planes: Vec<Plane>,
        /// The planes whose probabilities are averaged to predict.
        prediction_planes: Vec<Plane>,
        /// The share of slices without any label that is trained on.
        empty_slices: f64,
        /// Slices whose mask has more separate pieces are not trained on; 0 for no limit.
        max_components: usize,
        /// See [`Augmentation::probability`].
        augment_probability: f64,
        /// See [`Augmentation::rotation`].
        rotation: f64,
        /// See [`Augmentation::scale`].
        scale: [f64; 2],
        /// See [`Augmentation::shear`].
        shear: f64,
        /// See [`Augmentation::translation`].
        translation: f64,
        /// See [`Augmentation::flips`].
        flips: bool,
    }
    /// 3D patches at a common spacing.
    recipe Cats in PatchSettings {
        /// Millimetres to the right, to the front and upwards. Empty until it is settled as the
        /// dataset's median.
        spacing: Vec<f64>,
        /// The share of patches that are centred on a labelled voxel.
        foreground: f64,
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
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum RequestedPrecision {
    Auto,
    F32,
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
        if let Some(RequestedPrecision::Auto | RequestedPrecision::F32) = self.precision {
            settings.precision = Precision::F32;
        }
        Ok(self.override_declared(settings))
    }
}

impl Settings {
    /// The network for a dataset with this many labels besides the background.
    pub fn network(&self, labels: usize) -> NetworkSpec {
        NetworkSpec {
            width: self.width,
            deep_supervision: self.deep_supervision.unwrap_or(false),
            patch_merging: self.patch_merging.unwrap_or_default(),
            ..NetworkSpec::new(self.architecture, &self.size, self.channels.len(), labels + 1)
        }
    }

    /// The consecutive slots that must stay with one worker.
    pub fn slot_group(&self) -> usize {
        self.norm_group.unwrap_or(1).min(self.batch)
    }
}

impl SliceSettings {
    pub(crate) fn selection(&self) -> Selection {
        let max_components = (self.max_components > 0).then_some(self.max_components);
        Selection { planes: self.planes.clone(), empty_share: self.empty_slices, max_components }
    }

    pub(crate) fn augmentation(&self) -> Augmentation {
        let Self {
            augment_probability: probability,
            rotation,
            scale,
            shear,
            translation,
            flips,
            ..
        } = *self;
        Augmentation { probability, rotation, scale, shear, translation, flips }
    }
}
