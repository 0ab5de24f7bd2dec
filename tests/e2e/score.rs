//! `score`.

use serde_json::{Value, json};

use crate::support::{Lab, isles_file};

const METRICS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/metrics");

/// Compares every key that was found, and returns their number. Lesion-wise keys are expected
/// under `suffix`.
fn compare(found: &Value, expected: &Value, suffix: &str, context: &str) -> usize {
    let of_key = |(key, a): (&String, &Value)| {
        let (name, context) = (
            format!("{key}{}", if key.starts_with("lesion") { suffix } else { "" }),
            format!("{context} {key}"),
        );
        let b = expected.get(name).unwrap_or_else(|| panic!("{context} has no reference"));
        // MONAI works in 32 bits.
        let is_monais =
            [" asd", " assd", " hd", " nsd"].iter().any(|start| context.contains(start));
        match (a.as_f64(), b.as_f64()) {
            _ if a.is_object() => return compare(a, b, suffix, &context),
            (Some(a), Some(b)) => assert!(
                (a - b).abs() <= if is_monais { 1e-5 * b.max(1.0) } else { 1e-9 },
                "{context}: {a} is not {b}"
            ),
            _ => assert_eq!(a, b, "{context}"),
        }
        1
    };
    found.as_object().unwrap().iter().filter(|(key, _)| *key != "empty_cases").map(of_key).sum()
}

#[test]
fn scores_match_the_reference_packages() {
    let lab = Lab::new();
    lab.link("metrics", METRICS);
    let expected: Value = serde_json::from_str(include_str!("../metrics/expected.json")).unwrap();
    for (flag, suffix, connectivity) in [("", "", 26), (" --connectivity 6", "_6conn", 6)] {
        let found =
            lab.json(&format!("score --truth metrics/truth --prediction metrics/prediction{flag}"));
        assert_eq!(
            (&found["labels"], &found["connectivity"]),
            (&expected["labels"], &json!(connectivity))
        );
        for label in ["1", "2", "3"] {
            assert_eq!(
                compare(&found["dataset"][label], &expected["dataset"][label], suffix, label),
                15 + 9 * 6
            );
            for (name, case) in expected["cases"].as_object().unwrap() {
                assert_eq!(
                    compare(
                        &found["cases"][name]["labels"][label],
                        &case["labels"][label],
                        suffix,
                        name
                    ),
                    28
                );
            }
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
        ("truth/more-labels", "multi_label"),
        ("prediction/more-labels", "multi_label"),
    ]);
    lab.refuses(SCORE, &["other-grid", "forgotten", "stray"]);
    lab.refuses(
        &format!("{SCORE} --labels 1,2"),
        &["other-grid", "forgotten", "stray", "prediction/more-labels", "[1, 2, 3]"],
    );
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
