//! Reading other programs' weights. A pickle is parsed, and none of it is run.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Context, bail, ensure};
use half::{bf16, f16};
use pytorch_reader::{DType, PytorchReader};
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use tempfile::NamedTempFile;

use crate::Network;
use crate::named::to_channels_last;

/// Shapes and values by name. Tensors of integers, such as step counters, are left out.
pub(crate) type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

/// What prediction needs of nnU-Net's `checkpoint_final.pth`.
pub struct NnunetCheckpoint {
    /// The name of the plan's configuration that was trained.
    pub configuration: String,
    /// The axes of a patch that training mirrored.
    pub mirror_axes: Vec<usize>,
    tensors: Tensors,
}

impl NnunetCheckpoint {
    /// Reads the file's bytes.
    pub fn read(file: &[u8]) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Saved {
            init_args: Arguments,
            inference_allowed_mirroring_axes: Option<Vec<usize>>,
        }
        #[derive(Deserialize)]
        struct Arguments {
            configuration: String,
        }
        let copy = on_disk(file)?;
        let saved: Saved = PytorchReader::load_config(copy.path(), None)
            .context("it is not a checkpoint of nnU-Net v2")?;
        let tensors =
            from_pytorch(&PytorchReader::with_top_level_key(copy.path(), "network_weights")?)?;
        // Distributed and compiled training wrap the network.
        let unwrapped =
            |name: &str| name.trim_start_matches("module.").trim_start_matches("_orig_mod.").into();
        Ok(Self {
            configuration: saved.init_args.configuration,
            mirror_axes: saved.inference_allowed_mirroring_axes.unwrap_or_default(),
            tensors: tensors.into_iter().map(|(name, tensor)| (unwrapped(&name), tensor)).collect(),
        })
    }

    /// The network's whole buffer. Any difference between the two networks is an error.
    pub fn values(mut self, network: &Network) -> anyhow::Result<Vec<f32>> {
        let mut values = vec![0.0; network.parameters().value_count()];
        for entry in network.parameters().entries() {
            let (name, expected) = (&entry.name, &entry.shape);
            let (shape, stored) = self
                .tensors
                .remove(name)
                .with_context(|| format!("it lacks {name}, which its plan has"))?;
            ensure!(
                shape == *expected,
                "its {name} is {shape:?}, but its plan makes it {expected:?}"
            );
            values[entry.place.clone()].copy_from_slice(&to_channels_last(&stored, &shape));
        }
        // Second names of the same tensors, heads for training, and biases that a norm removes.
        let is_idle = |name: &&String| {
            name.contains(".all_modules.")
                || ["decoder.encoder.", "decoder.seg_layers."]
                    .iter()
                    .any(|start| name.starts_with(start))
                || name.ends_with(".conv.bias")
        };
        match self.tensors.keys().find(|name| !is_idle(name)) {
            Some(name) => {
                bail!("it has {name}, which its plan lacks; its trainer built another network")
            }
            None => Ok(values),
        }
    }
}

/// A safetensors file or a PyTorch checkpoint.
pub(crate) fn read(file: &[u8]) -> anyhow::Result<Tensors> {
    // A safetensors file opens with a length and then JSON.
    if file.get(8) == Some(&b'{') {
        let file = SafeTensors::deserialize(file).context("it is a damaged safetensors file")?;
        let tensors = file.iter().filter_map(|(name, tensor)| {
            Some((name.into(), (tensor.shape().into(), floats(tensor.dtype(), tensor.data())?)))
        });
        return Ok(tensors.collect());
    }
    let copy = on_disk(file)?;
    from_pytorch(
        &PytorchReader::new(copy.path())
            .context("it is neither safetensors nor a PyTorch checkpoint")?,
    )
}

/// The reader takes paths only.
fn on_disk(file: &[u8]) -> std::io::Result<NamedTempFile> {
    let mut copy = NamedTempFile::new()?;
    copy.write_all(file)?;
    Ok(copy)
}

fn from_pytorch(reader: &PytorchReader) -> anyhow::Result<Tensors> {
    let mut tensors = Tensors::new();
    for (name, tensor) in reader.tensors() {
        let dtype = match tensor.dtype() {
            DType::F64 => Dtype::F64,
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
            _ => continue,
        };
        tensors.extend(
            floats(dtype, &tensor.read()?)
                .map(|values| (name.clone(), (tensor.shape().into(), values))),
        );
    }
    Ok(tensors)
}

fn floats(dtype: Dtype, bytes: &[u8]) -> Option<Vec<f32>> {
    fn each<const N: usize>(bytes: &[u8], decode: impl Fn([u8; N]) -> f32) -> Option<Vec<f32>> {
        Some(bytes.as_chunks().0.iter().copied().map(decode).collect())
    }
    match dtype {
        Dtype::F64 => each(bytes, |value| f64::from_le_bytes(value) as f32),
        Dtype::F32 => each(bytes, f32::from_le_bytes),
        Dtype::F16 => each(bytes, |value| f16::from_le_bytes(value).into()),
        Dtype::BF16 => each(bytes, |value| bf16::from_le_bytes(value).into()),
        _ => None,
    }
}
