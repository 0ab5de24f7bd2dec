//! Comparing what a device computes with a reference, before anything is trained on it.

use std::sync::Arc;

use anyhow::Context;
use burn::tensor::Device;
use willis_collective::Alone;
use willis_dataset::Sample;
use willis_dataset::slices::Plane;
use willis_kernels::{Difference, Kernels, check_operations};
use willis_models::Network;
use willis_study::{Architecture, Recipe, Settings};

use crate::bench::on_noise;
use crate::{Compute, Share, State, Summed};

/// What TF32 keeps of a 32-bit value.
const TF32_BITS: u32 = !0x1fff;
/// A device may be off by so many times what rounding the weights to TF32 does, and by the minimum.
/// Tensor cores also round the activations and the gradients.
const TOLERANCE_FACTOR: f32 = 4.0;
const LEAST_TOLERANCE: f32 = 0.02;

impl Compute {
    /// Each tuned operation, beside its plain definition on the CPU.
    pub fn check_operations(&self) -> Vec<Difference> {
        check_operations(self.kernels, &self.device)
    }

    /// The loss and gradient of a narrow network, beside those on the CPU. The CPU's own are held
    /// against the plain operations.
    pub fn check_step(&self, architecture: Architecture) -> anyhow::Result<Difference> {
        let settings =
            narrow(architecture).with_context(|| format!("{architecture} has no narrow form"))?;
        let network = Arc::new(Network::new(settings.network(2)));
        let is_cpu = self.device == Device::flex();
        let reference =
            if is_cpu { Self { kernels: Kernels::Plain, ..Self::cpu() } } else { Self::cpu() };
        let initial = State::initial(&network, settings.optimiser, 0);
        let mut rounded = initial.clone();
        rounded
            .values
            .iter_mut()
            .for_each(|value| *value = f32::from_bits(value.to_bits() & TF32_BITS));
        let step = |compute, state| {
            let (trainer, mut samples) = on_noise(compute, network.clone(), &settings, 1, state);
            samples.iter_mut().for_each(add_slab);
            trainer.differentiate(Share::new(&samples, 0), &mut Alone)
        };
        let expected = step(reference, initial.clone())?;
        let tolerance = TOLERANCE_FACTOR * distance(&step(Self::cpu(), rounded)?, &expected);
        let error = distance(&step(self.clone(), initial)?, &expected);
        Ok(Difference {
            name: format!("a step of {architecture}"),
            error,
            tolerance: tolerance.max(LEAST_TOLERANCE),
        })
    }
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
fn distance(found: &Summed, expected: &Summed) -> f32 {
    let relative = |found: &[f32], expected: &[f32]| {
        let squares =
            found.iter().zip(expected).map(|(&a, &b)| [a - b, b].map(|own| f64::from(own).powi(2)));
        let [error, size] =
            squares.fold([0.0, f64::MIN_POSITIVE], |[a, b], [error, size]| [a + error, b + size]);
        (error / size).sqrt().abs() as f32
    };
    let errors = [
        relative(&[found.loss as f32], &[expected.loss as f32]),
        relative(&found.gradient, &expected.gradient),
        relative(&found.statistics, &expected.statistics),
    ];
    errors.into_iter().max_by(f32::total_cmp).expect("there are three")
}

/// The least width that the architecture takes, on a small sample with unequal sides.
fn narrow(architecture: Architecture) -> Option<Settings> {
    let axes = architecture.traits().axes;
    let defaults =
        Recipe::for_axes(axes).defaults(architecture, vec!["noise".into()], vec![Plane::Axial]);
    let size = if axes == 2 { vec![64, 96] } else { vec![32, 32, 64] };
    (8..=defaults.width)
        .map(|width| Settings { width, size: size.clone(), batch: 2, ..defaults.clone() })
        .find(|own| own.check().is_ok())
}

#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use super::*;

    #[test]
    fn on_vulkan_every_operation_and_architecture_matches_the_cpu() {
        let compute = Compute::on(Device::wgpu(burn::tensor::DeviceKind::Cpu));
        assert!(matches!(compute.kernels, Kernels::Gpu));
        let steps =
            Architecture::ALL.iter().map(|&architecture| compute.check_step(architecture).unwrap());
        // This device has no TF32.
        let limited = compute
            .check_operations()
            .into_iter()
            .map(|own| (own, 2e-5))
            .chain(steps.map(|own| (own, 5e-3)));
        let failures = limited
            .inspect(|(own, _)| println!("{own:?}"))
            .filter(|(own, limit)| own.error.is_nan() || own.error > *limit);
        assert_eq!(Vec::from_iter(failures.map(|(own, _)| own.name)), [""; 0]);
    }
}
