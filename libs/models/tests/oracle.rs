//! The networks against their authors' code; see `oracles/README.md`.

use burn::tensor::{Device, Tensor, TensorData};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use willis_kernels::Kernels;
use willis_models::{Network, Pass};
use willis_study::{Architecture, NetworkSpec};

const UNET: NetworkSpec = NetworkSpec {
    architecture: Architecture::Unet2d,
    width: 32,
    size: [128, 160],
    channels: 1,
    classes: 2,
};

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

/// The safetensors file that PyTorch would save.
fn formula_weights(table: &str) -> Vec<u8> {
    let tensor = |line: &'_ str| {
        let [name, shape, _, offset, scale] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{line}")
        };
        let shape: Vec<usize> = shape.split(',').map(|side| side.parse().unwrap()).collect();
        let values =
            formula(name, shape.iter().product(), offset.parse().unwrap(), scale.parse().unwrap());
        (name.to_owned(), shape, values)
    };
    let tensors: Vec<_> = table.lines().skip(1).map(tensor).collect();
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

fn floats(file: &SafeTensors, name: &str) -> Vec<f64> {
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(file.tensor(name).unwrap().data());
    values.into_iter().map(f64::from).collect()
}

fn check_unet(kernels: Kernels) {
    let oracle =
        SafeTensors::deserialize(include_bytes!("oracles/unet-2d/oracle.safetensors")).unwrap();
    let (network, device) = (Network::new(UNET), Device::flex());
    let file = formula_weights(include_str!("oracles/unet-2d/tensors.tsv"));
    let weights = network.parameters().decode(&file, "").unwrap();
    let pass =
        Pass::training(network.parameters(), &Tensor::from_data(&weights[..], &device), kernels);
    let generated = |name, channels: usize| {
        let values = formula(name, channels * 128 * 160, 0.0, 1.0);
        Tensor::<4>::from_data(TensorData::new(values, [1, channels, 128, 160]), &device).autodiff()
    };
    let logits = network.forward(&pass, generated("input", 1).movedim(1, 3)).movedim(3, 1);

    let expected = floats(&oracle, "logits");
    let largest = expected.iter().fold(0.0, |largest, v| v.abs().max(largest));
    let found: Vec<f64> = logits.try_to_vec_as().unwrap();
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() <= 1e-4 * largest));

    let loss = (logits * generated("probe", 2)).flatten::<1>(0, 3).mean_dim(0);
    let gradient: Vec<f32> = pass.gradient(loss).try_into_vec_as().unwrap();
    let gradients = network.parameters().encode(&[("", &gradient)]);
    let gradients = SafeTensors::deserialize(&gradients).unwrap();
    // The oracle drives the loop, so that a parameter which the network wrongly lacks is noticed.
    let names = oracle.names().into_iter().filter_map(|key| key.strip_prefix("grad_norm."));
    let live: Vec<_> = names.filter(|name| !name.ends_with("conv.bias")).collect();
    assert_eq!(live.len(), gradients.len());
    for name in live {
        let gradient = floats(&gradients, name);
        let probe = formula(&format!("probe.{name}"), gradient.len(), 0.0, 1.0);
        let norm = gradient.iter().map(|v| v * v).sum::<f64>().sqrt();
        let dot: f64 = gradient.iter().zip(probe).map(|(v, p)| v * f64::from(p)).sum();
        let [expected_norm, expected_dot] =
            ["grad_norm", "grad_dot"].map(|key| floats(&oracle, &format!("{key}.{name}"))[0]);
        assert!((norm - expected_norm).abs() <= 1e-2 * expected_norm, "{name}: norm {norm}");
        assert!((dot - expected_dot).abs() <= 5e-2 * expected_norm, "{name}: dot {dot}");
    }
}

#[test]
fn unet_with_tuned_kernels() {
    check_unet(Kernels::for_device(&Device::flex()));
}

/// These are the operations that a GPU runs.
#[test]
fn unet_with_plain_kernels() {
    check_unet(Kernels::Plain);
}

#[test]
fn unet_starts_as_in_nnunet() {
    let network = Network::new(UNET);
    let file = network.parameters().encode(&[("", &network.parameters().initial_values(1))]);
    let file = SafeTensors::deserialize(&file).unwrap();
    for (name, tensor) in file.iter() {
        let values = floats(&file, name);
        let mean_square = values.iter().map(|v| v * v).sum::<f64>() / values.len() as f64;
        if let [_, fan @ ..] = tensor.shape()
            && !fan.is_empty()
        {
            let variance = 2.0 / (1.0001 * fan.iter().product::<usize>() as f64);
            let standard_error = (2.0 / values.len() as f64).sqrt();
            assert!((mean_square / variance - 1.0).abs() < 4.0 * standard_error, "{name}");
        } else {
            assert_eq!(
                mean_square,
                if name.ends_with("norm.weight") { 1.0 } else { 0.0 },
                "{name}"
            );
        }
    }
}
