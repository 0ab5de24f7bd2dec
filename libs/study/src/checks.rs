//! The range of each setting.

use std::collections::BTreeSet;

use anyhow::ensure;

use crate::plan::GPU_MEMORY_GB;
use crate::{Length, PatchSettings, Sampling, Settings, SliceSettings};

pub(crate) const MAX_BATCH: usize = 4096;
const MAX_STEPS: u64 = 1_000_000_000;
const MAX_EPOCHS: u64 = 100_000;

/// Fails unless a condition on a field holds; the condition sees the field under its own name.
macro_rules! require {
    ($settings:ident.$key:ident, $holds:expr, $($must:tt)+) => {{
        let $key = &$settings.$key;
        ensure!($holds, "{} = {:?}, but it must be {}", stringify!($key), $key, format!($($must)+));
    }};
}

/// Not empty, and without repeats.
pub(crate) fn is_set<T: Ord>(items: &[T]) -> bool {
    !items.is_empty() && items.iter().collect::<BTreeSet<_>>().len() == items.len()
}

fn is_share(value: &f64) -> bool {
    (0.0..=1.0).contains(value)
}

fn at_least_zero(value: &f64) -> bool {
    (0.0..f64::INFINITY).contains(value)
}

fn is_positive(value: &f64) -> bool {
    at_least_zero(value) && *value > 0.0
}

impl Settings {
    /// Refuses values outside their ranges, and sizes that the network cannot take.
    pub fn check(&self) -> anyhow::Result<()> {
        let (key, count, limit) = match self.length {
            Length::Epochs(epochs) => ("epochs", epochs, MAX_EPOCHS),
            Length::Steps(steps) => ("steps", steps, MAX_STEPS),
        };
        ensure!((1..=limit).contains(&count), "{key} = {count}, but it must be 1 to {limit}");
        require!(self.batch, (1..=MAX_BATCH).contains(batch), "1 to {MAX_BATCH}");
        require!(self.channels, is_set(channels), "one or more channels, each named once");
        require!(self.augment_probability, is_share(augment_probability), "0 to 1");
        require!(self.rotation, (0.0..=180.0).contains(rotation), "0 to 180 degrees");
        require!(self.dice_weight, at_least_zero(dice_weight), "0 or more");
        require!(
            self.cross_entropy_weight,
            at_least_zero(cross_entropy_weight) && cross_entropy_weight + self.dice_weight > 0.0,
            "0 or more, and above 0 if dice_weight is 0"
        );
        require!(self.learning_rate, is_positive(learning_rate), "above 0");
        require!(self.momentum, (0.0..1.0).contains(momentum), "at least 0 and below 1");
        require!(self.weight_decay, at_least_zero(weight_decay), "0 or more");
        require!(self.clip_norm, at_least_zero(clip_norm), "0 or more");
        require!(self.decay_at, decay_at.iter().all(is_share), "shares of training, from 0 to 1");
        require!(self.decay_factor, is_share(decay_factor), "0 to 1");
        ensure!(self.norm_group != Some(0), "norm_group = 0, but it must be 1 or more");
        if let Some(memory) = self.gpu_memory_gb {
            ensure!(
                GPU_MEMORY_GB.contains(&memory),
                "gpu_memory_gb = {memory}, but it must be within {GPU_MEMORY_GB:?}"
            );
        }
        match &self.sampling {
            Sampling::Slices(slices) => slices.check()?,
            Sampling::Patches(patches) => patches.check(self.architecture.traits().axes)?,
        }
        self.network(2).check(self.strides.is_some())
    }
}

impl SliceSettings {
    fn check(&self) -> anyhow::Result<()> {
        require!(self.planes, is_set(planes), "one or more planes, each named once");
        require!(
            self.prediction_planes,
            is_set(prediction_planes) && prediction_planes.iter().all(|p| self.planes.contains(p)),
            "one or more of the trained planes, each named once"
        );
        require!(self.empty_slices, is_share(empty_slices), "0 to 1");
        require!(
            self.scale,
            scale.iter().all(is_positive) && scale[0] <= scale[1],
            "[low, high], above 0"
        );
        require!(self.shear, (0.0..=60.0).contains(shear), "0 to 60 degrees");
        require!(self.translation, is_share(translation), "0 to 1");
        Ok(())
    }
}

impl PatchSettings {
    fn check(&self, sides: usize) -> anyhow::Result<()> {
        require!(self.axes, is_set(axes), "the three planes in some order");
        require!(
            self.spacing,
            [0, sides].contains(&spacing.len())
                && spacing.iter().all(|side| (1e-3..=1e3).contains(side)),
            "{sides} lengths from 0.001 to 1000 mm"
        );
        require!(
            self.field_of_view,
            field_of_view.iter().all(|span| (0.1..=10.0).contains(span))
                && field_of_view.is_sorted(),
            "[low, high], from 0.1 to 10"
        );
        require!(self.noise, is_share(noise), "a chance from 0 to 1");
        require!(self.blur, is_share(blur), "a chance from 0 to 1");
        require!(self.brightness, is_share(brightness), "a chance from 0 to 1");
        require!(self.contrast, is_share(contrast), "a chance from 0 to 1");
        require!(self.low_resolution, is_share(low_resolution), "a chance from 0 to 1");
        require!(self.inverted_gamma, is_share(inverted_gamma), "a chance from 0 to 1");
        require!(self.gamma, is_share(gamma), "a chance from 0 to 1");

        require!(self.foreground, is_share(foreground), "0 to 1");
        require!(self.overlap, (0.0..=0.9).contains(overlap), "0 to 0.9");
        Ok(())
    }
}
