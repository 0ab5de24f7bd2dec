//! Every setting of a model. Each is a key of `[train]` and of `[[model]]`.

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};
use willis_dataset::Normalisation;
use willis_dataset::slices::{Augmentation, Plane, Selection};

use crate::{Architecture, Recipe};

const MAX_BATCH: usize = 4096;
const MAX_STEPS: u64 = 1_000_000_000;
const MAX_EPOCHS: u64 = 100_000;

/// Declares each plain setting once, as a field of [`Settings`] and an optional one of [`Keys`].
macro_rules! settings {
    ($($(#[doc = $doc:literal])+ $(#[alias = $alias:literal])? $name:ident: $type:ty,)+) => {
        /// All that decides what a model learns, with nothing left to a default.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub struct Settings {
            /// The network.
            pub architecture: Architecture,
            /// How it is fed, trained and applied.
            pub recipe: Recipe,
            /// How long it trains.
            #[serde(flatten)]
            pub length: Length,
            /// The arithmetic of training.
            pub precision: Precision,
            $($(#[doc = $doc])+ pub $name: $type,)+
        }

        /// One table of a study file.
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        pub(crate) struct Keys {
            pub name: Option<String>,
            pub architecture: Option<Architecture>,
            pub recipe: Option<Recipe>,
            pub seeds: Option<Vec<u64>>,
            pub checkpoint_every: Option<u64>,
            pub epochs: Option<u64>,
            pub steps: Option<u64>,
            pub precision: Option<RequestedPrecision>,
            $($(#[serde(alias = $alias)])? pub $name: Option<$type>,)+
        }

        impl Keys {
            fn override_plain(&self, settings: &mut Settings) {
                $(if let Some(value) = &self.$name {
                    settings.$name.clone_from(value);
                })+
            }
        }
    };
}

settings! {
    /// The features of the network's first stage.
    width: usize,
    /// The rows and columns that slices are resized to.
    size: [usize; 2],
    /// Samples in a step, over all workers.
    batch: usize,
    /// The network's inputs, in order.
    channels: Vec<String>,
    /// How each channel of each volume is scaled.
    #[alias = "normalization"]
    normalisation: Normalisation,
    /// The planes that are trained on.
    planes: Vec<Plane>,
    /// The planes whose probabilities are averaged to predict.
    prediction_planes: Vec<Plane>,
    /// The share of slices without any label that is trained on.
    empty_slices: f64,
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
    /// The weight of the batch Dice loss.
    dice_weight: f64,
    /// The weight of the cross-entropy.
    cross_entropy_weight: f64,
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
}

/// How long a model trains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Length {
    /// Passes over the training slices.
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
    /// Replaces the settings that this table names.
    pub(crate) fn apply(&self, settings: &mut Settings) -> anyhow::Result<()> {
        self.override_plain(settings);
        match (self.epochs, self.steps) {
            (Some(_), Some(_)) => bail!("give epochs or steps, not both"),
            (Some(epochs), None) => settings.length = Length::Epochs(epochs),
            (None, Some(steps)) => settings.length = Length::Steps(steps),
            (None, None) => {}
        }
        if let Some(RequestedPrecision::Auto | RequestedPrecision::F32) = self.precision {
            settings.precision = Precision::F32;
        }
        Ok(())
    }
}

impl Settings {
    /// Refuses values outside their ranges.
    pub fn check(&self) -> anyhow::Result<()> {
        macro_rules! require {
            ($key:ident, $holds:expr, $($must:tt)+) => {{
                let $key = &self.$key;
                ensure!($holds, "{} = {:?}, but it must be {}", stringify!($key), $key, format!($($must)+));
            }};
        }
        let share = |value: &f64| (0.0..=1.0).contains(value);
        let at_least_zero = |value: &f64| (0.0..f64::INFINITY).contains(value);
        let positive = |value: &f64| at_least_zero(value) && *value > 0.0;
        let (key, count, limit) = match self.length {
            Length::Epochs(epochs) => ("epochs", epochs, MAX_EPOCHS),
            Length::Steps(steps) => ("steps", steps, MAX_STEPS),
        };
        ensure!((1..=limit).contains(&count), "{key} = {count}, but it must be 1 to {limit}");
        require!(batch, (1..=MAX_BATCH).contains(batch), "1 to {MAX_BATCH}");
        require!(channels, is_set(channels), "one or more channels, each named once");
        require!(planes, is_set(planes), "one or more planes, each named once");
        require!(
            prediction_planes,
            is_set(prediction_planes) && prediction_planes.iter().all(|p| self.planes.contains(p)),
            "one or more of the trained planes, each named once"
        );
        require!(empty_slices, share(empty_slices), "0 to 1");
        require!(augment_probability, share(augment_probability), "0 to 1");
        require!(rotation, (0.0..=180.0).contains(rotation), "0 to 180 degrees");
        require!(scale, scale.iter().all(positive) && scale[0] <= scale[1], "[low, high], above 0");
        require!(shear, (0.0..=60.0).contains(shear), "0 to 60 degrees");
        require!(translation, share(translation), "0 to 1");
        require!(dice_weight, at_least_zero(dice_weight), "0 or more");
        require!(
            cross_entropy_weight,
            at_least_zero(cross_entropy_weight) && cross_entropy_weight + self.dice_weight > 0.0,
            "0 or more, and above 0 if dice_weight is 0"
        );
        require!(learning_rate, positive(learning_rate), "above 0");
        require!(momentum, (0.0..1.0).contains(momentum), "at least 0 and below 1");
        require!(weight_decay, at_least_zero(weight_decay), "0 or more");
        require!(clip_norm, at_least_zero(clip_norm), "0 or more");
        require!(decay_at, decay_at.iter().all(share), "shares of training, from 0 to 1");
        require!(decay_factor, share(decay_factor), "0 to 1");
        Ok(())
    }

    /// Which slices are trained on.
    pub fn selection(&self) -> Selection {
        Selection { planes: self.planes.clone(), empty_share: self.empty_slices }
    }

    /// How they are augmented.
    pub fn augmentation(&self) -> Augmentation {
        Augmentation {
            probability: self.augment_probability,
            rotation: self.rotation,
            scale: self.scale,
            shear: self.shear,
            translation: self.translation,
            flips: self.flips,
        }
    }

    /// The network for a dataset with this many labels besides the background.
    pub fn network(&self, labels: usize) -> crate::NetworkSpec {
        crate::NetworkSpec {
            architecture: self.architecture,
            width: self.width,
            size: self.size,
            channels: self.channels.len(),
            classes: labels + 1,
        }
    }
}

/// Not empty, and without repeats.
pub(crate) fn is_set<T: Ord>(items: &[T]) -> bool {
    !items.is_empty()
        && items.iter().collect::<std::collections::BTreeSet<_>>().len() == items.len()
}
