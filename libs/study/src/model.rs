//! A `[[model]]`, resolved.

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use willis_dataset::Dataset;
use willis_dataset::slices::Plane;
use willis_store::Digest;

use crate::checks::is_set;
use crate::settings::{Keys, RequestedPrecision};
use crate::study::check_name;
use crate::{Needs, Precision, Recipe, Sampling, Settings};

const DEFAULT_SEED: u64 = 1;
const DEFAULT_QUICK_VALIDATION: usize = 4;

/// A named pair of an architecture and a recipe.
#[derive(Clone, Debug, Serialize)]
pub struct Model {
    /// Names its folder in the study's.
    pub name: String,
    /// What it learns from, and how.
    pub settings: Settings,
    /// Where those differ from the recipe's.
    pub departures: Vec<Departure>,
    /// The weights that it starts from, unless they are random.
    pub pretrained: Option<Pretrained>,
    /// One run each, per fold.
    pub seeds: Vec<u64>,
    /// Steps between checkpoints; by default they follow the clock.
    pub checkpoint_every: Option<u64>,
    /// How many validation cases are predicted now and then, for the curves alone.
    pub quick_validation: usize,
    /// What its runs ask of the cluster.
    #[serde(skip)]
    pub needs: Needs,
    #[serde(skip)]
    pub(crate) wishes: Wishes,
}

/// What the study file says of a model, which is applied again once the plan's defaults are known.
#[derive(Clone, Debug)]
pub(crate) struct Wishes {
    train: Keys,
    own: Keys,
    /// The recipe's, with stand-ins for what follows from the scans.
    pub defaults: Settings,
}

impl Wishes {
    /// The model's own value for a key, or else that of `[train]`.
    pub fn get<T>(&self, key: impl Fn(&Keys) -> Option<T>) -> Option<T> {
        key(&self.own).or_else(|| key(&self.train))
    }

    /// The checked settings, and the keys of `[train]` that do not apply to them.
    pub fn apply(
        &self,
        mut settings: Settings,
        dataset: &Dataset,
    ) -> anyhow::Result<(Settings, Vec<&'static str>)> {
        let unused = self.train.apply(&mut settings).context("[train]")?;
        if let Some(key) = self.own.apply(&mut settings)?.first() {
            bail!(
                "{} under the {} recipe has no setting {key}",
                settings.architecture,
                settings.recipe
            );
        }
        settings.channels = dataset.find_channels(&settings.channels)?;
        if let Sampling::Slices(slices) = &mut settings.sampling {
            let are_named = self.get(|keys| keys.prediction_planes.clone()).is_some();
            if !are_named && !slices.planes.contains(&Plane::Axial) {
                slices.prediction_planes = slices.planes.clone();
            }
            slices.planes.sort();
            slices.prediction_planes.sort();
        }
        if let Sampling::Patches(patches) = &mut settings.sampling {
            // A network that has learnt left from right must not be shown them swapped.
            patches.mirroring =
                self.get(|keys| keys.mirroring).unwrap_or(patches.mirroring && settings.flips);
        }
        settings.check()?;
        Ok((settings, unused))
    }
}

/// A setting whose value differs from a reference.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Departure {
    /// As in a study file.
    pub key: String,
    /// The value in use.
    pub value: Value,
    /// The reference's; null if it has no such key.
    pub reference: Value,
}

/// A file of weights to start from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pretrained {
    /// Its path or URL.
    pub file: String,
    /// How much of the network it sets.
    pub part: Part,
    /// Of the file, once it has been compared with the network.
    pub digest: Option<Digest>,
    /// The outcome of that.
    pub matched: Matched,
}

/// A part of a network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Part {
    /// All of it.
    #[default]
    Whole,
    /// Its encoder.
    Encoder,
}

/// How a file of weights fits a part of a network. What it does not set starts at random.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Matched {
    /// The tensors that it sets.
    pub tensors: usize,
    /// Their values.
    pub values: usize,
    /// The values of the whole network.
    pub network_values: usize,
    /// Tensors that the file lacks.
    pub missing: Vec<String>,
    /// Those that it has in another shape.
    pub other_shape: Vec<String>,
}

impl Settings {
    /// Every setting under its key.
    pub fn by_key(&self) -> serde_json::Map<String, Value> {
        match serde_json::to_value(self) {
            Ok(Value::Object(keys)) => keys,
            _ => unreachable!("settings serialise as a map"),
        }
    }

    /// The settings that `reference` has otherwise.
    pub fn departures_from(&self, reference: &Self) -> Vec<Departure> {
        let references = reference.by_key();
        let departure = |(key, value): (String, Value)| {
            let reference = references.get(&key).cloned().unwrap_or_default();
            (value != reference).then_some(Departure { key, value, reference })
        };
        self.by_key().into_iter().filter_map(departure).collect()
    }
}

impl Model {
    /// Whether its precision is left to the cluster.
    pub fn takes_any_precision(&self) -> bool {
        self.wishes.get(|keys| keys.precision).is_none_or(|own| own == RequestedPrecision::Auto)
    }

    /// As if the study file had named it.
    pub fn choose_precision(&mut self, precision: Precision) {
        self.settings.precision = precision;
        self.wishes.own.precision = Some(match precision {
            Precision::F32 => RequestedPrecision::F32,
            Precision::Bf16 => RequestedPrecision::Bf16,
        });
    }

    /// Also returns the keys of `[train]` that do not apply to this model.
    pub(crate) fn resolve(
        train: &Keys,
        own: &Keys,
        dataset: &Dataset,
    ) -> anyhow::Result<(Self, Vec<&'static str>)> {
        let architecture = (own.architecture.or(train.architecture))
            .context("it needs an architecture, such as \"unet-2d\"")?;
        let traits = architecture.traits();
        let (recipe, fitting) =
            (own.recipe.or(train.recipe).unwrap_or(traits.recipe), Recipe::for_axes(traits.axes));
        ensure!(
            [fitting, Recipe::Nnunet].contains(&recipe),
            "{architecture} is {}D, but the {recipe} recipe is not; set recipe = \"{fitting}\" or \"nnunet\"",
            traits.axes
        );
        let name = own.name.clone().unwrap_or_else(|| architecture.to_string());
        check_name(&name)?;

        let defaults = recipe.defaults(
            architecture,
            dataset.default_channels.clone(),
            dataset.layout.default_planes(),
        );
        let wishes = Wishes { train: train.clone(), own: own.clone(), defaults };
        let (settings, unused) = wishes.apply(wishes.defaults.clone(), dataset)?;

        let seeds = own.seeds.clone().or(train.seeds.clone()).unwrap_or(vec![DEFAULT_SEED]);
        ensure!(is_set(&seeds), "seeds = {seeds:?}, but it must be one or more seeds, each once");
        let checkpoint_every = own.checkpoint_every.or(train.checkpoint_every);
        ensure!(checkpoint_every != Some(0), "checkpoint_every = 0, but it must be 1 or more");
        let quick_validation =
            own.quick_validation.or(train.quick_validation).unwrap_or(DEFAULT_QUICK_VALIDATION);
        let (file, part) =
            (own.init.clone().or(train.init.clone()), own.init_part.or(train.init_part));
        ensure!(
            file.is_some() || own.init_part.is_none(),
            "init_part needs init, the file to take it from"
        );
        let pretrained = file.map(|file| Pretrained {
            file,
            part: part.unwrap_or_default(),
            digest: None,
            matched: Matched::default(),
        });
        let needs = Needs::resolve(train, own)?;
        let departures = settings.departures_from(&wishes.defaults);
        Ok((
            Self {
                name,
                settings,
                departures,
                pretrained,
                seeds,
                checkpoint_every,
                quick_validation,
                needs,
                wishes,
            },
            unused,
        ))
    }
}
