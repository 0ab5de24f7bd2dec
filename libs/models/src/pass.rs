//! The weights of one forward pass, and their gradient.

use burn::tensor::Tensor;
use willis_kernels::Kernels;

use crate::Parameters;
use crate::parameters::Param;

/// What a network computes with.
pub struct Pass {
    /// One flat tensor per parameter.
    values: Vec<Tensor<1>>,
    pub(crate) kernels: Kernels,
}

impl Pass {
    /// For prediction: nothing is recorded.
    pub fn inference(parameters: &Parameters, weights: &Tensor<1>, kernels: Kernels) -> Self {
        assert_eq!(weights.dims(), [parameters.value_count()]);
        let values =
            parameters.entries().iter().map(|entry| weights.clone().slice(entry.place.clone()));
        Self { values: values.collect(), kernels }
    }

    /// For training. `weights` is on a device without autodiff, and the inputs on one with it.
    pub fn training(parameters: &Parameters, weights: &Tensor<1>, kernels: Kernels) -> Self {
        let Self { values, kernels } = Self::inference(parameters, weights, kernels);
        Self {
            values: values.into_iter().map(|value| value.autodiff().require_grad()).collect(),
            kernels,
        }
    }

    /// The gradient of a loss that was computed in this pass, laid out like the weights.
    pub fn gradient(self, loss: Tensor<1>) -> Tensor<1> {
        let mut gradients = loss.backward();
        let take =
            |value: Tensor<1>| value.grad_remove(&mut gradients).expect("every parameter is used");
        Tensor::cat(self.values.into_iter().map(take).collect(), 0)
    }

    pub(crate) fn get<const D: usize>(&self, param: Param<D>) -> Tensor<D> {
        self.values[param.index].clone().reshape(param.dims)
    }
}
