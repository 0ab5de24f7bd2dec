//! The geometry of a convolution. Spatial values are (depth, row, column).

/// How a kernel moves over its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// Between two positions of the kernel.
    pub stride: [usize; 3],
    /// Zeros before the first pixel.
    pub padding: [usize; 3],
    /// Zeros after the last. For a transposed convolution, the same as `padding`.
    pub padding_after: [usize; 3],
    /// Between two taps.
    pub dilation: [usize; 3],
}

impl Window {
    /// With the same padding on both sides, and no dilation.
    pub fn new(stride: [usize; 3], padding: [usize; 3]) -> Self {
        Self { stride, padding, padding_after: padding, dilation: [1; 3] }
    }

    /// How much longer than the kernel's span the padded input is, beyond the input's own length.
    fn slack(&self, kernel: [usize; 3], axis: usize) -> isize {
        let span = (kernel[axis] - 1) * self.dilation[axis] + 1;
        (self.padding[axis] + self.padding_after[axis]) as isize - span as isize
    }
}

/// Which way data passes through a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Direction {
    /// From its input to its output.
    Forward,
    /// From its output to its input: a transposed convolution, or the gradient of a forward one.
    Transposed,
}

impl Direction {
    pub fn reversed(self) -> Self {
        match self {
            Self::Forward => Self::Transposed,
            Self::Transposed => Self::Forward,
        }
    }
}

/// One side of a convolution.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Side {
    pub size: [usize; 3],
    pub channels: usize,
}

impl Side {
    fn of([_, depth, rows, columns, channels]: [usize; 5]) -> Self {
        Self { size: [depth, rows, columns], channels }
    }

    /// The number of values in one sample.
    pub fn values(&self) -> usize {
        self.size.iter().product::<usize>() * self.channels
    }
}

/// All sizes of a convolution, named as in the forward direction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ConvShape {
    pub samples: usize,
    pub input: Side,
    pub output: Side,
    pub kernel: [usize; 3],
    pub window: Window,
}

impl ConvShape {
    pub fn from_input(input_dims: [usize; 5], weight_dims: [usize; 5], window: Window) -> Self {
        let (input, Side { size: kernel, channels }) =
            (Side::of(input_dims), Side::of(weight_dims));
        assert_eq!(input.channels, channels, "input {input_dims:?}, weight {weight_dims:?}");
        let size = [0, 1, 2].map(|i| {
            let room = input.size[i].checked_add_signed(window.slack(kernel, i));
            room.expect("the kernel fits the padded input") / window.stride[i] + 1
        });
        let output = Side { size, channels: weight_dims[0] };
        Self { samples: input_dims[0], input, output, kernel, window }
    }

    /// With the smallest input that gives this output.
    pub fn from_output(output_dims: [usize; 5], weight_dims: [usize; 5], window: Window) -> Self {
        let (output, Side { size: kernel, channels }) =
            (Side::of(output_dims), Side::of(weight_dims));
        assert_eq!(
            output.channels, weight_dims[0],
            "input {output_dims:?}, weight {weight_dims:?}"
        );
        assert_eq!(window.padding, window.padding_after);
        let size = [0, 1, 2].map(|i| {
            let size = ((output.size[i] - 1) * window.stride[i])
                .checked_add_signed(-window.slack(kernel, i));
            size.expect("the padding leaves an output")
        });
        Self { samples: output_dims[0], input: Side { size, channels }, output, kernel, window }
    }

    pub fn depthwise(input_dims: [usize; 5], weight_dims: [usize; 5], window: Window) -> Self {
        let [channels, depth, rows, columns, inputs] = weight_dims;
        assert_eq!(inputs, 1, "a depthwise weight has one input channel");
        Self::from_input(input_dims, [channels, depth, rows, columns, channels], window)
    }

    /// The side that is read and the side that is written.
    pub fn source_and_target(&self, direction: Direction) -> (Side, Side) {
        match direction {
            Direction::Forward => (self.input, self.output),
            Direction::Transposed => (self.output, self.input),
        }
    }

    /// The shape of the written side.
    pub fn target_dims(&self, direction: Direction) -> [usize; 5] {
        let Side { size: [depth, rows, columns], channels } = self.source_and_target(direction).1;
        [self.samples, depth, rows, columns, channels]
    }

    pub fn taps(&self) -> usize {
        self.kernel.iter().product()
    }

    /// The weights of one output channel of a dense convolution.
    pub fn weights_per_output(&self) -> usize {
        self.taps() * self.input.channels
    }

    /// The pixels of the output, in all samples.
    #[cfg(feature = "gpu")]
    pub fn pixels(&self) -> usize {
        self.samples * self.output.size.iter().product::<usize>()
    }

    /// The shape of a dense convolution's weight.
    #[cfg(feature = "gpu")]
    pub fn weight_dims(&self) -> [usize; 5] {
        [self.output.channels, self.kernel[0], self.kernel[1], self.kernel[2], self.input.channels]
    }

    /// Whether it has one layer of pixels and of taps.
    pub fn is_flat(&self) -> bool {
        [self.input.size[0], self.output.size[0], self.kernel[0]] == [1; 3]
    }

    /// Where the tap at a place in the kernel lies in the input, for the first output pixel.
    pub fn reach(&self, at: [usize; 3]) -> [isize; 3] {
        [0, 1, 2]
            .map(|i| (at[i] * self.window.dilation[i]) as isize - self.window.padding[i] as isize)
    }
}
