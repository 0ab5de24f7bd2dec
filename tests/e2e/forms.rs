//! One dataset in the forms that people keep it in, which must all give the same results.

use std::process::Command;

use futures::{StreamExt, TryStreamExt};
use serde_json::{Value, json};
use willis_imaging::{Geometry, Grid};
use willis_store::Folder;

use crate::support::{Lab, TINY, isles_file, path_in, voxels, weights_file};

/// Replaces a `.nii.gz` file by a `.hdr` and an `.img` file.
fn split_into_pair(lab: &Lab, name: &str) {
    let mut bytes = Command::new("gzip").arg("-dc").arg(lab.path(name)).output().unwrap().stdout;
    bytes[108..112].fill(0);
    bytes[345] = b'i';
    lab.write(name.replace(".nii.gz", ".hdr"), &bytes[..348]);
    lab.write(name.replace(".nii.gz", ".img"), &bytes[352..]);
    std::fs::remove_file(lab.path(name)).unwrap();
}

fn train(lab: &Lab, data: &str, store: &str) -> Value {
    let keys = "width = 8\nsize = [24, 24]\nbatch = 5\nsteps = 60\noptimiser = 'adamw'\nlearning_rate = 0.01
                channels = ['dwi', 'adc']\nplanes = ['axial']\nempty_slices = 0.1";
    lab.study_of(data, "folds = 2\nrun = [0]", keys);
    let run = lab.train(store, 1);
    assert!(run["dataset"]["1"]["tp"].as_u64() > Some(0), "{}", run["dataset"]);
    run
}

#[test]
fn pairs_and_files_in_other_axis_orders_train_score_and_predict_the_same() {
    let lab = Lab::with_data("isles");
    let clean = train(&lab, "data", "clean");
    for case in 1..=6 {
        let [dwi, adc, mask] = ["dwi", "adc", "msk"].map(|suffix| isles_file(case, suffix));
        let turned = [&mask, &adc, &dwi][case % 3];
        lab.write(turned, lab.restored(turned, |value| value));
        split_into_pair(&lab, &mask);
        split_into_pair(&lab, [&dwi, &adc][case % 2]);
    }
    let mixed = train(&lab, "data", "mixed");
    assert!(weights_file(&mixed) == weights_file(&clean));
    for key in ["tp", "fp", "fn", "slice_dice_without_null"] {
        assert_eq!(mixed["dataset"]["1"][key], clean["dataset"]["1"][key], "{key}");
    }

    lab.link("predictions", path_in(&mixed["predictions"]));
    let scored = lab.json("score --truth data --prediction predictions --only-predicted");
    assert_eq!(scored["cases"], mixed["cases"]);
    lab.json("predict --model mixed --out out data");
    for case in mixed["cases"].as_object().unwrap().keys() {
        let [found, expected] =
            ["out", "predictions"].map(|own| lab.scan(format!("{own}/{case}.nii.gz")));
        assert!(found.grid() == expected.grid() && voxels(&found) == voxels(&expected));
    }

    std::fs::remove_file(lab.path(isles_file(1, "msk").replace(".nii.gz", ".img"))).unwrap();
    lab.refuses("inspect data", &["0001_msk.hdr", "no image file"]);
}

#[test]
fn a_list_trains_as_the_folder_that_it_lists() {
    let lab = Lab::with_data("isles");
    let folder = train(&lab, "data", "folder");
    lab.link("scans ^ü", "data");
    let mut list = "Stroke cohort\r\nCase;Subject;Image DWI;Image ADC;Mask;Scanner\r\n".to_owned();
    for case in (1..=6).rev() {
        let files = ["dwi", "adc", "msk"]
            .map(|own| isles_file(case, own).replacen("data", "../scans ^ü", 1));
        list += &format!(
            "sub-strokecase{case:04}_ses-0001;P{case};{};{}\r\n",
            files.join(";"),
            case % 3
        );
    }
    lab.write("lists/cases.csv", &list);
    let listed = train(&lab, "lists/cases.csv", "listed");
    assert!(weights_file(&listed) == weights_file(&folder) && listed["cases"] == folder["cases"]);
    lab.link("predictions", path_in(&listed["predictions"]));
    let scored =
        lab.json("score --truth lists/cases.csv --prediction predictions --only-predicted");
    assert_eq!(scored["cases"], listed["cases"]);

    lab.study_of("lists/cases.csv'\nsite = 'scanner", "folds = 'sites'", "");
    assert_eq!(lab.json("train study.toml --dry-run")["runs"].as_array().unwrap().len(), 3);

    // A mask with a second label needs the table of labels.
    lab.edit(&isles_file(1, "msk"), |i, value| value * [1.0, 5.0][i % 2]);
    lab.refuses("inspect lists/cases.csv", &["[1, 5]", "dseg.tsv"]);
    lab.write("lists/dseg.tsv", "index\tname\n1\trim\n5\tcore\n");
    assert!(
        lab.json("inspect lists/cases.csv")["cases"][0]["label_voxels"]["5"].as_u64() > Some(0)
    );
}

#[test]
fn a_list_may_span_folders_that_share_only_the_root() {
    let lab = Lab::with_data("list");
    let elsewhere = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    std::os::unix::fs::symlink(lab.path("data/masks"), elsewhere.path().join("masks")).unwrap();
    let list = std::fs::read_to_string(lab.path("data/cases.csv")).unwrap();
    lab.write(
        "data/cases.csv",
        list.replace("masks/", &format!("{}/masks/", elsewhere.path().display())),
    );
    lab.study_of("data/cases.csv", "hold_out = ['north']", &format!("{TINY}steps = 1"));
    assert_eq!(lab.train("store", 1)["dataset"]["1"]["cases"], 3);
}

#[test]
fn a_mask_may_differ_from_its_image_by_rounding_but_not_by_a_voxel_or_a_flip() {
    let lab = Lab::with_data("isles");
    let (clean, name) = (lab.json("inspect data"), isles_file(1, "msk"));
    let mask = lab.scan(&name);
    let rewrite = |change: fn([f64; 4]) -> [f64; 4]| {
        let grid = Grid::new(mask.grid().shape(), mask.grid().affine().map(change)).unwrap();
        lab.write(&name, Geometry::new(grid).encode(voxels(&mask)).unwrap());
    };
    rewrite(|row| row.map(|value| value + 1e-4));
    assert_eq!(lab.json("inspect data")["cases"], clean["cases"]);
    rewrite(|[x, y, z, origin]| [x, y, z, origin + z]);
    lab.refuses("inspect data", &[&name, &isles_file(1, "dwi"), "9.000 mm"]);
    rewrite(|[x, y, z, origin]| [x, -y, z, origin]);
    lab.refuses("inspect data", &[&name, &isles_file(1, "dwi"), "184.000 mm"]);
}

#[tokio::test]
#[ignore = "needs WILLIS_TEST_S3"]
async fn a_bucket_with_thousands_of_keys_and_odd_names_loses_no_case() {
    let lab = Lab::with_data("list");
    let bucket =
        format!("{}/many-{}", std::env::var("WILLIS_TEST_S3").unwrap(), std::process::id());
    let (folder, mut list) = (Folder::open(&bucket).unwrap(), "image,mask\n".to_owned());
    let mut files = Vec::new();
    for case in 1..=6 {
        let stem = format!("set^1 100%+ü/sub-ø{case}/sub-ø{case}");
        list += &format!("{stem}_T2w.nii.gz,{bucket}/{stem}_mask.nii.gz\n");
        for (from, suffix) in [("scans", "T2w"), ("masks", "mask")] {
            let file = std::fs::read(lab.path(format!("data/{from}/phantom_{case:04}.nii.gz")));
            files.push((format!("{stem}_{suffix}.nii.gz"), file.unwrap()));
        }
        // S3 lists a thousand keys at a time, and these lie between a case's two files.
        files.extend((0..600).map(|number| (format!("{stem}_a{number}.json"), Vec::new())));
    }
    files.push(("cases.csv".into(), list.into()));
    let put = async |(name, file): (String, Vec<u8>)| folder.create(&name, file.into()).await;
    let _: Vec<_> =
        futures::stream::iter(files).map(put).buffer_unordered(16).try_collect().await.unwrap();

    let volumes = |found: &Value| {
        Vec::from_iter(
            found["cases"].as_array().unwrap().iter().map(|own| own["label_voxels"].clone()),
        )
    };
    let [local, named, listed] =
        ["data/cases.csv".into(), bucket.clone(), format!("{bucket}/cases.csv")]
            .map(|data| lab.json(&format!("inspect {data}")));
    assert_eq!([volumes(&named), volumes(&listed)], [volumes(&local), volumes(&local)]);
    assert_eq!(
        json!([named["sidecar_files"], listed["cases"][0]["subject"]]),
        json!([3601, "sub-ø1"])
    );
}
