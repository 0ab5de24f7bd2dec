//! The pipeline of a model that nnU-Net trained. Whatever Willis would do otherwise is refused.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use willis_dataset::patches::WindowStyle;
use willis_dataset::{
    Appearance, Description, Fingerprint, Intensities, Interpolation, Preprocessing, Reader,
    Scaling, parse_json,
};
use willis_imaging::{Cleaning, Keep};

use super::export::{LABEL_MANAGER, PREPROCESSOR, layers, network_class, resampling, scheme};
use crate::checks::is_set;
use crate::unet::check_topology;
use crate::{Architecture, Encoder, Inference, NetworkSpec, Pipeline};

/// The JSON files of a results folder, and what its checkpoints say.
pub struct Results<'a> {
    /// `plans.json`.
    pub plans: &'a [u8],
    /// From `dataset.json`.
    pub description: Description,
    /// From `dataset_fingerprint.json`, which prediction can do without.
    pub fingerprint: Option<Fingerprint>,
    /// The one that was trained.
    pub configuration: &'a str,
    /// The axes of a patch that may be mirrored.
    pub mirror_axes: &'a [usize],
}

#[derive(Deserialize)]
struct Plans {
    original_median_spacing_after_transp: [f64; 3],
    original_median_shape_after_transp: [usize; 3],
    image_reader_writer: Reader,
    transpose_forward: [usize; 3],
    label_manager: Option<String>,
    foreground_intensity_properties_per_channel: BTreeMap<usize, Intensities>,
    configurations: BTreeMap<String, Map<String, Value>>,
}

type Keys = Map<String, Value>;

fn get<T: for<'a> Deserialize<'a>>(keys: &Keys, key: &str) -> anyhow::Result<T> {
    T::deserialize(keys.get(key).with_context(|| format!("it lacks {key}"))?)
        .with_context(|| key.to_owned())
}

/// Keys that are absent have nnU-Net's defaults.
fn require(keys: &Keys, expected: impl IntoIterator<Item = (String, Value)>) -> anyhow::Result<()> {
    for (key, expected) in expected {
        if let Some(found) = keys.get(&key).filter(|found| **found != expected) {
            bail!("its {key} is {found}, but Willis can only do {expected}");
        }
    }
    Ok(())
}

impl Results<'_> {
    /// How to apply the weights.
    pub fn pipeline(self) -> anyhow::Result<Pipeline> {
        let plans: Plans = parse_json(self.plans).context("not an nnU-Net plan")?;
        let (name, axes) = (self.configuration, plans.transpose_forward);
        ensure!(
            is_set(&axes) && axes.iter().all(|&axis| axis < 3),
            "transpose_forward is {axes:?}"
        );
        if let Some(manager) = plans.label_manager.as_ref().filter(|own| *own != LABEL_MANAGER) {
            bail!("its label_manager is {manager}, but Willis can only do {LABEL_MANAGER}");
        }
        let (preprocessing, network) =
            self.configure(&plans).with_context(|| format!("configuration {name}"))?;
        let sides = network.size.len();
        ensure!(
            self.mirror_axes.iter().all(|&axis| axis < sides),
            "it mirrors the axes {:?}",
            self.mirror_axes
        );

        let old = [0, 1, 2]
            .map(|old| axes.iter().position(|&axis| axis == old).expect("it is a permutation"));
        let fingerprint = self.fingerprint.unwrap_or(Fingerprint {
            spacings: vec![old.map(|axis| plans.original_median_spacing_after_transp[axis])],
            shapes_after_crop: vec![old.map(|axis| plans.original_median_shape_after_transp[axis])],
            median_relative_size_after_cropping: 1.0,
            foreground_intensity_properties_per_channel: BTreeMap::new(),
        });
        // nnU-Net does not count zeros. It masks where the box around the anatomy leaves out a
        // quarter of a scan, and a brain fills about half of its box.
        let least_zeros =
            if preprocessing.scalings.contains(&Scaling::ZScoreMasked) { 0.6 } else { 0.0 };
        let channels = self.description.distinct_channels();
        Ok(Pipeline {
            numbers: (0..channels.len()).collect(),
            numbered: channels.len(),
            channels,
            labelling: self.description.labelling,
            appearance: Appearance::new(&fingerprint, [least_zeros, 1.0]),
            preprocessing,
            network,
            inference: Inference::Windows {
                style: WindowStyle::Gaussian,
                overlap: 0.5,
                mirrored: [0, 1, 2]
                    .map(|axis| self.mirror_axes.iter().any(|own| own + 3 - sides == axis)),
            },
        })
    }

    fn configure(&self, plans: &Plans) -> anyhow::Result<(Preprocessing, NetworkSpec)> {
        let keys = plans.inherited(self.configuration)?;
        if let Some(previous) = keys.get("previous_stage").filter(|stage| !stage.is_null()) {
            bail!("it is a cascade after {previous}, which Willis cannot run");
        }
        // How labels were resampled for training does not matter any more.
        let resampling = resampling().into_iter().filter(|(key, _)| !key.contains("_seg"));
        require(&keys, resampling.chain([("preprocessor_name".into(), PREPROCESSOR.into())]))?;
        let (spacing, size): (Vec<f64>, Vec<usize>) =
            (get(&keys, "spacing")?, get(&keys, "patch_size")?);
        ensure!(
            matches!(size.len(), 2 | 3)
                && spacing.len() == size.len()
                && spacing.iter().all(|&side| side > 0.0),
            "its patch_size is {size:?} and its spacing {spacing:?}"
        );

        let (names, masks): (Vec<String>, Vec<bool>) =
            (get(&keys, "normalization_schemes")?, get(&keys, "use_mask_for_norm")?);
        let channels = self.description.channels.len();
        ensure!(
            [names.len(), masks.len()] == [channels; 2],
            "it normalises {names:?}, but dataset.json has {channels} channels"
        );
        let scaling = |channel: usize| {
            let ct = plans
                .foreground_intensity_properties_per_channel
                .get(&channel)
                .copied()
                .map(Scaling::Ct);
            let z_score = if masks[channel] { Scaling::ZScoreMasked } else { Scaling::ZScore };
            let mut known =
                [z_score, Scaling::MinMax, Scaling::Rgb, Scaling::None].into_iter().chain(ct);
            let name = &names[channel];
            known
                .find(|&own| scheme(own) == name)
                .with_context(|| format!("Willis cannot do its {name}"))
        };
        let preprocessing = Preprocessing {
            reorient: plans.image_reader_writer.reorients()?,
            axes: plans.transpose_forward,
            crop: true,
            scalings: (0..channels).map(scaling).collect::<anyhow::Result<_>>()?,
            spacing,
            interpolation: Interpolation::Cubic,
        };
        let architecture =
            if size.len() == 2 { Architecture::Unet2d } else { Architecture::Unet3d };
        let outputs = self.description.labelling.outputs().len();
        Ok((
            preprocessing,
            network(&keys, NetworkSpec::new(architecture, &size, channels, outputs))?,
        ))
    }
}

impl Plans {
    /// A configuration's keys, with those that it inherits.
    fn inherited(&self, name: &str) -> anyhow::Result<Keys> {
        let (mut keys, mut name) = (Keys::new(), name);
        for _ in 0..self.configurations.len() {
            let own = self
                .configurations
                .get(name)
                .with_context(|| format!("the plan has no configuration {name}"))?;
            keys = own.clone().into_iter().chain(keys).collect();
            let Some(parent) = own.get("inherits_from").and_then(Value::as_str) else {
                return Ok(keys);
            };
            name = parent;
        }
        bail!("inherits_from leads to {name}, which is missing or inherits from itself")
    }
}

fn network(keys: &Keys, mut spec: NetworkSpec) -> anyhow::Result<NetworkSpec> {
    // Before release 2.4 the same network was described by other keys.
    let is_old = !keys.contains_key("architecture");
    let (class, arguments): (String, Keys) = match is_old {
        true => (get(keys, "UNet_class_name")?, keys.clone()),
        false => {
            let architecture = get(keys, "architecture")?;
            (get(&architecture, "network_class_name")?, get(&architecture, "arch_kwargs")?)
        }
    };
    let is_class = |encoder: &Encoder| class.rsplit('.').next() == Some(network_class(*encoder)[0]);
    spec.encoder = [Encoder::Plain, Encoder::Residual].into_iter().find(is_class).with_context(|| {
        format!("its network is {class}, but Willis can only run PlainConvUNet and ResidualEncoderUNet")
    })?;
    // Dropout does nothing in prediction, and a bias before a norm never does.
    let matters = |(key, _): &(String, Value)| !key.starts_with("dropout") && key != "conv_bias";
    require(&arguments, layers(spec.size.len()).into_iter().filter(matters))?;
    require(&arguments, [("nonlin_first".into(), false.into())])?;

    let [kernels, strides, blocks] = match is_old {
        true => ["conv_kernel_sizes", "pool_op_kernel_sizes", "n_conv_per_stage_encoder"],
        false => ["kernel_sizes", "strides", network_class(spec.encoder)[1]],
    };
    let (kernels, strides): (Vec<_>, Vec<_>) =
        (get(&arguments, kernels)?, get(&arguments, strides)?);
    check_topology(spec.size.len(), &kernels, &strides)?;
    let features: Vec<usize> = match is_old {
        true => {
            let (first, most): (usize, _) =
                (get(keys, "UNet_base_num_features")?, get(keys, "unet_max_num_features")?);
            (0..strides.len()).map(|level| first.saturating_mul(1 << level).min(most)).collect()
        }
        false => get(&arguments, "features_per_stage")?,
    };
    let (blocks, decoder): (Vec<usize>, Vec<usize>) =
        (get(&arguments, blocks)?, get(&arguments, "n_conv_per_stage_decoder")?);
    ensure!(
        [features.len(), blocks.len(), decoder.len() + 1] == [strides.len(); 3],
        "it has {} stages, but the features {features:?} and the blocks {blocks:?} and {decoder:?}",
        strides.len()
    );
    spec.unet_stages = spec.encoder.stages(spec.width, &kernels, &strides);
    for (level, stage) in spec.unet_stages.iter_mut().enumerate() {
        (stage.features, stage.blocks) = (features[level], blocks[level]);
    }
    // The decoder is listed from the coarsest stage.
    spec.unet_stages
        .iter_mut()
        .zip(decoder.iter().rev())
        .for_each(|(stage, &own)| stage.decoder_blocks = own);
    spec.check(true)?;
    spec.check_stages()?;
    spec.width = features[0];
    Ok(spec)
}

/// The steps of a `postprocessing.json`.
pub fn read_post_processing(json: &[u8]) -> anyhow::Result<Vec<Cleaning>> {
    fn numbers(value: &Value) -> Vec<u16> {
        match value {
            Value::Array(values) => values.iter().flat_map(numbers).collect(),
            value => u16::deserialize(value).into_iter().collect(),
        }
    }
    // Python writes an undefined score as a bare NaN.
    let keys: Keys = parse_json(str::from_utf8(json)?.replace("NaN", "null").as_bytes())?;
    let (functions, arguments): (Vec<String>, Vec<Value>) =
        (get(&keys, "postprocessing_fns")?, get(&keys, "postprocessing_kwargs")?);
    let step = |(function, arguments): (&String, &Value)| {
        ensure!(
            function == "remove_all_but_largest_component_from_segmentation",
            "Willis cannot do its {function}"
        );
        Ok(Cleaning { values: numbers(&arguments["labels_or_regions"]), keep: Keep::Largest })
    };
    functions.iter().zip(&arguments).map(step).collect()
}
