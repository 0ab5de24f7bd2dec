//! Comparing models: `report`, other tools' predictions, sites and stratified splits.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::{Lab, TINY, path_in};

const LABEL: &str = "=<b>rim_1 & 100%";
const TRAIN: &str = "train study.toml --store store";

fn read(lab: &Lab, name: &str) -> String {
    std::fs::read_to_string(lab.path(name)).unwrap()
}

fn rows(lab: &Lab, name: &str) -> Vec<BTreeMap<String, String>> {
    csv::Reader::from_path(lab.path(name)).unwrap().deserialize().map(Result::unwrap).collect()
}

/// Twelve cases from two sites, and another tool's perfect masks of them in `theirs`.
fn lab() -> Lab {
    let lab = Lab::new();
    lab.json("phantom data --cases 12 --layout decathlon --shape 20x24x16");
    lab.write("data/dataset.json", read(&lab, "data/dataset.json").replace("rim", LABEL));
    let mut participants = "\u{feff}participant_id\tage\tSite\r\n".to_owned();
    for case in 1..=12 {
        participants +=
            &format!("phantom_{case:04}\t\"60\t{}\r\n", if case <= 4 { "@north" } else { "south" });
        let name = format!("phantom_{case:04}.nii.gz");
        lab.write(
            format!("theirs/fold_{}/{name}", case % 2),
            std::fs::read(lab.path("data/labelsTr").join(&name)).unwrap(),
        );
    }
    lab.write("data/participants.tsv", participants);
    lab
}

#[test]
fn a_study_ends_in_a_verdict_that_every_format_repeats() {
    let lab = lab();
    let others = "[[model]]\narchitecture = 'unet-2d'\nname = 'brief'\nwidth = 4\nsteps = 2\n[[model]]\nname = 'theirs'\npredictions = 'theirs'";
    // Long enough for both seeds to learn. If one did not, the verdict would rightly be "cannot tell".
    lab.study_of("data", "folds = 2", &format!("{TINY}steps = 400\nseeds = [1, 2]\n{others}"));
    lab.refuses("report test --store store --out out", &["no finished study"]);
    let trained = lab.json(TRAIN);
    assert!(
        trained["runs"]
            .as_array()
            .unwrap()
            .iter()
            .all(|run| run["device_hours"].as_f64() > Some(0.0)
                && run["peak_memory_mib"].as_u64() > Some(0))
    );
    let printed = lab.text(TRAIN);
    for words in [
        "predict nothing",
        "unet-2d is worse than theirs",
        "those weights only",
        "differ in budget",
        "differ in recipe",
    ] {
        assert!(printed.contains(words), "{words} not in {printed}");
    }

    // The report needs only the store.
    std::fs::remove_dir_all(lab.path("data")).unwrap();
    let report = lab.json("report study.toml --store store --out out");
    assert_eq!(
        read(&lab, "out/report.html"),
        std::fs::read_to_string(path_in(&trained["report"])).unwrap()
    );
    assert_eq!(serde_json::from_str::<Value>(&read(&lab, "out/report.json")).unwrap(), report);
    let label = &report["evaluations"][0]["labels"][0];
    let model = |name: &str| {
        label["models"].as_array().unwrap().iter().find(|row| row["model"] == name).unwrap()
    };
    // Two folds of six cases, under two seeds.
    let mean = (0..4)
        .map(|run| trained["runs"][run]["dataset"]["1"]["volume_dice"].as_f64().unwrap())
        .sum::<f64>()
        / 4.0;
    let own = &model("unet-2d")["metrics"]["dice"];
    assert!(
        (own["mean"].as_f64().unwrap() - mean).abs() < 1e-12 && own["seed_sd"].as_f64() > Some(0.0)
    );
    assert_eq!(model("theirs")["metrics"]["hd95"]["mean"], 0.0);
    let nothing = model("predict nothing");
    assert!(
        nothing["metrics"]["hd95"]["infinite"] == 12
            && nothing["dice"]["slice_dice_with_null"].as_f64() > Some(0.3)
    );
    let groups = |index: usize| {
        Vec::from_iter(
            label["breakdowns"][index]["groups"]
                .as_array()
                .unwrap()
                .iter()
                .map(|own| &own["subjects"]),
        )
    };
    assert_eq!((groups(0).len(), json!(groups(2))), (3, json!([4, 8])));

    let (page, latex) = (read(&lab, "out/report.html"), read(&lab, "out/tables.tex"));
    assert!(
        page.contains("=&lt;b&gt;rim_1 &amp; 100%")
            && !page.contains("<b>")
            && page.contains("data:image/png")
    );
    assert!(
        latex.contains(r"=\textless{}b\textgreater{}rim\_1 \& 100\%")
            && latex.contains(&format!("{mean:.4}"))
    );
    let cases = rows(&lab, "out/cases.csv");
    assert!(cases.iter().any(|row| row["site"] == "'@north"
        && row["model"] == "predict nothing"
        && row["asd"] == "inf"));
    assert_eq!(cases.iter().filter(|row| row["model"] == "unet-2d").count(), 12 * 2 * 2);
    let summary = &rows(&lab, "out/summary.csv")[0];
    assert_eq!(
        (&*summary["name"], summary["interval_low"].parse().ok()),
        (&*format!("'{LABEL}"), own["interval"][0].as_f64())
    );
    let pair = &rows(&lab, "out/comparisons.csv")[1];
    assert!(
        pair["verdict"] == "worse" && pair["difference"].parse::<f64>().unwrap() < 0.0,
        "{pair:?}"
    );

    lab.json("report test --store store --out out --no-images");
    let page = read(&lab, "out/report.html");
    assert!(["data:image", "phantom_", "willis lab"].iter().all(|private| !page.contains(private)));
    lab.write("own/summary.csv", "someone's");
    lab.refuses("report test --store store --out own", &["summary.csv"]);
}

#[test]
fn another_tools_masks_are_all_checked_before_training() {
    let lab = lab();
    lab.study_with("data", "", "name = 'theirs'\npredictions = 'theirs'");
    assert_eq!(lab.json(TRAIN)["runs"], json!([]));

    std::fs::remove_file(lab.path("theirs/fold_1/phantom_0001.nii.gz")).unwrap();
    lab.edit("theirs/fold_0/phantom_0002.nii.gz", |_, label| label * 4.0);
    lab.json("phantom other --cases 4 --layout decathlon --shape 16x16x16");
    std::fs::rename(
        lab.path("other/labelsTr/phantom_0004.nii.gz"),
        lab.path("theirs/phantom_0004.nii.gz"),
    )
    .unwrap();
    lab.study_of("data", "", "[[model]]\nname = 'theirs'\npredictions = 'theirs'");
    lab.refuses(
        TRAIN,
        &[
            "phantom_0001.nii.gz: it is missing",
            "[4, 8]",
            "phantom_0004.nii.gz: it is not on the grid",
        ],
    );
    assert!(!lab.path("store/studies/test/runs").exists());
    for (keys, word) in [
        ("predictions = 'theirs'", "name"),
        ("name = 'a'\npredictions = 'theirs'\nsteps = 1", "not trained"),
    ] {
        lab.study_with("data", "", keys);
        lab.refuses(TRAIN, &[word]);
    }
}

#[test]
fn a_split_can_hold_out_a_site_or_share_out_the_volumes() {
    let lab = lab();
    let validated = |split: &str, store: &str| -> Vec<Vec<String>> {
        lab.study_with("data", split, "name = 'theirs'\npredictions = 'theirs'");
        let folds = std::fs::read(path_in(
            &lab.json(&format!("train study.toml --store {store}"))["split"],
        ))
        .unwrap();
        serde_json::from_slice::<Vec<BTreeMap<String, _>>>(&folds)
            .unwrap()
            .into_iter()
            .map(|mut fold| fold.remove("val").unwrap())
            .collect()
    };
    let north = Vec::from_iter((1..=4).map(|case| format!("phantom_{case:04}")));
    assert_eq!(validated("folds = 'sites'", "a")[0], north);
    assert_eq!(validated("hold_out = ['@north']", "b"), [north]);

    let inspected = lab.json("inspect data");
    let volumes = |is_included: &dyn Fn(&str) -> bool| {
        let cases = inspected["cases"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|case| is_included(case["id"].as_str().unwrap()));
        let mut volumes = Vec::from_iter(cases.map(|case| {
            ["1", "2"]
                .map(|label| case["label_voxels"][label].as_u64().unwrap())
                .iter()
                .sum::<u64>()
        }));
        volumes.sort_unstable();
        volumes
    };
    for fold in validated("folds = 4\nstratify = 'volume'", "c") {
        let own = volumes(&|id| fold.iter().any(|own| own == id));
        assert!(
            own.len() == 3
                && volumes(&|_| true).chunks(4).zip(&own).all(|(third, own)| third.contains(own))
        );
    }
    for (split, words) in [
        ("hold_out = ['east']", ["east", "south"]),
        ("folds = 'all'\nstratify = 'volume'", ["stratify", "counts"]),
    ] {
        lab.study_of("data", split, "");
        lab.refuses("train study.toml --dry-run", &words);
    }
    lab.write("data/participants.tsv", read(&lab, "data/participants.tsv").replace("0002", "2"));
    lab.study_of("data", "hold_out = ['@north']", "");
    lab.refuses("train study.toml --dry-run", &["site of phantom_0002 is unknown"]);
}

#[test]
fn atlas_has_cohorts_for_sites_and_six_connected_lesions() {
    let lab = Lab::new();
    lab.json("phantom data --cases 23 --layout atlas --shape 16x16x16");
    lab.study_of("data", "hold_out = ['R002']", &format!("{TINY}steps = 1"));
    let trained = lab.json(TRAIN);
    assert_eq!(
        (&trained["connectivity"], &trained["runs"][0]["dataset"]["1"]["cases"]),
        (&json!(6), &json!(3))
    );
    assert!(
        std::fs::read_to_string(path_in(&trained["report"]))
            .unwrap()
            .contains("6-connected components, matched")
    );
}
