//! The GPU's path on Mesa's software Vulkan. That device has no TF32, and f16 stands in for bf16.

use super::*;

fn assert_within(
    differences: impl IntoIterator<Item = Difference>,
    limit: impl Fn(&Difference) -> f32,
) {
    let failures = (differences.into_iter())
        .inspect(|own| println!("{own:?}"))
        .filter(|own| own.error.is_nan() || own.error > limit(own));
    assert_eq!(Vec::from_iter(failures.map(|own| own.name)), [""; 0]);
}

#[test]
fn every_operation_matches_the_cpu() {
    assert_within(Compute::vulkan().check_operations(Precision::F32), |_| 2e-5);
    // f16 has three bits more than bf16.
    assert_within(Compute::vulkan().check_operations(Precision::Bf16), |own| own.tolerance / 8.0);
}

/// Of one volume, and where possible a small one, since the device is slow.
fn trial(architecture: Architecture) -> Trial {
    let mut settings = narrow(architecture).unwrap();
    if architecture.traits().axes == 3 {
        settings.batch = 1;
    }
    if architecture == Architecture::Unet3d {
        settings.size = vec![8, 16, 32];
    }
    Trial::new(settings, Compute::cpu().kernels).unwrap()
}

fn check_replayed_and_in_16_bits(architecture: Architecture) {
    let (trial, device) = (trial(architecture), Compute::vulkan());
    let (exact, is_replayed) = trial.compare(&device, Precision::F32, usize::MAX).unwrap();
    assert_within([exact], |_| 5e-3);
    assert!(is_replayed, "{architecture}");
    let (halved, _) = trial.compare(&device, Precision::Bf16, trial.settings.batch).unwrap();
    assert_within([halved], |own| own.tolerance);
}

#[test]
fn every_architecture_matches_the_cpu() {
    for &architecture in Architecture::ALL.iter() {
        let trial = trial(architecture);
        let found = trial.compare(&Compute::vulkan(), Precision::F32, trial.settings.batch);
        assert_within([found.unwrap().0], |_| 5e-3);
    }
}

#[test]
fn a_unet_matches_the_cpu_when_replayed_and_in_16_bits() {
    check_replayed_and_in_16_bits(Architecture::Unet3d);
}

#[test]
#[ignore = "takes half an hour; run .ci/gpu-kernels CACHE --include-ignored"]
fn every_architecture_matches_the_cpu_when_replayed_and_in_16_bits() {
    Architecture::ALL.iter().copied().for_each(check_replayed_and_in_16_bits);
}

/// New weights, samples and dropout in each step, then other slots, then a share in pieces.
#[test]
fn replayed_steps_follow_those_of_the_cpu() {
    let narrow = narrow(Architecture::Fct).unwrap();
    let settings = Settings { batch: 3, size: vec![32, 32], width: 4, clip_norm: 0.1, ..narrow };
    let network = Arc::new(Network::new(settings.network(2)));
    let [(mut gpu, samples), (mut cpu, _)] =
        [Compute::vulkan(), Compute::cpu()].map(|own| first_step(own, &network, &settings, !0));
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
