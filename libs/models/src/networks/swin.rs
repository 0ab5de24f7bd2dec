//! The Swin encoder of CATS v2, as MONAI 1.2 computes it.

use std::sync::Arc;

use willis_kernels::Activation::Gelu;
use willis_kernels::{Rearrangement, points};
use willis_study::{NetworkSpec, PatchMerging};

use crate::init::Init;
use crate::layers::{Bias, Kernel, Packing, activation, relative_positions, residual, shrunk};
use crate::scope::{Layer, Scope};

const WINDOW: usize = 7;
const FIRST_HEADS: usize = 3;

/// The patch embedding and the four stages. Each halves the map.
pub fn stages(scope: &Scope, spec: &NetworkSpec) -> Vec<Layer> {
    let embed = scope.at("patch_embed");
    let embed =
        embed.chain([embed.at("proj").conv([spec.channels, spec.width], Kernel::tiling([2; 3]))]);
    let stage = |index: usize| {
        let (scope, width, size) = (
            scope.at(format!("layers{}.0", index + 1)),
            spec.width << index,
            shrunk(scope, spec.extent(), 2 << index),
        );
        let block = |number: usize| {
            block(
                &scope.at("blocks").at(number),
                [width, FIRST_HEADS << index],
                size,
                number * (WINDOW / 2),
            )
        };
        scope.chain([
            block(0),
            block(1),
            merge_patches(&scope.at("downsample"), width, size, spec.patch_merging),
        ])
    };
    [embed].into_iter().chain((0..4).map(stage)).collect()
}

fn block(scope: &Scope, [width, heads]: [usize; 2], size: [usize; 3], shift: usize) -> Layer {
    let (attn, mlp, window) =
        (scope.at("attn"), scope.at("mlp"), size.map(|side| side.min(WINDOW)));
    let bias = position_bias(&attn, heads, window.iter().product());
    let attention =
        attn.window_attention([width, heads], Packing::ByRole, windows(size, window, shift), bias);
    scope.chain([
        residual(scope.chain([scope.at("norm1").layer_norm(width), attention])),
        residual(scope.chain([
            scope.at("norm2").layer_norm(width),
            mlp.at("linear1").linear([width, 4 * width], Bias::Learned),
            activation(Gelu),
            mlp.at("linear2").linear([4 * width, width], Bias::Learned),
        ])),
    ])
}

/// Pads the map to whole windows, rotates it and cuts it up. The padding is never masked, but
/// tokens that the rotation carried around an end form regions of their own.
fn windows(
    size: [usize; 3],
    window: [usize; 3],
    shift: usize,
) -> (Rearrangement, Option<Arc<[u8]>>) {
    let counts = [0, 1, 2].map(|i| size[i].div_ceil(window[i]));
    let padded = [0, 1, 2].map(|i| counts[i] * window[i]);
    let shift = size.map(|side| if side > WINDOW { shift } else { 0 });
    let shifted = points(counts).flat_map(|at| {
        points(window)
            .map(move |member| [0, 1, 2].map(|i| at[i] * window[i] + member[i] + shift[i]))
    });
    let region = |at: [usize; 3]| (0..3).map(|i| u8::from(at[i] >= padded[i]) << i).sum();
    let regions = (shift != [0; 3]).then(|| shifted.clone().map(region).collect());
    let sources = shifted.map(|at| [0, 1, 2].map(|i| at[i] % padded[i]));
    (
        Rearrangement::new(size, [1, counts.iter().product(), window.iter().product()], sources),
        regions,
    )
}

/// Tokens are placed as if the window were whole, also where the map is smaller than one.
fn position_bias(scope: &Scope, heads: usize, tokens: usize) -> Layer {
    let side = 2 * WINDOW - 1;
    let table =
        scope.parameter("relative_position_bias_table", &[side.pow(3), heads], Init::Normal(0.02));
    let pairs =
        relative_positions(&points([WINDOW; 3]).take(tokens).collect::<Vec<_>>(), [WINDOW; 3]);
    Box::new(move |pass, x| {
        pass.kernels.rearrange(pass.get(table, &x).reshape([1, side, side, side, heads]), &pairs)
    })
}

fn merge_patches(scope: &Scope, width: usize, size: [usize; 3], order: PatchMerging) -> Layer {
    // Each digit is an offset along an axis. The published order takes two voxels twice, and never
    // two others.
    let slots: [usize; 8] = match order {
        PatchMerging::Published => [0b000, 0b100, 0b010, 0b001, 0b101, 0b010, 0b001, 0b111],
        PatchMerging::Corrected => [0b000, 0b100, 0b010, 0b001, 0b110, 0b101, 0b011, 0b111],
    };
    let cells = scope.cells(size, 2, &slots.map(|slot| [slot >> 2, slot >> 1 & 1, slot & 1]));
    let [depth, rows, columns] = shrunk(scope, size, 2);
    let join: Layer = Box::new(move |pass, x| {
        let samples = x.dims()[0];
        pass.kernels.rearrange(x, &cells).reshape([samples, depth, rows, columns, 8 * width])
    });
    scope.chain([
        join,
        scope.at("norm").layer_norm(8 * width),
        scope.at("reduction").linear([8 * width, 2 * width], Bias::None),
    ])
}
