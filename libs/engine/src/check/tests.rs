//! The GPU's path on Mesa's software Vulkan. That device has no TF32, and f16 stands in for bf16.

use super::*;
use crate::Trainer;

fn assert_within(
    differences: impl IntoIterator<Item = Difference>,
    limit: impl Fn(&Difference) -> f32,
) {
    let failures = (differences.into_iter())
        .inspect(|own| println!("{own:?}"))
        .filter(|own| own.error.is_nan() || own.error > limit(own));
    assert_eq!(Vec::from_iter(failures.map(|own| own.name)), [""; 0]);
}

fn steps(precision: Precision) -> impl Iterator<Item = Difference> {
    Architecture::ALL.iter().map(move |&own| Compute::vulkan().check_step(own, precision).unwrap())
}

#[test]
fn every_operation_matches_the_cpu() {
    assert_within(Compute::vulkan().check_operations(Precision::F32), |_| 2e-5);
    // f16 has three bits more than bf16.
    assert_within(Compute::vulkan().check_operations(Precision::Bf16), |own| own.tolerance / 8.0);
}

#[test]
fn every_architecture_matches_the_cpu_and_replays() {
    assert_within(steps(Precision::F32), |_| 5e-3);
    for &architecture in Architecture::ALL {
        let (mut trainer, samples) = trainer(Compute::vulkan(), narrow(architecture).unwrap());
        trainer.step(Share::new(&trainer.upload(&samples), 0), &mut Alone).unwrap();
        assert!(trainer.is_replaying(), "{architecture}");
    }
}

#[test]
fn every_architecture_matches_the_cpu_in_16_bits() {
    assert_within(steps(Precision::Bf16), |own| own.tolerance);
}

fn trainer(compute: Compute, settings: Settings) -> (Trainer, Vec<Sample>) {
    let network = Arc::new(Network::new(settings.network(2)));
    let state = State::initial(&network, settings.optimiser, 0);
    let (trainer, mut samples) = on_noise(compute, network, &settings, 10, state);
    samples.iter_mut().for_each(add_slab);
    (trainer, samples)
}

/// New weights, samples and dropout in each step, then other slots, then a share in pieces.
#[test]
fn replayed_steps_follow_those_of_the_cpu() {
    let settings = Settings { batch: 3, clip_norm: 0.1, ..narrow(Architecture::Fct).unwrap() };
    let [(mut gpu, samples), (mut cpu, _)] =
        [Compute::vulkan(), Compute::cpu()].map(|own| trainer(own, settings.clone()));
    let initial = cpu.values().unwrap();
    for (first_sample, first_slot, piece) in [(0, 0, 4), (1, 0, 4), (0, 0, 4), (0, 1, 4), (1, 1, 1)]
    {
        let [found, expected] = [&gpu, &cpu].map(|trainer| {
            let batch = trainer.upload(&samples[first_sample..][..2]);
            trainer
                .differentiate(Share { piece, ..Share::new(&batch, first_slot) }, &mut Alone)
                .unwrap()
        });
        assert_eq!(gpu.is_replaying(), piece == 4);
        let errors =
            [distance(&found, &expected).unwrap(), (found.norm / expected.norm - 1.0).abs() as f32];
        assert!(errors.iter().all(|error| *error < 5e-3), "{errors:?}");
        gpu.update(found).unwrap();
        cpu.update(expected).unwrap();
    }
    let [found, expected] = [gpu, cpu].map(|own| {
        Vec::from_iter(own.values().unwrap().iter().zip(&initial).map(|(new, old)| new - old))
    });
    assert!(relative_error(&found, &expected) < 5e-3);
}
