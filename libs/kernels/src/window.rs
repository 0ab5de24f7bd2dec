//! The geometry of a convolution. Spatial values are (depth, row, column); 2D has depth 1.

/// How a kernel moves over its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub(crate) stride: [usize; 3],
    pub(crate) padding: [usize; 3],
    pub(crate) dilation: [usize; 3],
}

impl Window {
    /// For two or three spatial axes. The padding is zeros, on both sides.
    pub fn new<const N: usize>(stride: [usize; N], padding: [usize; N]) -> Self {
        Self { stride: in_3d(&stride, 1), padding: in_3d(&padding, 0), dilation: [1; 3] }
    }

    /// With the taps this far apart.
    #[must_use]
    pub fn dilated<const N: usize>(self, dilation: [usize; N]) -> Self {
        Self { dilation: in_3d(&dilation, 1), ..self }
    }
}

fn in_3d(values: &[usize], depth: usize) -> [usize; 3] {
    match *values {
        [rows, columns] => [depth, rows, columns],
        [depth, rows, columns] => [depth, rows, columns],
        _ => panic!("a convolution has 2 or 3 spatial axes, not {}", values.len()),
    }
}

/// Which way data passes through a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
pub(crate) struct Map {
    pub size: [usize; 3],
    pub channels: usize,
}

impl Map {
    fn of(dims: &[usize]) -> Self {
        Self { size: in_3d(&dims[1..dims.len() - 1], 1), channels: dims[dims.len() - 1] }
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
    pub input: Map,
    pub output: Map,
    pub kernel: [usize; 3],
    pub window: Window,
}

impl ConvShape {
    pub fn from_input(input_dims: &[usize], weight_dims: &[usize], window: Window) -> Self {
        let (input, Map { size: kernel, channels }) = (Map::of(input_dims), Map::of(weight_dims));
        assert_eq!(input.channels, channels, "input {input_dims:?}, weight {weight_dims:?}");
        let size = [0, 1, 2].map(|i| {
            let room = (input.size[i] + 2 * window.padding[i]).checked_sub(span(kernel, window, i));
            room.expect("the kernel fits the padded input") / window.stride[i] + 1
        });
        let output = Map { size, channels: weight_dims[0] };
        Self { samples: input_dims[0], input, output, kernel, window }
    }

    /// With the smallest input that gives this output.
    pub fn from_output(output_dims: &[usize], weight_dims: &[usize], window: Window) -> Self {
        let (output, Map { size: kernel, channels }) = (Map::of(output_dims), Map::of(weight_dims));
        assert_eq!(
            output.channels, weight_dims[0],
            "input {output_dims:?}, weight {weight_dims:?}"
        );
        let size = [0, 1, 2].map(|i| {
            let padded = (output.size[i] - 1) * window.stride[i] + span(kernel, window, i);
            padded.checked_sub(2 * window.padding[i]).expect("the padding leaves an output")
        });
        Self { samples: output_dims[0], input: Map { size, channels }, output, kernel, window }
    }

    /// The side that is read and the side that is written.
    pub fn source_and_target(&self, direction: Direction) -> (Map, Map) {
        match direction {
            Direction::Forward => (self.input, self.output),
            Direction::Transposed => (self.output, self.input),
        }
    }

    /// The shape of the written side, as a tensor of this rank.
    pub fn target_dims(&self, direction: Direction, rank: usize) -> Vec<usize> {
        let (_, target) = self.source_and_target(direction);
        [&[self.samples], &target.size[5 - rank..], &[target.channels]].concat()
    }

    /// The weights of one output channel.
    pub fn weights_per_output(&self) -> usize {
        self.kernel.iter().product::<usize>() * self.input.channels
    }
}

/// From a kernel's first tap to its last, along one axis.
fn span(kernel: [usize; 3], window: Window, axis: usize) -> usize {
    (kernel[axis] - 1) * window.dilation[axis] + 1
}
