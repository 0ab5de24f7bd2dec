//! CATS v2 (Li et al., arXiv:2308.06377): a residual U-Net whose skips are added to those of a
//! Swin encoder. The two encoders do not feed each other.

use burn::tensor::Tensor;
use willis_study::NetworkSpec;

use super::swin;
use crate::Module;
use crate::layers::{Kernel, max_pool, shrunk};
use crate::scope::{Layer, Merge, Scope};

const FUSION_NAMES: [&str; 5] = ["first", "second", "third", "fourth", "bottom"];

pub fn build(root: &Scope, spec: &NetworkSpec) -> Module {
    // Level 0 has the input's size, and the same width as level 1.
    let width = |level: usize| spec.width << level.saturating_sub(1);
    let first = residual_unit(&root.at("conv_0"), [spec.channels, width(0)], instance_layer);
    let level = |(index, transformer): (usize, Layer)| {
        let (down, [finer, own]) =
            (root.at(format!("down_{}", index + 1)), [width(index), width(index + 1)]);
        let pool = max_pool(root, shrunk(root, spec.extent(), 1 << index));
        let convolutional =
            down.chain([pool, residual_unit(&down.at("convs"), [finer, own], instance_layer)]);
        let fusion = fusion(&root.at(format!("{}_conv", FUSION_NAMES[index])), own);
        [convolutional, transformer, fusion]
    };
    let encoder: Vec<_> =
        swin::stages(&root.at("swinViT"), spec).into_iter().enumerate().map(level).collect();
    let decoder = [5, 4, 3, 2, 1]
        .map(|level| up(&root.at(format!("upcat_{level}")), [width(level), width(level - 1)]));
    let head = root.at("final_conv").pointwise([width(0), spec.classes]);

    Module::with_one_head(&["swinViT.", "conv_0.", "down_"], move |pass, mut tokens| {
        let mut x = first(pass, tokens.clone());
        let mut skips = vec![x.clone()];
        for [convolutional, transformer, fusion] in &encoder {
            (x, tokens) = (convolutional(pass, x), transformer(pass, tokens));
            skips.push(fusion(pass, tokens.clone()) + x.clone());
        }
        let deepest = skips.pop().expect("there are five levels");
        head(
            pass,
            decoder
                .iter()
                .zip(skips.into_iter().rev())
                .fold(deepest, |x, (up, skip)| up(pass, x, skip)),
        )
    })
}

fn instance_layer(scope: &Scope, [inputs, width]: [usize; 2]) -> Layer {
    scope.chain([
        scope.at("conv").conv([inputs, width], Kernel::new(3).no_bias()),
        scope.at("adn.N").instance_norm(width, 0.1),
    ])
}

/// Its bias cancels in training, but not against the running mean.
fn batch_layer(scope: &Scope, [inputs, width]: [usize; 2]) -> Layer {
    scope.chain([
        scope.at("conv").conv([inputs, width], Kernel::new(3)),
        scope.at("adn.N").batch_norm(width, 0.0),
    ])
}

/// The shortcut is added after the second activation.
fn residual_unit(
    scope: &Scope,
    [inputs, width]: [usize; 2],
    layer: fn(&Scope, [usize; 2]) -> Layer,
) -> Layer {
    let main = scope.chain([
        layer(&scope.at("conv.unit0"), [inputs, width]),
        layer(&scope.at("conv.unit1"), [width; 2]),
    ]);
    let shortcut =
        scope.chain((inputs != width).then(|| scope.at("residual").pointwise([inputs, width])));
    scope.layer(move |pass, x| main(pass, x.clone()) + shortcut(pass, x))
}

/// A layer norm without parameters, and a residual unit.
fn fusion(scope: &Scope, width: usize) -> Layer {
    let unit = residual_unit(scope, [width; 2], batch_layer);
    Box::new(move |pass, x| {
        let neutral = [Tensor::ones([width], &x.device()), Tensor::zeros([width], &x.device())];
        unit(pass, pass.kernels.layer_norm(x, neutral, 1e-5))
    })
}

fn up(scope: &Scope, [inputs, width]: [usize; 2]) -> Merge {
    let upsample = scope.at("upsample");
    let upsample = upsample
        .chain([upsample.at("deconv").conv_transposed([inputs, width], Kernel::tiling([2; 3]))]);
    let convs = residual_unit(&scope.at("convs"), [2 * width, width], instance_layer);
    scope.merge(move |pass, x, skip| convs(pass, pass.kernels.beside([skip, upsample(pass, x)])))
}
