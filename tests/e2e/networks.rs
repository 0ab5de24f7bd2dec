//! Every architecture, narrow, through `train`.

use serde_json::json;

use crate::support::{Lab, largest_difference, tensors, volume_dice};

const SLICES: &str = "planes = ['axial']\nempty_slices = 0.3\nbatch = 8";

/// Its keys for a narrow network, and the steps and rate with which that learns.
fn narrow(architecture: &str) -> (String, u64, f64) {
    match architecture {
        "dae-former" => (format!("{SLICES}\nwidth = 16\nsize = [64, 64]"), 400, 1e-3),
        "fct" => (format!("{SLICES}\nwidth = 8\nsize = [32, 32]\ndice_weight = 1"), 700, 2e-3),
        "lka" | "d-lka" => (format!("{SLICES}\nwidth = 12\nsize = [64, 64]"), 100, 4e-3),
        "unet-3d" => (
            "recipe = 'cats'\nwidth = 8\nsize = [24, 24, 32]\nspacing = [6, 6, 5]".into(),
            300,
            4e-3,
        ),
        "cats-v2" => ("width = 12\nsize = [32, 32, 64]\nnorm_group = 1".into(), 60, 4e-3),
        _ => unreachable!(),
    }
}

fn lab_for(architecture: &str, training: &str) -> Lab {
    let (lab, (keys, ..)) = (Lab::new(), narrow(architecture));
    lab.json("phantom data --cases 12 --shape 32x32x32");
    let model = format!("architecture = '{architecture}'\n{keys}\n{training}");
    lab.study_with("data", "folds = 4\nrun = [0]", &model);
    lab
}

fn check_learning(architecture: &str) {
    let (_, steps, rate) = narrow(architecture);
    let training = format!("optimiser = 'adamw'\nlearning_rate = {rate}\nsteps = {steps}");
    let run = lab_for(architecture, &training).train("store", 2);
    assert_eq!(run["slots_per_worker"].as_array().unwrap().len(), 2);
    assert!(volume_dice(&run, "1") > 0.7, "{architecture}: {}", run["dataset"]);
}

#[test]
fn a_unet_and_lka_learn() {
    ["unet-3d", "lka"].into_iter().for_each(check_learning);
}

#[test]
#[ignore = "takes ten minutes"]
fn the_others_learn_in_a_long_run() {
    ["dae-former", "fct", "d-lka", "cats-v2"].into_iter().for_each(check_learning);
}

#[test]
fn two_workers_agree_with_one() {
    for architecture in ["dae-former", "fct", "lka", "d-lka", "unet-3d", "cats-v2"] {
        // Adam would magnify the rounding of gradients that are nearly 0.
        let lab = lab_for(architecture, "optimiser = 'sgd'\nlearning_rate = 0.01\nsteps = 2");
        let [one, two] = [1, 2].map(|workers| lab.train(&format!("store{workers}"), workers));
        assert_eq!(two["slots_per_worker"].as_array().unwrap().len(), 2);
        let difference = largest_difference(&one, &two);
        assert!(difference < 1e-4, "{architecture}: {difference}");
        let mut variances =
            tensors(&two).into_iter().filter(|(name, _)| name.ends_with("running_var"));
        assert!(variances.all(|(_, (_, values))| values.iter().any(|&value| value != 1.0)));
    }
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
