//! LKA Net and D-LKA Net (Azad et al., arXiv:2309.00121): a MaxViT encoder, and a decoder of
//! large-kernel attention with two blocks at each level.

use willis_kernels::Activation::Gelu;
use willis_study::NetworkSpec;

use super::maxvit;
use crate::Module;
use crate::init::xavier;
use crate::layers::{Bias, Kernel, activation, residual, shrunk};
use crate::scope::{Layer, Merge, Scope};

/// Builds a large depthwise layer. The two networks differ in this alone.
type LargeKernel = fn(&Scope, usize, Kernel) -> Layer;

pub fn build(root: &Scope, spec: &NetworkSpec, large_kernel: LargeKernel) -> Module {
    let encoder = maxvit::stages(&root.at("backbone.backbone"), spec);
    let scope = |level: usize| root.at(format!("decoder_{level}")).with(xavier);
    let expand = |level: usize| {
        let (size, factor) =
            (shrunk(root, spec.extent(), 4 << level), if level == 0 { 4 } else { 2 });
        scope(level).at("layer_up").expand(size, spec.width << level, factor)
    };
    let bottom = scope(3).chain([expand(3)]);
    let decoder = [2, 1, 0].map(|level| -> Merge {
        let (scope, width) = (scope(level), spec.width << level);
        let linear = scope.at("x1_linear").linear([width; 2], Bias::Learned);
        let [first, second] =
            ["layer_lka_1", "layer_lka_2"].map(|name| block(&scope.at(name), width, large_kernel));
        let rest = scope.chain([first, second, expand(level)]);
        Box::new(move |pass, x, skip| rest(pass, linear(pass, x) + skip))
    });
    let head = scope(0).at("last_layer").pointwise([spec.width, spec.classes]);
    Module::with_one_head(&["backbone.backbone."], move |pass, mut x| {
        let mut skips = Vec::new();
        for stage in &encoder {
            x = stage(pass, x);
            skips.push(x.clone());
        }
        let levels = decoder.iter().zip(skips.into_iter().rev().skip(1));
        head(pass, levels.fold(bottom(pass, x), |x, (level, skip)| level(pass, x, skip)))
    })
}

fn block(scope: &Scope, width: usize, large_kernel: LargeKernel) -> Layer {
    let step = |number: usize, branch: Layer| {
        let norm = scope.at(format!("norm{number}")).layer_norm(width);
        residual(scope.chain([
            norm,
            branch,
            scope.channel_scale(&format!("layer_scale_{number}"), width, 0.01),
        ]))
    };
    let mlp = scope.at("mlp");
    let mlp = mlp.chain([
        mlp.at("fc1").pointwise([width, 4 * width]),
        mlp.at("dwconv.dwconv").depthwise(4 * width, Kernel::new(3)),
        activation(Gelu),
        mlp.at("fc2").pointwise([4 * width, width]),
    ]);
    scope.chain([step(1, attention(&scope.at("attn"), width, large_kernel)), step(2, mlp)])
}

/// It has a shortcut of its own, inside the block's.
fn attention(scope: &Scope, width: usize, large_kernel: LargeKernel) -> Layer {
    let [project_in, project_out] =
        ["proj_1", "proj_2"].map(|name| scope.at(name).pointwise([width; 2]));
    let gate = scope.at("spatial_gating_unit");
    let gate = gate.chain([
        large_kernel(&gate.at("conv0"), width, Kernel::new(5)),
        large_kernel(&gate.at("conv_spatial"), width, Kernel::new(7).dilated(3)),
        gate.at("conv1").pointwise([width; 2]),
    ]);
    scope.layer(move |pass, x| {
        let u = pass.kernels.activate(project_in(pass, x.clone()), Gelu);
        project_out(pass, gate(pass, u.clone()) * u) + x
    })
}
