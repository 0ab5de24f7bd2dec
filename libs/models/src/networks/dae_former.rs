//! DAE-Former (Azad et al., arXiv:2212.13504).

use burn::tensor::{DType, Tensor};
use willis_kernels::Activation::Gelu;
use willis_kernels::Map;
use willis_study::NetworkSpec;

use crate::init::{ONE, xavier};
use crate::layers::{Bias, Kernel, Packing, activation, colour_input, residual, shrunk};
use crate::scope::{Layer, Merge, Scope};
use crate::{Module, Pass};

const HEADS: usize = 8;

pub fn build(root: &Scope, spec: &NetworkSpec) -> Module {
    let [w1, w2, w3] = [2, 5, 8].map(|halves| spec.width * halves / 2);
    let size = |factor| shrunk(root, spec.extent(), factor);
    let (colour, channels) = colour_input(spec.channels);
    let backbone = root.at("backbone");
    let stage1 = encoder_stage(&backbone, 1, [channels, w1], Kernel::new(7).strided(4));
    let stage2 = encoder_stage(&backbone, 2, [w1, w2], Kernel::new(3).strided(2));
    let stage3 = encoder_stage(&backbone, 3, [w2, w3], Kernel::new(3).strided(2));

    let [level2, level1, level0] =
        [2, 1, 0].map(|level| root.at(format!("decoder_{level}")).with(xavier));
    let decoder2 = level2.chain([level2.at("layer_up").expand(size(16), w3, 2)]);
    let decoder1 = decoder_level(&level1, [w3 / 2, w2], size(8), 2);
    let decoder0 = decoder_level(&level0, [w2 / 2, w1], size(4), 4);
    let head = level0.at("last_layer").pointwise([w1, spec.classes]);
    Module::with_one_head(&["backbone."], move |pass, x| {
        let e1 = stage1(pass, colour(pass, x));
        let e2 = stage2(pass, e1.clone());
        let e3 = stage3(pass, e2.clone());
        head(pass, decoder0(pass, decoder1(pass, decoder2(pass, e3), e2), e1))
    })
}

fn encoder_stage(
    scope: &Scope,
    stage: usize,
    [inputs, width]: [usize; 2],
    kernel: Kernel,
) -> Layer {
    let [embed, blocks, norm] =
        ["patch_embed", "block", "norm"].map(|name| scope.at(format!("{name}{stage}")));
    scope.chain([
        embed.chain([
            embed.at("proj").conv([inputs, width], kernel),
            embed.at("norm").layer_norm(width),
        ]),
        dual_block(&blocks.at(0), width),
        dual_block(&blocks.at(1), width),
        norm.layer_norm(width),
    ])
}

fn decoder_level(
    scope: &Scope,
    [inputs, width]: [usize; 2],
    size: [usize; 3],
    factor: usize,
) -> Merge {
    let narrow = scope.at("x1_linear").linear([inputs, width], Bias::Learned);
    let fuse = skip_fusion(&scope.at("cross_attn"), width);
    let rest = scope.chain([
        scope.at("concat_linear").linear([2 * width, width], Bias::Learned),
        dual_block(&scope.at("layer_former_1"), width),
        dual_block(&scope.at("layer_former_2"), width),
        scope.at("layer_up").expand(size, width, factor),
    ]);
    scope.merge(move |pass, x, skip| rest(pass, fuse(pass, narrow(pass, x), skip)))
}

fn dual_block(scope: &Scope, width: usize) -> Layer {
    let step = |norm: &str, branch: Layer| {
        residual(scope.chain([scope.at(norm).layer_norm(width), branch]))
    };
    scope.chain([
        step("norm1", spatial_attention(&scope.at("attn"), width)),
        step("norm2", feed_forward(&scope.at("mlp1"), width, 4 * width)),
        step("norm3", channel_attention(&scope.at("channel_attn"), width)),
        step("norm4", feed_forward(&scope.at("mlp2"), width, 4 * width)),
    ])
}

/// Queries and keys both come from the encoder, and only the values from the decoder.
fn skip_fusion(scope: &Scope, width: usize) -> Merge {
    let (norm, attn) = (scope.at("norm1").layer_norm(width), scope.at("attn"));
    let widen = attn.at("reprojection").pointwise([width, 2 * width]);
    let finish = attn.chain([attn.at("norm").layer_norm(2 * width)]);
    let refine = residual(scope.chain([
        scope.at("norm2").layer_norm(2 * width),
        feed_forward(&scope.at("mlp"), 2 * width, 4 * width),
    ]));
    scope.merge(move |pass, x, skip| {
        let keys = norm(pass, skip.clone());
        let inputs = [keys.clone(), keys, norm(pass, x.clone())];
        let attended = efficient_attention(pass, inputs, &widen);
        refine(pass, pass.kernels.beside([x, skip]) + finish(pass, attended))
    })
}

fn feed_forward(scope: &Scope, width: usize, hidden: usize) -> Layer {
    scope.chain([
        scope.at("fc1").linear([width, hidden], Bias::Learned),
        scope.at("dwconv.dwconv").residual_depthwise(hidden, Kernel::new(3)),
        scope.at("norm1").layer_norm(hidden),
        activation(Gelu),
        scope.at("fc2").linear([hidden, width], Bias::Learned),
    ])
}

fn spatial_attention(scope: &Scope, width: usize) -> Layer {
    // The softmax over tokens would cancel a bias of the keys.
    let [queries, keys, values, reproject] =
        ["queries", "keys", "values", "reprojection"].map(|name| {
            let bias = if name == "keys" { Bias::None } else { Bias::Learned };
            scope.at(name).conv([width; 2], Kernel::new(1).bias(bias))
        });
    let project: Layer = Box::new(move |pass, x| reproject(pass, values(pass, x)));
    scope.layer(move |pass, x| {
        efficient_attention(pass, [queries(pass, x.clone()), keys(pass, x.clone()), x], &project)
    })
}

/// The keys' softmax runs over tokens and the queries' over channels, so a large map needs no
/// matrix of token pairs. Both give weighted means, which commute with linear layers. So `project` has
/// those before and after the attention, and runs where there are fewest rows.
fn efficient_attention(pass: &Pass, inputs: [Map; 3], project: &Layer) -> Map {
    let dims = inputs[0].dims();
    let [queries, keys, values] = inputs.map(|map| map.flatten::<3>(1, 3));
    let ([_, tokens, width], softmax) = (keys.dims(), |x| pass.kernels.softmax(x));
    let project = |rows: Tensor<3>| project(pass, rows.unsqueeze_dims(&[1, 2])).flatten::<3>(1, 3);
    let (spread, gather) = (softmax(queries), softmax(keys.swap_dims(1, 2)));
    let attended = match tokens > width {
        true => spread.matmul(project(gather.matmul(values))),
        false => project(spread.matmul(gather).matmul(values)),
    };
    let channels = attended.dims()[2];
    attended.reshape([dims[0], dims[1], dims[2], dims[3], channels])
}

/// Within each head, channels attend to channels by their cosine over all tokens.
fn channel_attention(scope: &Scope, width: usize) -> Layer {
    let temperature = scope.parameter("temperature", &[HEADS, 1, 1], ONE);
    let projections =
        scope.at("qkv").queries_keys_values(width, HEADS, Packing::ByRole, Bias::None);
    let project = scope.at("proj").linear([width; 2], Bias::Learned);
    scope.layer(move |pass, x| {
        let (dims, features) = (x.dims(), width / HEADS);
        let [queries, keys, values] = projections(pass, x).map(|map| map.flatten::<3>(1, 3));
        // Dividing the small matrix of scores is cheaper than normalising the maps. It has 32 bits.
        let length = |map: &Tensor<3>| {
            map.clone()
                .square()
                .sum_dim(1)
                .cast(DType::F32)
                .clamp_min(1e-24)
                .sqrt()
                .reshape([dims[0], HEADS, features, 1])
        };
        let lengths = length(&queries) * length(&keys).swap_dims(2, 3);
        // (sample, head, token, feature)
        let by_head = |map: Tensor<3>| {
            map.reshape([dims[0] as isize, -1, HEADS as isize, features as isize]).swap_dims(1, 2)
        };
        let products = by_head(queries).swap_dims(2, 3).matmul(by_head(keys));
        let cosines = products.cast(DType::F32) / lengths;
        let scores = pass.get(temperature, &cosines).reshape([1, HEADS, 1, 1]) * cosines;
        let weights = pass
            .kernels
            .softmax(scores.flatten(0, 1))
            .cast(values.dtype())
            .reshape([dims[0], HEADS, features, features]);
        project(pass, by_head(values).matmul(weights.swap_dims(2, 3)).swap_dims(1, 2).reshape(dims))
    })
}
