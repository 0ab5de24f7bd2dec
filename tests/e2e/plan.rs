//! `plan`, and the defaults that the `nnunet` recipe takes from it.

use serde_json::{Value, json};

use crate::support::Lab;

const PLANS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nnunet/plans");

fn fixture(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(format!("{PLANS}/{name}.json")).unwrap()).unwrap()
}

fn assert_same(found: &Value, expected: &Value, path: &str) {
    match (found, expected) {
        (Value::Object(a), Value::Object(b)) if a.len() == b.len() => {
            b.iter().for_each(|(key, b)| assert_same(&a[key], b, &format!("{path}.{key}")))
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() => {
            a.iter().zip(b).for_each(|(a, b)| assert_same(a, b, path))
        }
        (Value::Number(a), Value::Number(b)) => {
            assert!(
                (a.as_f64().unwrap() - b.as_f64().unwrap()).abs() < 1e-9,
                "{path}: {a} is not {b}"
            )
        }
        _ => assert_eq!(found, expected, "{path}"),
    }
}

/// Writes a case's two files, and returns the command that plans from them.
fn command(lab: &Lab, case: &str) -> String {
    let (fingerprint, description) =
        (fixture(&format!("{case}.fingerprint")), format!("Dataset001_{case}/dataset.json"));
    lab.write(&description, fingerprint["dataset"].to_string());
    lab.write("fingerprint.json", fingerprint.to_string());
    format!("plan --fingerprint fingerprint.json --dataset-json {description}")
}

#[test]
fn every_plan_is_nnunets() {
    let (lab, names) =
        (Lab::new(), std::fs::read_dir(PLANS).unwrap().map(|file| file.unwrap().file_name()));
    let cases: Vec<_> = names
        .filter_map(|name| Some(name.to_str()?.strip_suffix(".plans.json")?.to_owned()))
        .collect();
    assert_eq!(cases.len(), 12);
    for case in cases {
        let memory = &fixture(&format!("{case}.fingerprint"))["gpu_memory_target_in_gb"];
        let found = lab.json(&format!("{} --gpu-memory-gb {memory}", command(&lab, &case)));
        assert_same(&found, &fixture(&format!("{case}.plans")), &case);
    }
    for (case, memory) in [("atlas_like", 8), ("crossmoda_like", 24), ("ct_liver_like", 40)] {
        let found = lab
            .json(&format!("{} --encoder residual --gpu-memory-gb {memory}", command(&lab, case)));
        assert_same(&found, &fixture(&format!("{case}.residual")), case);
    }
}

#[test]
fn a_plan_gives_its_reasons_and_bad_input_its_cause() {
    let lab = Lab::new();
    let text = lab.text(&command(&lab, "cardiac_thick_slices"));
    let prostate = command(&lab, "prostate_like");
    assert!(
        ["10th percentile", "fits 8 GB", "coarse axis"].iter().all(|words| text.contains(words)),
        "{text}"
    );
    lab.refuses(&format!("{prostate} --gpu-memory-gb 0"), &["--gpu-memory-gb"]);
    let mut fingerprint = fixture("prostate_like.fingerprint");
    fingerprint["spacings"][3][1] = json!(0);
    lab.write("fingerprint.json", fingerprint.to_string());
    lab.refuses(&prostate, &["fingerprint.json", "spacings"]);
    lab.write("fingerprint.json", fixture("isles_like.fingerprint").to_string());
    lab.refuses(&prostate, &["1 channels", "ADC"]);
}

#[test]
fn every_architecture_trains_by_the_plan_at_the_nearest_size_it_takes() {
    let lab = Lab::new();
    lab.json("phantom data --cases 5 --layout nnunet --shape 48x80x24");
    let models = ["unet-2d", "unet-3d", "dae-former", "lka", "cats-v2"]
        .map(|name| format!("architecture = '{name}'\n"));
    lab.study_with("data", "", &(models.join("[[model]]\n") + "[train]\nrecipe = 'nnunet'"));
    let (plan, study) = (lab.json("plan data"), lab.json("train study.toml --dry-run"));
    for (index, (configuration, size)) in [
        ("2d", None),
        ("3d_fullres", None),
        ("2d", Some(json!([80, 48]))),
        ("2d", Some(json!([64, 64]))),
        ("3d_fullres", Some(json!([32, 64, 32]))),
    ]
    .into_iter()
    .enumerate()
    {
        let (planned, model) = (&plan["configurations"][configuration], &study["models"][index]);
        assert_eq!(
            model["settings"]["size"],
            size.unwrap_or(planned["patch_size"].clone()),
            "{planned}"
        );
        for (key, planned_key) in
            [("batch", "batch_size"), ("spacing", "spacing"), ("batch_dice", "batch_dice")]
        {
            assert_eq!(model["settings"][key], planned[planned_key]);
        }
        assert_eq!(model["departures"], json!([]));
    }
}

#[test]
fn the_plan_follows_a_studys_own_spacing_and_size() {
    let lab = Lab::with_data("nnunet");
    let settings = |keys: &str| {
        lab.study_with("data", "", &format!("architecture = 'unet-3d'\n{keys}"));
        lab.json("train study.toml --dry-run")["models"][0]["settings"].take()
    };
    let thick = settings("spacing = [20, 4, 4]");
    assert_eq!(json!([thick["kernels"][0], thick["strides"][1]]), json!([[1, 3, 3], [1, 2, 2]]));
    assert_eq!(settings("size = [8, 8, 8]")["strides"], json!([[1, 1, 1], [2, 2, 2]]));
    assert_eq!(settings("flips = false")["mirroring"], false);
    for (keys, words) in [
        ("size = [16, 17, 16]", &["size", "try [16, 20, 16]"][..]),
        ("size = [4, 4, 4]", &["strides", "below 8"]),
        ("spacing = [1, 1]", &["spacing", "3 lengths"]),
        ("spacing = [0.01, 0.01, 0.01]", &["spacing", "limit"]),
        ("kernels = [[3, 3, 3]]", &["kernels"]),
        ("gamma = 2", &["gamma"]),
    ] {
        lab.study_with("data", "", &format!("architecture = 'unet-3d'\n{keys}"));
        lab.refuses("train study.toml --dry-run", words);
    }
}
