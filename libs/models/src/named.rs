//! Flat buffers as safetensors, under PyTorch's names and in its layout.

use std::borrow::Cow;

use anyhow::{Context, ensure};
use safetensors::{Dtype, SafeTensors, View};

use crate::Parameters;
use crate::parameters::Entry;

impl Parameters {
    /// A file with the tensors of each buffer, their names preceded by the buffer's prefix.
    pub fn encode(&self, buffers: &[(&str, &[f32])]) -> Vec<u8> {
        let tensors = buffers.iter().flat_map(|&(prefix, buffer)| {
            self.entries().iter().map(move |entry| {
                let values = &buffer[entry.place.clone()];
                (
                    format!("{prefix}{}", entry.name),
                    Exported { shape: entry.pytorch_shape(), values },
                )
            })
        });
        safetensors::serialize(tensors, None).expect("a network's names fit a header")
    }

    /// The buffer that a file holds under a prefix. Other tensors are ignored.
    pub fn decode(&self, file: &[u8], prefix: &str) -> anyhow::Result<Vec<f32>> {
        let tensors = SafeTensors::deserialize(file).context("it is not a safetensors file")?;
        let mut buffer = Vec::with_capacity(self.value_count());
        for entry in self.entries() {
            let (name, shape) = (format!("{prefix}{}", entry.name), entry.pytorch_shape());
            let tensor = tensors.tensor(&name)?;
            ensure!(
                tensor.dtype() == Dtype::F32 && tensor.shape() == shape,
                "{name} is {} {:?}, but the network needs F32 {shape:?}",
                tensor.dtype(),
                tensor.shape()
            );
            let [channels, taps] = channels_and_taps(&shape);
            buffer
                .extend(transposed(&bytemuck::pod_collect_to_vec(tensor.data()), [channels, taps]));
        }
        Ok(buffer)
    }
}

impl Entry {
    fn pytorch_shape(&self) -> Vec<usize> {
        let mut shape = self.dims.clone();
        if shape.len() > 2 {
            shape[1..].rotate_right(1);
        }
        shape
    }
}

/// Converted only as it is written, so that no second copy of the buffer is needed.
struct Exported<'a> {
    shape: Vec<usize>,
    values: &'a [f32],
}

impl View for Exported<'_> {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let [channels, taps] = channels_and_taps(&self.shape);
        bytemuck::cast_slice(&transposed(self.values, [taps, channels])).to_vec().into()
    }

    fn data_len(&self) -> usize {
        size_of_val(self.values)
    }
}

/// The two groups of axes that PyTorch's layout and channels-last have in opposite order.
fn channels_and_taps(pytorch_shape: &[usize]) -> [usize; 2] {
    [pytorch_shape.get(1).copied().unwrap_or(1), pytorch_shape.iter().skip(2).product()]
}

/// Transposes each of the consecutive matrices in `values`.
fn transposed(values: &[f32], [rows, columns]: [usize; 2]) -> Vec<f32> {
    let mut result = Vec::with_capacity(values.len());
    for matrix in values.chunks_exact(rows * columns) {
        for column in 0..columns {
            result.extend((0..rows).map(|row| matrix[row * columns + column]));
        }
    }
    result
}
