//! The operations that a training step spends its time in.
//!
//! Each has a plain definition in Burn's own operations, which runs on any device and is what the
//! tests compare with, and tuned forms for the CPU and for GPUs with their own backward passes.

mod check;
mod cpu;
mod dropout;
#[cfg(feature = "gpu")]
mod gpu;
mod loss;
mod node;
mod plain;
mod rearrangement;
mod update;
mod window;

use std::sync::Arc;

use burn::tensor::{Device, Tensor, TensorData};
#[cfg(feature = "cuda")]
pub use cubecl::cuda::install::cuda_path;
use pulp::Arch;

pub use self::check::{BF16_BITS, Difference, check_operations};
pub use self::cpu::extension::{Values, tap};
pub use self::cpu::peak::peak_gflops;
pub use self::dropout::{DeviceKey, Dropout};
#[cfg(feature = "cuda")]
pub use self::gpu::cuda::{configure_cuda, with_address};
#[cfg(feature = "gpu")]
pub use self::gpu::{Graph, Slot, sum_of_squares};
pub use self::loss::{LOSS_TERMS, Targets};
pub use self::rearrangement::{Rearrangement, points};
pub use self::update::{Rule, Update};
pub use self::window::Window;
use self::window::{ConvShape, Direction};

/// Activations: (sample, depth, row, column, channel). A 2D map has depth 1.
pub type Map = Tensor<5>;

/// Added to the variance in instance and batch normalisation.
pub const NORM_EPSILON: f64 = 1e-5;
/// Added to the score of two tokens from different regions, as in the Swin Transformer.
const ACROSS_REGIONS: f32 = -100.0;

/// A function of single values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// The exact one: `x` times the normal distribution function of `x`.
    Gelu,
    /// `x` times its sigmoid.
    Silu,
}

/// What [`Kernels::normalise`] found, by group and channel. No gradient flows through these.
#[derive(Clone, Debug)]
pub struct Moments {
    /// The mean.
    pub mean: Tensor<2>,
    /// The variance, dividing by the number of values.
    pub variance: Tensor<2>,
}

/// What is added to the scores of [`Kernels::attention`].
#[derive(Clone, Debug, Default)]
pub struct ScoreBias {
    /// By head, query and key; the same for all groups.
    pub table: Option<Tensor<3>>,
    /// For self-attention: a region for each token of each of the first groups, repeating for the
    /// later ones. Tokens hardly attend to those of other regions.
    pub regions: Option<Arc<[u8]>>,
}

/// A choice of implementation for all operations.
#[derive(Clone, Copy, Debug)]
pub enum Kernels {
    /// Burn's own operations.
    Plain,
    /// Threaded and vectorised with these instructions; for 32-bit tensors on the Flex device.
    /// Results do not depend on the number of threads.
    Cpu(Arch),
    /// Our own CubeCL kernels, and Burn's products on tensor cores. All add up in 32 bits. Activations
    /// may have 16 bits, and results then have too; parameters and their gradients always have 32.
    #[cfg(feature = "gpu")]
    Gpu,
}

/// Calls the chosen implementation's function of this name.
macro_rules! implementation {
    ($kernels:expr, $name:ident($($argument:expr),*)) => {
        match $kernels {
            Kernels::Plain => plain::$name($($argument),*),
            Kernels::Cpu(arch) => cpu::operations::$name(arch, $($argument),*),
            #[cfg(feature = "gpu")]
            Kernels::Gpu => gpu::$name($($argument),*),
        }
    };
}

impl Kernels {
    /// The fastest for a device.
    pub fn for_device(device: &Device) -> Self {
        #[cfg(feature = "gpu")]
        if *device != Device::flex() {
            return Self::Gpu;
        }
        assert_eq!(*device, Device::flex(), "this build has no GPU kernels");
        Self::Cpu(Arch::new())
    }

    /// A dense convolution, with a weight of (output channel, three axes of taps, input channel).
    pub fn conv(self, x: Map, weight: Tensor<5>, bias: Option<Tensor<1>>, window: Window) -> Map {
        let shape = ConvShape::from_input(x.dims(), weight.dims(), window);
        implementation!(self, convolve(x, weight, bias, shape, Direction::Forward))
    }

    /// The adjoint of [`Self::conv`], with a weight of (input channel, three axes of taps, output
    /// channel). A stride enlarges the map.
    pub fn conv_transposed(
        self,
        x: Map,
        weight: Tensor<5>,
        bias: Option<Tensor<1>>,
        window: Window,
    ) -> Map {
        let shape = ConvShape::from_output(x.dims(), weight.dims(), window);
        implementation!(self, convolve(x, weight, bias, shape, Direction::Transposed))
    }

    /// A convolution of each channel alone, with a weight of (channel, three axes of taps, 1).
    pub fn depthwise(
        self,
        x: Map,
        weight: Tensor<5>,
        bias: Option<Tensor<1>>,
        window: Window,
    ) -> Map {
        let shape = ConvShape::depthwise(x.dims(), weight.dims(), window);
        implementation!(self, depthwise(x, weight, bias, shape))
    }

    /// [`Self::depthwise`] in 2D with each tap moved, and read bilinearly with zeros outside the
    /// map. For each output pixel, `offsets` has a row and a column offset per tap, in pixels.
    pub fn deformable_depthwise(
        self,
        x: Map,
        offsets: Map,
        weight: Tensor<5>,
        window: Window,
    ) -> Map {
        let shape = ConvShape::depthwise(x.dims(), weight.dims(), window);
        let [samples, _, rows, columns, _] = shape.target_dims(Direction::Forward);
        assert_eq!([shape.input.size[0], shape.kernel[0]], [1; 2], "only in 2D");
        assert_eq!(offsets.dims(), [samples, 1, rows, columns, 2 * shape.taps()]);
        implementation!(self, deformable_depthwise(x, offsets, weight, shape))
    }

    /// Normalises each channel over groups of this many consecutive samples, of which the last may
    /// be smaller; 1 gives instance normalisation. Then scales and shifts it, and multiplies
    /// negative values by `slope`.
    pub fn normalise(
        self,
        x: Map,
        [scale, shift]: [Tensor<1>; 2],
        group: usize,
        slope: f32,
    ) -> (Map, Moments) {
        assert_eq!([scale.dims(), shift.dims()], [[x.dims()[4]]; 2], "one value per channel");
        implementation!(self, normalise(x, [scale, shift], group, slope))
    }

    /// Normalises the channels of each pixel, then scales and shifts them.
    pub fn layer_norm(self, x: Map, [scale, shift]: [Tensor<1>; 2], epsilon: f32) -> Map {
        assert_eq!([scale.dims(), shift.dims()], [[x.dims()[4]]; 2], "one value per channel");
        implementation!(self, layer_norm(x, [scale, shift], epsilon))
    }

    /// Applies a function to every value.
    pub fn activate(self, x: Map, activation: Activation) -> Map {
        implementation!(self, activate(x, activation))
    }

    /// Over the last axis.
    pub fn softmax(self, x: Tensor<3>) -> Tensor<3> {
        implementation!(self, softmax(x))
    }

    /// Scaled dot-product attention on (group, token, head, feature).
    pub fn attention(self, [queries, keys, values]: [Tensor<4>; 3], bias: ScoreBias) -> Tensor<4> {
        let ([groups, count, heads, features], key_count) = (queries.dims(), keys.dims()[1]);
        assert_eq!([keys.dims(), values.dims()], [[groups, key_count, heads, features]; 2]);
        assert!(bias.table.as_ref().is_none_or(|table| table.dims() == [heads, count, key_count]));
        let fits = |regions: &Arc<[u8]>| {
            count == key_count && (groups * count).is_multiple_of(regions.len())
        };
        assert!(bias.regions.as_ref().is_none_or(fits));
        implementation!(self, attention([queries, keys, values], bias))
    }

    /// Moves, repeats, drops or pads each sample's pixels.
    pub fn rearrange(self, x: Map, plan: &Rearrangement) -> Map {
        assert_eq!(x.dims()[1..4], plan.from);
        implementation!(self, rearrange(x, plan))
    }

    /// The largest of each `run` consecutive columns. The first of equals gets the gradient.
    pub fn max_of_runs(self, x: Map, run: usize) -> Map {
        assert!(x.dims()[3].is_multiple_of(run) && run <= 256);
        implementation!(self, max_of_runs(x, run))
    }

    /// Over each sample's pixels, as a map of one pixel in 32 bits.
    pub fn channel_means(self, x: Map) -> Map {
        implementation!(self, channel_means(x))
    }

    /// Multiplies by a map of one pixel, for each sample or for all.
    pub fn scale_channels(self, x: Map, factors: Map) -> Map {
        let [samples, .., channels] = x.dims();
        assert!([1, samples].iter().any(|&count| factors.dims() == [count, 1, 1, 1, channels]));
        implementation!(self, scale_channels(x, factors))
    }

    /// The channels of the first map, then those of the second.
    pub fn beside(self, maps: [Map; 2]) -> Map {
        assert_eq!(maps[0].dims()[..4], maps[1].dims()[..4]);
        implementation!(self, beside(maps))
    }

    /// Zeroes a share of the values, and scales up the rest.
    pub fn dropout(self, x: Map, dropout: Dropout) -> Map {
        implementation!(self, dropout(x, dropout))
    }

    /// What Dice and cross-entropy need of each sample, by sample, output and term; see
    /// [`LOSS_TERMS`]. `classes` has one channel. The sums have 32 bits.
    pub fn loss_sums(self, logits: Map, classes: Map, targets: &Targets) -> Tensor<3> {
        let [samples, depth, rows, columns, outputs] = logits.dims();
        assert_eq!(classes.dims(), [samples, depth, rows, columns, 1]);
        assert_eq!(outputs, targets.outputs.len());
        match self {
            #[cfg(feature = "gpu")]
            Self::Gpu => gpu::loss_sums(logits, classes, targets),
            _ => targets.sums(logits, classes),
        }
    }

    /// Values that are the same in every step. A GPU keeps them, as a graph cannot hold an upload.
    pub fn constant<const D: usize>(
        self,
        values: &[f32],
        dims: [usize; D],
        device: &Device,
    ) -> Tensor<D> {
        match self {
            #[cfg(feature = "gpu")]
            Self::Gpu => gpu::constant(values, device).reshape(dims),
            _ => Tensor::from_data(TensorData::new(values.into(), dims), device),
        }
    }

    /// Cuts parts of these lengths from the start of a buffer that is outside the graph.
    pub fn split(self, flat: Tensor<1>, lens: &[usize]) -> Vec<Tensor<1>> {
        assert!(lens.iter().sum::<usize>() <= flat.dims()[0]);
        match self {
            #[cfg(feature = "gpu")]
            Self::Gpu => gpu::split(flat, lens),
            _ => plain::split(flat, lens),
        }
    }

    /// The reverse of [`Self::split`].
    pub fn join(self, parts: Vec<Tensor<1>>) -> Tensor<1> {
        implementation!(self, join(parts))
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
        implementation!(self, update(update, weights, moments, gradient))
    }
}
