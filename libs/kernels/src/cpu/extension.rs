//! A Burn backend extension that makes any function on slices one node of the autodiff graph.

use std::ops::Deref;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::flex::FlexTensor;
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, Dispatch, DispatchTensor, Flex, TensorMetadata, backend_extension,
};
use burn::tensor::{Device, Shape, Tensor, TensorData};

/// An extension's methods have a fixed number of tensors. Unused places hold a constant.
const PLACES: usize = 4;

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
        self.0.into_data().try_into_vec().expect("32-bit floats")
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
    let operation = Operation(Box::new(move |inputs| {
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
    }));
    let mut inputs = inputs.into_iter();
    let [a, b, c, d] =
        [(); PLACES].map(|()| inputs.next().unwrap_or_else(|| constant(vec![0.0]).into_dispatch()));
    Tensor::from_dispatch(Dispatch::apply(a, b, c, d, operation))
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
    let operation = Operation(Box::new(|[values, ..]| (values, Pullback(Box::new(pullback)))));
    let [c, d] = [(); 2].map(|()| constant(vec![0.0]).into_dispatch());
    Tensor::from_dispatch(Dispatch::apply(values.into_dispatch(), beside, c, d, operation))
}

/// A flat tensor that wants no gradient.
pub fn constant(values: Vec<f32>) -> Tensor<1> {
    let len = values.len();
    Tensor::from_data(TensorData::new(values, [len]), &Device::flex())
}

type Forward = dyn FnOnce([FlexTensor; PLACES]) -> (FlexTensor, Pullback);
type InputGradients = dyn FnOnce(FlexTensor, [bool; PLACES]) -> Vec<Option<FlexTensor>> + Send;

struct Operation(Box<Forward>);

struct Pullback(Box<InputGradients>);

impl std::fmt::Debug for Pullback {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Pullback")
    }
}

#[backend_extension(Flex, Autodiff)]
trait Tuned: Backend {
    fn apply(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        operation: Operation,
    ) -> FloatTensor<Self>;
}

impl Tuned for Flex {
    fn apply(
        a: FlexTensor,
        b: FlexTensor,
        c: FlexTensor,
        d: FlexTensor,
        operation: Operation,
    ) -> FlexTensor {
        operation.0([a, b, c, d]).0
    }
}

impl<C: CheckpointStrategy> Tuned for Autodiff<Flex, C> {
    fn apply(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        operation: Operation,
    ) -> FloatTensor<Self> {
        let inputs = [a, b, c, d];
        let parents = inputs.each_ref().map(|input| input.node());
        let (output, pullback) = operation.0(inputs.map(|input| input.into_primitive()));
        pullback.prepare::<C>(parents).compute_bound().stateless(output)
    }
}

impl Backward<Flex, PLACES> for Pullback {
    type State = ();

    fn backward(self, ops: Ops<(), PLACES>, grads: &mut Gradients, _: &mut Checkpointer) {
        let wanted = ops.parents.each_ref().map(Option::is_some);
        let gradients = self.0(grads.consume::<Flex>(&ops.node), wanted);
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let Some(parent) = parent {
                grads.register::<Flex>(parent.id, gradient.expect("this gradient was wanted"));
            }
        }
    }
}
