//! Each operation in Burn's own operations.

use burn::tensor::activation::leaky_relu;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions};
use burn::tensor::{Shape, Tensor, module};

use crate::update::{ADAM_BETA_2, ADAM_EPSILON};
use crate::window::{ConvShape, Direction};
use crate::{NORM_EPSILON, Rule, Update, Window};

pub fn convolve<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<D>,
    bias: Option<Tensor<1>>,
    shape: ConvShape,
    direction: Direction,
) -> Tensor<D> {
    let Window { stride, padding, dilation } = shape.window;
    let (x, weight) = (x.movedim(D - 1, 1), weight.movedim(D - 1, 1));
    let y: Tensor<D> = match (D, direction) {
        (4, _) => {
            let [stride, padding, dilation] = [stride, padding, dilation].map(|[_, r, c]| [r, c]);
            let (x, weight) = (same_rank(x), same_rank(weight));
            same_rank(match direction {
                Direction::Forward => {
                    module::conv2d(x, weight, bias, ConvOptions::new(stride, padding, dilation, 1))
                }
                Direction::Transposed => {
                    let options = ConvTransposeOptions::new(stride, padding, [0; 2], dilation, 1);
                    module::conv_transpose2d(x, weight, bias, options)
                }
            })
        }
        (_, Direction::Forward) => {
            let options = ConvOptions::new(stride, padding, dilation, 1);
            same_rank(module::conv3d(same_rank(x), same_rank(weight), bias, options))
        }
        (_, Direction::Transposed) => {
            let options = ConvTransposeOptions::new(stride, padding, [0; 3], dilation, 1);
            same_rank(module::conv_transpose3d(same_rank(x), same_rank(weight), bias, options))
        }
    };
    y.movedim(1, D - 1)
}

/// Tells the compiler that two ranks are equal, which it cannot see from a `match`.
fn same_rank<const A: usize, const B: usize>(tensor: Tensor<A>) -> Tensor<B> {
    assert_eq!(A, B);
    Tensor::from_dispatch(tensor.into_dispatch())
}

pub fn instance_norm_leaky<const D: usize>(
    x: Tensor<D>,
    scale: Tensor<1>,
    shift: Tensor<1>,
    slope: f32,
) -> Tensor<D> {
    let shape: Shape = x.shape();
    let x: Tensor<3> = x.flatten(1, D - 2);
    let centred = x.clone() - x.mean_dim(1);
    let deviation = (centred.clone().square().mean_dim(1) + NORM_EPSILON).sqrt();
    let y = centred / deviation * scale.unsqueeze() + shift.unsqueeze();
    leaky_relu(y, slope.into()).reshape(shape)
}

pub fn update(
    update: Update,
    weights: Tensor<1>,
    moments: Vec<Tensor<1>>,
    gradient: Tensor<1>,
) -> (Tensor<1>, Vec<Tensor<1>>) {
    let Update { rule, rate, momentum, weight_decay, gradient_scale, .. } = update;
    let gradient = gradient * gradient_scale;
    let mut moments = moments.into_iter();
    let mut decayed = |decay: f32| moments.next().expect("the moments were counted") * decay;
    if rule == Rule::AdamW {
        let first = decayed(momentum) + gradient.clone() * (1.0 - momentum);
        let second = decayed(ADAM_BETA_2) + gradient.square() * (1.0 - ADAM_BETA_2);
        let [unbias_first, unbias_second] = update.adam_corrections();
        let root = (second.clone() * unbias_second).sqrt() + ADAM_EPSILON;
        let change = first.clone() * (rate * unbias_first) / root;
        return (weights * (1.0 - rate * weight_decay) - change, vec![first, second]);
    }
    let gradient = gradient + weights.clone() * weight_decay;
    let velocity = decayed(momentum) + gradient.clone();
    let direction = match rule {
        Rule::Nesterov => gradient + velocity.clone() * momentum,
        _ => velocity.clone(),
    };
    (weights - direction * rate, vec![velocity])
}
