//! Every architecture, narrow, through `train`.

use serde_json::json;

use crate::support::{Lab, largest_difference, tensors, volume_dice};

const SLICES: &str = "planes = ['axial']\nempty_slices = 0.3\nbatch = 8";

/// Trains to a volume Dice above 0.7 on two workers, and agrees with one worker over a few steps.
fn check(architecture: &str, keys: &str, steps: u64, rate: f64) {
    let lab = Lab::new();
    lab.json("phantom data --cases 12 --shape 32x32x32");
    let study = |training: &str| {
        lab.study_with(
            "data",
            "folds = 4\nrun = [0]",
            &format!("architecture = '{architecture}'\n{keys}\n{training}"),
        )
    };
    study(&format!("optimiser = 'adamw'\nlearning_rate = {rate}\nsteps = {steps}"));
    let run = lab.train("store", 2);
    assert_eq!(run["slots_per_worker"].as_array().unwrap().len(), 2);
    assert!(volume_dice(&run, "1") > 0.7, "{}", run["dataset"]);

    // Adam would magnify the rounding of gradients that are nearly 0.
    study("optimiser = 'sgd'\nlearning_rate = 0.01\nsteps = 2");
    let [one, two] = [1, 2].map(|workers| lab.train(&format!("store{workers}"), workers));
    let difference = largest_difference(&one, &two);
    assert!(difference < 1e-4, "{difference}");
    let mut variances = tensors(&two).into_iter().filter(|(name, _)| name.ends_with("running_var"));
    assert!(variances.all(|(_, (_, values))| values.iter().any(|&value| value != 1.0)));
}

#[test]
fn dae_former() {
    check("dae-former", &format!("{SLICES}\nwidth = 16\nsize = [64, 64]"), 400, 1e-3);
}

#[test]
fn fct() {
    check("fct", &format!("{SLICES}\nwidth = 8\nsize = [32, 32]\ndice_weight = 1"), 700, 2e-3);
}

#[test]
fn lka() {
    check("lka", &format!("{SLICES}\nwidth = 12\nsize = [64, 64]"), 100, 4e-3);
}

#[test]
fn d_lka() {
    check("d-lka", &format!("{SLICES}\nwidth = 12\nsize = [64, 64]"), 100, 4e-3);
}

#[test]
fn unet_3d() {
    check(
        "unet-3d",
        "recipe = 'cats'\nwidth = 8\nsize = [24, 24, 32]\nspacing = [6, 6, 5]",
        300,
        4e-3,
    );
}

#[test]
fn cats_v2() {
    check("cats-v2", "width = 12\nsize = [32, 32, 64]\nnorm_group = 1", 60, 4e-3);
}

#[test]
fn a_norm_group_limits_the_gang() {
    let lab = Lab::with_data("decathlon");
    lab.study_with(
        "data",
        "folds = 3\nrun = [0]",
        "architecture = 'lka'\nwidth = 12\nsize = [64, 64]\nbatch = 6\nsteps = 1",
    );
    assert_eq!(lab.train("store", 3)["slots_per_worker"], json!([4, 2]));
}
