//! The CPU operations as a Burn backend extension, each one node of the autodiff graph.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::flex::FlexTensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, Flex, TensorMetadata, backend_extension};
use burn::tensor::{Shape, Tensor, TensorData};
use pulp::Arch;

use super::{conv, norm, optimiser, strips};
use crate::Update;
use crate::window::{ConvShape, Direction};

#[backend_extension(Flex, Autodiff)]
trait Tuned: Backend {
    fn convolve(
        x: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        operation: Convolution,
    ) -> FloatTensor<Self>;

    fn normalise(
        x: FloatTensor<Self>,
        scale: FloatTensor<Self>,
        shift: FloatTensor<Self>,
        operation: Normalisation,
    ) -> FloatTensor<Self>;
}

pub fn convolve<const D: usize>(
    arch: Arch,
    x: Tensor<D>,
    weight: Tensor<D>,
    bias: Option<Tensor<1>>,
    shape: ConvShape,
    direction: Direction,
) -> Tensor<D> {
    let channels = shape.source_and_target(direction).1.channels;
    let bias = bias.unwrap_or_else(|| Tensor::zeros([channels], &x.device()));
    let (x, weight, bias) = (x.into_dispatch(), weight.into_dispatch(), bias.into_dispatch());
    Tensor::from_dispatch(Dispatch::convolve(
        x,
        weight,
        bias,
        Convolution { arch, shape, direction },
    ))
}

pub fn instance_norm_leaky<const D: usize>(
    arch: Arch,
    x: Tensor<D>,
    scale: Tensor<1>,
    shift: Tensor<1>,
    slope: f32,
) -> Tensor<D> {
    let (x, scale, shift) = (x.into_dispatch(), scale.into_dispatch(), shift.into_dispatch());
    Tensor::from_dispatch(Dispatch::normalise(x, scale, shift, Normalisation { arch, slope }))
}

pub fn update(
    arch: Arch,
    update: Update,
    weights: Tensor<1>,
    moments: Vec<Tensor<1>>,
    gradient: Tensor<1>,
) -> (Tensor<1>, Vec<Tensor<1>>) {
    let primitive = |tensor: Tensor<1>| {
        tensor.try_into_primitive::<Flex>().expect("a CPU tensor without autodiff").to_contiguous()
    };
    let (mut weights, gradient) = (primitive(weights), primitive(gradient));
    let mut moments: Vec<_> = moments.into_iter().map(primitive).collect();
    let buffers = moments.iter_mut().map(FlexTensor::storage_mut).collect();
    optimiser::apply(arch, update, weights.storage_mut(), buffers, gradient.storage());
    let tensor = Tensor::from_primitive::<Flex>;
    (tensor(weights), moments.into_iter().map(tensor).collect())
}

impl Tuned for Flex {
    fn convolve(
        x: FlexTensor,
        weight: FlexTensor,
        bias: FlexTensor,
        operation: Convolution,
    ) -> FlexTensor {
        operation.forward([x, weight, bias].map(dense)).0
    }

    fn normalise(
        x: FlexTensor,
        scale: FlexTensor,
        shift: FlexTensor,
        operation: Normalisation,
    ) -> FlexTensor {
        operation.forward([x, scale, shift].map(dense)).0
    }
}

impl<C: CheckpointStrategy> Tuned for Autodiff<Flex, C> {
    fn convolve(
        x: FloatTensor<Self>,
        weight: FloatTensor<Self>,
        bias: FloatTensor<Self>,
        operation: Convolution,
    ) -> FloatTensor<Self> {
        record::<C, _, 3>(operation, [x, weight, bias])
    }

    fn normalise(
        x: FloatTensor<Self>,
        scale: FloatTensor<Self>,
        shift: FloatTensor<Self>,
        operation: Normalisation,
    ) -> FloatTensor<Self> {
        record::<C, _, 3>(operation, [x, scale, shift])
    }
}

/// An operation on `N` tensors in row-major order, with its derivative.
trait Operation<const N: usize>: std::fmt::Debug + Send + 'static {
    /// What the backward pass needs of the forward one.
    type Saved: Clone + std::fmt::Debug + Send + 'static;

    fn forward(&self, inputs: [FlexTensor; N]) -> (FlexTensor, Self::Saved);

    /// The gradients of at least those inputs that are `wanted`.
    fn backward(
        &self,
        saved: Self::Saved,
        gradient: FlexTensor,
        wanted: [bool; N],
    ) -> [Option<FlexTensor>; N];
}

#[derive(Debug)]
struct Node<O>(O);

impl<O: Operation<N>, const N: usize> Backward<Flex, N> for Node<O> {
    type State = O::Saved;

    fn backward(self, ops: Ops<O::Saved, N>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradient = dense(grads.consume::<Flex>(&ops.node));
        let wanted = ops.parents.each_ref().map(Option::is_some);
        let gradients = self.0.backward(ops.state, gradient, wanted);
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let Some(parent) = parent {
                grads.register::<Flex>(parent.id, gradient.expect("this gradient was wanted"));
            }
        }
    }
}

fn record<C: CheckpointStrategy, O: Operation<N>, const N: usize>(
    operation: O,
    inputs: [FloatTensor<Autodiff<Flex, C>>; N],
) -> FloatTensor<Autodiff<Flex, C>> {
    let parents = inputs.each_ref().map(|input| input.node());
    let (output, saved) = operation.forward(inputs.map(|input| dense(input.into_primitive())));
    match Node(operation).prepare::<C>(parents).compute_bound().stateful() {
        OpsKind::Tracked(node) => node.finish(saved, output),
        OpsKind::UnTracked(node) => node.finish(output),
    }
}

/// In row-major order. Unlike `to_contiguous`, this does not copy a view of a flat buffer.
fn dense(tensor: FlexTensor) -> FlexTensor {
    if tensor.is_contiguous() { tensor } else { tensor.to_contiguous() }
}

fn values(tensor: &FlexTensor) -> &[f32] {
    tensor.as_slice().expect("a dense tensor of 32-bit floats")
}

fn tensor(values: Vec<f32>, shape: impl Into<Shape>) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(values, shape))
}

#[derive(Clone, Copy, Debug)]
struct Convolution {
    arch: Arch,
    shape: ConvShape,
    direction: Direction,
}

impl Operation<3> for Convolution {
    type Saved = [FlexTensor; 2];

    fn forward(&self, [x, weight, bias]: [FlexTensor; 3]) -> (FlexTensor, Self::Saved) {
        let Self { arch, ref shape, direction } = *self;
        let y = conv::convolve(arch, shape, direction, values(&x), values(&weight), values(&bias));
        (tensor(y, shape.target_dims(direction, x.shape().num_dims())), [x, weight])
    }

    fn backward(
        &self,
        [x, weight]: Self::Saved,
        dy: FlexTensor,
        wanted: [bool; 3],
    ) -> [Option<FlexTensor>; 3] {
        let Self { arch, ref shape, direction } = *self;
        let (source, target) = shape.source_and_target(direction);
        let dy = values(&dy);
        let dweight = wanted[1].then(|| {
            let (input, output) = match direction {
                Direction::Forward => (values(&x), dy),
                Direction::Transposed => (dy, values(&x)),
            };
            tensor(conv::weight_gradient(arch, shape, input, output), weight.shape())
        });
        // Released first, so that its memory can hold its gradient.
        let x_shape = x.shape();
        drop(x);
        let dx = wanted[0].then(|| {
            let no_bias = vec![0.0; source.channels];
            let dx =
                conv::convolve(arch, shape, direction.reversed(), dy, values(&weight), &no_bias);
            tensor(dx, x_shape)
        });
        let dbias = wanted[2]
            .then(|| tensor(strips::channel_totals(arch, dy, target.channels), [target.channels]));
        [dx, dweight, dbias]
    }
}

#[derive(Clone, Copy, Debug)]
struct Normalisation {
    arch: Arch,
    slope: f32,
}

impl Normalisation {
    fn layer<'a>(&self, scale: &'a FlexTensor, shift: &'a FlexTensor) -> norm::Layer<'a> {
        norm::Layer {
            arch: self.arch,
            scale: values(scale),
            shift: values(shift),
            slope: self.slope,
        }
    }
}

impl Operation<3> for Normalisation {
    type Saved = ([FlexTensor; 3], Vec<norm::Statistics>);

    fn forward(&self, inputs: [FlexTensor; 3]) -> (FlexTensor, Self::Saved) {
        let [x, scale, shift] = &inputs;
        let (y, statistics) = self.layer(scale, shift).forward(values(x), x.shape()[0]);
        (tensor(y, x.shape()), (inputs, statistics))
    }

    fn backward(
        &self,
        saved: Self::Saved,
        dy: FlexTensor,
        _: [bool; 3],
    ) -> [Option<FlexTensor>; 3] {
        let ([x, scale, shift], statistics) = saved;
        let mut gradient = dy.to_contiguous();
        drop(dy);
        let layer = self.layer(&scale, &shift);
        let [dscale, dshift] = layer.backward(values(&x), &statistics, gradient.storage_mut());
        [gradient, tensor(dscale, scale.shape()), tensor(dshift, shift.shape())].map(Some)
    }
}
