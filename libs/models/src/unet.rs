//! nnU-Net's `PlainConvUNet` in 2D, under its tensor names.
//!
//! Left out are the biases of convolutions that feed a normalisation, which cancels them, and the
//! coarser heads, which only deep supervision trains.

use burn::tensor::Tensor;
use willis_study::{NetworkSpec, unet_stages};

use crate::layers::{Bias, Conv, InstanceNormLeaky, Upsample};
use crate::parameters::{Init, Parameters};
use crate::{Module, Pass};

const SLOPE: f32 = 0.01;
/// The widest stage, in multiples of the first: 512 for 32.
const MAX_GROWTH: usize = 16;

pub struct Unet {
    /// From the finest resolution to the coarsest.
    encoder: Vec<Stage>,
    /// From the second coarsest to the finest.
    decoder: Vec<(Upsample, Stage)>,
    head: Conv,
}

impl Unet {
    pub fn new(parameters: &mut Parameters, spec: &NetworkSpec) -> Self {
        let stages = unet_stages(spec.size);
        let width = |level: usize| spec.width * (1 << level).min(MAX_GROWTH);
        let encoder = (0..stages).map(|level| {
            let (inputs, stride) =
                if level == 0 { (spec.channels, 1) } else { (width(level - 1), 2) };
            Stage::new(
                parameters,
                &format!("encoder.stages.{level}.0"),
                [inputs, width(level)],
                stride,
            )
        });
        let encoder = encoder.collect();
        let decoder = (0..stages - 1).rev().enumerate().map(|(j, level)| {
            let (name, outputs) = (format!("decoder.transpconvs.{j}"), width(level));
            // PyTorch takes the fan from a weight's second axis, which here is the output's.
            let up = Upsample::new(parameters, &name, [width(level + 1), outputs], he(outputs * 4));
            (up, Stage::new(parameters, &format!("decoder.stages.{j}"), [2 * outputs, outputs], 1))
        });
        let decoder = decoder.collect();
        let name = format!("decoder.seg_layers.{}", stages - 2);
        let head =
            Conv::new(parameters, &name, [width(0), spec.classes], 1, he(width(0)), Bias::Learned);
        Self { encoder, decoder, head }
    }
}

impl Module for Unet {
    fn forward(&self, pass: &Pass, mut x: Tensor<4>) -> Tensor<4> {
        let mut skips = Vec::new();
        for stage in &self.encoder {
            x = stage.forward(pass, x);
            skips.push(x.clone());
        }
        for ((up, stage), skip) in self.decoder.iter().zip(skips.into_iter().rev().skip(1)) {
            x = stage.forward(pass, Tensor::cat(vec![up.forward(pass, x), skip], 3));
        }
        self.head.forward(pass, x)
    }
}

/// Twice a 3x3 convolution, instance normalisation and a leaky ReLU.
struct Stage([(Conv, InstanceNormLeaky); 2]);

impl Stage {
    fn new(
        parameters: &mut Parameters,
        name: &str,
        [inputs, outputs]: [usize; 2],
        stride: usize,
    ) -> Self {
        Self([(0, inputs, stride), (1, outputs, 1)].map(|(i, inputs, stride)| {
            let (conv, norm) = (format!("{name}.convs.{i}.conv"), format!("{name}.convs.{i}.norm"));
            (
                Conv::new(parameters, &conv, [inputs, outputs], 3, he(inputs * 9), Bias::None)
                    .strided(stride),
                InstanceNormLeaky::new(parameters, &norm, outputs, SLOPE),
            )
        }))
    }

    fn forward(&self, pass: &Pass, x: Tensor<4>) -> Tensor<4> {
        self.0.iter().fold(x, |x, (conv, norm)| norm.forward(pass, conv.forward(pass, x)))
    }
}

/// He's initialisation for this leaky ReLU.
fn he(fan: usize) -> Init {
    Init::Normal((2.0 / ((1.0 + SLOPE * SLOPE) * fan as f32)).sqrt())
}
