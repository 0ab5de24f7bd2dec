//! nnU-Net's `PlainConvUNet` and `ResidualEncoderUNet` (Isensee et al.), in 2D and 3D.

use burn::tensor::activation::leaky_relu;
use willis_study::{Encoder, NetworkSpec, UnetStage};

use crate::init::{Fan, Init, ZERO};
use crate::layers::{Kernel, cell_means};
use crate::scope::{Layer, Merge, Scope};
use crate::{Head, Module};

const SLOPE: f32 = 0.01;

/// He's initialisation for this leaky ReLU.
fn he(fan: Fan) -> [Init; 2] {
    [Init::Normal((2.0 / ((1.0 + SLOPE * SLOPE) * fan.inward)).sqrt()), ZERO]
}

pub fn build(root: &Scope, spec: &NetworkSpec) -> Module {
    let (root, stages) = (root.with(he), &spec.unet_stages);
    let width = |level: usize| stages[level].features;
    let (mut encoder, mut size): (Vec<Layer>, _) = (Vec::new(), spec.extent());
    for (level, &shape) in stages.iter().enumerate() {
        let (scope, inputs) =
            (root.at("encoder.stages").at(level), level.checked_sub(1).map(width));
        encoder.push(scope.chain(match (spec.encoder, inputs) {
            (Encoder::Plain, _) => {
                vec![plain_stage(&scope.at(0), inputs.unwrap_or(spec.channels), shape)]
            }
            (Encoder::Residual, Some(inputs)) => vec![residual_stage(&scope, inputs, size, shape)],
            (Encoder::Residual, None) => vec![
                plain_stage(
                    &root.at("encoder.stem"),
                    spec.channels,
                    UnetStage { blocks: 1, ..shape },
                ),
                residual_stage(&scope, shape.features, size, shape),
            ],
        }));
        size = [0, 1, 2].map(|axis| size[axis] / shape.stride[axis]);
    }

    // The decoder is numbered from the coarsest level.
    let (levels, decoder_scope) = (stages.len() - 1, root.at("decoder"));
    let at_level = |part: &str, level: usize| decoder_scope.at(part).at(levels - 1 - level);
    let decoder: Vec<Merge> = (0..levels)
        .map(|level| -> Merge {
            let kernel = Kernel::tiling(stages[level + 1].stride);
            let up = at_level("transpconvs", level)
                .conv_transposed([width(level + 1), width(level)], kernel);
            let shape =
                UnetStage { stride: [1; 3], blocks: stages[level].decoder_blocks, ..stages[level] };
            let convs = plain_stage(&at_level("stages", level), 2 * width(level), shape);
            Box::new(move |pass, x, skip| convs(pass, pass.kernels.beside([up(pass, x), skip])))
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

/// The input channels and the shape of each block of a stage. Only the first changes the size.
fn blocks(inputs: usize, first: UnetStage) -> impl Iterator<Item = (usize, UnetStage)> {
    let later = (first.features, UnetStage { stride: [1; 3], ..first });
    [(inputs, first)].into_iter().chain(std::iter::repeat(later)).take(first.blocks)
}

/// Without a bias, which the norm after it would remove.
fn conv(scope: &Scope, inputs: usize, shape: UnetStage) -> Layer {
    scope
        .at("conv")
        .conv([inputs, shape.features], Kernel::anisotropic(shape.kernel, shape.stride).no_bias())
}

/// A convolution, instance normalisation and a leaky ReLU.
fn unit(scope: &Scope, inputs: usize, shape: UnetStage, slope: f32) -> Layer {
    scope.chain([conv(scope, inputs, shape), scope.at("norm").instance_norm(shape.features, slope)])
}

fn plain_stage(scope: &Scope, inputs: usize, shape: UnetStage) -> Layer {
    let block = |(index, (inputs, shape))| unit(&scope.at("convs").at(index), inputs, shape, SLOPE);
    scope.chain(blocks(inputs, shape).enumerate().map(block))
}

/// `size` is that of its input.
fn residual_stage(scope: &Scope, inputs: usize, size: [usize; 3], shape: UnetStage) -> Layer {
    let block = |(index, (inputs, shape)): (usize, (usize, UnetStage))| -> Layer {
        let (scope, same_size) =
            (scope.at("blocks").at(index), UnetStage { stride: [1; 3], ..shape });
        let branch = scope.chain([
            unit(&scope.at("conv1"), inputs, shape, SLOPE),
            conv(&scope.at("conv2"), shape.features, same_size),
            scope.at("conv2.norm").silent_instance_norm(shape.features),
        ]);
        let mut shortcut =
            Vec::from_iter((shape.stride != [1; 3]).then(|| cell_means(size, shape.stride)));
        if inputs != shape.features {
            let pointwise = UnetStage { kernel: [1; 3], ..same_size };
            shortcut.push(unit(&scope.at("skip").at(shortcut.len()), inputs, pointwise, 1.0));
        }
        let shortcut = scope.at("skip").chain(shortcut);
        Box::new(move |pass, x| {
            leaky_relu(branch(pass, x.clone()) + shortcut(pass, x), SLOPE.into())
        })
    };
    scope.at("blocks").chain(blocks(inputs, shape).enumerate().map(block))
}

/// Each head weighs half as much as the one before, and the coarsest of several nothing.
fn supervision(heads: usize) -> Vec<Head> {
    let weight = |level: usize| {
        if level > 0 && level + 1 == heads { 0.0 } else { 0.5f64.powi(level as i32) }
    };
    let total: f64 = (0..heads).map(weight).sum();
    (0..heads).map(|level| Head { weight: weight(level) / total, centred: true }).collect()
}
