//! Layers on (sample, row, column, channel) maps. Channel counts are given as `[inputs, outputs]`.

use burn::tensor::Tensor;
use willis_kernels::Window;

use crate::Pass;
use crate::parameters::{Init, Param, Parameters};

/// Whether a layer adds a bias. One starts at 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bias {
    Learned,
    None,
}

/// A square convolution, padded so that only a stride changes the map's size.
pub struct Conv {
    weight: Param<4>,
    bias: Option<Param<1>>,
    stride: usize,
}

impl Conv {
    pub fn new(
        parameters: &mut Parameters,
        name: &str,
        [inputs, outputs]: [usize; 2],
        kernel: usize,
        init: Init,
        bias: Bias,
    ) -> Self {
        Self {
            weight: parameters.declare(
                format!("{name}.weight"),
                [outputs, kernel, kernel, inputs],
                init,
            ),
            bias: (bias == Bias::Learned).then(|| declare_bias(parameters, name, outputs)),
            stride: 1,
        }
    }

    pub fn strided(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    pub fn forward(&self, pass: &Pass, x: Tensor<4>) -> Tensor<4> {
        let window = Window::new([self.stride; 2], [self.weight.dims[1] / 2; 2]);
        pass.kernels.conv(x, pass.get(self.weight), self.bias.map(|bias| pass.get(bias)), window)
    }
}

/// Doubles a map's size with a transposed 2x2 convolution.
pub struct Upsample {
    weight: Param<4>,
    bias: Param<1>,
}

impl Upsample {
    pub fn new(
        parameters: &mut Parameters,
        name: &str,
        [inputs, outputs]: [usize; 2],
        init: Init,
    ) -> Self {
        Self {
            weight: parameters.declare(format!("{name}.weight"), [inputs, 2, 2, outputs], init),
            bias: declare_bias(parameters, name, outputs),
        }
    }

    pub fn forward(&self, pass: &Pass, x: Tensor<4>) -> Tensor<4> {
        let (weight, bias) = (pass.get(self.weight), pass.get(self.bias));
        pass.kernels.conv_transposed(x, weight, Some(bias), Window::new([2; 2], [0; 2]))
    }
}

/// Instance normalisation with a learned scale and shift, then a leaky ReLU.
pub struct InstanceNormLeaky {
    scale: Param<1>,
    shift: Param<1>,
    slope: f32,
}

impl InstanceNormLeaky {
    pub fn new(parameters: &mut Parameters, name: &str, channels: usize, slope: f32) -> Self {
        Self {
            scale: parameters.declare(format!("{name}.weight"), [channels], Init::Constant(1.0)),
            shift: declare_bias(parameters, name, channels),
            slope,
        }
    }

    pub fn forward(&self, pass: &Pass, x: Tensor<4>) -> Tensor<4> {
        pass.kernels.instance_norm_leaky(x, pass.get(self.scale), pass.get(self.shift), self.slope)
    }
}

fn declare_bias(parameters: &mut Parameters, layer: &str, channels: usize) -> Param<1> {
    parameters.declare(format!("{layer}.bias"), [channels], Init::Constant(0.0))
}
