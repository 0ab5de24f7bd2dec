//! Trying each operation on a device, against its plain definition on the CPU.

use burn::tensor::{DType, Device, Tensor, TensorData};
use willis_random::Key;

use crate::{
    Activation, DeviceKey, Dropout, Kernels, Map, Rearrangement, Rule, ScoreBias, Targets, Update,
    Window, points,
};

/// Of operations in 32 bits.
const EXACT: f32 = 1e-4;
/// Of products that a GPU may take with the 11 significant bits of TF32.
const ROUNDED: f32 = 5e-3;
/// Of all operations whose activations have the 8 significant bits of bf16.
const HALVED: f32 = 2e-2;
/// What bf16 keeps of a 32-bit value.
pub const BF16_BITS: u32 = !0xffff;

/// How far a device's result is from the expected one.
#[derive(Clone, Debug)]
pub struct Difference {
    /// What was tried.
    pub name: String,
    /// Relative. Not a number if the device failed, or gave one.
    pub error: f32,
    /// The most that rounding explains.
    pub tolerance: f32,
}

impl Difference {
    /// Whether rounding explains it.
    pub fn is_tolerable(&self) -> bool {
        self.error <= self.tolerance
    }
}

type Operation = Box<dyn Fn(Kernels, &Operands) -> Map>;

/// Random inputs, as leaves of the graph.
struct Operands {
    maps: Vec<Map>,
    dtype: DType,
}

impl Operands {
    fn activation(&self, index: usize) -> Map {
        self.maps[index].clone().cast(self.dtype)
    }

    fn weight(&self, index: usize) -> Map {
        self.maps[index].clone()
    }

    fn vector(&self, index: usize) -> Tensor<1> {
        flat(&self.maps[index])
    }
}

/// In value and in every gradient, with activations of this type. The sizes are odd, and the inputs strided.
pub fn check_operations(kernels: Kernels, device: &Device, dtype: DType) -> Vec<Difference> {
    let is_half = dtype != DType::F32;
    let compare = |name: &str, tolerance, results: &dyn Fn(Kernels, &Device) -> Vec<Vec<f32>>| {
        let (found, expected) =
            (results(kernels, device), results(Kernels::Plain, &Device::flex()));
        let errors = found.iter().zip(&expected).flat_map(|(found, expected)| {
            let scale = expected.iter().fold(1.0, |largest, value| value.abs().max(largest));
            (0..expected.len()).map(move |index| {
                (found.get(index).unwrap_or(&f32::NAN) - expected[index]).abs() / scale
            })
        });
        Difference {
            name: name.into(),
            error: errors.max_by(f32::total_cmp).unwrap_or(f32::NAN),
            tolerance,
        }
    };
    let operations = operations().into_iter().map(|(name, tolerance, inputs, operation)| {
        let (name, tolerance) =
            if is_half { (format!("{name} in bf16"), HALVED) } else { (name.into(), tolerance) };
        compare(&name, tolerance, &|kernels, device| {
            let random = |index, dims| random(index, dims, is_half, device).autodiff();
            let maps = (0..).zip(&inputs).map(|(index, &dims)| random(index, dims).require_grad());
            let dtype = if matches!(kernels, Kernels::Plain) { DType::F32 } else { dtype };
            let operands = Operands { maps: maps.collect(), dtype };
            let y = operation(kernels, &operands).cast(DType::F32);
            let gradients =
                flat(&(y.clone() * random(inputs.len(), y.dims()))).sum_dim(0).backward();
            let gradients = operands.maps.iter().map(|own| own.grad(&gradients).map(values));
            gradients.map(Option::unwrap_or_default).chain([values(y)]).collect()
        })
    });
    let updates =
        [Rule::Sgd, Rule::Nesterov, Rule::AdamW].into_iter().filter(|_| !is_half).map(|rule| {
            compare(&format!("{rule:?} update"), EXACT, &|kernels, device| {
                let buffer = |index| flat(&random(index, [1, 1, 1, 1, 1001], false, device));
                let update = Update {
                    rule,
                    step: 3,
                    rate: 0.1,
                    momentum: 0.9,
                    weight_decay: 0.01,
                    gradient_scale: 0.5,
                };
                let moments = (0..rule.moments()).map(|index| buffer(2 + index).square()).collect();
                let (weights, moments) = kernels.update(update, buffer(0), moments, buffer(1));
                moments.into_iter().chain([weights]).map(values).collect()
            })
        });
    operations.chain(updates).collect()
}

/// If `is_rounded`, bf16 holds the values exactly, and so both sides agree on signs and on maxima.
fn random(
    index: usize,
    [samples, depth, rows, columns, channels]: [usize; 5],
    is_rounded: bool,
    device: &Device,
) -> Map {
    let (mut stream, stored) =
        (Key::new(index as u64).stream(), [samples, channels, depth, rows, columns]);
    let kept = if is_rounded { BF16_BITS } else { !0 };
    let value = |_: usize| f32::from_bits(stream.normal().to_bits() & kept);
    let values: Vec<f32> = (0..stored.iter().product()).map(value).collect();
    Map::from_data(TensorData::new(values, stored), device).movedim(1, 4)
}

fn flat(map: &Map) -> Tensor<1> {
    map.clone().flatten(0, 4)
}

/// None if the device failed.
fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap_or_default()
}

/// Each with its tolerance and the sizes of its inputs.
fn operations() -> Vec<(&'static str, f32, Vec<[usize; 5]>, Operation)> {
    type Convolve = fn(Kernels, Map, Tensor<5>, Option<Tensor<1>>, Window) -> Map;
    let (image, volume, vector) = ([3, 1, 13, 11, 16], [2, 5, 7, 9, 16], |len| [1, 1, 1, 1, len]);
    let convolution = |kind: Convolve, stride, padding| -> Operation {
        Box::new(move |kernels, own| {
            kind(
                kernels,
                own.activation(0),
                own.weight(1),
                Some(own.vector(2)),
                Window::new(stride, padding),
            )
        })
    };
    let dense = |name, x, [deep, high, wide]: [usize; 3], stride| {
        (
            name,
            ROUNDED,
            vec![x, [24, deep, high, wide, 16], vector(24)],
            convolution(Kernels::conv, stride, [deep / 2, high / 2, wide / 2]),
        )
    };
    let activation = |name, function| -> (_, _, _, Operation) {
        (
            name,
            EXACT,
            vec![image],
            Box::new(move |kernels, own| kernels.activate(own.activation(0), function)),
        )
    };
    let attention = |is_biased: bool| -> Operation {
        Box::new(move |kernels, own| {
            let regions = is_biased.then(|| (0..2 * 21).map(|token| token % 5 / 3).collect());
            let bias = ScoreBias {
                table: own.maps.get(3).map(|table| table.clone().flatten(0, 2)),
                regions,
            };
            kernels
                .attention([0, 1, 2].map(|index| own.activation(index).squeeze_dim(0)), bias)
                .unsqueeze()
        })
    };
    let loss = |may_overlap: bool| -> Operation {
        let outputs = vec![vec![0], vec![1], if may_overlap { vec![1, 2] } else { vec![2] }];
        let targets = Targets { outputs, may_overlap, ignored: Some(3), is_squared: may_overlap };
        Box::new(move |kernels, own| {
            let (logits, dims) = (own.activation(0), [3, 1, 13, 11, 1]);
            let classes =
                Vec::from_iter((0..3 * 13 * 11).map(|pixel| (pixel * pixel % 7 % 4) as f32));
            let classes = Map::from_data(TensorData::new(classes, dims), &logits.device());
            kernels.loss_sums(logits, classes, &targets).unsqueeze()
        })
    };
    let (tokens, affine) = ([1, 4, 21, 3, 8], vec![image, vector(16), vector(16)]);
    let doubling = Rearrangement::new(
        [1, 13, 11],
        [1, 27, 22],
        points([1, 27, 22]).map(|at| at.map(|own| own / 2)),
    );
    let dilated = Window { dilation: [1, 2, 2], ..Window::new([1; 3], [0, 2, 2]) };
    vec![
        dense("2D convolution", image, [1, 3, 3], [1; 3]),
        dense("strided 2D convolution", image, [1, 3, 3], [1, 2, 2]),
        dense("linear layer", image, [1; 3], [1; 3]),
        dense("3D convolution", volume, [3; 3], [1; 3]),
        dense("strided 3D convolution", volume, [3; 3], [2; 3]),
        dense("strided 3D shortcut", volume, [1; 3], [2; 3]),
        (
            "transposed convolution",
            ROUNDED,
            vec![volume, [16, 2, 2, 2, 5], vector(5)],
            convolution(Kernels::conv_transposed, [2; 3], [0; 3]),
        ),
        (
            "depthwise convolution",
            EXACT,
            vec![image, [16, 1, 3, 3, 1], vector(16)],
            convolution(Kernels::depthwise, [1, 2, 1], [0, 1, 1]),
        ),
        (
            "deformable convolution",
            EXACT,
            vec![image, [3, 1, 13, 11, 18], [16, 1, 3, 3, 1]],
            Box::new(move |kernels, own| {
                kernels.deformable_depthwise(
                    own.activation(0),
                    own.activation(1),
                    own.weight(2),
                    dilated,
                )
            }),
        ),
        (
            "instance and batch norm",
            EXACT,
            affine.clone(),
            Box::new(|kernels, own| {
                kernels.normalise(own.activation(0), [own.vector(1), own.vector(2)], 2, 0.01).0
            }),
        ),
        (
            "layer norm",
            EXACT,
            affine,
            Box::new(|kernels, own| {
                kernels.layer_norm(own.activation(0), [own.vector(1), own.vector(2)], 1e-5)
            }),
        ),
        activation("ReLU", Activation::Relu),
        activation("GELU", Activation::Gelu),
        activation("SiLU", Activation::Silu),
        (
            "softmax",
            EXACT,
            vec![image],
            Box::new(|kernels, own| kernels.softmax(own.activation(0).flatten(0, 2)).unsqueeze()),
        ),
        ("attention", ROUNDED, vec![tokens; 3], attention(false)),
        (
            "window attention",
            ROUNDED,
            vec![tokens, tokens, tokens, [1, 1, 3, 21, 21]],
            attention(true),
        ),
        ("attention over many tokens", ROUNDED, vec![[1, 2, 200, 2, 40]; 3], attention(false)),
        ("attention with many features", ROUNDED, vec![[1, 2, 21, 2, 72]; 3], attention(false)),
        (
            "scaling channels by their means",
            EXACT,
            vec![image; 2],
            Box::new(|kernels, own| {
                kernels.scale_channels(own.activation(0), kernels.channel_means(own.activation(1)))
            }),
        ),
        (
            "joining channels",
            EXACT,
            vec![image, [3, 1, 13, 11, 6]],
            Box::new(|kernels, own| kernels.beside([0, 1].map(|index| own.activation(index)))),
        ),
        (
            "resizing",
            EXACT,
            vec![image],
            Box::new(move |kernels, own| kernels.rearrange(own.activation(0), &doubling)),
        ),
        (
            "dropout",
            EXACT,
            vec![image],
            Box::new(|kernels, own| {
                let x = own.activation(0);
                let key = &DeviceKey::new(Key::new(5), &x.device().without_autodiff());
                kernels.dropout(x, Dropout { rate: 0.3, key, site: "block.drop", first_slot: 4 })
            }),
        ),
        ("the loss of labels", EXACT, vec![[3, 1, 13, 11, 3]], loss(false)),
        ("the loss of regions", EXACT, vec![[3, 1, 13, 11, 3]], loss(true)),
        (
            "pooling",
            EXACT,
            vec![volume],
            Box::new(|kernels, own| kernels.max_of_runs(own.activation(0), 3)),
        ),
    ]
}
