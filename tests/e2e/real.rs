//! Real scans and a real S3 server. `docs/development.md` says how to provide them.

use std::path::PathBuf;

use serde_json::{Value, json};
use willis_store::Folder;

use crate::support::{Lab, path_in, volume_dice, voxels, weights_file};

const ISLES: &str = "shared/data/isles22/ISLES-2022";
const HIPPOCAMPUS: &str = "shared/data/msd/Task04_Hippocampus";
const ISLES_MODEL: &str = "width = 8\nsize = [112, 112]\nbatch = 8\nsteps = 300
    empty_slices = 0.1\nprediction_planes = ['axial', 'coronal', 'sagittal']";

fn lab() -> Lab {
    let lab = Lab::new();
    lab.link(
        "shared",
        PathBuf::from(std::env::var("WILLIS_SHARED").unwrap()).canonicalize().unwrap(),
    );
    lab
}

#[test]
#[ignore = "needs WILLIS_SHARED"]
fn real_datasets_read_as_their_publishers_describe() {
    let lab = lab();
    let isles = lab.json(&format!("inspect {ISLES} --channels dwi,adc"));
    let facts = |case: &Value| json!([case["subject"], case["shape"], case["label_voxels"]["1"]]);
    assert_eq!(facts(&isles["cases"][0]), json!(["sub-strokecase0001", [112, 112, 73], 835]));
    assert_eq!(facts(&isles["cases"][1]), json!(["sub-strokecase0009", [112, 112, 73], 523]));
    lab.refuses(&format!("inspect {ISLES} --channels flair"), &["flair"]);
    // Only the second case has its FLAIR here.
    let both = lab.run(&format!("inspect {ISLES} --channels dwi,flair --json"));
    let both: Value = serde_json::from_slice(&both.stdout).unwrap();
    assert_eq!(facts(&both["cases"][0]), facts(&isles["cases"][1]));
    assert!(both["notes"][0]["file"].as_str().unwrap().ends_with("0009_ses-0001_FLAIR.nii.gz"));
    assert_eq!(lab.json(&format!("inspect {HIPPOCAMPUS}"))["cases"].as_array().unwrap().len(), 260);
}

#[test]
#[ignore = "needs WILLIS_SHARED"]
fn nnunets_predictions_score_as_nnunet_scored_them() {
    let scores = lab().json(&format!(
        "score --truth {HIPPOCAMPUS} --prediction shared/nnunet-run/predictions --only-predicted"
    ));
    assert!(
        (volume_dice(&scores, "1") - 0.8633).abs() < 5e-5
            && (volume_dice(&scores, "2") - 0.8484).abs() < 5e-5
    );
}

#[test]
#[ignore = "needs WILLIS_SHARED"]
fn hippocampus_is_learnt_on_nnunets_fold_in_a_long_run() {
    let lab = lab();
    lab.study_of(HIPPOCAMPUS, "run = [0]", "width = 8\nsize = [64, 64]\nbatch = 24\nsteps = 600");
    let run = lab.train("store", 2);
    let splits = std::fs::read(lab.path("shared/nnunet-run/splits_final.json")).unwrap();
    let validated: Vec<_> = run["cases"].as_object().unwrap().keys().collect();
    assert_eq!(json!(validated), serde_json::from_slice::<Value>(&splits).unwrap()[0]["val"]);
    let mean = (volume_dice(&run, "1") + volume_dice(&run, "2")) / 2.0;
    assert!(mean >= 0.78, "mean volume Dice {mean}");
}

#[tokio::test]
#[ignore = "needs WILLIS_SHARED and WILLIS_TEST_S3"]
async fn isles_trains_in_three_planes_the_same_from_a_folder_and_a_bucket() {
    let lab = lab();
    lab.study_of(ISLES, "folds = 2", ISLES_MODEL);
    let local = lab.json("train study.toml --store store --workers 2");
    assert_eq!(local["models"][0]["settings"]["planes"], json!(["axial", "coronal", "sagittal"]));

    let bucket =
        format!("{}/isles-{}", std::env::var("WILLIS_TEST_S3").unwrap(), std::process::id());
    let [from, to] =
        [lab.path(ISLES).to_str().unwrap(), &bucket].map(|address| Folder::open(address).unwrap());
    for name in from.list("").await.unwrap() {
        to.put_object(&format!("data/{name}"), from.read(&name).await.unwrap()).await.unwrap();
    }
    lab.study_of(&format!("{bucket}/data"), "folds = 2", ISLES_MODEL);
    let remote = lab.json(&format!("train study.toml --store {bucket}/store --workers 2"));

    for fold in 0..2 {
        let (local, remote) = (&local["runs"][fold], &remote["runs"][fold]);
        assert_eq!(local["dataset"]["1"]["slices_all_planes"], 112 + 112 + 73);
        assert_eq!(remote["cases"], local["cases"]);
        let weights = remote["weights"].as_str().unwrap().strip_prefix(&bucket).unwrap();
        assert!(to.read(&weights[1..]).await.unwrap() == weights_file(local));
        let predictions = remote["predictions"].as_str().unwrap();
        let scored = lab.json(&format!(
            "score --truth {bucket}/data --prediction {predictions} --only-predicted"
        ));
        assert_eq!(scored["dataset"], local["dataset"]);

        let bundle = remote["bundle"].as_str().unwrap();
        let summary =
            lab.json(&format!("predict --model {bundle} --out {bucket}/out{fold} {bucket}/data"));
        assert_eq!(summary["cases"].as_array().unwrap().len(), 2);

        // Masks carry their scan's own transform.
        let case = local["cases"].as_object().unwrap().keys().next().unwrap();
        let scan = lab.scan(format!("{ISLES}/{}/dwi/{case}_dwi.nii.gz", case.replace('_', "/")));
        let mask = lab.scan(path_in(&local["predictions"]).join(format!("{case}.nii.gz")));
        mask.grid().check_same(scan.grid()).unwrap();
        let predicted = to.read(&format!("out{fold}/{case}.nii.gz")).await.unwrap();
        assert!(voxels(&willis_imaging::Scan::decode(&predicted).unwrap()) == voxels(&mask));
    }
    let found: Vec<_> =
        (0..2).map(|fold| local["runs"][fold]["dataset"]["1"]["tp"].as_u64().unwrap()).collect();
    assert!(found.iter().all(|&voxels| voxels > 0), "a lesion was missed altogether: {found:?}");
}

#[test]
#[ignore = "needs WILLIS_SHARED"]
fn hippocampus_gets_nnunets_plan() {
    let lab = lab();
    let expected: Value = serde_json::from_slice(
        &std::fs::read(lab.path("shared/nnunet-run/model/plans.json")).unwrap(),
    )
    .unwrap();
    let found = lab.json(&format!("plan {HIPPOCAMPUS}"));
    for name in ["2d", "3d_fullres"] {
        let [found, expected] = [&found, &expected].map(|plans| &plans["configurations"][name]);
        for key in [
            "patch_size",
            "spacing",
            "median_image_size_in_voxels",
            "architecture",
            "use_mask_for_norm",
            "batch_dice",
        ] {
            assert_eq!(found[key], expected[key], "{name} {key}");
        }
    }
    for key in ["mean", "std", "median", "percentile_00_5", "percentile_99_5"] {
        let [found, expected] = [&found, &expected].map(|plans| {
            plans["foreground_intensity_properties_per_channel"]["0"][key].as_f64().unwrap()
        });
        assert!((found / expected - 1.0).abs() < 0.01, "{key}: {found} is not {expected}");
    }
}

#[test]
#[ignore = "needs WILLIS_SHARED"]
fn nnunets_model_gives_nnunets_masks() {
    let (lab, masks) = (lab(), "shared/nnunet-run/predictions");
    let names: Vec<_> = std::fs::read_dir(lab.path(masks))
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap())
        .collect();
    let inputs: Vec<_> =
        names.iter().map(|name| format!("{HIPPOCAMPUS}/imagesTr/{name}")).collect();
    lab.json(&format!("predict --model shared/nnunet-run/model --out out {}", inputs.join(" ")));
    let (mut foreground, mut different) = (0, 0);
    for name in &names {
        let [found, expected] = ["out", masks].map(|folder| lab.scan(format!("{folder}/{name}")));
        found.grid().check_same(expected.grid()).unwrap();
        for (a, b) in voxels(&found).iter().zip(voxels(&expected)) {
            (foreground, different) =
                (foreground + usize::from(a + b > 0.0), different + usize::from(a != b));
        }
    }
    println!("{different} of {foreground} foreground voxels differ in {} cases", names.len());
    assert!(names.len() == 52 && 1000 * different <= foreground);
}
