//! A Burn backend extension that makes any function on a backend's own tensors one node of the
//! autodiff graph.

use std::any::Any;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, DispatchTensor, Flex, backend_extension};
#[cfg(feature = "gpu")]
use burn_cubecl::Cube;

/// An extension's methods have a fixed number of tensors. Unused places hold a constant.
pub const PLACES: usize = 4;

type Inputs<B> = [FloatTensor<B>; PLACES];
type Forward<B> = Box<dyn FnOnce(Inputs<B>) -> (FloatTensor<B>, Pullback<B>)>;
type InputGradients<B> =
    dyn FnOnce(FloatTensor<B>, [bool; PLACES]) -> Vec<Option<FloatTensor<B>>> + Send;

/// Given the output's gradient and which inputs want theirs, it returns at least those, in order.
/// Inputs beyond its answer get none.
pub struct Pullback<B: Backend>(pub Box<InputGradients<B>>);

/// A [`Forward`] of the backend that the inputs are on.
struct Operation(Box<dyn Any>);

/// Applies `forward` to inputs on the backend `B`. `filler` makes the constant.
pub fn apply<B: Backend>(
    inputs: impl IntoIterator<Item = DispatchTensor>,
    filler: impl Fn() -> DispatchTensor,
    forward: impl FnOnce(Inputs<B>) -> (FloatTensor<B>, Pullback<B>) + 'static,
) -> DispatchTensor {
    let (mut inputs, forward): (_, Forward<B>) = (inputs.into_iter(), Box::new(forward));
    let [a, b, c, d] = [(); PLACES].map(|()| inputs.next().unwrap_or_else(&filler));
    Dispatch::apply(a, b, c, d, Operation(Box::new(forward)))
}

impl Operation {
    fn run<B: Backend>(self, inputs: Inputs<B>) -> (FloatTensor<B>, Pullback<B>) {
        self.0.downcast::<Forward<B>>().expect("the kernels fit the device")(inputs)
    }
}

impl<B: Backend> std::fmt::Debug for Pullback<B> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Pullback")
    }
}

#[backend_extension(Flex, Autodiff, Cube: cfg(feature = "gpu"))]
trait Tuned: Backend {
    fn apply(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        operation: Operation,
    ) -> FloatTensor<Self> {
        operation.run::<Self>([a, b, c, d]).0
    }
}

impl Tuned for Flex {}

#[cfg(feature = "gpu")]
impl Tuned for Cube {}

impl<B: Backend, C: CheckpointStrategy> Tuned for Autodiff<B, C> {
    fn apply(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        operation: Operation,
    ) -> FloatTensor<Self> {
        let inputs = [a, b, c, d];
        let parents = inputs.each_ref().map(|input| input.node());
        let (output, pullback) = operation.run::<B>(inputs.map(|input| input.into_primitive()));
        pullback.prepare::<C>(parents).compute_bound().stateless(output)
    }
}

impl<B: Backend> Backward<B, PLACES> for Pullback<B> {
    type State = ();

    fn backward(self, ops: Ops<(), PLACES>, grads: &mut Gradients, _: &mut Checkpointer) {
        let wanted = ops.parents.each_ref().map(Option::is_some);
        let gradients = self.0(grads.consume::<B>(&ops.node), wanted);
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, gradient.expect("this gradient was wanted"));
            }
        }
    }
}
