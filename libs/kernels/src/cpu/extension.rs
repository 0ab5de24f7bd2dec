//! Functions on slices as nodes of the autodiff graph.

use std::ops::Deref;

use burn::backend::flex::FlexTensor;
use burn::backend::{DispatchTensor, Flex, TensorMetadata};
use burn::tensor::{Device, Shape, Tensor, TensorData};

use crate::node::{self, PLACES, Pullback};

/// A tensor's values in row-major order. Clones share them.
#[derive(Clone)]
pub struct Values(FlexTensor);

impl Values {
    /// Unlike `to_contiguous`, this does not copy a view of a flat buffer.
    fn of(tensor: FlexTensor) -> Self {
        Self(if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() })
    }

    /// Of a tensor on the Flex device, outside the graph.
    pub fn read<const D: usize>(tensor: Tensor<D>) -> Self {
        Self::of(tensor.without_autodiff().try_into_primitive::<Flex>().expect("a CPU tensor"))
    }

    /// Copies only if the values are shared.
    pub fn into_vec(self) -> Vec<f32> {
        match self.0.is_unique() {
            true => self.0.into_data().try_into_vec().expect("32-bit floats"),
            // Burn would copy them twice, on one thread.
            false => super::joined(&[self]),
        }
    }
}

impl From<Vec<f32>> for Values {
    fn from(values: Vec<f32>) -> Self {
        let len = values.len();
        Self(FlexTensor::from_data(TensorData::new(values, [len])))
    }
}

impl Deref for Values {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.as_slice().expect("a dense tensor of 32-bit floats")
    }
}

/// Applies `forward` to the inputs' values. It returns the output's values and their *pullback*:
/// given the output's gradient and which inputs want theirs, that returns at least those.
pub fn differentiable<const N: usize, const D: usize, P>(
    inputs: [DispatchTensor; N],
    output_dims: [usize; D],
    forward: impl FnOnce([Values; N]) -> (Values, P) + 'static,
) -> Tensor<D>
where
    P: FnOnce(Values, [bool; N]) -> [Option<Vec<f32>>; N] + Send + 'static,
{
    Tensor::from_dispatch(node::apply::<Flex>(inputs, filler, move |inputs| {
        let shapes = inputs.each_ref().map(TensorMetadata::shape);
        let mut inputs = inputs.into_iter().map(Values::of);
        let (output, pullback) = forward([(); N].map(|()| inputs.next().expect("enough places")));
        let pullback = move |gradient, wanted: [bool; PLACES]| {
            let gradients = pullback(Values::of(gradient), std::array::from_fn(|i| wanted[i]));
            let shaped = |(values, shape): (Option<_>, Shape)| {
                Some(FlexTensor::from_data(TensorData::new(values?, shape)))
            };
            gradients.into_iter().zip(shapes).map(shaped).collect()
        };
        (output.0.reshape(output_dims.into()), Pullback(Box::new(pullback)))
    }))
}

/// The same values, whose gradient goes to `receive` and no further. The backward pass takes the
/// deepest nodes first, so this one hangs below `beside` to have its turn with the layer there.
pub fn tap(
    values: Tensor<1>,
    beside: DispatchTensor,
    receive: impl FnOnce(Values) + Send + 'static,
) -> Tensor<1> {
    let pullback = move |gradient, _| {
        receive(Values::of(gradient));
        Vec::new()
    };
    Tensor::from_dispatch(node::apply::<Flex>(
        [values.into_dispatch(), beside],
        filler,
        |[values, ..]| (values, Pullback(Box::new(pullback))),
    ))
}

fn filler() -> DispatchTensor {
    constant(vec![0.0]).into_dispatch()
}

/// A flat tensor that wants no gradient.
pub fn constant(values: Vec<f32>) -> Tensor<1> {
    let len = values.len();
    Tensor::from_data(TensorData::new(values, [len]), &Device::flex())
}
