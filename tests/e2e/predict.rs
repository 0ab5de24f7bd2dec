//! `predict` and `export`.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use willis_imaging::{Geometry, Grid};

use crate::support::{Lab, TINY, isles_file, path_in, voxels};

const NNUNET: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nnunet");

fn table(lab: &Lab, folder: &str) -> Vec<BTreeMap<String, String>> {
    let mut reader = csv::Reader::from_path(lab.path(folder).join("lesions.csv")).unwrap();
    reader.deserialize().map(Result::unwrap).collect()
}

/// With a model in `store` that takes ADC and DWI, and whose masks are neither empty nor full.
fn lab_with_model() -> (Lab, Value) {
    let lab = Lab::with_data("isles");
    lab.study(&format!("{TINY}steps = 200\nchannels = ['adc', 'dwi']"));
    let run = lab.train("store", 1);
    (lab, run)
}

#[test]
fn an_nnunet_results_folder_predicts_as_in_nnunet() {
    let lab = Lab::new();
    lab.link("nnunet", NNUNET);
    for model in ["plain", "residual"] {
        lab.json(&format!(
            "predict --model nnunet/{model} --out {model} --probabilities nnunet/scans"
        ));
        let all = |name: String| lab.scan(name).frames().flatten().copied().collect::<Vec<_>>();
        let [mask, expected_mask, probabilities, expected] = [
            format!("{model}/head.nii.gz"),
            format!("nnunet/{model}.mask.nii.gz"),
            format!("{model}/probabilities/head.nii.gz"),
            format!("nnunet/{model}.probabilities.nii.gz"),
        ]
        .map(all);
        assert!(mask == expected_mask && probabilities.len() == expected.len(), "{model}");
        let error =
            probabilities.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(error < 1e-5, "{model}: {error}");

        lab.json(&format!("export --model nnunet/{model} --out {model}-bundle"));
        let again = lab.json(&format!("predict --model {model}-bundle --out {model} nnunet/scans"));
        assert_eq!(again["skipped"], 1);
    }
}

#[test]
fn a_plan_that_cannot_be_honoured_is_refused_by_name() {
    let lab = Lab::new();
    lab.link("scans", format!("{NNUNET}/scans"));
    for name in ["dataset.json", "fold_1/checkpoint_final.pth"] {
        lab.write(
            format!("model/{name}"),
            std::fs::read(format!("{NNUNET}/residual/{name}")).unwrap(),
        );
    }
    let plans = std::fs::read_to_string(format!("{NNUNET}/residual/plans.json")).unwrap();
    let predict = "predict --model model --out out scans";
    for (from, to, words) in [
        (
            "\"inherits_from\"",
            "\"previous_stage\": \"3d_lowres\", \"inherits_from\"",
            &["cascade", "3d_lowres"][..],
        ),
        ("\"inherits_from\": \"3d_fullres\"", "\"inherits_from\": \"small\"", &["inherits_from"]),
        ("unet.ResidualEncoderUNet", "primus.Primus", &["Primus"]),
        ("instancenorm.InstanceNorm3d", "batchnorm.BatchNorm3d", &["norm_op", "BatchNorm3d"]),
        (
            "resample_data_or_seg_to_shape",
            "resample_torch_fornnunet",
            &["resample_torch_fornnunet"],
        ),
        ("CTNormalization", "OwnNormalization", &["OwnNormalization"]),
        ("DefaultPreprocessor", "OwnPreprocessor", &["OwnPreprocessor"]),
        ("SimpleITKIO", "Tiff3DIO", &["Tiff3DIO"]),
        ("[10, 12, 16]", "[10, 12, 18]", &["multiples"]),
        ("[3, 5, 5]", "[4, 5, 5]", &["checkpoint_final.pth", "encoder.stem"]),
        ("stage\": [1, 2, 1]", "stage\": [1, 1, 1]", &["blocks.1", "another network"]),
    ] {
        lab.write("model/plans.json", plans.replace(from, to));
        lab.refuses(predict, words);
    }
    lab.write("model/plans.json", plans);
    lab.refuses(&format!("{predict} --folds 0"), &["[0]", "has [1]"]);
    lab.refuses("predict --model model/fold_1 --out out scans", &["--folds"]);
    lab.refuses("predict --model scans --out out scans", &["no trained model"]);
    assert!(!lab.path("out").exists());

    lab.write(
        "model/crossval_results_folds_1/postprocessing.json",
        r#"{"postprocessed": {"Dice": NaN}, "postprocessing_kwargs": [{"labels_or_regions": 1}],
            "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"]}"#,
    );
    let volume = |arguments: &str| {
        lab.json(arguments)["cases"][0]["labels"][0]["volume_ml"].as_f64().unwrap()
    };
    assert!(
        volume(predict) < volume("predict --model model --out plain scans --no-post-processing")
    );
}

#[test]
fn a_bundle_repeats_its_runs_masks_from_a_dataset_as_it_is_shipped() {
    let (lab, run) = lab_with_model();
    lab.json("export --model store --out bundle");
    let expected: Vec<_> = (run["cases"].as_object().unwrap().iter())
        .map(|(case, scores)| {
            (
                case,
                &scores["labels"]["1"],
                std::fs::read(path_in(&run["predictions"]).join(format!("{case}.nii.gz"))).unwrap(),
            )
        })
        .collect();
    std::fs::remove_dir_all(lab.path("store")).unwrap();
    let summary = lab.json("predict --model bundle --out data/out data --probabilities");
    assert_eq!(
        (summary["cases"].as_array().unwrap().len(), &summary["passed_over"]),
        (6, &json!(12))
    );

    for (case, counts, mask) in expected {
        assert!(std::fs::read(lab.path(format!("data/out/{case}.nii.gz"))).unwrap() == mask);
        let [mask, probabilities] = ["", "probabilities/"]
            .map(|folder| lab.scan(format!("data/out/{folder}{case}.nii.gz")));
        assert!(
            voxels(&mask)
                .iter()
                .zip(voxels(&probabilities))
                .all(|(&label, &p)| (label == 1.0) == (p > 0.5))
        );
        let row = table(&lab, "data/out").into_iter().find(|row| row["case"] == *case).unwrap();
        let predicted = counts["tp"].as_f64().unwrap() + counts["fp"].as_f64().unwrap();
        assert!(predicted > 0.0 && row["warnings"].is_empty(), "{row:?}");
        assert!(
            (row["volume_ml"].parse::<f64>().unwrap() - predicted * 8.4 * 8.0 * 9.0 / 1000.0).abs()
                < 1e-3
        );
    }
    assert_eq!(lab.json("predict --model bundle --out data/out data")["skipped"], 6);
    let second = lab.json("predict --model bundle --out data/second data");
    assert_eq!(second["cases"].as_array().unwrap().len(), 6);
    lab.refuses("export --model bundle --out data", &["empty folder"]);
}

#[test]
fn bad_and_unusual_scans_are_named_and_the_rest_are_finished() {
    let (lab, _) = lab_with_model();
    let copy = |case: &str, number| {
        for suffix in ["dwi", "adc"] {
            lab.write(
                format!("in/{case}_{suffix}.nii.gz"),
                std::fs::read(lab.path(isles_file(number, suffix))).unwrap(),
            );
        }
    };
    ["good", "=1+1", "cut", "lone", "clinic"].into_iter().for_each(|case| copy(case, 1));
    lab.write("in/cut_dwi.nii.gz", &std::fs::read(lab.path("in/cut_dwi.nii.gz")).unwrap()[..500]);
    std::fs::remove_file(lab.path("in/lone_adc.nii.gz")).unwrap();
    for name in ["in/clinic_dwi.nii.gz", "in/clinic_adc.nii.gz"] {
        let scan = lab.scan(name);
        let finer = Grid::new(
            scan.grid().shape(),
            scan.grid().affine().map(|row| row.map(|value| value / 2.0)),
        )
        .unwrap();
        lab.write(
            name,
            Geometry::new(finer)
                .encode(&Vec::from_iter(voxels(&scan).iter().map(|value| value + 9.0)))
                .unwrap(),
        );
    }

    let predict = "predict --model store --out out in absent.nii";
    lab.refuses(predict, &["cut_dwi", "cut short", "lone has no adc", "absent.nii"]);
    let rows = table(&lab, "out");
    let cases: Vec<_> = rows.iter().map(|row| (&*row["case"], row["error"].is_empty())).collect();
    assert_eq!(
        cases,
        [("'=1+1", true), ("clinic", true), ("good", true), ("", false), ("", false), ("", false)]
    );
    assert!(
        ["spacing is 4.2x4x4.5", "extent", "skull"]
            .iter()
            .all(|word| rows[1]["warnings"].contains(word)),
        "{rows:?}"
    );

    // Only what is new is predicted, and the table keeps the rest.
    copy("cut", 2);
    let summary = lab.json("predict --model store --out out in/cut_adc.nii.gz in/cut_dwi.nii.gz");
    assert_eq!((&summary["skipped"], table(&lab, "out").len()), (&json!(0), 4));

    // A scan keeps its name when another of that name arrives.
    copy("later/good", 4);
    assert!(!lab.run(predict).status.success());
    let names: Vec<_> = table(&lab, "out").into_iter().map(|row| row["case"].clone()).collect();
    assert_eq!(names[3..6], ["good", "later_good", ""]);

    // No file is taken for another's result, or overwritten.
    copy("good", 3);
    copy("own", 3);
    lab.write("out/own.nii.gz", "someone's");
    lab.refuses(predict, &["out/good.nii.gz exists", "out/own.nii.gz exists"]);
    assert_eq!(std::fs::read(lab.path("out/own.nii.gz")).unwrap(), b"someone's");
    lab.refuses("predict --model store --out in in", &["--out holds the input"]);
    lab.refuses("predict --model store --out other in --channels dwi", &["--channels", "adc"]);
    lab.study(&format!("{TINY}steps = 1\nchannels = ['adc', 'dwi']"));
    lab.train("second", 1);
    lab.refuses("predict --model second --out out in", &["another model"]);
}
