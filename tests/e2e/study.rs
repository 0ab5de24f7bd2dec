//! Study files and flags: what is resolved, and what is refused.

use serde_json::json;

use crate::support::{Lab, TINY, isles_file};

#[test]
fn a_dry_run_resolves_every_layer_and_writes_nothing() {
    let lab = Lab::with_data("isles");
    lab.write(
        "studies/a.toml",
        "\u{feff}name = 'a'\r\n[data]\r\npath = '../data'\r\nchannels = ['DWI', 'adc']\r\n[split]\r\nfolds = 3\r\nrun = [2]
         [train]\nrecipe = 'slices'\nseeds = [1, 2]\nepochs = 2\nlearning_rate = 1\nprecision = 'auto'
         [[model]]\narchitecture = 'unet-2d'
         [[model]]\narchitecture = 'unet-2d'\nname = 'short'\nsteps = 7\nseeds = [5]\nplanes = ['coronal']",
    );
    let plan = lab.json("train studies/a.toml --store store --dry-run");
    assert!(!lab.path("store").exists());
    let (first, second) = (&plan["models"][0]["settings"], &plan["models"][1]["settings"]);
    assert_eq!(
        (&first["channels"], &first["batch"], &first["learning_rate"]),
        (&json!(["dwi", "adc"]), &json!(24), &json!(1.0))
    );
    assert_eq!(
        (&first["prediction_planes"], &second["prediction_planes"]),
        (&json!(["axial"]), &json!(["coronal"]))
    );
    let departures: Vec<_> =
        plan["models"][0]["departures"].as_array().unwrap().iter().map(|d| &d["key"]).collect();
    assert_eq!(departures, ["epochs", "learning_rate"]);
    // Four training cases of 20 + 24 + 16 slices are ten batches.
    let runs: Vec<_> = (plan["runs"].as_array().unwrap().iter())
        .map(|run| {
            json!([run["model"], run["fold"], run["seed"], run["steps"], run["samples_seen"]])
        })
        .collect();
    assert_eq!(
        json!(runs),
        json!([["unet-2d", 2, 1, 20, 480], ["unet-2d", 2, 2, 20, 480], ["short", 2, 5, 7, 168]])
    );
}

#[test]
fn the_printed_settings_are_study_keys() {
    let lab = Lab::with_data("atlas");
    lab.study("steps = 3\noptimizer = 'adamw'\ncheckpoint_every = 2");
    check_printed_settings(&lab);
    lab.study_with(
        "data",
        "",
        "architecture = 'unet-3d'\nencoder = 'residual'\nspacing = [9, 6, 7]",
    );
    check_printed_settings(&lab);
}

fn check_printed_settings(lab: &Lab) {
    let (text, plan) =
        (lab.text("train study.toml --dry-run"), lab.json("train study.toml --dry-run"));
    let model = text.split("\n\n").next().unwrap();
    lab.write("again.toml", format!("name = 'again'\n[data]\npath = 'data'\n{model}"));
    assert_eq!(lab.json("train again.toml --dry-run")["models"], plan["models"]);
}

#[test]
fn bad_keys_and_values_are_named_before_anything_is_stored() {
    let lab = Lab::with_data("isles");
    let train = "train study.toml --store store";
    for (keys, words) in [
        ("learning_rat = 0.1", &["study.toml", "learning_rat", "line 10"][..]),
        ("batch = 'many'", &["batch", "many"]),
        ("batch = 0", &["batch = 0"]),
        ("size = [225, 224]", &["size", "[224, 224] or [226, 224]"]),
        ("norm_group = 2", &["unet-2d", "norm_group"]),
        ("spacing = [1, 1, 1]", &["slices", "spacing"]),
        ("[train]\noverlap = 0.5", &["[train]", "overlap"]),
        ("init = 'absent.pth'", &["absent.pth"]),
        ("init = 'study.toml'", &["neither safetensors"]),
        ("[score]\nlabels = [2]", &["labels = [2]"]),
        ("[[model]]\narchitecture = 'unet-3d'\nplanes = ['axial']", &["nnunet", "planes"]),
        ("[[model]]\narchitecture = 'cats-v2'\nrecipe = 'slices'", &["3D", "recipe = \"cats\""]),
        ("[[model]]\narchitecture = 'cats-v2'\nsize = [32, 32, 32]", &["[32, 32, 64]"]),
        ("[[model]]\narchitecture = 'cats-v2'\nsize = [64, 64]", &["3 sides"]),
        ("[[model]]\narchitecture = 'lka'\nsize = [100, 224]", &["[96, 224] or [128, 224]"]),
        ("[[model]]\narchitecture = 'dae-former'\nwidth = 20", &["width = 20", "16"]),
        ("size = [0, 0]", &["size"]),
        ("epochs = 1\nsteps = 1", &["epochs", "steps"]),
        ("steps = 0", &["steps = 0"]),
        ("learning_rate = nan", &["learning_rate"]),
        ("seeds = [1, 1]", &["seeds"]),
        ("channels = ['t2']", &["t2", "dwi"]),
        ("planes = []", &["planes"]),
        ("planes = ['axial']\nprediction_planes = ['coronal']", &["prediction_planes"]),
        ("precision = 'f16'", &["f16", "f32"]),
        ("checkpoint_every = 0", &["checkpoint_every"]),
        ("name = '../up'", &["../up"]),
        ("[[model]]\narchitecture = 'unet-2d'\nrecipe = 'slices'", &["two models"]),
        ("[[model]]\narchitecture = 'vgg'", &["vgg", "unet-2d"]),
        ("[evaluate]", &["evaluate"]),
    ] {
        lab.study(keys);
        lab.refuses(train, words);
    }
    lab.write(
        "leaky.json",
        r#"[{"train": ["sub-strokecase0001_ses-0001"], "val": ["sub-strokecase0001_ses-0001"]}]"#,
    );
    for (split, words) in [
        ("folds = 7", &["folds = 7", "has 6"][..]),
        ("folds = 1", &["folds = 1"]),
        ("counts = [3, 2, 2]", &["counts", "6 subjects"]),
        ("folds = 3\nrun = [3]", &["run = [3]"]),
        ("file = 'absent.json'", &["absent.json"]),
        ("file = 'leaky.json'", &["leaky.json", "sub-strokecase0001"]),
    ] {
        lab.study_of("data", split, "");
        lab.refuses(train, words);
    }
    lab.study_of("absent", "", "");
    lab.refuses(train, &["[data] path", "absent"]);
    lab.study("");
    lab.refuses("train absent.toml --store store", &["absent.toml"]);
    lab.refuses("train study.toml", &["--store"]);
    lab.refuses("train study.toml --store study.toml", &["--store", "not a folder"]);
    lab.refuses(&format!("{train} --workers 0"), &["--workers"]);
    lab.refuses(&format!("{train} --device cuda"), &["--device cpu"]);
    lab.refuses("bench step --model unet-2d --size 7x8", &["size"]);
    assert!(!lab.path("store").exists());
}

#[test]
fn a_name_keeps_its_meaning_but_runs_can_be_added() {
    let lab = Lab::with_data("isles");
    let train = "train study.toml --store store";
    lab.study(&format!("{TINY}steps = 2"));
    let first = lab.train("store", 1);

    lab.study(&format!("{TINY}steps = 3"));
    lab.refuses(train, &["steps was 2, not 3"]);
    lab.study_of("data", "folds = 2", &format!("{TINY}steps = 2"));
    lab.refuses(train, &["split"]);

    lab.study(&format!("{TINY}steps = 2\nseeds = [1, 2]\ncheckpoint_every = 1"));
    let runs = &lab.json(train)["runs"];
    assert_eq!(runs[0], first);
    assert_eq!(runs[1]["state"], "finished");

    lab.edit(&isles_file(2, "dwi"), |i, v| v + (i % 2) as f32);
    lab.refuses(train, &["image of sub-strokecase0002"]);
    lab.edit(&isles_file(1, "msk"), |_, _| 0.0);
    lab.refuses(train, &["mask of sub-strokecase0001"]);
}
