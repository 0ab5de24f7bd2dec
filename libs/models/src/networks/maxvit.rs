//! The encoder of LKA and D-LKA: timm's `maxvit_rmlp_small_rw_224` without its classifier.

use burn::tensor::activation::sigmoid;
use willis_kernels::Activation::{Gelu, Relu, Silu};
use willis_kernels::{Rearrangement, points};
use willis_study::NetworkSpec;

use crate::init::{Fan, Init, ZERO, xavier};
use crate::layers::{
    Bias, Kernel, Packing, activation, average_pool, colour_input, enlarged, relative_positions,
    residual, shrunk,
};
use crate::scope::{Layer, Scope};

const BLOCKS: [usize; 4] = [2, 2, 5, 2];
const FIRST_HEADS: usize = 3;
const POSITION_FEATURES: usize = 512;
const EPSILON: f32 = 1e-6;

fn for_convolutions(fan: Fan) -> [Init; 2] {
    [Init::Normal((2.0 / fan.outward).sqrt()), ZERO]
}

fn for_perceptrons(fan: Fan) -> [Init; 2] {
    [xavier(fan)[0], Init::Normal(1e-6)]
}

/// The four stages. Their outputs are the decoder's skips, at 1/4 to 1/32 of the input's size.
pub fn stages(scope: &Scope, spec: &NetworkSpec) -> [Layer; 4] {
    let (scope, stem_width) = (scope.with(for_convolutions), spec.width * 2 / 3);
    // At other sizes than multiples of 224, MaxViT's rule is one window in the last stage.
    let window = spec.extent().map(|side| if side % 224 == 0 { 7 } else { side.div_ceil(32) });
    std::array::from_fn(|index| {
        let (width, size) = (spec.width << index, shrunk(&scope, spec.extent(), 4 << index));
        let stage = scope.at("stages").at(index);
        let block = |number: usize| {
            let (block, narrower) =
                (stage.at("blocks").at(number), if index == 0 { stem_width } else { width / 2 });
            let attention = |name, grouping| {
                transformer(
                    &block.at(name),
                    [width, FIRST_HEADS << index],
                    groups(size, window, grouping),
                    window,
                )
            };
            block.chain([
                mb_conv(
                    &block.at("conv"),
                    [if number == 0 { narrower } else { width }, width],
                    size,
                ),
                attention("attn_block", Grouping::Windows),
                attention("attn_grid", Grouping::Grid),
            ])
        };
        let before = (index == 0).then(|| stem(&scope.at("stem"), [spec.channels, stem_width]));
        let blocks = stage.chain((0..BLOCKS[index]).map(block));
        let after =
            (index == 3).then(|| scope.at("norm").layer_norm_with(width, EPSILON, Bias::Learned));
        scope.chain([before, Some(blocks), after].into_iter().flatten())
    })
}

fn stem(scope: &Scope, [channels, width]: [usize; 2]) -> Layer {
    let (colour, channels) = colour_input(channels);
    scope.chain([
        colour,
        scope.at("conv1").conv([channels, width / 2], Kernel::new(3).strided(2).no_bias()),
        scope.at("norm1").batch_norm(width / 2, 1.0),
        activation(Silu),
        scope.at("conv2").conv([width / 2, width], Kernel::new(3).no_bias()),
    ])
}

/// An inverted bottleneck with output `size`. Where it widens the map, it also halves it.
fn mb_conv(scope: &Scope, [inputs, width]: [usize; 2], size: [usize; 3]) -> Layer {
    let (hidden, halves, single) = (4 * inputs, inputs != width, Kernel::new(1).no_bias());
    // The fan of a depthwise kernel is its taps.
    let depthwise =
        scope.at("conv2_kxk").with(|fan| for_convolutions(Fan { outward: fan.inward, ..fan }));
    let main = scope.chain([
        scope.at("pre_norm").batch_norm(inputs, 1.0),
        scope.at("conv1_1x1").conv([inputs, hidden], single),
        scope.at("norm1").batch_norm(hidden, 1.0),
        activation(Silu),
        depthwise.depthwise(hidden, Kernel::new(3).strided(if halves { 2 } else { 1 }).no_bias()),
        scope.at("norm2").batch_norm(hidden, 1.0),
        activation(Silu),
        squeeze_and_excite(&scope.at("se"), hidden),
        scope.at("conv3_1x1").conv([hidden, width], single),
    ]);
    let shortcut = scope.at("shortcut");
    let projection = halves.then(|| {
        [
            average_pool(scope, enlarged(scope, size, 2), 2),
            shortcut.at("expand").conv([inputs, width], single),
        ]
    });
    let shortcut = shortcut.chain(projection.into_iter().flatten());
    scope.layer(move |pass, x| main(pass, x.clone()) + shortcut(pass, x))
}

fn squeeze_and_excite(scope: &Scope, width: usize) -> Layer {
    let excite = scope.chain([
        scope.at("fc1").pointwise([width, width / 16]),
        activation(Silu),
        scope.at("fc2").pointwise([width / 16, width]),
    ]);
    scope.layer(move |pass, x| {
        let means = pass.kernels.channel_means(x.clone()).cast(x.dtype());
        pass.kernels.scale_channels(x, sigmoid(excite(pass, means)))
    })
}

#[derive(Clone, Copy)]
enum Grouping {
    /// Neighbouring pixels.
    Windows,
    /// Pixels spread evenly over the map.
    Grid,
}

fn groups(size: [usize; 3], window: [usize; 3], grouping: Grouping) -> Rearrangement {
    let counts = [0, 1, 2].map(|i| size[i] / window[i]);
    let pixel = move |group: [usize; 3], member: [usize; 3]| {
        [0, 1, 2].map(|i| match grouping {
            Grouping::Windows => group[i] * window[i] + member[i],
            Grouping::Grid => member[i] * counts[i] + group[i],
        })
    };
    let pixels =
        points(counts).flat_map(|group| points(window).map(move |member| pixel(group, member)));
    Rearrangement::new(size, [1, counts.iter().product(), window.iter().product()], pixels)
}

fn transformer(
    scope: &Scope,
    [width, heads]: [usize; 2],
    groups: Rearrangement,
    window: [usize; 3],
) -> Layer {
    let (attn, mlp) = (scope.at("attn").with(xavier), scope.at("mlp").with(for_perceptrons));
    let bias = position_bias(&attn.at("rel_pos.mlp").with(for_perceptrons), heads, window);
    let step = |number: usize, branch: Layer| {
        let norm = scope.at(format!("norm{number}")).layer_norm_with(width, EPSILON, Bias::Learned);
        residual(scope.chain([
            norm,
            branch,
            scope.at(format!("ls{number}")).channel_scale("gamma", width, 1e-6),
        ]))
    };
    scope.chain([
        step(1, attn.window_attention([width, heads], Packing::ByHead, (groups, None), bias)),
        step(
            2,
            mlp.chain([
                mlp.at("fc1").linear([width, 4 * width], Bias::Learned),
                activation(Gelu),
                mlp.at("fc2").linear([4 * width, width], Bias::Learned),
            ]),
        ),
    ])
}

/// A small network of the logarithms of two tokens' distances in rows and columns.
fn position_bias(scope: &Scope, heads: usize, window: [usize; 3]) -> Layer {
    let table = scope.chain([
        scope.at("fc1").linear([2, POSITION_FEATURES], Bias::Learned),
        activation(Relu),
        scope.at("drop").shared_dropout(0.125),
        // The softmax would cancel a bias.
        scope.at("fc2").linear([POSITION_FEATURES, heads], Bias::None),
    ]);
    let size = window.map(|side| 2 * side - 1);
    let distances =
        points(size).flat_map(|at| [1, 2].map(|i| at[i] as f32 + 1.0 - window[i] as f32));
    let logarithms: Vec<f32> =
        distances.map(|distance| distance.abs().ln_1p().copysign(distance)).collect();
    let pairs = relative_positions(&points(window).collect::<Vec<_>>(), window);
    Box::new(move |pass, x| {
        let inputs = pass.kernels.constant(&logarithms, [1, 1, size[1], size[2], 2], &x.device());
        pass.kernels.rearrange(table(pass, inputs), &pairs)
    })
}
