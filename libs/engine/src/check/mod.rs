//! Comparing what a device computes with a reference, before anything is trained on it.

use std::sync::Arc;

use anyhow::Context;
use burn::tensor::{DType, Device};
use willis_collective::Alone;
use willis_dataset::Sample;
use willis_dataset::slices::Plane;
use willis_kernels::{BF16_BITS, Difference, Kernels, check_operations};
use willis_models::Network;
use willis_study::{Architecture, Precision, Recipe, Settings};

use crate::bench::on_noise;
use crate::{Compute, DeviceError, Share, State, StepError, Summed, Trainer};

const BATCH: usize = 2;
/// What TF32 keeps of a 32-bit value.
const TF32_BITS: u32 = !0x1fff;
/// A device may be off by so many times what it does to round the weights as its tensor cores do, and
/// by the minimum. They also round the activations and the gradients.
const TOLERANCE_FACTOR: f32 = 4.0;
const LEAST_TOLERANCE: f32 = 0.02;
const LEAST_BF16_TOLERANCE: f32 = 0.05;

impl Compute {
    /// Each tuned operation, beside its plain definition on the CPU.
    pub fn check_operations(&self, precision: Precision) -> Vec<Difference> {
        check_operations(self.kernels, &self.device, self.dtype(precision))
    }

    /// The loss and gradient of a narrow network, beside those on the CPU. The CPU's own are held
    /// against the plain operations.
    pub fn check_step(
        &self,
        architecture: Architecture,
        precision: Precision,
    ) -> anyhow::Result<Difference> {
        let settings =
            narrow(architecture).with_context(|| format!("{architecture} has no narrow form"))?;
        let is_cpu = self.device == Device::flex();
        let trial =
            Trial::new(settings, if is_cpu { Kernels::Plain } else { Self::cpu().kernels })?;
        // With no room for graphs, which have a check of their own.
        Ok(trial.compare(self, precision, BATCH)?.0)
    }
}

/// A narrow network's first step.
struct Trial {
    settings: Settings,
    network: Arc<Network>,
    expected: Summed,
}

impl Trial {
    fn new(settings: Settings, reference: Kernels) -> Result<Self, StepError> {
        let network = Arc::new(Network::new(settings.network(2)));
        let (trainer, samples) =
            first_step(Compute::cpu().with(reference), &network, &settings, !0);
        let expected =
            trainer.differentiate(Share::new(&trainer.upload(&samples), 0), &mut Alone)?;
        Ok(Self { settings, network, expected })
    }

    /// Also says whether the step was replayed.
    fn compare(
        &self,
        compute: &Compute,
        precision: Precision,
        piece: usize,
    ) -> Result<(Difference, bool), StepError> {
        let error_of = |compute, precision, kept_bits| -> Result<_, StepError> {
            let settings = Settings { precision, ..self.settings.clone() };
            let (trainer, samples) = first_step(compute, &self.network, &settings, kept_bits);
            let batch = trainer.upload(&samples);
            let found =
                trainer.differentiate(Share { piece, ..Share::new(&batch, 0) }, &mut Alone)?;
            Ok((distance(&found, &self.expected)?, trainer.is_replaying()))
        };
        let (error, is_replayed) = error_of(compute.clone(), precision, !0)?;
        let (kept_bits, mut tolerance) = match compute.dtype(precision) {
            DType::BF16 => (BF16_BITS, LEAST_BF16_TOLERANCE),
            _ => (TF32_BITS, LEAST_TOLERANCE),
        };
        if error > tolerance {
            let rounding = error_of(Compute::cpu(), Precision::F32, kept_bits)?.0;
            tolerance = tolerance.max(TOLERANCE_FACTOR * rounding);
        }
        let suffix = if precision == Precision::Bf16 { " in bf16" } else { "" };
        let name = format!("a step of {}{suffix}", self.settings.architecture);
        Ok((Difference { name, error, tolerance }, is_replayed))
    }
}

/// A trainer whose weights have only these bits, and samples with something to learn.
fn first_step(
    compute: Compute,
    network: &Arc<Network>,
    settings: &Settings,
    kept_bits: u32,
) -> (Trainer, Vec<Sample>) {
    let mut state = State::initial(network, settings.optimiser, 0);
    state.values.iter_mut().for_each(|value| *value = f32::from_bits(value.to_bits() & kept_bits));
    let (trainer, mut samples) = on_noise(compute, network.clone(), settings, 10, state);
    samples.iter_mut().for_each(add_slab);
    (trainer, samples)
}

/// Gives a sample something to learn. With noise alone a gradient is a sum of terms that cancel, and
/// every activation that rounding moves across a ReLU's kink shows in it.
fn add_slab(Sample { image, classes }: &mut Sample) {
    let slab = classes.len() / 4..classes.len() / 2;
    for (index, (value, class)) in image.iter_mut().zip(classes).enumerate() {
        *class = slab.contains(&index).into();
        *value += 3.0 * f32::from(*class);
    }
}

/// The largest of the relative errors in the loss, the gradient and the batch norms' statistics.
fn distance(found: &Summed, expected: &Summed) -> Result<f32, DeviceError> {
    let errors = [
        relative_error(&[found.loss as f32], &[expected.loss as f32]),
        relative_error(&found.gradient()?, &expected.gradient()?),
        relative_error(&found.statistics, &expected.statistics),
    ];
    Ok(errors.into_iter().max_by(f32::total_cmp).expect("there are three"))
}

/// By length. If it is not a number, it is a positive one, which sorts last.
pub(crate) fn relative_error(found: &[f32], expected: &[f32]) -> f32 {
    let squares =
        found.iter().zip(expected).map(|(&a, &b)| [a - b, b].map(|own| f64::from(own).powi(2)));
    let [error, size] =
        squares.fold([0.0, f64::MIN_POSITIVE], |[a, b], [error, size]| [a + error, b + size]);
    (error / size).sqrt().abs() as f32
}

/// The least width that the architecture takes, on a small sample with unequal sides.
fn narrow(architecture: Architecture) -> Option<Settings> {
    let axes = architecture.traits().axes;
    let defaults =
        Recipe::for_axes(axes).defaults(architecture, vec!["noise".into()], vec![Plane::Axial]);
    let size = if axes == 2 { vec![64, 96] } else { vec![32, 32, 64] };
    (8..=defaults.width)
        .map(|width| Settings { width, size: size.clone(), batch: BATCH, ..defaults.clone() })
        .find(|own| own.check().is_ok())
}

#[cfg(all(test, feature = "wgpu"))]
mod tests;
