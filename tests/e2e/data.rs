//! `phantom` and `inspect`.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::{Value, json};
use willis_imaging::{Geometry, Grid};

use crate::support::{Lab, TINY, isles_file, voxels};

#[test]
fn phantoms_in_every_layout_pass_inspection() {
    for (layout, labels) in
        [("isles", 1), ("atlas", 1), ("decathlon", 2), ("crossmoda", 2), ("bids", 1), ("list", 1)]
    {
        let list = if layout == "list" { "/cases.csv" } else { "" };
        let found = Lab::with_data(layout).json(&format!("inspect data{list}"));
        assert_eq!((&found["layout"], &found["problems"]), (&json!(layout), &json!([])));
        let cases = found["cases"].as_array().unwrap();
        assert_eq!(
            (&cases[0]["shape"], &cases[0]["spacing"]),
            (&json!([20, 24, 16]), &json!([8.4, 8.0, 9.0]))
        );
        assert_eq!(cases[0]["label_voxels"].as_object().unwrap().len(), labels);
        let sizes: BTreeSet<_> =
            cases.iter().map(|case| case["label_voxels"]["1"].as_u64().unwrap()).collect();
        assert!(cases.len() == 6 && sizes.len() > 3 && !sizes.contains(&0), "{sizes:?}");
    }
}

#[test]
fn phantoms_never_replace_or_join_other_files() {
    let lab = Lab::with_data("isles");
    let before = std::fs::read(lab.path(isles_file(1, "msk"))).unwrap();
    lab.refuses("phantom data --cases 6 --shape 20x24x16 --seed 1", &["a different file"]);
    lab.refuses("phantom data --cases 6 --layout atlas", &["already holds"]);
    assert_eq!(std::fs::read(lab.path(isles_file(1, "msk"))).unwrap(), before);
}

#[test]
fn every_problem_is_listed_and_stops_training_until_excluded() {
    let lab = Lab::with_data("isles");
    let whole = std::fs::read(lab.path(isles_file(1, "dwi"))).unwrap();
    lab.write(isles_file(1, "dwi"), &whole[..whole.len() / 2]);
    lab.edit(&isles_file(1, "msk"), |i, v| v * (i % 3) as f32 / 2.0);
    lab.edit(&isles_file(2, "dwi"), |i, v| if i == 7 { f32::NAN } else { v });
    let scan = lab.scan(isles_file(3, "dwi"));
    let mut affine = *scan.grid().affine();
    affine[1][3] += 8.0;
    let shifted = Geometry::new(Grid::new(scan.grid().shape(), affine).unwrap());
    lab.write(isles_file(3, "dwi"), shifted.encode(voxels(&scan)).unwrap());
    lab.edit(&isles_file(4, "dwi"), |_, _| 3.0);

    let output = lab.run("inspect data --json");
    let found: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), found["cases"].as_array().unwrap().len()), (Some(1), 2));
    let expected = [
        (1, "msk", "0.5"),
        (1, "dwi", "cut short"),
        (2, "dwi", "NaN"),
        (3, "dwi", "8.000 mm"),
        (4, "dwi", "every voxel"),
    ];
    let problems = found["problems"].as_array().unwrap();
    assert_eq!(problems.len(), expected.len());
    for (problem, (case, suffix, cause)) in problems.iter().zip(expected) {
        assert!(
            problem["file"].as_str().unwrap().ends_with(&isles_file(case, suffix)),
            "{problem}"
        );
        assert!(problem["message"].as_str().unwrap().contains(cause), "{problem}");
    }

    lab.study_of("data", "folds = 2", &format!("{TINY}steps = 1"));
    let files = expected.map(|(case, suffix, _)| isles_file(case, suffix));
    for command in ["train study.toml --store store --workers 2", "train study.toml --dry-run"] {
        lab.refuses(command, &files.each_ref().map(String::as_str));
    }
    assert!(!lab.path("store/studies").exists());
    let excluded: Vec<_> = (1..=4).map(|case| format!("sub-strokecase{case:04}")).collect();
    let study = std::fs::read_to_string(lab.path("study.toml")).unwrap();
    lab.write("study.toml", study.replace("[split]", &format!("exclude = {excluded:?}\n[split]")));
    assert_eq!(lab.train("store", 1)["dataset"]["1"]["cases"], 1);
}

#[test]
fn masks_with_odd_values_keep_their_lesions() {
    let lab = Lab::with_data("isles");
    let clean = lab.json("inspect data");
    for (case, value) in [(1, 0.999_999_9), (2, 0.01), (3, 255.0)] {
        lab.edit(&isles_file(case, "msk"), |_, v| v * value);
    }
    let odd = lab.json("inspect data");
    assert_eq!(odd["cases"], clean["cases"]);
    assert_eq!(odd["notes"].as_array().unwrap().len(), 2);
}

#[test]
fn undeclared_labels_are_refused() {
    let lab = Lab::with_data("decathlon");
    lab.edit("data/labelsTr/phantom_0002.nii.gz", |_, v| v * 2.0);
    lab.refuses("inspect data", &["phantom_0002", "[2, 4]"]);
}

#[test]
fn a_wrong_folder_is_named() {
    let lab = Lab::with_data("decathlon");
    lab.refuses("inspect absent", &["absent", "does not exist"]);
    lab.refuses("inspect .", &["data/dataset.json"]);
    lab.refuses("inspect data/imagesTr", &["imagesTr", "known layout"]);
    lab.refuses("inspect data/dataset.json", &["not a folder"]);
    lab.refuses("inspect ftp://host/data", &["s3://"]);
    lab.refuses("inspect data --channels t2", &["t2", "FLAIR"]);
}

#[test]
fn broken_links_are_problems_and_odd_names_are_not() {
    let lab = Lab::with_data("isles");
    lab.write("data/Icon\r", "");
    lab.link("data/derivatives/above", "..");
    assert_eq!(lab.json("inspect data")["cases"].as_array().unwrap().len(), 6);
    std::fs::remove_dir_all(lab.path("data/sub-strokecase0002/ses-0001/anat")).unwrap();
    for suffix in ["dwi", "adc", "msk"] {
        std::fs::remove_file(lab.path(isles_file(2, suffix))).unwrap();
        lab.link(&isles_file(2, suffix), "not fetched");
    }
    lab.refuses("inspect data", &["sub-strokecase0002", "does not exist"]);
}

#[test]
fn a_name_in_another_encoding_is_a_problem_and_never_a_missing_case() {
    let lab = Lab::with_data("isles");
    let latin = OsStr::from_bytes(b"data/M\xfcller");
    std::fs::rename(lab.path("data/sub-strokecase0002"), lab.path(latin)).unwrap();
    lab.refuses("inspect data", &["sub-strokecase0002_ses-0001_dwi", "not UTF-8"]);
}

#[test]
fn what_is_left_out_is_counted_and_listed() {
    let lab = Lab::with_data("isles");
    std::fs::remove_file(lab.path(isles_file(2, "msk"))).unwrap();
    ["data/README", "data/sub-1_dwi.bval", "data/._a.nii", "data/template.nii"]
        .iter()
        .for_each(|name| lab.write(name, ""));
    let found = lab.json("inspect data");
    assert_eq!(
        json!([
            found["unlabelled_cases"][0]["id"],
            found["unlabelled"],
            found["sidecar_files"],
            found["hidden_files"]
        ]),
        json!(["sub-strokecase0002_ses-0001", 1, 2, 1])
    );
    let text = lab.text("inspect data");
    assert!(text.contains("Unlabelled: sub-strokecase0002") && text.contains("data/template.nii"));

    lab.study_of("data", "folds = 5", "");
    let dry_run = lab.run("train study.toml --dry-run --json");
    assert!(String::from_utf8_lossy(&dry_run.stderr).contains("sub-strokecase0002"));
    let plan: Value = serde_json::from_slice(&dry_run.stdout).unwrap();
    assert_eq!(plan["runs"][0]["training_cases"], 4);
}

#[test]
fn a_summary_and_a_sheet_show_the_whole_dataset() {
    let lab = Lab::with_data("list");
    // Two lesions in the first case, of one and three voxels, and none in the others.
    for case in 1..=6 {
        let name = format!("data/masks/phantom_{case:04}.nii.gz");
        lab.edit(&name, |i, _| f32::from(case == 1 && [0, 5, 6, 7].contains(&i)));
    }
    lab.write("data/cases.csv", "id,image,mask\n<b>one,scans/phantom_0001.nii.gz,masks/phantom_0001.nii.gz\ntwo,scans/phantom_0002.nii.gz,masks/phantom_0002.nii.gz");
    let inspect = "inspect data/cases.csv --overlays sheet.html";
    let found = lab.json(inspect);
    let (summary, voxel_ml) = (&found["summary"], 8.4 * 8.0 * 9.0 / 1000.0);
    assert_eq!(
        summary["shape"][1],
        json!({ "count": 2, "min": 24.0, "median": 24.0, "max": 24.0 })
    );
    assert_eq!((&summary["spacing"][2]["max"], &found["empty_masks"]), (&json!(9.0), &json!(1)));
    for (range, key, voxels) in
        [("lesion_ml", "min", 1.), ("lesion_ml", "max", 3.), ("case_ml", "median", 4.)]
    {
        let found = summary["labels"]["1"][range][key].as_f64().unwrap();
        assert!((found - voxels * voxel_ml).abs() < 1e-6, "{range} {key}: {found}");
    }

    assert!(lab.text(inspect).contains("foreground in one piece (mL)"));
    let sheet = std::fs::read_to_string(lab.path("sheet.html")).unwrap();
    assert!(sheet.matches("data:image/png").count() == 2 && sheet.contains("h3v1"));
    assert!(sheet.contains("&lt;b&gt;one") && !sheet.contains("<b>"));
    lab.refuses("inspect data/cases.csv --overlays data/cases.csv", &["cases.csv exists"]);
}

#[test]
fn a_scan_under_two_names_is_refused_wherever_the_split_puts_it() {
    let lab = Lab::with_data("isles");
    lab.write(isles_file(2, "dwi"), lab.restored(&isles_file(1, "dwi"), |value| value));
    // Both are on the training side of the one fold that runs.
    let ids = [1, 2, 3].map(|case| format!("sub-strokecase{case:04}_ses-0001"));
    lab.write("split.json", json!([{ "train": ids[..2], "val": ids[2..] }]).to_string());
    lab.study_of("data", "file = 'split.json'", &format!("{TINY}steps = 1"));
    for command in ["inspect data", "train study.toml --dry-run", "train study.toml --store store"]
    {
        lab.refuses(command, &[&isles_file(1, "dwi"), &isles_file(2, "dwi"), "same scan"]);
    }
}

#[test]
fn a_datasets_own_split_may_not_part_one_persons_visits() {
    let lab = Lab::with_data("nnunet");
    for (case, pattern) in (1..=2).flat_map(|n| [(n, "imagesTr/@_0000"), (n, "labelsTr/@")]) {
        let [from, to] = [format!("phantom_000{case}"), format!("sub-1_ses-{case}")]
            .map(|id| lab.path(format!("data/{}.nii.gz", pattern.replace('@', &id))));
        std::fs::rename(from, to).unwrap();
    }
    lab.write("data/splits_final.json", r#"[{"train": ["sub-1_ses-1"], "val": ["sub-1_ses-2"]}]"#);
    assert!(lab.text("inspect data").contains("subject sub-1 is in both"));
    lab.study_of("data", "", "");
    lab.refuses("train study.toml --dry-run", &["splits_final.json", "subject sub-1 is in both"]);
}

#[test]
fn components_per_slice_match_scipy_and_limit_the_training_slices() {
    let (lab, mut pairs, mut histogram) = (Lab::new(), Vec::new(), Vec::new());
    let expected: Value = serde_json::from_str(include_str!("../metrics/expected.json")).unwrap();
    for (name, case) in expected["cases"].as_object().unwrap() {
        let [image, label] =
            ["imagesTr", "labelsTr"].map(|folder| format!("data/{folder}/{name}.nii.gz"));
        let truth = std::fs::read(format!(
            "{}/tests/metrics/truth/{name}.nii.gz",
            env!("CARGO_MANIFEST_DIR")
        ))
        .unwrap();
        lab.write(&image, &truth);
        lab.write(&label, &truth);
        lab.edit(&image, |i, _| (i + pairs.len()) as f32);
        lab.edit(&label, |_, value| f32::from(value == 1.0));
        pairs.push(json!({ "image": image[5..], "label": label[5..] }));
        if name != "identical" {
            histogram.push(
                serde_json::from_value::<Vec<usize>>(
                    case["labels"]["1"]["truth_slice_components_8conn"].clone(),
                )
                .unwrap(),
            );
        }
    }
    lab.write(
        "data/dataset.json",
        json!({ "modality": { "0": "a" }, "labels": { "1": "b" }, "training": pairs }).to_string(),
    );
    let found = lab.json("inspect data");
    assert_eq!(
        found["slice_components"]["axial"],
        expected["dataset"]["1"]["truth_slice_components_8conn"]
    );
    assert_eq!(found["empty_slice_share"]["axial"], 161.0 / 324.0);

    let others: Vec<_> =
        expected["cases"].as_object().unwrap().keys().filter(|name| *name != "identical").collect();
    lab.write("split.json", json!([{ "train": others, "val": ["identical"] }]).to_string());
    lab.study_of("data", "file = 'split.json'", "max_components = 3");
    let few: usize = histogram.iter().flat_map(|counts| counts.iter().take(4)).sum();
    assert!(few < histogram.iter().flatten().sum());
    assert_eq!(lab.json("train study.toml --dry-run")["runs"][0]["training_slices"], few);
}
