//! Flat buffers as safetensors, under PyTorch's names and in its layout.

use std::borrow::Cow;
use std::collections::HashMap;

use anyhow::{Context, ensure};
use safetensors::{Dtype, SafeTensors, View};

use crate::Parameters;
use crate::parameters::Entry;

impl Parameters {
    /// A file with the tensors of each buffer, their names preceded by the buffer's prefix.
    pub fn encode(
        &self,
        buffers: &[(&str, &[f32])],
        metadata: Option<HashMap<String, String>>,
    ) -> Vec<u8> {
        let tensors = buffers.iter().flat_map(|&(prefix, buffer)| {
            self.entries_within(buffer.len()).into_iter().map(move |entry| {
                let values = &buffer[entry.place.clone()];
                (format!("{prefix}{}", entry.name), Exported { shape: &entry.shape, values })
            })
        });
        safetensors::serialize(tensors, metadata).expect("a network's names fit a header")
    }

    /// The buffer of this length that a file holds under a prefix. Other tensors are ignored.
    pub fn decode(&self, file: &[u8], prefix: &str, len: usize) -> anyhow::Result<Vec<f32>> {
        let tensors = SafeTensors::deserialize(file).context("it is not a safetensors file")?;
        let mut buffer = Vec::with_capacity(len);
        for Entry { name, shape, .. } in self.entries_within(len) {
            let tensor = tensors.tensor(&format!("{prefix}{name}"))?;
            ensure!(
                tensor.dtype() == Dtype::F32 && tensor.shape() == shape,
                "{prefix}{name} is {} {:?}, but the network needs F32 {shape:?}",
                tensor.dtype(),
                tensor.shape()
            );
            buffer.extend(to_channels_last(&bytemuck::pod_collect_to_vec(tensor.data()), shape));
        }
        Ok(buffer)
    }
}

pub(crate) fn to_channels_last(values: &[f32], pytorch_shape: &[usize]) -> Vec<f32> {
    transposed(values, channels_and_taps(pytorch_shape))
}

/// Converted only as it is written, so that no second copy of the buffer is needed.
struct Exported<'a> {
    shape: &'a [usize],
    values: &'a [f32],
}

impl View for Exported<'_> {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let [channels, taps] = channels_and_taps(self.shape);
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
    if rows == 1 || columns == 1 {
        return values.to_vec();
    }
    let mut result = Vec::with_capacity(values.len());
    for matrix in values.chunks_exact(rows * columns) {
        for column in 0..columns {
            result.extend((0..rows).map(|row| matrix[row * columns + column]));
        }
    }
    result
}
