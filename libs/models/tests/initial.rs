//! How each kind of parameter starts, by the networks' authors' code.

use safetensors::SafeTensors;
use willis_models::Network;
use willis_study::Architecture::{self, *};
use willis_study::NetworkSpec;

#[derive(Clone, Copy, Debug)]
enum Start {
    Constant(f64),
    Normal(f64),
    /// With this deviation after truncation.
    Truncated(f64),
    Uniform(f64),
}
use Start::*;

fn root(numerator: f64, denominator: usize) -> f64 {
    (numerator / denominator as f64).sqrt()
}

fn check(architecture: Architecture, size: &[usize], expected: &[(&str, Start)]) {
    let network = Network::new(NetworkSpec::new(architecture, size, 1, 2));
    let file = network.parameters().encode(&[("", &network.parameters().initial_values(1))], None);
    let file = SafeTensors::deserialize(&file).unwrap();
    for &(name, start) in expected {
        let values: Vec<f32> = bytemuck::pod_collect_to_vec(file.tensor(name).expect(name).data());
        let count = values.len() as f64;
        let rms = (values.iter().map(|&v| f64::from(v).powi(2)).sum::<f64>() / count).sqrt();
        let largest = f64::from(values.iter().fold(0.0, |largest, v| v.abs().max(largest)));
        let near = |deviation: f64| (rms / deviation - 1.0).abs() < 3.0 / count.sqrt();
        let fits = match start {
            Constant(value) => values.iter().all(|&v| v == value as f32),
            Normal(deviation) => near(deviation) && largest > 2.3 * deviation,
            Truncated(deviation) => {
                near(deviation) && (2.0..2.275).contains(&(largest / deviation))
            }
            Uniform(bound) => near(bound / 3f64.sqrt()) && largest <= bound * 1.000_001,
        };
        assert!(fits, "{name}: rms {rms}, largest {largest}, not {start:?}");
    }
}

#[test]
fn unet() {
    let he = |fan| Normal(root(2.0 / 1.0001, fan));
    check(
        Unet3d,
        &[32; 3],
        &[
            ("encoder.stages.1.0.convs.0.conv.weight", he(32 * 27)),
            ("encoder.stages.1.0.convs.0.norm.weight", Constant(1.0)),
            ("decoder.transpconvs.0.weight", he(128 * 8)),
            ("decoder.transpconvs.0.bias", Constant(0.0)),
        ],
    );
}

#[test]
fn dae_former() {
    check(
        DaeFormer,
        &[32; 2],
        &[
            ("backbone.patch_embed1.proj.weight", Uniform(root(1.0, 3 * 49))),
            ("backbone.block3.0.mlp1.fc1.bias", Uniform(root(1.0, 512))),
            ("backbone.block3.0.mlp1.dwconv.dwconv.weight", Uniform(root(1.0, 9))),
            ("backbone.block3.0.channel_attn.temperature", Constant(1.0)),
            ("decoder_1.layer_former_1.channel_attn.qkv.weight", Uniform(root(6.0, 4 * 320))),
            ("decoder_1.layer_former_1.mlp1.dwconv.dwconv.weight", Uniform(root(6.0, 9 * 1281))),
            ("decoder_1.x1_linear.bias", Constant(0.0)),
            ("decoder_2.layer_up.expand.weight", Uniform(root(6.0, 3 * 512))),
        ],
    );
}

#[test]
fn fct() {
    check(
        Fct,
        &[32; 2],
        &[
            ("block3.conv1.weight", Truncated(root(2.0, 128 * 9))),
            ("block7.up.weight", Truncated(root(2.0, 256 * 4))),
            ("head9.conv2.weight", Truncated(root(2.0, 32 * 9))),
            ("head7.out.weight", Uniform(root(6.0, 130))),
            ("block4.pyramid.weight", Uniform(root(6.0, 9 * 129))),
            ("block3.trans.focus2.weight", Uniform(root(6.0, 18 * 128))),
            ("block3.trans.k_dw.weight", Uniform(root(6.0, 9 * 129))),
            ("block3.trans.q_proj.weight", Uniform(root(6.0, 2 * 128 + 128 * 128))),
            ("block3.trans.out_proj.weight", Uniform(root(6.0, 4 * 128))),
            ("block3.trans.out_proj.bias", Constant(0.0)),
        ],
    );
}

#[test]
fn d_lka() {
    let block = |part| format!("backbone.backbone.stages.1.blocks.1.{part}");
    let gate = |part| format!("decoder_1.layer_lka_2.attn.spatial_gating_unit.conv0.{part}");
    check(
        DLka,
        &[64; 2],
        &[
            (&block("conv.conv1_1x1.weight"), Normal(root(2.0, 768))),
            (&block("conv.conv2_kxk.weight"), Normal(root(2.0, 9))),
            (&block("conv.se.fc1.weight"), Normal(root(2.0, 48))),
            (&block("conv.norm1.running_var"), Constant(1.0)),
            (&block("attn_grid.attn.qkv.weight"), Uniform(root(6.0, 4 * 192))),
            (&block("attn_grid.attn.qkv.bias"), Constant(0.0)),
            (&block("attn_grid.attn.rel_pos.mlp.fc1.bias"), Normal(1e-6)),
            (&block("attn_grid.mlp.fc1.bias"), Normal(1e-6)),
            (&block("attn_grid.ls2.gamma"), Constant(1e-6)),
            (&gate("offset_net.weight"), Uniform(root(6.0, 25 * (192 + 50)))),
            (&gate("deform_conv.weight"), Uniform(0.2)),
            ("decoder_1.layer_lka_2.layer_scale_1", Constant(0.01)),
        ],
    );
}

#[test]
fn cats_v2() {
    check(
        CatsV2,
        &[32, 32, 64],
        &[
            ("down_2.convs.conv.unit0.conv.weight", Uniform(root(1.0, 48 * 27))),
            ("upcat_5.upsample.deconv.weight", Uniform(root(1.0, 384 * 8))),
            ("upcat_5.upsample.deconv.bias", Uniform(root(1.0, 384 * 8))),
            ("swinViT.layers2.0.blocks.1.attn.qkv.bias", Uniform(root(1.0, 96))),
            ("swinViT.layers2.0.blocks.1.attn.relative_position_bias_table", Normal(0.02)),
            ("third_conv.conv.unit1.adn.N.running_mean", Constant(0.0)),
        ],
    );
}
