//! The networks against their authors' code; see `oracles/README.md`.

use std::collections::BTreeMap;

use burn::tensor::{Device, Tensor, TensorData};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use willis_kernels::{DeviceKey, Kernels, Map};
use willis_models::{Network, Pass, Training};
use willis_random::Key;
use willis_study::Architecture::{self, *};
use willis_study::{Encoder, NetworkSpec, PatchMerging};

fn formula(name: &str, len: usize, offset: f64, scale: f64) -> Vec<f32> {
    let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3);
    let seed = name.bytes().fold(0xCBF2_9CE4_8422_2325, fnv);
    let value = |i: u64| {
        let z = seed.wrapping_add(i.wrapping_mul(0x9E37_79B9_7F4A_7C15));
        let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        let unit = ((z ^ (z >> 31)) >> 40) as f64 / f64::from(1 << 24);
        (offset + scale * (2.0 * unit - 1.0)) as f32
    };
    (1..=len as u64).map(value).collect()
}

fn generated(name: &str, [samples, depth, rows, columns, channels]: [usize; 5]) -> Map {
    let dims = [samples, channels, depth, rows, columns];
    let values = TensorData::new(formula(name, dims.iter().product(), 0.0, 1.0), dims);
    Map::from_data(values, &Device::flex()).movedim(1, 4).autodiff()
}

fn floats(file: &SafeTensors, name: &str) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(file.tensor(name).unwrap_or_else(|_| panic!("no {name}")).data())
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

fn channels_first(map: Map) -> Vec<f32> {
    map.movedim(4, 1).try_into_vec_as().unwrap()
}

fn sampled(values: Vec<f32>) -> Vec<f32> {
    let step = (values.len() / 2048).max(1) | 1;
    values.into_iter().step_by(step).collect()
}

struct Oracle {
    spec: NetworkSpec,
    /// For outputs and stages, gradient norms and gradient dot products, as the networks'
    /// specifications derive them from 32-bit runs of the authors' code.
    limits: [f64; 3],
    /// Shapes and values, as PyTorch would hold them.
    tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

impl Oracle {
    fn new(architecture: Architecture) -> Self {
        let (size, channels, classes, limits): (&[usize], _, _, _) = match architecture {
            Unet2d => (&[128, 160], 1, 2, [1e-4, 1e-2, 5e-2]),
            Unet3d => (&[8, 64, 96], 2, 3, [1e-4, 1e-2, 5e-2]),
            DaeFormer | Lka => (&[224, 224], 1, 2, [5e-5, 1e-3, 1e-3]),
            DLka => (&[224, 224], 1, 2, [5e-5, 1e-2, 1e-2]),
            Fct => (&[64, 96], 1, 2, [2e-5, 1e-2, 1e-2]),
            _ => (&[96, 64, 32], 2, 3, [1e-5, 2e-2, 5e-2]),
        };
        let mut spec = NetworkSpec::new(architecture, size, channels, classes);
        spec.deep_supervision = architecture.traits().deep_supervision.is_some();
        if architecture == Unet3d {
            let stages = [
                (1, [1, 1, 1]),
                (1, [1, 2, 2]),
                (3, [1, 2, 2]),
                (3, [2, 2, 2]),
                (3, [2, 2, 2]),
                (3, [1, 2, 2]),
            ];
            let (kernels, strides) =
                (stages.map(|own| vec![own.0, 3, 3]), stages.map(|own| own.1.into()));
            spec.unet_stages = Encoder::Plain.stages(spec.width, &kernels, &strides);
        }
        let mut oracle = Self { spec, limits, tensors: BTreeMap::new() };
        for (name, shape, rest) in oracle.table("tensors.tsv") {
            let values = formula(
                &name,
                shape.iter().product(),
                rest[1].parse().unwrap(),
                rest[2].parse().unwrap(),
            );
            oracle.tensors.insert(name, (shape, values));
        }
        oracle
    }

    fn file(&self, name: &str) -> Vec<u8> {
        std::fs::read(format!("tests/oracles/{}/{name}", self.spec.architecture)).unwrap()
    }

    /// Each row's name, shape and further columns.
    fn table(&self, name: &str) -> Vec<(String, Vec<usize>, Vec<String>)> {
        let row = |line: &str| {
            let cells: Vec<String> = line.split('\t').map(String::from).collect();
            (
                cells[0].clone(),
                cells[1].split(',').map(|side| side.parse().unwrap()).collect(),
                cells[2..].into(),
            )
        };
        String::from_utf8(self.file(name)).unwrap().lines().skip(1).map(row).collect()
    }

    /// The network, and its values as read from a file like PyTorch's.
    fn network(&self) -> (Network, Tensor<1>) {
        let views = self.tensors.iter().map(|(name, (shape, values))| {
            (
                name,
                TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap(),
            )
        });
        let (network, file) =
            (Network::new(self.spec.clone()), safetensors::serialize(views, None).unwrap());
        let values =
            network.parameters().decode(&file, "", network.parameters().value_count()).unwrap();
        (network, Tensor::from_data(&values[..], &Device::flex()))
    }

    fn input(&self, samples: usize) -> Map {
        let [depth, rows, columns] = self.spec.extent();
        generated("input", [samples, depth, rows, columns, self.spec.channels])
    }

    /// The U-Nets' limit is on the largest error, and the others' on the error's norm.
    fn error(&self, found: &[f32], expected: &[f32]) -> f64 {
        assert_eq!(found.len(), expected.len());
        let norm = |values: &[f32]| match self.spec.architecture {
            Unet2d | Unet3d => {
                values.iter().map(|v| v.abs()).max_by(f32::total_cmp).unwrap().into()
            }
            _ => dot(values, values).sqrt(),
        };
        norm(&found.iter().zip(expected).map(|(a, b)| a - b).collect::<Vec<_>>()) / norm(expected)
    }

    fn compare(&self, name: &str, found: &[f32], expected: &[f32]) {
        let error = self.error(found, expected);
        assert!(error <= self.limits[0], "{name}: error {error:e}");
    }

    /// Returns the names of the network's tensors that the oracle has no gradient for.
    fn check_gradients(
        &self,
        network: &Network,
        pass: Pass,
        logits: Map,
        expected: &SafeTensors,
    ) -> Vec<String> {
        let loss = (generated("probe", logits.dims()) * logits).flatten::<1>(0, 4).mean_dim(0);
        let gradient: Vec<f32> = pass.gradient(loss).try_into_vec_as().unwrap();
        let file = network.parameters().encode(&[("", &gradient)], None);
        let found = SafeTensors::deserialize(&file).unwrap();
        // The oracle drives the loop, so that a parameter which the network wrongly lacks is noticed.
        for name in expected.names().into_iter().filter_map(|key| key.strip_prefix("grad_norm.")) {
            let [norm, projection] = ["grad_norm", "grad_dot"]
                .map(|key| f64::from(floats(expected, &format!("{key}.{name}"))[0]));
            if norm < 1e-12 {
                assert!(found.tensor(name).is_err(), "{name} is dead");
                continue;
            }
            let gradient = floats(&found, name);
            let probe = formula(&format!("probe.{name}"), gradient.len(), 0.0, 1.0);
            let errors =
                [dot(&gradient, &gradient).sqrt() - norm, dot(&gradient, &probe) - projection]
                    .map(|error| error.abs() / norm);
            assert!(
                errors[0] <= self.limits[1] && errors[1] <= self.limits[2],
                "{name}: errors {errors:?}"
            );
        }
        let unchecked = found
            .names()
            .into_iter()
            .filter(|name| expected.tensor(&format!("grad_norm.{name}")).is_err());
        unchecked.map(String::from).collect()
    }

    fn check_evaluation(&self) {
        let ((network, values), file) = (self.network(), self.file("oracle.safetensors"));
        let (expected, stages) =
            (SafeTensors::deserialize(&file).unwrap(), self.table("stages.tsv"));
        let pass = Pass::evaluation(network.parameters(), &values, tuned()).tracked();
        // The U-Net's norms include the activation after them.
        let layer = |stage: &str| stage.replace(".nonlin", ".norm");
        stages.iter().for_each(|(stage, ..)| pass.watch(&layer(stage)));
        let outputs = network.forward(&pass, self.input(1));

        for (stage, shape, _) in &stages {
            let mut map = pass.watched(&layer(stage)).unwrap_or_else(|| panic!("no layer {stage}"));
            // Biases that cancel later are left out of the network, but not of these stages.
            let dead_bias = [("convs.0.conv", "bias"), ("rel_pos.mlp", "fc2.bias")]
                .into_iter()
                .find(|(end, _)| stage.ends_with(end));
            if let Some((_, bias)) = dead_bias {
                map = map
                    + Tensor::<1>::from_data(
                        &self.tensors[&format!("{stage}.{bias}")].1[..],
                        &Device::flex(),
                    )
                    .unsqueeze();
            }
            let [_, depth, rows, columns, channels] = map.dims();
            let is_channels_first = *shape == [1, channels, rows, columns]
                || *shape == [1, channels, depth, rows, columns];
            let found = if is_channels_first {
                channels_first(map)
            } else {
                map.try_into_vec_as().unwrap()
            };
            let mut expected = floats(&expected, &format!("stage.{stage}"));
            if stage.ends_with("convs.0.norm") {
                expected.iter_mut().for_each(|value| *value = value.max(0.01 * *value));
            }
            self.compare(stage, &sampled(found), &expected);
        }
        assert_eq!(
            outputs.len(),
            expected.names().iter().filter(|name| name.starts_with("logits")).count()
        );
        for (level, logits) in outputs.iter().enumerate() {
            let name = if level == 0 { "logits".into() } else { format!("logits.{level}") };
            self.compare(&name, &channels_first(logits.clone()), &floats(&expected, &name));
        }
        let unchecked = self.check_gradients(&network, pass, outputs[0].clone(), &expected);
        // The loss does not reach the coarser heads.
        let is_coarse = |name: &String| name.starts_with("head") || name.contains("seg_layers");
        assert!(unchecked.iter().all(is_coarse), "{unchecked:?} are dead");
    }
}

fn tuned() -> Kernels {
    Kernels::for_device(&Device::flex())
}

/// `live` is the authors' count of parameters, less those that never affect the output.
fn check(architecture: Architecture, live: usize) {
    let oracle = Oracle::new(architecture);
    assert_eq!(Network::new(oracle.spec.clone()).parameters().learned_count(), live);
    oracle.check_evaluation();
}

#[test]
fn unet_2d() {
    check(Unet2d, 20_619_082 - 4_992);
}

#[test]
fn unet_3d() {
    check(Unet3d, 30_340_047 - 3_840);
}

#[test]
fn dae_former() {
    check(DaeFormer, 29_689_298 - 2_816);
}

#[test]
fn fct() {
    check(Fct, 31_729_350 - 4_416);
}

#[test]
fn lka() {
    check(Lka, 70_450_238 - 252);
}

#[test]
fn d_lka() {
    check(DLka, 78_582_326 - 252);
}

#[test]
fn cats_v2() {
    check(CatsV2, 102_419_061 - 4_608);
}

#[test]
fn the_corrected_patch_merging_changes_the_logits_as_monais_does() {
    let mut oracle = Oracle::new(CatsV2);
    oracle.spec.patch_merging = PatchMerging::Corrected;
    let ((network, values), file) = (oracle.network(), oracle.file("oracle.safetensors"));
    let pass = Pass::evaluation(network.parameters(), &values, tuned());
    let logits =
        channels_first(network.forward(&pass, oracle.input(1).without_autodiff()).remove(0));
    let change =
        oracle.error(&logits, &floats(&SafeTensors::deserialize(&file).unwrap(), "logits"));
    // On MONAI 1.6 the authors' network differs from the oracle by 20%.
    assert!((0.195..0.205).contains(&change), "{change}");
}

#[test]
fn training_mode_matches_the_pytorch_baseline() {
    let cases: [(_, _, &[usize]); 4] = [
        (Fct, 2, &[32, 96]),
        (Lka, 3, &[64, 96]),
        (DLka, 3, &[96, 64]),
        (CatsV2, 2, &[64, 32, 64]),
    ];
    for (architecture, samples, size) in cases {
        let mut oracle = Oracle::new(architecture);
        (oracle.spec.size, oracle.spec.deep_supervision) = (size.into(), false);
        let ((network, values), file) = (oracle.network(), oracle.file("training.safetensors"));
        let expected = SafeTensors::deserialize(&file).unwrap();
        let training = Training {
            dropout: DeviceKey::new(Key::new(1), &values.device()),
            first_slot: 0,
            norm_group: samples,
        };
        let pass = Pass::training(network.parameters(), &values, tuned(), training);
        let logits = network.forward(&pass, oracle.input(samples)).remove(0);
        oracle.compare(
            &architecture.to_string(),
            &sampled(channels_first(logits.clone())),
            &floats(&expected, "stage.logits"),
        );
        let unchecked = oracle.check_gradients(&network, pass, logits, &expected);
        assert!(unchecked.iter().all(|name| name.ends_with(".bias")), "{unchecked:?}");
    }
}
