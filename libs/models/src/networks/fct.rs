//! The Fully Convolutional Transformer (Tragakis et al., WACV 2023), as in its authors' TensorFlow
//! notebook for ACDC.

use willis_kernels::Activation::{Gelu, Relu};
use willis_kernels::{Map, ScoreBias};
use willis_study::NetworkSpec;

use crate::init::{Fan, Init, ZERO, xavier};
use crate::layers::{Bias, Kernel, activation, average_pool, max_pool, residual, shrunk, upsample};
use crate::scope::{Layer, Merge, Scope};
use crate::{Head, Module};

/// Each is as wide as the map.
const HEADS: usize = 2;
const HEAD_WEIGHTS: [f64; 3] = [0.57, 0.29, 0.14];

/// Keras's, whose divisor makes up for the truncation.
fn he(fan: Fan) -> [Init; 2] {
    [Init::TruncatedNormal((2.0 / fan.inward).sqrt() / 0.879_625_7), ZERO]
}

pub fn build(root: &Scope, spec: &NetworkSpec) -> Module {
    // Blocks 1 to 5 each halve the map, and blocks 6 to 9 double it.
    let depth = |block: usize| block.min(10 - block);
    let (width, size) = (
        |block| spec.width << (depth(block) - 1),
        |block| shrunk(root, spec.extent(), 1 << depth(block)),
    );
    let scope = |block: usize| root.at(format!("block{block}")).with(xavier);
    let down = |block: usize, inputs: usize| {
        let (scope, pool) = (scope(block), max_pool(root, size(block - 1)));
        scope.chain([
            body(&scope, [inputs, width(block)]),
            pool,
            transformer(&scope.at("trans"), width(block), size(block)),
        ])
    };
    let norm = |block: usize| scope(block).at("norm").layer_norm(width(block - 1));

    let first = scope(1).chain([row_norm(&scope(1).at("norm"), spec), down(1, 1)]);
    let with_image = [2, 3, 4].map(|block| -> Merge {
        let pool = average_pool(root, size(0), 1 << (block - 1));
        let pyramid = conv_relu(
            &scope(block).at("pyramid"),
            [spec.channels, width(block - 1)],
            Kernel::new(3),
        );
        let (norm, rest) = (norm(block), down(block, 2 * width(block - 1)));
        Box::new(move |pass, x, image| {
            rest(pass, pass.kernels.beside([pyramid(pass, pool(pass, image)), norm(pass, x)]))
        })
    });
    let bottom = scope(5).chain([norm(5), down(5, width(4))]);
    let decoder = [6, 7, 8, 9].map(|block| -> Merge {
        let (scope, kernel) = (scope(block), Kernel::new(2).padded([0; 3], [1; 3]));
        let conv = conv_relu(&scope.at("up").with(he), [width(block - 1), width(block)], kernel);
        let up = scope.chain([norm(block), upsample(root, size(block - 1)), conv]);
        let rest = scope.chain([
            body(&scope, [2 * width(block), width(block)]),
            transformer(&scope.at("trans"), width(block), size(block)),
        ]);
        Box::new(move |pass, x, skip| rest(pass, pass.kernels.beside([skip, up(pass, x)])))
    });
    let weights = if spec.deep_supervision { &HEAD_WEIGHTS[..] } else { &[1.0] };
    let head_of = |block: usize| {
        head(&root.at(format!("head{block}")), [width(block), spec.classes], size(block))
    };
    let heads: Vec<Layer> = [9, 8, 7].into_iter().take(weights.len()).map(head_of).collect();

    Module {
        heads: weights.iter().map(|&weight| Head { weight, centred: false }).collect(),
        encoder: &["block1.", "block2.", "block3.", "block4.", "block5."],
        forward: Box::new(move |pass, image| {
            let (mut x, mut skips, mut outputs) =
                (first(pass, image.clone()), Vec::new(), Vec::new());
            for block in &with_image {
                skips.push(x.clone());
                x = block(pass, x, image.clone());
            }
            skips.push(x.clone());
            x = bottom(pass, x);
            for (block, skip) in decoder.iter().zip(skips.into_iter().rev()) {
                x = block(pass, x, skip);
                outputs.push(x.clone());
            }
            heads
                .iter()
                .zip(outputs.into_iter().rev())
                .take(pass.heads())
                .map(|(head, x)| head(pass, x))
                .collect()
        }),
    }
}

/// The authors' first norm sees only the last channel, and runs along each row of the image.
fn row_norm(scope: &Scope, spec: &NetworkSpec) -> Layer {
    let (last, norm) = (spec.channels - 1, scope.layer_norm(spec.extent()[2]));
    scope.layer(move |pass, x| norm(pass, x.narrow(4, last, 1).swap_dims(3, 4)).swap_dims(3, 4))
}

fn conv_relu(scope: &Scope, channels: [usize; 2], kernel: Kernel) -> Layer {
    scope.chain([scope.conv(channels, kernel), activation(Relu)])
}

fn two_convs(scope: &Scope, [inputs, width]: [usize; 2]) -> Layer {
    scope.chain(
        [("conv1", inputs), ("conv2", width)].map(|(name, inputs)| {
            conv_relu(&scope.at(name).with(he), [inputs, width], Kernel::new(3))
        }),
    )
}

fn body(scope: &Scope, channels: [usize; 2]) -> Layer {
    scope.chain([two_convs(scope, channels), scope.at("drop").dropout(0.3)])
}

fn head(scope: &Scope, [width, classes]: [usize; 2], size: [usize; 3]) -> Layer {
    let out = scope.at("out").with(xavier).pointwise([width, classes]);
    scope.chain([
        upsample(scope, size),
        scope.at("norm").layer_norm(width),
        two_convs(scope, [width; 2]),
        out,
    ])
}

fn transformer(scope: &Scope, width: usize, size: [usize; 3]) -> Layer {
    let attend = scope.chain([
        attention(scope, width, size),
        conv_relu(&scope.at("conv"), [width; 2], Kernel::new(3)),
    ]);
    let focus = |name: &str, dilation| {
        let scope = scope.at(name);
        scope.chain([
            scope.conv([width; 2], Kernel::new(3).dilated(dilation)),
            activation(Gelu),
            scope.at("drop").dropout(0.1),
        ])
    };
    let branches = [focus("focus1", 1), focus("focus2", 2), focus("focus3", 3)];
    let wide_focus: Layer = Box::new(move |pass, x| {
        let [a, b, c] = branches.each_ref().map(|branch| branch(pass, x.clone()));
        a + b + c
    });
    let refine =
        scope.chain([scope.at("norm").layer_norm(width), wide_focus, focus("focus_out", 1)]);
    scope.chain([residual(attend), residual(refine)])
}

/// Every pixel attends to keys and values at half the resolution.
fn attention(scope: &Scope, width: usize, size: [usize; 3]) -> Layer {
    // TensorFlow's padding: an even side gets none before it.
    let halving = Kernel::new(3).strided(2).padded(size.map(|side| side % 2), [1; 3]);
    // The softmax would cancel the biases of the keys.
    let roles = [
        ("q", Kernel::new(3), Bias::Learned),
        ("k", halving, Bias::None),
        ("v", halving, Bias::Learned),
    ];
    let projections = roles.map(|(role, kernel, bias)| {
        let part = |name| scope.at(format!("{role}_{name}"));
        // Keras takes these fans from its own layouts of the weights.
        let linear =
            part("proj").with(|fan| xavier(Fan { inward: fan.inward * fan.inward, ..fan }));
        let layers = [
            part("dw").depthwise(width, kernel.no_bias()),
            part("norm").layer_norm_with(width, 1e-3, bias),
            linear.linear([width, HEADS * width], bias),
        ];
        scope.at(role).chain(layers)
    });
    let out = scope.at("out_proj").with(|fan| xavier(Fan { outward: fan.inward, ..fan }));
    let out = out.linear([HEADS * width, width], Bias::Learned);
    scope.at("attn").layer(move |pass, x| {
        let [samples, depth, rows, columns, _] = x.dims();
        let by_head =
            |map: Map| map.reshape([samples as isize, -1, HEADS as isize, width as isize]);
        let inputs = projections.each_ref().map(|project| by_head(project(pass, x.clone())));
        out(
            pass,
            pass.kernels.attention(inputs, ScoreBias::default()).reshape([
                samples,
                depth,
                rows,
                columns,
                HEADS * width,
            ]),
        )
    })
}
