//! Normalisations. `slope` is that of a leaky ReLU after one: 0 for a plain ReLU, 1 for none.

use burn::tensor::Tensor;
use burn::tensor::activation::leaky_relu;
use willis_kernels::{Activation, NORM_EPSILON, Window};

use super::Bias;
use crate::init::{ONE, ZERO};
use crate::parameters::Param;
use crate::scope::{Layer, Scope};

impl Scope<'_> {
    fn scale_and_shift(&self, channels: usize) -> [Param; 2] {
        [self.parameter("weight", &[channels], ONE), self.parameter("bias", &[channels], ZERO)]
    }

    pub fn layer_norm(&self, channels: usize) -> Layer {
        self.layer_norm_with(channels, 1e-5, Bias::Learned)
    }

    pub fn layer_norm_with(&self, channels: usize, epsilon: f32, bias: Bias) -> Layer {
        let scale = self.parameter("weight", &[channels], ONE);
        let shift = (bias == Bias::Learned).then(|| self.parameter("bias", &[channels], ZERO));
        self.layer(move |pass, x| {
            let shift = shift.map_or_else(
                || Tensor::zeros([channels], &x.device()),
                |shift| pass.get(shift, &x),
            );
            let scale = pass.get(scale, &x);
            pass.kernels.layer_norm(x, [scale, shift], epsilon)
        })
    }

    pub fn instance_norm(&self, channels: usize, slope: f32) -> Layer {
        self.instance_norm_with(self.scale_and_shift(channels), slope)
    }

    /// One whose scale starts at 0, so that a residual branch adds nothing at first.
    pub fn silent_instance_norm(&self, channels: usize) -> Layer {
        self.instance_norm_with(
            ["weight", "bias"].map(|name| self.parameter(name, &[channels], ZERO)),
            1.0,
        )
    }

    fn instance_norm_with(&self, affine: [Param; 2], slope: f32) -> Layer {
        self.layer(move |pass, x| {
            let affine = affine.map(|param| pass.get(param, &x));
            pass.kernels.normalise(x, affine, 1, slope).0
        })
    }

    /// In training it normalises fixed groups of slots, so that its result does not depend on how
    /// the batch is divided among workers.
    pub fn batch_norm(&self, channels: usize, slope: f32) -> Layer {
        let affine = self.scale_and_shift(channels);
        let running = [
            self.statistic("running_mean", channels, ZERO),
            self.statistic("running_var", channels, ONE),
        ];
        self.layer(move |pass, x| {
            let [scale, shift] = affine.map(|param| pass.get(param, &x));
            let Some(training) = &pass.training else {
                let [mean, variance] = running.map(|param| pass.get(param, &x));
                let gain = scale / (variance + NORM_EPSILON).sqrt();
                let shift = shift - mean * gain.clone();
                // A kernel of one tap scales and shifts in a single pass.
                let (weight, window) =
                    (gain.reshape([-1, 1, 1, 1, 1]), Window::new([1; 3], [0; 3]));
                let y = pass.kernels.depthwise(x, weight, Some(shift), window);
                return match slope {
                    1.0 => y,
                    0.0 => pass.kernels.activate(y, Activation::Relu),
                    _ => leaky_relu(y, slope.into()),
                };
            };
            let ([samples, depth, rows, columns, _], group) = (x.dims(), training.norm_group);
            let (y, moments) = pass.kernels.normalise(x, [scale, shift], group, slope);
            // Each group counts once for each of its samples.
            let sum = |by_group: Tensor<2>, factor: &dyn Fn(f32) -> f32| {
                let sizes =
                    (0..samples).step_by(group).map(|first| group.min(samples - first) as f32);
                let weights: Vec<f32> = sizes.map(|size| size * factor(size)).collect();
                let weights =
                    pass.kernels.constant(&weights, [weights.len(), 1], &by_group.device());
                (by_group * weights).sum_dim(0).reshape([channels])
            };
            let pixels = (depth * rows * columns) as f32;
            pass.observe(running[0], sum(moments.mean, &|_| 1.0));
            // PyTorch's running variance is the unbiased one.
            pass.observe(
                running[1],
                sum(moments.variance, &|size| size * pixels / (size * pixels - 1.0)),
            );
            y
        })
    }
}
