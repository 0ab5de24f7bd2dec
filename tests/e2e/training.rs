//! Studies that run to their end.

use serde_json::{Value, json};

use crate::support::{
    Lab, TINY, isles_file, largest_difference, path_in, volume_dice, voxels, weights_file,
};

#[test]
fn the_demo_learns_and_its_masks_score_the_same_from_outside() {
    let lab = Lab::new();
    let result = lab.json("demo");
    let run = &result["runs"][0];
    assert_eq!((&run["state"], &run["slots_per_worker"]), (&json!("finished"), &json!([8, 8])));
    assert!(volume_dice(run, "1") > 0.7, "{run}");
    let report: Value = serde_json::from_slice(
        &std::fs::read(path_in(&result["report"]).with_file_name("train.json")).unwrap(),
    )
    .unwrap();
    assert_eq!(report, result);
    assert!(path_in(&run["bundle"]).join("bundle.json").exists());

    lab.link("predictions", path_in(&run["predictions"]));
    lab.link("truth", path_in(&result["report"]).ancestors().nth(5).unwrap().join("demo-data"));
    let scored = lab.json("score --truth truth --prediction predictions --only-predicted");
    assert_eq!((&scored["dataset"], &scored["cases"]), (&run["dataset"], &run["cases"]));
}

#[test]
fn one_two_and_three_workers_agree_up_to_rounding() {
    let lab = Lab::with_data("decathlon");
    lab.write("split.json", json!([{ "train": ["phantom_0006"], "val": (1..=5).map(|n| format!("phantom_000{n}")).collect::<Vec<_>>() }]).to_string());
    lab.study_of(
        "data",
        "file = 'split.json'",
        &format!("{TINY}steps = 3\naugment_probability = 1"),
    );
    let runs = [1, 2, 3].map(|workers| lab.train(&format!("store{workers}"), workers));
    for (run, slots) in runs.iter().zip([json!([5]), json!([3, 2]), json!([2, 2, 1])]) {
        assert_eq!((&run["slots_per_worker"], &run["dataset"]["2"]["cases"]), (&slots, &json!(5)));
        assert_eq!(std::fs::read_dir(path_in(&run["predictions"])).unwrap().count(), 5);
        let difference = largest_difference(run, &runs[0]);
        assert!(difference < 1e-5, "{slots}: {difference}");
    }
}

#[test]
fn a_processor_refuses_bf16_and_takes_auto_for_f32() {
    let lab = Lab::with_data("isles");
    let keys = "width = 4\nsize = [16, 16]\nbatch = 2\nsteps = 1";
    lab.study(&format!("{keys}\nprecision = 'bf16'"));
    lab.refuses("train study.toml --store refused --device cpu", &["no worker computes in bf16"]);
    lab.refuses("bench step --model unet-2d --device cpu --precision bf16", &["needs a GPU"]);
    // A model that differed from the recorded one would be refused.
    for precision in ["auto", "f32"] {
        lab.study(&format!("{keys}\nprecision = '{precision}'"));
        assert_eq!(lab.train("store", 1)["state"], "finished");
    }
}

#[test]
fn gradients_in_bf16_stay_close_and_are_declared() {
    let lab = Lab::with_data("isles");
    let [exact, rounded] = ["f32", "bf16"].map(|wire| {
        lab.study(&format!("{TINY}steps = 3\nwire = '{wire}'"));
        let mut result = lab.json(&format!("train study.toml --store {wire} --workers 2"));
        assert_eq!(
            std::fs::read_to_string(path_in(&result["report"]))
                .unwrap()
                .contains("rounded to bf16"),
            wire == "bf16"
        );
        result["runs"][0].take()
    });
    assert!((1e-6..1e-2).contains(&largest_difference(&exact, &rounded)));
}

#[test]
fn runs_fill_the_workers_and_a_second_study_prepares_nothing() {
    let lab = Lab::with_data("atlas");
    lab.study_of("data", "folds = 3", &format!("{TINY}steps = 2"));
    let first = lab.json("train study.toml --store store --workers 2");
    let slots: Vec<_> =
        first["runs"].as_array().unwrap().iter().map(|run| &run["slots_per_worker"]).collect();
    assert_eq!(json!(slots), json!([[5], [5], [3, 2]]));
    assert_eq!((&first["prepared_cases"], &first["reused_cases"]), (&json!(6), &json!(0)));

    std::fs::rename(lab.path("data"), lab.path("moved")).unwrap();
    lab.study_of("moved", "folds = 2\nrun = [1]", "width = 2\nsize = [8, 8]\nbatch = 2\nsteps = 1");
    let study = std::fs::read_to_string(lab.path("study.toml")).unwrap();
    lab.write("study.toml", study.replace("'test'", "'second'"));
    let second = lab.json("train study.toml --store store --workers 3");
    assert_eq!((&second["prepared_cases"], &second["reused_cases"]), (&json!(0), &json!(6)));
    assert_eq!(second["runs"][0]["slots_per_worker"], json!([1, 1]));
}

#[test]
fn two_labels_are_learnt_in_any_storage_order_and_numbering() {
    let lab = Lab::new();
    lab.json("phantom data --cases 9 --layout decathlon --shape 40x48x24");
    let model = "width = 8\nsize = [48, 48]\nbatch = 8\nsteps = 250\nempty_slices = 0.25
                 planes = ['axial', 'sagittal']\nprediction_planes = ['axial', 'sagittal']";
    lab.study(model);
    let plain = lab.train("plain", 1);
    assert!(
        volume_dice(&plain, "1") > 0.7 && volume_dice(&plain, "2") > 0.7,
        "{}",
        plain["dataset"]
    );

    let renumber = |label: f32| [0.0, 7.0, 300.0][label as usize];
    for case in 1..=9 {
        let [image, mask] = ["imagesTr", "labelsTr"]
            .map(|folder| format!("data/{folder}/phantom_{case:04}.nii.gz"));
        lab.write(&image, lab.restored(&image, |value| value));
        lab.write(&mask, lab.restored(&mask, renumber));
    }
    let description = std::fs::read_to_string(lab.path("data/dataset.json")).unwrap();
    lab.write(
        "data/dataset.json",
        description.replace("\"1\":", "\"7\":").replace("\"2\":", "\"300\":"),
    );
    let turned = lab.train("turned", 1);
    assert!(weights_file(&turned) == weights_file(&plain));
    assert_eq!(
        [volume_dice(&turned, "7"), volume_dice(&turned, "300")],
        [volume_dice(&plain, "1"), volume_dice(&plain, "2")]
    );
    for case in turned["cases"].as_object().unwrap().keys() {
        let [plain, turned] = [&plain, &turned]
            .map(|run| path_in(&run["predictions"]).join(format!("{case}.nii.gz")));
        lab.write("expected.nii.gz", lab.restored(plain.to_str().unwrap(), renumber));
        let (expected, found) = (lab.scan("expected.nii.gz"), lab.scan(turned));
        assert!(found.grid() == expected.grid() && voxels(&found) == voxels(&expected));
    }
}

#[test]
fn divergence_stops_the_study_and_names_the_slices() {
    let lab = Lab::with_data("isles");
    lab.study(&format!("{TINY}steps = 50\nlearning_rate = 1e30"));
    lab.refuses(
        "train study.toml --store store --workers 2",
        &["not finite in step", "learning_rate", "sub-strokecase"],
    );
}

#[test]
fn the_benchmark_reports_its_figures() {
    let timing =
        Lab::new().json("bench step --model unet-2d --batch 3 --size 16x32 --steps 2 --threads 1");
    let figure = |key: &str| timing[key].as_f64().unwrap();
    assert!((figure("median_step_ms") * figure("samples_per_s") - 3000.0).abs() < 1e-6);
    assert!(figure("peak_memory_mib") > 1.0);
}

#[test]
fn a_scan_under_two_names_may_not_be_on_both_sides() {
    let lab = Lab::with_data("isles");
    for suffix in ["dwi", "msk"] {
        lab.write(isles_file(2, suffix), std::fs::read(lab.path(isles_file(1, suffix))).unwrap());
    }
    lab.study_of("data", "folds = 6", &format!("{TINY}steps = 1"));
    lab.refuses(
        "train study.toml --store store",
        &["strokecase0001", "strokecase0002", "same scan"],
    );
}

#[test]
fn a_log_that_nobody_reads_harms_no_run() {
    let lab = Lab::with_data("isles");
    lab.study(&format!("{TINY}steps = 2"));
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(
        lab.command("train study.toml --store store")
            .stderr(writer)
            .output()
            .unwrap()
            .status
            .success()
    );
}

#[test]
fn the_doctor_checks_the_operations_a_step_and_the_store() {
    let lab = Lab::new();
    let report = lab.json("doctor --model unet-2d --store store");
    let names: Vec<_> = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .map(|check| check["name"].as_str().unwrap())
        .collect();
    assert!(
        ["the store", "window attention", "AdamW update", "a step of unet-2d"]
            .iter()
            .all(|name| names.contains(name))
    );
    assert_eq!(std::fs::read_dir(lab.path("store")).unwrap().count(), 0);
    lab.write("file", "");
    lab.refuses("doctor --device cuda --store file", &["the store", "the device"]);
}
