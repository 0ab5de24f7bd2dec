//! Each operation in Burn's own operations. Pooling and large attention also serve on GPUs.

use burn::tensor::ops::{ConvOptions, ConvTransposeOptions, DeformConvOptions};
use burn::tensor::{Int, Tensor, TensorData, activation, module};

use crate::update::{ADAM_BETA_2, ADAM_EPSILON};
use crate::window::{ConvShape, Direction};
use crate::{
    ACROSS_REGIONS, Activation, Dropout, Kernels, Map, Moments, NORM_EPSILON, Rearrangement, Rule,
    ScoreBias, Update, Window,
};

pub fn convolve(
    x: Map,
    weight: Tensor<5>,
    bias: Option<Tensor<1>>,
    shape: ConvShape,
    direction: Direction,
) -> Map {
    if direction == Direction::Forward {
        return grouped(x, weight, bias, shape, 1);
    }
    let Window { stride, padding, dilation, .. } = shape.window;
    if shape.is_flat() {
        let options = ConvTransposeOptions::new(
            in_plane(stride),
            in_plane(padding),
            [0; 2],
            in_plane(dilation),
            1,
        );
        from_2d(module::conv_transpose2d(to_2d(x), to_2d(weight), bias, options))
    } else {
        let options = ConvTransposeOptions::new(stride, padding, [0; 3], dilation, 1);
        module::conv_transpose3d(x.movedim(4, 1), weight.movedim(4, 1), bias, options).movedim(1, 4)
    }
}

pub fn depthwise(x: Map, weight: Tensor<5>, bias: Option<Tensor<1>>, shape: ConvShape) -> Map {
    grouped(x, weight, bias, shape, shape.input.channels)
}

fn grouped(
    x: Map,
    weight: Tensor<5>,
    bias: Option<Tensor<1>>,
    shape: ConvShape,
    groups: usize,
) -> Map {
    let Window { stride, padding, padding_after, dilation } = shape.window;
    let padding = [0, 1, 2].map(|axis| (padding[axis], padding_after[axis]));
    if shape.is_flat() {
        let options = ConvOptions::new_with_padding(
            in_plane(stride),
            in_plane(padding),
            in_plane(dilation),
            groups,
        );
        from_2d(module::conv2d(to_2d(x), to_2d(weight), bias, options))
    } else {
        // In 3D, Burn pads only evenly.
        let even = padding.map(|(before, after)| before.min(after));
        let x = (0..3).fold(x, |x, axis| {
            let zeros = |len| {
                let mut dims = x.dims();
                dims[axis + 1] = len - even[axis];
                (len > even[axis]).then(|| Map::zeros(dims, &x.device()))
            };
            match (zeros(padding[axis].0), zeros(padding[axis].1)) {
                (Some(before), _) => Tensor::cat(vec![before, x], axis + 1),
                (_, Some(after)) => Tensor::cat(vec![x, after], axis + 1),
                _ => x,
            }
        });
        let options = ConvOptions::new(stride, even, dilation, groups);
        module::conv3d(x.movedim(4, 1), weight.movedim(4, 1), bias, options).movedim(1, 4)
    }
}

pub fn deformable_depthwise(x: Map, offsets: Map, weight: Tensor<5>, shape: ConvShape) -> Map {
    let Window { stride, padding, dilation, .. } = shape.window;
    let options = DeformConvOptions::new(
        in_plane(stride),
        in_plane(padding),
        in_plane(dilation),
        shape.input.channels,
        1,
    );
    from_2d(module::deform_conv2d(to_2d(x), to_2d(offsets), to_2d(weight), None, None, options))
}

fn in_plane<T>([_, rows, columns]: [T; 3]) -> [T; 2] {
    [rows, columns]
}

/// To Burn's (sample, channel, row, column).
fn to_2d(map: Map) -> Tensor<4> {
    map.squeeze_dim::<4>(1).movedim(3, 1)
}

fn from_2d(tensor: Tensor<4>) -> Map {
    tensor.movedim(1, 3).unsqueeze_dim(1)
}

pub fn normalise(x: Map, affine: [Tensor<1>; 2], group: usize, slope: f32) -> (Map, Moments) {
    let dims @ [samples, depth, rows, columns, channels] = x.dims();
    if samples > group && samples % group != 0 {
        let whole = samples - samples % group;
        let [(y, most), (last_y, last)] = [0..whole, whole..samples]
            .map(|part| normalise(x.clone().slice(part), affine.clone(), group, slope));
        let join = |most, last| Tensor::cat(vec![most, last], 0);
        let moments = Moments {
            mean: join(most.mean, last.mean),
            variance: join(most.variance, last.variance),
        };
        return (Tensor::cat(vec![y, last_y], 0), moments);
    }
    let groups = samples.div_ceil(group);
    // One axis at a time: a single 32-bit sum over a whole volume loses too many digits.
    let x = x.reshape([groups, samples / groups * depth, rows, columns, channels]);
    let (y, moments) = standardise(x, &[3, 2, 1], affine, NORM_EPSILON);
    let [mean, variance] =
        moments.map(|moment| moment.without_autodiff().reshape([groups, channels]));
    (activation::leaky_relu(y, slope.into()).reshape(dims), Moments { mean, variance })
}

pub fn layer_norm(x: Map, affine: [Tensor<1>; 2], epsilon: f32) -> Map {
    standardise(x, &[4], affine, epsilon.into()).0
}

/// Along some axes, with a scale and shift per channel. Also returns the mean and the variance.
fn standardise(
    x: Map,
    axes: &[usize],
    [scale, shift]: [Tensor<1>; 2],
    epsilon: f64,
) -> (Map, [Map; 2]) {
    let average = |map: Map| axes.iter().fold(map, |map, &axis| map.mean_dim(axis));
    let mean = average(x.clone());
    let centred = x - mean.clone();
    let variance = average(centred.clone().square());
    let y = centred / (variance.clone() + epsilon).sqrt() * scale.unsqueeze() + shift.unsqueeze();
    (y, [mean, variance])
}

pub fn activate(x: Map, activation: Activation) -> Map {
    match activation {
        Activation::Relu => activation::relu(x),
        Activation::Gelu => activation::gelu(x),
        Activation::Silu => activation::silu(x),
    }
}

pub fn dropout(x: Map, dropout: Dropout) -> Map {
    let mask = dropout.mask(x.dims()).into_iter().map(|stays| f32::from(stays) * dropout.gain());
    Map::from_data(TensorData::new(mask.collect(), x.dims()), &x.device()) * x
}

pub fn softmax(x: Tensor<3>) -> Tensor<3> {
    activation::softmax(x, 2)
}

pub fn attention(inputs: [Tensor<4>; 3], bias: ScoreBias) -> Tensor<4> {
    attention_by_products(Kernels::Plain, inputs, bias)
}

/// With a matrix of scores, and the softmax of these kernels.
pub fn attention_by_products(
    kernels: Kernels,
    inputs: [Tensor<4>; 3],
    bias: ScoreBias,
) -> Tensor<4> {
    let [queries, keys, values] = inputs.map(|tensor| tensor.swap_dims(1, 2));
    let [groups, heads, count, features] = queries.dims();
    let mut scores = (queries / (features as f64).sqrt()).matmul(keys.swap_dims(2, 3));
    let dtype = scores.dtype();
    if let Some(table) = bias.table {
        scores = scores + table.cast(dtype).unsqueeze();
    }
    if let Some(regions) = bias.regions {
        let windows = regions.len() / count;
        let regions: Vec<f32> = regions.iter().map(|&region| region.into()).collect();
        let regions =
            kernels.constant(&regions, [1, windows, 1, count, 1], &scores.device()).cast(dtype);
        let penalty =
            (regions.clone() - regions.swap_dims(3, 4)).abs().clamp_max(1.0) * ACROSS_REGIONS;
        let by_window = scores.reshape([groups / windows, windows, heads, count, count]);
        scores = (by_window + penalty).reshape([groups, heads, count, count]);
    }
    let dims = scores.dims();
    kernels.softmax(scores.flatten(0, 1)).reshape(dims).matmul(values).swap_dims(1, 2)
}

pub fn channel_means(x: Map) -> Map {
    let [samples, .., channels] = x.dims();
    x.flatten::<3>(1, 3).mean_dim(1).reshape([samples, 1, 1, 1, channels])
}

pub fn scale_channels(x: Map, factors: Map) -> Map {
    x * factors
}

pub fn beside(maps: [Map; 2]) -> Map {
    Tensor::cat(maps.into(), 4)
}

pub fn rearrange(x: Map, plan: &Rearrangement) -> Map {
    let (dims @ [samples, .., channels], device) = (x.dims(), x.device());
    let pixels =
        Tensor::cat(vec![x.flatten::<3>(1, 3), Tensor::zeros([samples, 1, channels], &device)], 1);
    let sources: Vec<i32> = plan.sources.iter().map(|&source| source as i32).collect();
    pixels
        .select(1, Tensor::<1, Int>::from_data(&sources[..], &device))
        .reshape(plan.target_dims(dims))
}

pub fn max_of_runs(x: Map, run: usize) -> Map {
    let [samples, depth, rows, columns, channels] = x.dims();
    let runs = x.reshape([samples * depth * rows * columns / run, run, channels]);
    runs.max_dim(1).reshape([samples, depth, rows, columns / run, channels])
}

pub fn split(flat: Tensor<1>, lens: &[usize]) -> Vec<Tensor<1>> {
    let starts = lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len)));
    starts.zip(lens).map(|(start, &len)| flat.clone().narrow(0, start, len)).collect()
}

pub fn join(parts: Vec<Tensor<1>>) -> Tensor<1> {
    Tensor::cat(parts, 0)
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
