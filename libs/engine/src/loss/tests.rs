//! The loss against PyTorch and against nnU-Net.

use safetensors::SafeTensors;
use willis_dataset::Sample;
use willis_imaging::Label;
use willis_models::Network;
use willis_study::{Architecture, Recipe};

use super::*;
use crate::Compute;
use crate::device::read;

/// With the `wgpu` feature, the GPU's kernels are held against these references instead.
fn compute() -> Compute {
    #[cfg(feature = "wgpu")]
    return Compute::vulkan();
    #[cfg(not(feature = "wgpu"))]
    Compute::cpu()
}

/// Of two samples with three classes, whose logits are `3 sin(i)` in memory order.
fn loss(settings: &Settings) -> f64 {
    let (compute, network) = (compute(), Network::new(settings.network(3)));
    let [depth, rows, columns] = network.spec().extent();
    let pixels = depth * rows * columns;
    let sample = |first: usize| Sample {
        image: vec![],
        classes: (first..first + pixels)
            .map(|i| (i * i / 7 % (2 + first / pixels)) as u8)
            .collect(),
    };
    let logits = |level: usize| {
        let dims = [2, depth, rows >> level, columns >> level, 3];
        compute
            .tensor(
                (0..dims.iter().product()).map(|i: usize| 3.0 * (i as f32).sin()).collect(),
                dims,
            )
            .autodiff()
    };
    let labelling = Labelling::numbered(&["a", "b"]);
    let loss = Loss::new(settings, &labelling, network.heads());
    let classes = compute.classes(&[sample(0), sample(pixels)], network.spec().extent());
    let sums =
        loss.sums(compute.kernels, (0..network.heads().len()).map(logits).collect(), &classes);
    loss.value_and_slopes(&read(sums).unwrap()).0
}

/// The numbers come from `benches/references/losses.py`.
#[test]
fn each_recipes_loss_matches_pytorch() {
    let settings = |recipe: Recipe, architecture, size: &[usize]| Settings {
        batch: 2,
        size: size.into(),
        ..recipe.defaults(architecture, vec!["image".into()], vec![])
    };
    let supervised = Settings {
        deep_supervision: Some(true),
        ..settings(Recipe::Slices, Architecture::Unet2d, &[32, 32])
    };
    for (settings, expected) in [
        (settings(Recipe::Slices, Architecture::Unet2d, &[32, 32]), 1.175822),
        (supervised, 1.179702),
        (settings(Recipe::Slices, Architecture::Fct, &[32, 32]), 1.998893),
        (settings(Recipe::Cats, Architecture::Unet3d, &[8, 8, 16]), 2.710696),
    ] {
        let found = loss(&settings);
        assert!((found - expected).abs() < 2e-6, "{}: {found}", settings.architecture);
    }
}

fn labelling(case: &str) -> Labelling {
    let region = |value| Label { region: vec![value, 3], ..Label::new(value, "") };
    match case {
        "2d" | "empty" => Labelling::numbered(&["a"]),
        "ignore" => Labelling { ignore: Some(3), ..Labelling::numbered(&["a", "b"]) },
        "regions" => Labelling { labels: vec![region(1), region(2)], ignore: None },
        _ => Labelling::numbered(&["a", "b"]),
    }
}

/// The oracle holds the results of nnunetv2 2.8.1's own loss on random logits.
#[test]
fn losses_and_gradients_match_nnunet() {
    let file =
        SafeTensors::deserialize(include_bytes!("../../tests/oracles/losses.safetensors")).unwrap();
    let floats =
        |name: &str| bytemuck::pod_collect_to_vec::<_, f32>(file.tensor(name).unwrap().data());
    let compute = compute();
    for case in ["2d", "3d", "empty", "ignore", "regions", "deep"] {
        let weights = if case == "deep" { floats("deep.weights") } else { vec![1.0] };
        let heads: Vec<_> =
            weights.iter().map(|&weight| Head { weight: weight.into(), centred: true }).collect();
        let suffixes = &["", ".1", ".2", ".3"][..heads.len()];
        let logits = |suffix: &&str| {
            let name = format!("{case}.logits{suffix}");
            let mut dims = file.tensor(&name).unwrap().shape().to_vec();
            dims.splice(2..2, (dims.len() == 4).then_some(1));
            compute.tensor::<5>(floats(&name), dims.try_into().unwrap()).autodiff().require_grad()
        };
        let [batch, _, extent @ ..] = logits(&"").dims();
        let (target, labelling, pixels) =
            (floats(&format!("{case}.target")), labelling(case), extent.iter().product());
        let sample = |target: &[f32]| {
            // Two regions come as two planes, and are the bits of a value here.
            let value = |pixel: usize| {
                (target[pixel] + 2.0 * target.get(pixels + pixel).unwrap_or(&0.0)) as u16
            };
            Sample {
                image: vec![],
                classes: labelling.to_classes(&Vec::from_iter((0..pixels).map(value))),
            }
        };
        let samples: Vec<_> = target.chunks(target.len() / batch).map(sample).collect();

        for (mode, batch_dice) in [("batch", true), ("sample", false)] {
            let settings = Settings {
                batch,
                batch_dice,
                ..Recipe::Nnunet.defaults(Architecture::Unet2d, vec![], vec![])
            };
            let (loss, logits): (_, Vec<_>) =
                (Loss::new(&settings, &labelling, &heads), suffixes.iter().map(logits).collect());
            let sums = loss.sums(
                compute.kernels,
                logits.iter().map(|own| own.clone().movedim(1, 4)).collect(),
                &compute.classes(&samples, extent),
            );
            let (value, slopes) = loss.value_and_slopes(&read(sums.clone()).unwrap());
            // nnU-Net's loss has no "one minus".
            let expected = f64::from(floats(&format!("{case}.{mode}.loss"))[0]) + 1.0;
            assert!((value - expected).abs() < 1e-6, "{case} {mode}: {value} is not {expected}");

            let gradients = (sums * compute.flat(slopes).autodiff()).sum_dim(0).backward();
            for (logits, suffix) in logits.iter().zip(suffixes) {
                let found = read(logits.grad(&gradients).unwrap()).unwrap();
                let expected = floats(&format!("{case}.{mode}.grad{suffix}"));
                let error =
                    found.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
                assert!(error < 1e-8, "{case} {mode} gradient{suffix}: {error}");
            }
        }
    }
}
