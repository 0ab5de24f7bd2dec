//! Linear layers and convolutions.

use willis_kernels::{Kernels, Map, Window};

use crate::init::{Init, ZERO};
use crate::scope::{Layer, Scope};

/// Whether a layer adds a bias.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Bias {
    Learned,
    None,
}

/// A convolution's geometry. Unless changed, it has a bias and keeps the map's size. In a 2D
/// network its depth is ignored.
#[derive(Clone, Copy)]
pub struct Kernel {
    taps: [usize; 3],
    window: Window,
    bias: Bias,
}

impl Kernel {
    pub fn new(side: usize) -> Self {
        Self::anisotropic([side; 3], [1; 3])
    }

    pub fn anisotropic(taps: [usize; 3], stride: [usize; 3]) -> Self {
        Self { taps, window: Window::new(stride, taps.map(|side| side / 2)), bias: Bias::Learned }
    }

    /// As large as its stride, so that its positions tile the map.
    pub fn tiling(stride: [usize; 3]) -> Self {
        Self::anisotropic(stride, stride).padded([0; 3], [0; 3])
    }

    pub fn strided(self, stride: usize) -> Self {
        Self { window: Window { stride: [stride; 3], ..self.window }, ..self }
    }

    pub fn dilated(self, dilation: usize) -> Self {
        let padding = self.taps.map(|side| side / 2 * dilation);
        Self { window: Window { dilation: [dilation; 3], ..self.window }, ..self }
            .padded(padding, padding)
    }

    pub fn padded(self, padding: [usize; 3], padding_after: [usize; 3]) -> Self {
        Self { window: Window { padding, padding_after, ..self.window }, ..self }
    }

    pub fn bias(self, bias: Bias) -> Self {
        Self { bias, ..self }
    }

    pub fn no_bias(self) -> Self {
        self.bias(Bias::None)
    }

    fn for_axes(mut self, axes: usize) -> Self {
        if axes == 2 {
            let window = &mut self.window;
            (self.taps[0], window.stride[0], window.padding[0], window.padding_after[0]) =
                (1, 1, 0, 0);
        }
        self
    }
}

type Operation = fn(Kernels, Map, Map, Option<burn::tensor::Tensor<1>>, Window) -> Map;

impl Scope<'_> {
    pub fn conv(&self, [inputs, outputs]: [usize; 2], kernel: Kernel) -> Layer {
        self.weighted(Kernels::conv, [outputs, inputs], outputs, kernel, self.axes)
    }

    pub fn conv_transposed(&self, [inputs, outputs]: [usize; 2], kernel: Kernel) -> Layer {
        self.weighted(Kernels::conv_transposed, [inputs, outputs], outputs, kernel, self.axes)
    }

    pub fn depthwise(&self, channels: usize, kernel: Kernel) -> Layer {
        self.weighted(Kernels::depthwise, [channels, 1], channels, kernel, self.axes)
    }

    /// `x + depthwise(x)`, for a kernel that keeps the map's size. Adding 1 to the middle tap spares
    /// a pass over the map in each direction.
    pub fn residual_depthwise(&self, channels: usize, kernel: Kernel) -> Layer {
        let operation: Operation = |kernels, x, weight, bias, window| {
            let [_, depth, rows, columns, _] = weight.dims();
            let mut identity = vec![0.0; depth * rows * columns];
            identity[depth * rows * columns / 2] = 1.0;
            let identity = kernels.constant(&identity, [1, depth, rows, columns, 1], &x.device());
            kernels.depthwise(x, weight + identity, bias, window)
        };
        self.weighted(operation, [channels, 1], channels, kernel, self.axes)
    }

    /// A linear map of each pixel, stored as a convolution with one tap.
    pub fn pointwise(&self, channels: [usize; 2]) -> Layer {
        self.conv(channels, Kernel::new(1))
    }

    /// A linear map of each pixel, stored as a matrix.
    pub fn linear(&self, [inputs, outputs]: [usize; 2], bias: Bias) -> Layer {
        self.weighted(Kernels::conv, [outputs, inputs], outputs, Kernel::new(1).bias(bias), 0)
    }

    /// The stored weight has the two axes `first`, and then `stored_axes` axes of taps.
    fn weighted(
        &self,
        operation: Operation,
        first: [usize; 2],
        outputs: usize,
        kernel: Kernel,
        stored_axes: usize,
    ) -> Layer {
        let Kernel { taps, window, bias } = kernel.for_axes(self.axes);
        let shape = [&first, &taps[3 - stored_axes..]].concat();
        let (weight, bias) =
            self.weight_and_bias(&shape, (bias == Bias::Learned).then_some(outputs));
        let dims = [first[0], taps[0], taps[1], taps[2], first[1]];
        self.layer(move |pass, x| {
            let (weight, bias) = (pass.get(weight, &x), bias.map(|bias| pass.get(bias, &x)));
            operation(pass.kernels, x, weight.reshape(dims), bias, window)
        })
    }

    /// A depthwise convolution without a bias, whose taps a dense one of the same geometry moves.
    pub fn deformable_depthwise(&self, channels: usize, kernel: Kernel) -> Layer {
        let Kernel { taps: [_, rows, columns], window, .. } = kernel.for_axes(self.axes);
        let offsets = self.at("offset_net").conv([channels, 2 * rows * columns], kernel);
        let taps =
            self.at("deform_conv").with(|fan| [Init::Uniform(fan.inward.sqrt().recip()), ZERO]);
        let (weight, _) = taps.weight_and_bias(&[channels, 1, rows, columns], None);
        self.layer(move |pass, x| {
            let weight = pass.get(weight, &x).reshape([channels, 1, rows, columns, 1]);
            pass.kernels.deformable_depthwise(x.clone(), offsets(pass, x), weight, window)
        })
    }
}
