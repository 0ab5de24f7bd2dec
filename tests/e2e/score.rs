//! `score`.

use serde_json::{Value, json};

use crate::support::{Lab, isles_file};

const METRICS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/metrics");

/// Compares the keys that both have, and returns their number.
fn compare(found: &Value, expected: &Value, context: &str) -> usize {
    let shared =
        found.as_object().unwrap().iter().filter_map(|(key, a)| Some((key, a, expected.get(key)?)));
    let check = |(key, a, b): &(&String, &Value, &Value)| match (a.as_f64(), b.as_f64()) {
        (Some(a), Some(b)) => assert!((a - b).abs() <= 1e-9, "{context} {key}: {a} is not {b}"),
        _ => assert!(a.is_null() && b.is_null(), "{context} {key}: {a} is not {b}"),
    };
    shared.inspect(check).count()
}

#[test]
fn scores_match_the_reference_packages() {
    let lab = Lab::new();
    lab.link("metrics", METRICS);
    let found = lab.json("score --truth metrics/truth --prediction metrics/prediction");
    let expected: Value = serde_json::from_str(include_str!("../metrics/expected.json")).unwrap();
    assert_eq!(found["labels"], expected["labels"]);
    for label in ["1", "2", "3"] {
        assert_eq!(compare(&found["dataset"][label], &expected["dataset"][label], label), 15);
        let lesion_f1 = &expected["dataset"][label]["over_cases"]["lesion_f1"]["mean"];
        assert_eq!(compare(&found["dataset"][label], &json!({ "lesion_f1": lesion_f1 }), label), 1);
        for (name, case) in expected["cases"].as_object().unwrap() {
            assert_eq!(
                compare(&found["cases"][name]["labels"][label], &case["labels"][label], name),
                16
            );
        }
    }
}

/// Copies reference masks into `truth` and `prediction`, under the given names.
fn lab_with(masks: &[(&str, &str)]) -> Lab {
    let lab = Lab::new();
    for (name, source) in masks {
        lab.write(
            format!("{name}.nii.gz"),
            std::fs::read(format!("{METRICS}/truth/{source}.nii.gz")).unwrap(),
        );
    }
    lab
}

const SCORE: &str = "score --truth truth --prediction prediction";

#[test]
fn unmatched_names_and_grids_are_listed_together() {
    let lab = lab_with(&[
        ("truth/other-grid", "identical"),
        ("prediction/other-grid", "anisotropic"),
        ("truth/forgotten", "identical"),
        ("prediction/stray", "identical"),
    ]);
    lab.refuses(SCORE, &["other-grid", "forgotten", "stray"]);
}

#[test]
fn a_missing_prediction_is_left_out_only_on_request() {
    let lab = lab_with(&[
        ("truth/a", "identical"),
        ("truth/b", "identical"),
        ("prediction/a", "identical"),
    ]);
    lab.write("prediction/dataset.json", "{}");
    lab.write("prediction/._a.nii.gz", "");
    lab.refuses(SCORE, &["b.nii.gz", "--only-predicted"]);
    let found = lab.json(&format!("{SCORE} --only-predicted"));
    assert_eq!((&found["dataset"]["1"]["cases"], &found["unpredicted"]), (&1.into(), &1.into()));
}

#[test]
fn binary_masks_agree_whatever_marks_their_foreground() {
    let lab = lab_with(&[("truth/a", "identical"), ("prediction/a", "identical")]);
    lab.edit("truth/a.nii.gz", |_, v| v * 0.01);
    lab.edit("prediction/a.nii.gz", |_, v| v * 255.0);
    let found = &lab.json(SCORE)["dataset"]["1"];
    assert!(found["volume_dice"] == 1.0 && found["tp"].as_u64() > Some(0));
    lab.edit("prediction/a.nii.gz", |_, v| v.min(2.0));
    lab.refuses(SCORE, &["{1}", "{2}"]);
}

#[test]
fn a_datasets_masks_are_read_as_training_reads_them() {
    let lab = Lab::with_data("isles");
    let mask = isles_file(1, "msk");
    lab.write(
        "prediction/sub-strokecase0001_ses-0001.nii.gz",
        std::fs::read(lab.path(&mask)).unwrap(),
    );
    lab.edit(&mask, |_, v| v * 2.0);
    let found = lab.json("score --truth data --prediction prediction --only-predicted");
    assert_eq!(
        (&found["labels"], &found["dataset"]["1"]["volume_dice"]),
        (&[1].into(), &1.0.into())
    );
}
