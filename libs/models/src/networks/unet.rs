//! nnU-Net's `PlainConvUNet` (Isensee et al.), in 2D and 3D.

use willis_study::{NetworkSpec, UnetStage};

use crate::init::{Fan, Init, ZERO};
use crate::layers::{Kernel, beside};
use crate::scope::{Layer, Merge, Scope};
use crate::{Head, Module};

const SLOPE: f32 = 0.01;

/// He's initialisation for this leaky ReLU.
fn he(fan: Fan) -> [Init; 2] {
    [Init::Normal((2.0 / ((1.0 + SLOPE * SLOPE) * fan.inward)).sqrt()), ZERO]
}

pub fn build(root: &Scope, spec: &NetworkSpec) -> Module {
    let (root, stages) = (root.with(he), &spec.unet_stages);
    // At the published width, 512 features in 2D and 320 in 3D.
    let width = |level: usize| spec.width * (1 << level).min(if root.axes == 2 { 16 } else { 10 });
    let encoder: Vec<Layer> = (stages.iter().enumerate())
        .map(|(level, &shape)| {
            let scope = root.at("encoder.stages").at(level);
            let inputs = level.checked_sub(1).map_or(spec.channels, width);
            scope.chain([stage(&scope.at(0), [inputs, width(level)], shape)])
        })
        .collect();

    // The decoder is numbered from the coarsest level.
    let (levels, decoder_scope) = (stages.len() - 1, root.at("decoder"));
    let at_level = |part: &str, level: usize| decoder_scope.at(part).at(levels - 1 - level);
    let decoder: Vec<Merge> = (0..levels)
        .map(|level| -> Merge {
            let kernel = Kernel::tiling(stages[level + 1].stride);
            let up = at_level("transpconvs", level)
                .conv_transposed([width(level + 1), width(level)], kernel);
            let shape = UnetStage { stride: [1; 3], ..stages[level] };
            let convs = stage(&at_level("stages", level), [2 * width(level), width(level)], shape);
            Box::new(move |pass, x, skip| convs(pass, beside(up(pass, x), skip)))
        })
        .collect();
    let head = |level| at_level("seg_layers", level).pointwise([width(level), spec.classes]);
    let heads: Vec<Layer> = (0..if spec.deep_supervision { levels } else { 1 }).map(head).collect();

    Module {
        heads: supervision(heads.len()),
        encoder: &["encoder."],
        forward: Box::new(move |pass, mut x| {
            let (mut skips, mut logits) = (Vec::new(), Vec::new());
            for stage in &encoder {
                x = stage(pass, x);
                skips.push(x.clone());
            }
            for (level, (stage, skip)) in decoder.iter().zip(skips).enumerate().rev() {
                x = stage(pass, x, skip);
                if let Some(head) = heads.get(level).filter(|_| level < pass.heads()) {
                    logits.insert(0, head(pass, x.clone()));
                }
            }
            logits
        }),
    }
}

/// Twice a convolution, instance normalisation and a leaky ReLU.
fn stage(scope: &Scope, [inputs, outputs]: [usize; 2], shape: UnetStage) -> Layer {
    scope.chain([(0, inputs, shape.stride), (1, outputs, [1; 3])].map(|(index, inputs, stride)| {
        let block = scope.at("convs").at(index);
        block.chain([
            block
                .at("conv")
                .conv([inputs, outputs], Kernel::anisotropic(shape.kernel, stride).no_bias()),
            block.at("norm").instance_norm(outputs, SLOPE),
        ])
    }))
}

/// Each head weighs half as much as the one before, and the coarsest of several nothing.
fn supervision(heads: usize) -> Vec<Head> {
    let weight = |level: usize| {
        if level > 0 && level + 1 == heads { 0.0 } else { 0.5f64.powi(level as i32) }
    };
    let total: f64 = (0..heads).map(weight).sum();
    (0..heads).map(|level| Head { weight: weight(level) / total, centred: true }).collect()
}
