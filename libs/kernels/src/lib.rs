//! The operations that a training step spends its time in.
//!
//! Each has a plain definition in Burn's own operations, which runs on any device and is what the
//! tests compare with, and a tuned form for the CPU with its own backward pass.
//!
//! Activations are channels-last: (sample, row, column, channel), with a depth axis before the
//! rows in 3D. Weights are PyTorch's with the second axis moved last.

mod cpu;
mod plain;
mod update;
mod window;

use burn::tensor::{Device, Tensor};
use pulp::Arch;

pub use self::update::{Rule, Update};
pub use self::window::Window;
use self::window::{ConvShape, Direction};

/// Added to the variance in every normalisation.
const NORM_EPSILON: f64 = 1e-5;

/// A choice of implementation for all operations.
#[derive(Clone, Copy, Debug)]
pub enum Kernels {
    /// Burn's own operations.
    Plain,
    /// Threaded and vectorised with these instructions; for 32-bit tensors on the Flex device.
    /// Results do not depend on the number of threads.
    Cpu(Arch),
}

impl Kernels {
    /// The fastest for a device.
    pub fn for_device(device: &Device) -> Self {
        if *device == Device::flex() { Self::Cpu(Arch::new()) } else { Self::Plain }
    }

    /// A dense convolution, with a weight of shape (output channel, taps..., input channel).
    pub fn conv<const D: usize>(
        self,
        x: Tensor<D>,
        weight: Tensor<D>,
        bias: Option<Tensor<1>>,
        window: Window,
    ) -> Tensor<D> {
        let shape = ConvShape::from_input(&x.dims(), &weight.dims(), window);
        self.convolve(x, weight, bias, shape, Direction::Forward)
    }

    /// The adjoint of [`Self::conv`], with a weight of shape (input channel, taps..., output
    /// channel). A stride enlarges the map.
    pub fn conv_transposed<const D: usize>(
        self,
        x: Tensor<D>,
        weight: Tensor<D>,
        bias: Option<Tensor<1>>,
        window: Window,
    ) -> Tensor<D> {
        let shape = ConvShape::from_output(&x.dims(), &weight.dims(), window);
        self.convolve(x, weight, bias, shape, Direction::Transposed)
    }

    fn convolve<const D: usize>(
        self,
        x: Tensor<D>,
        weight: Tensor<D>,
        bias: Option<Tensor<1>>,
        shape: ConvShape,
        direction: Direction,
    ) -> Tensor<D> {
        match self {
            Self::Plain => plain::convolve(x, weight, bias, shape, direction),
            Self::Cpu(arch) => cpu::convolve(arch, x, weight, bias, shape, direction),
        }
    }

    /// Normalises each channel of each sample, scales and shifts it, and applies a leaky ReLU
    /// whose negative side has this slope.
    pub fn instance_norm_leaky<const D: usize>(
        self,
        x: Tensor<D>,
        scale: Tensor<1>,
        shift: Tensor<1>,
        slope: f32,
    ) -> Tensor<D> {
        assert_eq!([scale.dims(), shift.dims()], [[x.dims()[D - 1]]; 2], "one value per channel");
        match self {
            Self::Plain => plain::instance_norm_leaky(x, scale, shift, slope),
            Self::Cpu(arch) => cpu::instance_norm_leaky(arch, x, scale, shift, slope),
        }
    }

    /// One optimiser step on flat buffers. `moments` has [`Rule::moments`] buffers. Returns the
    /// new weights and moments; those that nothing else refers to are reused.
    pub fn update(
        self,
        update: Update,
        weights: Tensor<1>,
        moments: Vec<Tensor<1>>,
        gradient: Tensor<1>,
    ) -> (Tensor<1>, Vec<Tensor<1>>) {
        assert_eq!(moments.len(), update.rule.moments());
        match self {
            Self::Plain => plain::update(update, weights, moments, gradient),
            Self::Cpu(arch) => cpu::update(arch, update, weights, moments, gradient),
        }
    }
}
