//! The studies in `examples/`, on phantoms in their datasets' layouts.

use serde_json::{Value, json};

use crate::support::Lab;

fn example(lab: &Lab, name: &str) -> String {
    let text =
        std::fs::read_to_string(format!("{}/examples/{name}.toml", env!("CARGO_MANIFEST_DIR")))
            .unwrap();
    lab.write("study.toml", &text);
    text
}

fn column(items: &Value, key: &str) -> Value {
    items.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
}

#[test]
fn the_stroke_studies_need_only_their_data() {
    let lab = Lab::new();
    lab.json("phantom ISLES-2022 --cases 5 --shape 16x16x16");
    lab.json("phantom ATLAS_2 --cases 5 --shape 16x16x16 --layout atlas");
    for (name, models, departures) in [
        ("stroke-isles", json!(["dae-former", "fct", "lka", "d-lka", "nnunet"]), 0),
        ("stroke-atlas", json!(["dae-former", "fct", "lka", "nnunet"]), 0),
        ("stroke-components-isles", json!(["all-slices", "few-components"]), 1),
        ("stroke-components-atlas", json!(["all-slices", "few-components"]), 1),
    ] {
        example(&lab, name);
        let plan = lab.json("train study.toml --dry-run");
        assert_eq!(column(&plan["models"], "name"), models);
        assert_eq!(plan["models"][1]["departures"].as_array().unwrap().len(), departures);
    }
}

#[test]
fn crossmoda_scores_the_schwannoma_of_thirty_test_cases() {
    let lab = Lab::new();
    lab.json("phantom crossmoda_training --cases 105 --shape 16x16x16 --layout crossmoda");
    let text = example(&lab, "cats-crossmoda");
    let plan = &lab.json("train study.toml --dry-run")["runs"][0];
    assert_eq!(
        json!([plan["training_cases"], plan["scored_cases"], plan["steps"]]),
        json!([55, 30, 25_000])
    );

    lab.write(
        "study.toml",
        text.replace(
            "[0.754, 0.4473, 1.13]",
            "[9, 9, 9]\nwidth = 12\nsize = [32, 32, 64]\nsteps = 1",
        ),
    );
    let run = lab.train("store", 1);
    assert_eq!(run["dataset"].as_object().unwrap().keys().collect::<Vec<_>>(), ["1"]);
    assert_eq!(run["dataset"]["1"]["cases"], 30);
}

#[test]
fn prostate_never_scores_the_two_wrong_masks() {
    let lab = Lab::new();
    lab.json("phantom Task05_Prostate --cases 32 --shape 16x16x16 --layout decathlon");
    let mut description =
        std::fs::read_to_string(lab.path("Task05_Prostate/dataset.json")).unwrap();
    for (number, folder) in
        [18, 32].into_iter().flat_map(|number| [(number, "imagesTr"), (number, "labelsTr")])
    {
        let [from, to] =
            ["phantom_00", "prostate_"].map(|stem| format!("{folder}/{stem}{number}.nii.gz"));
        std::fs::rename(
            lab.path("Task05_Prostate").join(&from),
            lab.path("Task05_Prostate").join(&to),
        )
        .unwrap();
        description = description.replace(&from, &to);
    }
    lab.write("Task05_Prostate/dataset.json", description);
    example(&lab, "cats-prostate");
    let plan = lab.json("train study.toml --dry-run");
    let total = |key| {
        plan["runs"].as_array().unwrap().iter().map(|run| run[key].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!((total("scored_cases"), total("training_cases")), (30, 4 * 32));
    assert_eq!(plan["models"][0]["settings"]["spacing"], json!([10.5, 12.0, 9.0]));
}
