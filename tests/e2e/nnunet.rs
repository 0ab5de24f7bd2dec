//! Studies under the `nnunet` recipe, and on nnU-Net's raw datasets.

use serde_json::{Value, json};

use crate::support::{Lab, largest_difference, path_in, volume_dice};

const NARROW: &str = "architecture = 'unet-2d'\nwidth = 8\nbatch = 6\nmomentum = 0.9";

fn read_json(path: impl AsRef<std::path::Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn lab_with(cases: usize, layout: &str) -> Lab {
    let lab = Lab::new();
    lab.json(&format!("phantom data --cases {cases} --layout {layout} --shape 32x36x24"));
    lab
}

#[test]
fn both_encoders_learn_in_2d_and_3d_and_a_gang_agrees_with_one_worker() {
    let lab = lab_with(10, "isles");
    for (index, keys) in [
        NARROW.into(),
        format!("{NARROW}\nencoder = 'residual'\nspacing = [6, 4.5]"),
        "architecture = 'unet-3d'\nwidth = 8\nmomentum = 0.9\nsize = [16, 24, 24]".into(),
    ]
    .into_iter()
    .enumerate()
    {
        let study = |steps| {
            lab.study_with(
                "data",
                "run = [0]",
                &format!("{keys}\nlearning_rate = 0.03\nsteps = {steps}"),
            )
        };
        study(250);
        let run = lab.train(&format!("store{index}"), 2);
        assert!(
            volume_dice(&run, "1") > 0.7 && run["post_processed"].is_null(),
            "{keys}: {}",
            run["dataset"]
        );
        study(3);
        let [one, two] =
            [1, 2].map(|workers| lab.train(&format!("store{index}-{workers}"), workers));
        assert!(largest_difference(&one, &two) < 1e-4, "{keys}");
    }
}

#[test]
fn regions_are_learnt_from_a_raw_dataset_with_its_split_and_ignored_voxels() {
    let lab = lab_with(8, "decathlon");
    let id = |case: usize| format!("phantom_{case:04}");
    for case in (1..=8).map(id) {
        let [from, to] =
            ["", "_0000"].map(|channel| lab.path(format!("data/imagesTr/{case}{channel}.nii.gz")));
        std::fs::rename(from, to).unwrap();
        // Were these slices taken for background, half of every lesion would be.
        lab.edit(&format!("data/labelsTr/{case}.nii.gz"), |i, label| {
            if i / (32 * 36) % 2 == 0 { 3.0 } else { label }
        });
    }
    let description = json!({
        "channel_names": { "0": "FLAIR" },
        "labels": { "background": 0, "whole": [1, 2], "core": 2, "ignore": 3 },
        "regions_class_order": [1, 2],
        "numTraining": 8,
        "file_ending": ".nii.gz",
    });
    lab.write("data/dataset.json", description.to_string());
    let split = json!([{ "train": Vec::from_iter((3..=8).map(id)), "val": [id(1), id(2)] }]);
    lab.write("data/splits_final.json", split.to_string());
    lab.study_with("data", "", &format!("{NARROW}\nlearning_rate = 0.03\nsteps = 400"));

    let report = lab.json("train study.toml --store store");
    let run = &report["runs"][0];
    assert_eq!(read_json(path_in(&report["split"])), split);
    assert!(volume_dice(run, "1") > 0.8 && volume_dice(run, "2") > 0.7, "{}", run["dataset"]);
    lab.link("masks", path_in(&run["predictions"]));
    assert_eq!(
        lab.json("score --truth data --prediction masks --only-predicted")["dataset"],
        run["dataset"]
    );

    std::fs::remove_file(lab.path("data/labelsTr/phantom_0003.nii.gz")).unwrap();
    lab.refuses("train study.toml --store store", &["labelsTr/phantom_0003", "missing"]);
}

#[test]
fn folds_choose_each_others_post_processing_and_meet_the_test_set_together() {
    let lab = lab_with(9, "nnunet");
    lab.json("phantom held-out --cases 3 --layout nnunet --shape 32x36x24 --seed 1");
    for kind in ["images", "labels"] {
        std::fs::rename(lab.path(format!("held-out/{kind}Tr")), lab.path(format!("data/{kind}Ts")))
            .unwrap();
    }
    let study = |test: &str, split: &str| {
        // So few steps leave false specks to remove.
        let model = format!("{NARROW}\nlearning_rate = 0.03\nsteps = 25");
        lab.write("study.toml", format!("name = 'a'\n[data]\npath = 'data'\ntest = '{test}'\n[split]\n{split}\n[[model]]\n{model}"));
    };
    let train = "train study.toml --store store --workers 2";
    study("data/imagesTs", "folds = 3\nrun = [1]");
    let alone = lab.json(train);
    assert!(
        alone["runs"][0]["post_processed"].is_null()
            && alone["ensembles"][0]["test_post_processed"].is_null()
    );

    study("data/imagesTs", "folds = 3");
    let report = lab.json(train);
    let ensemble = &report["ensembles"][0];
    assert_eq!(
        (&ensemble["folds"], &ensemble["test"]["dataset"]["1"]["cases"]),
        (&json!([0, 1, 2]), &json!(3))
    );
    assert_ne!(ensemble["test"]["dataset"], alone["ensembles"][0]["test"]["dataset"]);
    assert_ne!(ensemble["post_processing"], json!([]));
    for (index, run) in report["runs"].as_array().unwrap().iter().enumerate() {
        lab.link(&format!("cleaned{index}"), path_in(&run["post_processed"]["predictions"]));
        let scored =
            lab.json(&format!("score --truth data --prediction cleaned{index} --only-predicted"));
        assert_eq!(scored["dataset"], run["post_processed"]["dataset"]);
    }
    for (key, flag) in [("test", " --no-post-processing"), ("test_post_processed", "")] {
        lab.json(&format!("predict --model store --out {key} data/imagesTs{flag}"));
        assert_eq!(
            lab.json(&format!("score --truth data/labelsTs --prediction {key}"))["cases"],
            ensemble[key]["cases"]
        );
    }
    assert_eq!(lab.json(train)["ensembles"], report["ensembles"]);
    assert!(lab.text(train).contains("unet-2d, not post-processed"));

    study("data", "folds = 3");
    lab.refuses(train, &["[data] test", "same scan"]);
}

#[test]
fn a_final_model_trains_on_every_case_and_is_not_scored() {
    let lab = lab_with(4, "nnunet");
    lab.study_with("data", "folds = 'all'", &format!("{NARROW}\nsteps = 2"));
    assert_eq!(lab.json("train study.toml --dry-run")["runs"][0]["training_cases"], 4);
    let run = lab.train("store", 2);
    assert_eq!((&run["state"], &run["dataset"]), (&json!("finished"), &json!({})));
    lab.link("bundle", path_in(&run["bundle"]));
    assert_eq!(
        lab.json("predict --model bundle --out out data")["cases"].as_array().unwrap().len(),
        4
    );
    lab.study_with("data", "folds = 'every'", NARROW);
    lab.refuses("train study.toml --dry-run", &["folds", "\"all\""]);
}
