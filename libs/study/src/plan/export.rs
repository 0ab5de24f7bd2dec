//! A plan as nnU-Net's `plans.json`.

use serde_json::{Map, Value, json};
use willis_dataset::{Normalisation, Reader, Scaling};

use super::{Configuration, Planner};
use crate::{Encoder, UnetStage};

pub(super) const PREPROCESSOR: &str = "DefaultPreprocessor";
pub(super) const LABEL_MANAGER: &str = "LabelManager";

pub(super) fn scheme(scaling: Scaling) -> &'static str {
    match scaling {
        Scaling::ZScore | Scaling::ZScoreMasked | Scaling::ZScoreNonzero => "ZScoreNormalization",
        Scaling::MinMax => "RescaleTo01Normalization",
        Scaling::Ct(_) => "CTNormalization",
        Scaling::Rgb => "RGBTo01Normalization",
        Scaling::None => "NoNormalization",
    }
}

/// The keys of a configuration that say how to resample.
pub(super) fn resampling() -> Map<String, Value> {
    let of_kind = |(kind, order): (&str, u8)| {
        let options = json!({ "is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": null });
        [
            (format!("resampling_fn_{kind}"), json!("resample_data_or_seg_to_shape")),
            (format!("resampling_fn_{kind}_kwargs"), options),
        ]
    };
    [("data", 3), ("seg", 1), ("probabilities", 1)].into_iter().flat_map(of_kind).collect()
}

/// The network's class, and its key for the blocks of each stage.
pub(super) fn network_class(encoder: Encoder) -> [&'static str; 2] {
    match encoder {
        Encoder::Plain => ["PlainConvUNet", "n_conv_per_stage"],
        Encoder::Residual => ["ResidualEncoderUNet", "n_blocks_per_stage"],
    }
}

/// The arguments of a network that choose its kinds of layer.
pub(super) fn layers(axes: usize) -> Map<String, Value> {
    let pairs = [
        ("conv_op", json!(format!("torch.nn.modules.conv.Conv{axes}d"))),
        ("conv_bias", json!(true)),
        ("norm_op", json!(format!("torch.nn.modules.instancenorm.InstanceNorm{axes}d"))),
        ("norm_op_kwargs", json!({ "eps": 1e-5, "affine": true })),
        ("dropout_op", Value::Null),
        ("dropout_op_kwargs", Value::Null),
        ("nonlin", json!("torch.nn.LeakyReLU")),
        ("nonlin_kwargs", json!({ "inplace": true })),
    ];
    pairs.into_iter().map(|(key, value)| (key.into(), value)).collect()
}

fn merged(mut object: Value, more: Map<String, Value>) -> Value {
    object.as_object_mut().expect("it is an object").extend(more);
    object
}

impl Planner<'_> {
    /// The whole plan, for a dataset with this name and these channels.
    pub fn plans_json(&self, dataset: &str, channels: &[String], reader: &Reader) -> Value {
        let (target, size) = (self.target(None, &[]), self.preset().name);
        let (name, planner) = match self.encoder {
            Encoder::Plain => ("nnUNetPlans".into(), "ExperimentPlanner".into()),
            Encoder::Residual => {
                (format!("nnUNetResEncUNet{size}Plans"), format!("nnUNetPlannerResEnc{size}"))
            }
        };
        let scalings = Normalisation::Planned.scalings(channels, self.fingerprint);
        let mut configurations = Map::new();
        for (key, own) in self.configurations(&target) {
            // Only the low resolution's data depends on the network.
            let data = format!("{}_{key}", if key == "3d_lowres" { &name } else { "nnUNetPlans" });
            configurations.insert(key.into(), self.configuration_json(&own, &data, &scalings));
        }
        if let Some(low) = configurations.get_mut("3d_lowres") {
            low["next_stage"] = json!("3d_cascade_fullres");
            let cascade = json!({ "inherits_from": "3d_fullres", "previous_stage": "3d_lowres" });
            configurations.insert("3d_cascade_fullres".into(), cascade);
        }
        json!({
            "dataset_name": dataset,
            "plans_name": name,
            "original_median_spacing_after_transp": target.axes.map(|axis| self.median_spacing()[axis]),
            "original_median_shape_after_transp": target.axes.map(|axis| self.median_shape()[axis].round_ties_even() as usize),
            "image_reader_writer": reader.0,
            "transpose_forward": target.axes,
            "transpose_backward": ([0, 1, 2].map(|old| target.axes.iter().position(|&axis| axis == old))),
            "configurations": configurations,
            "experiment_planner_used": planner,
            "label_manager": LABEL_MANAGER,
            "foreground_intensity_properties_per_channel": self.fingerprint.foreground_intensity_properties_per_channel,
        })
    }

    fn configuration_json(&self, own: &Configuration, data: &str, scalings: &[Scaling]) -> Value {
        let ([class, blocks_key], stages) =
            (network_class(self.encoder), own.topology.stages(self.encoder));
        let each = |count: fn(&UnetStage) -> usize| stages.iter().map(count).collect::<Vec<_>>();
        let arguments = json!({
            "n_stages": stages.len(),
            "features_per_stage": each(|stage| stage.features),
            "kernel_sizes": own.topology.kernels,
            "strides": own.topology.strides,
            blocks_key: each(|stage| stage.blocks),
            "n_conv_per_stage_decoder": each(|stage| stage.decoder_blocks)[1..],
        });
        let configuration = json!({
            "data_identifier": data,
            "preprocessor_name": PREPROCESSOR,
            "batch_size": own.batch(),
            "patch_size": own.topology.patch,
            "median_image_size_in_voxels": own.median_shape,
            "spacing": own.spacing,
            "normalization_schemes": scalings.iter().copied().map(scheme).collect::<Vec<_>>(),
            "use_mask_for_norm": scalings.iter().map(|&own| own == Scaling::ZScoreMasked).collect::<Vec<_>>(),
            "batch_dice": own.batch_dice,
            "architecture": {
                "network_class_name": format!("dynamic_network_architectures.architectures.unet.{class}"),
                "arch_kwargs": merged(arguments, layers(own.spacing.len())),
                "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
            },
        });
        merged(configuration, resampling())
    }
}
