//! Each operation of [`crate::Kernels`]: what it computes, and what its backward pass keeps.

use burn::tensor::Tensor;
use pulp::Arch;

use super::channels::Part;
use super::extension::{Values, constant, differentiable};
use super::{
    activation, attention, channels, conv, deformable, depthwise, layer_norm, norm, optimiser,
    pixels, softmax, strips, with_simd,
};
use crate::window::{ConvShape, Direction};
use crate::{Activation, Dropout, Map, Moments, Rearrangement, ScoreBias, Update};

fn or_zeros(bias: Option<Tensor<1>>, channels: usize) -> Tensor<1> {
    bias.unwrap_or_else(|| constant(vec![0.0; channels]))
}

pub fn convolve(
    arch: Arch,
    x: Map,
    weight: Tensor<5>,
    bias: Option<Tensor<1>>,
    shape: ConvShape,
    direction: Direction,
) -> Map {
    let (source, target) = shape.source_and_target(direction);
    let inputs = [
        x.into_dispatch(),
        weight.into_dispatch(),
        or_zeros(bias, target.channels).into_dispatch(),
    ];
    differentiable(inputs, shape.target_dims(direction), move |[x, weight, bias]| {
        let y = conv::convolve(arch, &shape, direction, &x, &weight, &bias);
        (y.into(), move |dy: Values, wanted: [bool; 3]| {
            let dweight = wanted[1].then(|| match direction {
                Direction::Forward => conv::weight_gradient(arch, &shape, &x, &dy),
                Direction::Transposed => conv::weight_gradient(arch, &shape, &dy, &x),
            });
            // Released first, so that its memory can hold its gradient.
            drop(x);
            let no_bias = vec![0.0; source.channels];
            let dx = wanted[0].then(|| {
                conv::convolve(arch, &shape, direction.reversed(), &dy, &weight, &no_bias)
            });
            [dx, dweight, wanted[2].then(|| strips::channel_totals(arch, &dy, target.channels))]
        })
    })
}

pub fn depthwise(
    arch: Arch,
    x: Map,
    weight: Tensor<5>,
    bias: Option<Tensor<1>>,
    shape: ConvShape,
) -> Map {
    let channels = shape.input.channels;
    let inputs = [
        x.into_dispatch(),
        by_tap(weight).into_dispatch(),
        or_zeros(bias, channels).into_dispatch(),
    ];
    let convolve = move |direction, source: &[f32], weight: &[f32], bias: &[f32]| {
        with_simd!(arch, |simd| depthwise::convolve(simd, &shape, direction, source, weight, bias))
    };
    differentiable(inputs, shape.target_dims(Direction::Forward), move |[x, weight, bias]| {
        (
            convolve(Direction::Forward, &x, &weight, &bias).into(),
            move |dy: Values, wanted: [bool; 3]| {
                let dweight =
                    with_simd!(arch, |simd| depthwise::weight_gradient(simd, &shape, &x, &dy));
                drop(x);
                let dx = convolve(Direction::Transposed, &dy, &weight, &vec![0.0; channels]);
                [
                    Some(dx),
                    Some(dweight),
                    wanted[2].then(|| strips::channel_totals(arch, &dy, channels)),
                ]
            },
        )
    })
}

pub fn deformable_depthwise(
    arch: Arch,
    x: Map,
    offsets: Map,
    weight: Tensor<5>,
    shape: ConvShape,
) -> Map {
    let inputs = [x.into_dispatch(), offsets.into_dispatch(), by_tap(weight).into_dispatch()];
    differentiable(inputs, shape.target_dims(Direction::Forward), move |[x, offsets, weight]| {
        let y = with_simd!(arch, |simd| deformable::forward(simd, &shape, [&x, &offsets, &weight]));
        (y.into(), move |dy: Values, _| {
            with_simd!(arch, |simd| deformable::backward(
                simd,
                &shape,
                [&x, &offsets, &weight],
                &dy
            ))
            .map(Some)
        })
    })
}

/// A depthwise weight as (tap, channel), so that vectors run over channels.
fn by_tap(weight: Tensor<5>) -> Tensor<2> {
    weight.flatten::<2>(1, 4).transpose()
}

pub fn normalise(
    arch: Arch,
    x: Map,
    [scale, shift]: [Tensor<1>; 2],
    group: usize,
    slope: f32,
) -> (Map, Moments) {
    let dims @ [.., channels] = x.dims();
    let group_len = group * dims[1..].iter().product::<usize>();
    let statistics =
        norm::Statistics::of_groups(arch, &Values::read(x.clone()), channels, group_len);
    let by_group = |of: fn(&norm::Statistics) -> &Vec<f32>| {
        constant(statistics.iter().flat_map(of).copied().collect())
            .reshape([statistics.len(), channels])
    };
    let moments = Moments {
        mean: by_group(|group| &group.mean),
        variance: by_group(|group| &group.variance),
    };
    let y = differentiable(
        [x.into_dispatch(), scale.into_dispatch(), shift.into_dispatch()],
        dims,
        move |[x, scale, shift]| {
            let layer = norm::Layer {
                arch,
                scale: &scale,
                shift: &shift,
                slope,
                group_len,
                statistics: &statistics,
            };
            (layer.forward(&x).into(), move |dy: Values, _| {
                let layer = norm::Layer {
                    arch,
                    scale: &scale,
                    shift: &shift,
                    slope,
                    group_len,
                    statistics: &statistics,
                };
                let mut gradient = dy.into_vec();
                let [dscale, dshift] = layer.backward(&x, &mut gradient);
                [gradient, dscale, dshift].map(Some)
            })
        },
    );
    (y, moments)
}

pub fn layer_norm(arch: Arch, x: Map, [scale, shift]: [Tensor<1>; 2], epsilon: f32) -> Map {
    let dims = x.dims();
    differentiable(
        [x.into_dispatch(), scale.into_dispatch(), shift.into_dispatch()],
        dims,
        move |[x, scale, shift]| {
            let y = with_simd!(arch, |simd| layer_norm::forward(simd, &x, &scale, &shift, epsilon));
            (y.into(), move |dy: Values, _| {
                let mut gradient = dy.into_vec();
                let [dscale, dshift] = with_simd!(arch, |simd| layer_norm::backward(
                    simd,
                    &x,
                    &scale,
                    epsilon,
                    &mut gradient
                ));
                [gradient, dscale, dshift].map(Some)
            })
        },
    )
}

pub fn activate(arch: Arch, x: Map, function: Activation) -> Map {
    let dims = x.dims();
    differentiable([x.into_dispatch()], dims, move |[x]| {
        let y = Values::from(with_simd!(arch, |simd| activation::forward(simd, function, &x)));
        // A ReLU's output tells its slope too, and the next layer keeps that anyway.
        let kept = if function == Activation::Relu { y.clone() } else { x };
        (y, move |dy: Values, _| {
            let mut gradient = dy.into_vec();
            with_simd!(arch, |simd| activation::backward(simd, function, &kept, &mut gradient));
            [Some(gradient)]
        })
    })
}

pub fn dropout(arch: Arch, x: Map, dropout: Dropout) -> Map {
    let (dims, mask, gain) = (x.dims(), dropout.mask(x.dims()), dropout.gain());
    differentiable([x.into_dispatch()], dims, move |[x]| {
        let apply = move |values: Values| {
            let mut values = values.into_vec();
            activation::mask(arch, &mut values, &mask, gain);
            values
        };
        (apply(x).into(), move |dy: Values, _| [Some(apply(dy))])
    })
}

pub fn softmax(arch: Arch, x: Tensor<3>) -> Tensor<3> {
    let dims @ [.., len] = x.dims();
    differentiable([x.into_dispatch()], dims, move |[x]| {
        let mut y = x.into_vec();
        with_simd!(arch, |simd| softmax::forward(simd, &mut y, len));
        let y = Values::from(y);
        (y.clone(), move |dy: Values, _| {
            let mut gradient = dy.into_vec();
            with_simd!(arch, |simd| softmax::backward(simd, &y, &mut gradient, len));
            [Some(gradient)]
        })
    })
}

pub fn attention(
    arch: Arch,
    [queries, keys, values]: [Tensor<4>; 3],
    bias: ScoreBias,
) -> Tensor<4> {
    let dims @ [_, query_count, heads, features] = queries.dims();
    let (key_count, has_table, regions) = (keys.dims()[1], bias.table.is_some(), bias.regions);
    let layer = attention::Layer { query_count, key_count, heads, features, has_table, regions };
    let table =
        bias.table.map_or_else(|| constant(vec![0.0]).into_dispatch(), Tensor::into_dispatch);
    differentiable(
        [queries.into_dispatch(), keys.into_dispatch(), values.into_dispatch(), table],
        dims,
        move |inputs| {
            let slices = inputs.each_ref().map(|input| &**input);
            let [y, divisors] = with_simd!(arch, |simd| layer.forward(simd, slices));
            let y = Values::from(y);
            (y.clone(), move |dy: Values, _| {
                let slices = inputs.each_ref().map(|input| &**input);
                with_simd!(arch, |simd| layer.backward(simd, slices, [&y, &divisors], &dy))
            })
        },
    )
}

pub fn rearrange(_: Arch, x: Map, plan: &Rearrangement) -> Map {
    let (dims @ [.., channels], plan) = (x.dims(), plan.clone());
    differentiable([x.into_dispatch()], plan.target_dims(dims), move |[x]| {
        (pixels::rearrange(&plan, &x, channels).into(), move |dy: Values, _| {
            [Some(pixels::add_back(&plan, &dy, channels))]
        })
    })
}

pub fn max_of_runs(arch: Arch, x: Map, run: usize) -> Map {
    let [samples, depth, rows, columns, channels] = x.dims();
    differentiable(
        [x.into_dispatch()],
        [samples, depth, rows, columns / run, channels],
        move |[x]| {
            let (y, winners) = pixels::max_of_runs(arch, &x, run, channels);
            (y.into(), move |dy: Values, _| {
                [Some(pixels::give_to_winners(arch, &dy, &winners, run, channels))]
            })
        },
    )
}

pub fn channel_means(arch: Arch, x: Map) -> Map {
    let dims @ [samples, .., channels] = x.dims();
    let sample_len = dims[1..].iter().product();
    differentiable([x.into_dispatch()], [samples, 1, 1, 1, channels], move |[x]| {
        (channels::means(arch, &x, sample_len, channels).into(), move |dy: Values, _| {
            [Some(channels::spread(&dy, sample_len, channels))]
        })
    })
}

pub fn scale_channels(arch: Arch, x: Map, factors: Map) -> Map {
    let dims @ [.., channels] = x.dims();
    let part_len = dims.iter().product::<usize>() / factors.dims()[0];
    differentiable([x.into_dispatch(), factors.into_dispatch()], dims, move |[x, factors]| {
        (channels::scale(arch, &x, &factors, channels).into(), move |dy: Values, _| {
            let dfactors = channels::products(arch, [&x, &dy], part_len, channels);
            drop(x);
            [channels::scale(arch, &dy, &factors, channels), dfactors].map(Some)
        })
    })
}

pub fn beside(_: Arch, maps: [Map; 2]) -> Map {
    let (mut dims, counts) = (maps[0].dims(), maps.each_ref().map(|map| map.dims()[4]));
    dims[4] = counts[0] + counts[1];
    differentiable(maps.map(Map::into_dispatch), dims, move |maps| {
        let whole =
            |i: usize| Part { map: &maps[i], channels: counts[i], first: 0, count: counts[i] };
        (channels::side_by_side(&[0, 1].map(whole)).into(), move |dy: Values, wanted: [bool; 2]| {
            [0, 1].map(|i| {
                let part =
                    Part { map: &dy, channels: dims[4], first: i * counts[0], count: counts[i] };
                wanted[i].then(|| channels::side_by_side(&[part]))
            })
        })
    })
}

pub fn join(_: Arch, parts: Vec<Tensor<1>>) -> Tensor<1> {
    constant(super::joined(&Vec::from_iter(parts.into_iter().map(Values::read))))
}

pub fn update(
    arch: Arch,
    update: Update,
    weights: Tensor<1>,
    moments: Vec<Tensor<1>>,
    gradient: Tensor<1>,
) -> (Tensor<1>, Vec<Tensor<1>>) {
    let mut weights = Values::read(weights).into_vec();
    let mut moments: Vec<_> =
        moments.into_iter().map(|moment| Values::read(moment).into_vec()).collect();
    let buffers = moments.iter_mut().map(Vec::as_mut_slice).collect();
    optimiser::apply(arch, update, &mut weights, buffers, &Values::read(gradient));
    (constant(weights), moments.into_iter().map(constant).collect())
}
