//! The shape of a U-Net.

use std::str::FromStr;

use anyhow::ensure;
use serde::{Deserialize, Serialize};

use crate::NetworkSpec;

/// Of the first stages of a residual encoder; later ones have as many as the last of these.
const RESIDUAL_BLOCKS: [usize; 4] = [1, 3, 4, 6];
const MAX_STAGES: usize = 12;
const MAX_KERNEL: usize = 7;
const MAX_FEATURES: usize = 2048;
const MAX_BLOCKS: usize = 32;

/// What a U-Net's encoder is made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Encoder {
    /// Convolutions: nnU-Net's `PlainConvUNet`.
    #[default]
    Plain,
    /// Residual blocks: its `ResidualEncoderUNet`.
    Residual,
}

impl FromStr for Encoder {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

/// One resolution of a U-Net. Triples run along (depth, rows, columns).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnetStage {
    /// Of its convolutions.
    pub kernel: [usize; 3],
    /// From the stage before.
    pub stride: [usize; 3],
    /// Its channels.
    pub features: usize,
    /// Convolutions or residual blocks in the encoder.
    pub blocks: usize,
    /// Convolutions in the decoder, which the coarsest stage lacks.
    pub decoder_blocks: usize,
}

/// Two or three sides as (depth, rows, columns); a slice has depth 1.
pub fn in_3d(sides: &[usize]) -> [usize; 3] {
    *[&[1; 3], sides].concat().last_chunk().expect("there are at least three")
}

impl Encoder {
    /// The published stages for these kernels and strides, from `width` features on.
    pub fn stages(
        self,
        width: usize,
        kernels: &[Vec<usize>],
        strides: &[Vec<usize>],
    ) -> Vec<UnetStage> {
        let stage = |(level, (kernel, stride)): (usize, (&Vec<usize>, &Vec<usize>))| {
            let (blocks, decoder_blocks) = match self {
                Self::Plain => (2, 2),
                Self::Residual => (RESIDUAL_BLOCKS[level.min(3)], 1),
            };
            // At the published width, up to 512 features in 2D and 320 in 3D.
            let features = width.saturating_mul((1 << level.min(4)).min(if kernel.len() == 2 {
                16
            } else {
                10
            }));
            UnetStage {
                kernel: in_3d(kernel),
                stride: in_3d(stride),
                features,
                blocks,
                decoder_blocks,
            }
        };
        kernels.iter().zip(strides).enumerate().map(stage).collect()
    }

    /// Up to six stages: all sides are halved while each is even and its half is at least 4.
    pub(crate) fn isotropic_stages(self, width: usize, size: &[usize]) -> Vec<UnetStage> {
        let fits = |&halvings: &usize| {
            size.iter().all(|side| side % (1 << halvings) == 0 && side >> halvings >= 4)
        };
        let strides = [1].into_iter().chain((1..6).take_while(fits).map(|_| 2));
        let strides: Vec<_> = strides.map(|stride| vec![stride; size.len()]).collect();
        self.stages(width, &vec![vec![3; size.len()]; strides.len()], &strides)
    }
}

/// Refuses kernels and strides that make no U-Net with this many axes.
pub(crate) fn check_topology(
    axes: usize,
    kernels: &[Vec<usize>],
    strides: &[Vec<usize>],
) -> anyhow::Result<()> {
    ensure!(
        (2..=MAX_STAGES).contains(&strides.len())
            && strides
                .iter()
                .all(|own| own.len() == axes && own.iter().all(|stride| (1..=4).contains(stride)))
            && strides[0].iter().all(|&stride| stride == 1),
        "strides = {strides:?}, but a U-Net needs 2 to {MAX_STAGES} stages, each with {axes} strides of 1 to 4, \
         and the first with 1. A side below 8 is never halved"
    );
    ensure!(
        kernels.len() == strides.len()
            && kernels.iter().all(|own| own.len() == axes
                && own.iter().all(|&side| side % 2 == 1 && side <= MAX_KERNEL)),
        "kernels = {kernels:?}, but each of the {} stages needs {axes} odd sides of up to {MAX_KERNEL}",
        strides.len()
    );
    Ok(())
}

impl NetworkSpec {
    /// Refuses stages that do not divide the input, or are beyond any real network's.
    pub(crate) fn check_stages(&self) -> anyhow::Result<()> {
        let (size, stages) = (&self.size, &self.unet_stages);
        let divisors: Vec<usize> = (3 - size.len()..3)
            .map(|axis| stages.iter().map(|stage| stage.stride[axis]).product())
            .collect();
        let padded: Vec<_> =
            size.iter().zip(&divisors).map(|(side, &by)| side.next_multiple_of(by)).collect();
        ensure!(
            padded == *size,
            "size = {size:?}, but its stages need multiples of {divisors:?}; try {padded:?}"
        );
        ensure!(
            divisors != *size,
            "size = {size:?}, but the strides leave one voxel, which cannot be normalised"
        );
        let is_sound = |stage: &UnetStage| {
            (1..=MAX_FEATURES).contains(&stage.features)
                && [stage.blocks, stage.decoder_blocks]
                    .iter()
                    .all(|count| (1..=MAX_BLOCKS).contains(count))
        };
        ensure!(
            stages.iter().all(is_sound),
            "a stage has 1 to {MAX_FEATURES} features and 1 to {MAX_BLOCKS} blocks"
        );
        Ok(())
    }
}
