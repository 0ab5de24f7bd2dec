//! `init`.

use safetensors::SafeTensors;
use serde_json::json;

use crate::support::{Lab, tensors, weights_file};

/// One step that moves nothing.
const STILL: &str = "batch = 2\nsteps = 1\nlearning_rate = 1e-30";

#[test]
fn a_pytorch_checkpoint_sets_what_fits_and_says_what_does_not() {
    let lab = Lab::with_data("isles");
    // Written by benches/references/checkpoint.py, with three classes.
    lab.write("unet.pth", include_bytes!("../checkpoints/unet.pth"));
    lab.study(&format!("{STILL}\nwidth = 2\nsize = [8, 8]\ninit = 'unet.pth'"));
    let result = lab.json("train study.toml --store store");
    let matched = &result["models"][0]["pretrained"]["matched"];
    assert_eq!((&matched["tensors"], &matched["missing"]), (&json!(20), &json!([])));
    assert_eq!(matched["other_shape"].as_array().unwrap().len(), 2);
    for (name, (_, values)) in tensors(&result["runs"][0]) {
        let is_the_files =
            values.iter().enumerate().all(|(i, value)| (value - i as f32 / 256.0).abs() < 1e-20);
        assert_eq!(is_the_files, !name.contains("seg_layers"), "{name}");
    }
    assert!(lab.text("train study.toml --store store").contains("unet-2d (pretrained)"));

    lab.study(&format!("{STILL}\nwidth = 2\nsize = [8, 8]"));
    lab.refuses("train study.toml --store store", &["other weights"]);
    lab.study(&format!("{STILL}\nwidth = 3\nsize = [8, 8]\ninit = 'unet.pth'"));
    lab.refuses("train study.toml --dry-run", &["unet.pth", "width"]);
}

#[test]
fn an_encoder_is_taken_from_a_whole_network_or_from_timms_names() {
    let lab = Lab::with_data("isles");
    let train = |architecture: &str, store: &str, keys: &str| {
        let model = format!(
            "architecture = '{architecture}'\nwidth = 12\nsize = [64, 64]\n{STILL}\n{keys}"
        );
        lab.study_with("data", "folds = 3\nrun = [0]", &model);
        lab.train(store, 1)
    };
    let source = train("lka", "source", "seeds = [9]");
    let file = weights_file(&source);
    lab.write("whole.safetensors", &file);
    let whole = SafeTensors::deserialize(&file).unwrap();
    let encoder = whole
        .iter()
        .filter_map(|(name, tensor)| Some((name.strip_prefix("backbone.backbone.")?, tensor)));
    lab.write("timm.safetensors", safetensors::serialize(encoder, None).unwrap());

    let source = tensors(&source);
    for (store, keys) in [
        ("a", "init = 'timm.safetensors'"),
        ("b", "init = 'whole.safetensors'\ninit_part = 'encoder'"),
    ] {
        let found = tensors(&train("d-lka", store, keys));
        let is_taken = |name: &str| {
            found[name].1.iter().zip(&source[name].1).all(|(a, b)| (a - b).abs() < 1e-20)
        };
        let learned =
            source.keys().filter(|name| name.starts_with("backbone") && !name.contains("running"));
        assert!(
            learned.map(String::as_str).all(is_taken) && !is_taken("decoder_0.x1_linear.weight"),
            "{keys}"
        );
    }
}
