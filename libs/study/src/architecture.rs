//! The networks' names, their options and the input sizes that they take.

use std::fmt;
use std::str::FromStr;

use anyhow::{bail, ensure};
use serde::{Deserialize, Serialize};

use crate::unet::in_3d;
use crate::{Encoder, Recipe, UnetStage};

/// Of a sample, by its number of axes.
const MAX_SIDE: [usize; 4] = [0, 0, 2048, 512];
/// In multiples of the published width.
const MAX_WIDENING: usize = 4;

/// A network. `docs/networks.md` describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::VariantArray)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs)]
pub enum Architecture {
    #[serde(rename = "unet-2d")]
    Unet2d,
    #[serde(rename = "unet-3d")]
    Unet3d,
    DaeFormer,
    Fct,
    Lka,
    DLka,
    CatsV2,
}

/// What a study must know of an architecture.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// Spatial axes: 2 or 3.
    pub axes: usize,
    /// For a model that names none.
    pub recipe: Recipe,
    /// The features of its first stage, as published.
    pub width: usize,
    /// Other widths are multiples of this.
    pub width_step: usize,
    /// The input's sides are multiples of this.
    pub side_step: usize,
    /// And at least this.
    pub min_side: usize,
    /// Whether it has batch norms.
    pub batch_norm: bool,
    /// If it can have coarser heads too, whether it does by default.
    pub deep_supervision: Option<bool>,
}

impl Architecture {
    /// Its traits.
    pub fn traits(self) -> Traits {
        let sliced = Traits {
            axes: 2,
            recipe: Recipe::Slices,
            width: 32,
            width_step: 1,
            side_step: 32,
            min_side: 32,
            batch_norm: false,
            deep_supervision: None,
        };
        let unet = Traits {
            recipe: Recipe::Nnunet,
            side_step: 2,
            min_side: 8,
            deep_supervision: Some(false),
            ..sliced
        };
        match self {
            Self::Unet2d => unet,
            Self::Unet3d => Traits { axes: 3, ..unet },
            Self::DaeFormer => Traits { width: 128, width_step: 16, side_step: 16, ..sliced },
            Self::Fct => Traits { deep_supervision: Some(true), ..sliced },
            Self::Lka | Self::DLka => {
                Traits { width: 96, width_step: 12, min_side: 64, batch_norm: true, ..sliced }
            }
            Self::CatsV2 => Traits {
                axes: 3,
                recipe: Recipe::Cats,
                width: 48,
                width_step: 12,
                batch_norm: true,
                ..sliced
            },
        }
    }
}

impl Architecture {
    /// Whether its stages follow its input, so that it takes any planned patch.
    pub fn is_unet(self) -> bool {
        matches!(self, Self::Unet2d | Self::Unet3d)
    }

    /// The size that it takes which is nearest to this one.
    pub(crate) fn nearest_size(self, size: &[usize]) -> Vec<usize> {
        let Traits { axes, side_step, min_side, .. } = self.traits();
        let nearest = |&side: &usize| {
            (side.clamp(min_side, MAX_SIDE[axes]) + side_step / 2) / side_step * side_step
        };
        let mut sides: Vec<_> = size.iter().map(nearest).collect();
        if self == Self::CatsV2 && sides == [32; 3] {
            sides[(0..3).max_by_key(|&axis| size[axis]).expect("there are axes")] = 64;
        }
        sides
    }
}

impl Architecture {
    /// Every one.
    pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;
}

impl FromStr for Architecture {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Which voxels of a cell CATS v2's patch merging takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PatchMerging {
    /// As in MONAI 1.2, which the paper used: two voxels twice, and two never.
    #[default]
    Published,
    /// As in MONAI 1.6: each voxel once.
    Corrected,
}

/// All that decides a network's parameters and what it computes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkSpec {
    /// Which network.
    pub architecture: Architecture,
    /// The features of its first stage.
    pub width: usize,
    /// Its input's two or three sides.
    pub size: Vec<usize>,
    /// Input channels.
    pub channels: usize,
    /// Outputs: the labels and the background, or the regions.
    pub classes: usize,
    /// Whether it has coarser heads too.
    pub deep_supervision: bool,
    /// For CATS v2.
    pub patch_merging: PatchMerging,
    /// For U-Nets.
    pub encoder: Encoder,
    /// For U-Nets.
    pub unet_stages: Vec<UnetStage>,
}

impl NetworkSpec {
    /// With the architecture's own width and options.
    pub fn new(
        architecture: Architecture,
        size: &[usize],
        channels: usize,
        classes: usize,
    ) -> Self {
        let traits = architecture.traits();
        Self {
            architecture,
            width: traits.width,
            size: size.into(),
            channels,
            classes,
            deep_supervision: traits.deep_supervision.unwrap_or(false),
            patch_merging: PatchMerging::default(),
            encoder: Encoder::Plain,
            unet_stages: if architecture.is_unet() {
                Encoder::Plain.isotropic_stages(traits.width, size)
            } else {
                Vec::new()
            },
        }
    }

    /// The input's (depth, rows, columns); a slice has depth 1.
    pub fn extent(&self) -> [usize; 3] {
        in_3d(&self.size)
    }

    /// Refuses a size or width that the network cannot have, and names the nearest that it can.
    /// The sides of a U-Net whose stages `are_planned` only have to be within the limit.
    pub(crate) fn check(&self, are_planned: bool) -> anyhow::Result<()> {
        let Self { architecture, width, ref size, .. } = *self;
        let Traits { axes, width_step, side_step, min_side, .. } = architecture.traits();
        let (side_step, min_side) = if are_planned { (1, 1) } else { (side_step, min_side) };
        let (max_width, max_side) = (MAX_WIDENING * architecture.traits().width, MAX_SIDE[axes]);
        ensure!(
            width.is_multiple_of(width_step) && (1..=max_width).contains(&width),
            "width = {width}, but {architecture} takes {width_step} to {max_width} in steps of {width_step}"
        );
        ensure!(size.len() == axes, "size = {size:?}, but {architecture} needs {axes} sides");
        let [below, above] = [0, side_step - 1].map(|rounding| -> Vec<_> {
            let nearest = |side: &usize| {
                ((*side).clamp(min_side, max_side) + rounding) / side_step * side_step
            };
            size.iter().map(nearest).collect()
        });
        ensure!(
            architecture != Architecture::CatsV2 || below != [32; 3],
            "size = {size:?}, but {architecture} needs multiples of 32 and one side of 64 or more; try [32, 32, 64]"
        );
        if below != *size {
            let nearest = if below == above {
                format!("{below:?}")
            } else {
                format!("{below:?} or {above:?}")
            };
            bail!(
                "size = {size:?}, but {architecture} needs sides from {min_side} to {max_side} that are \
                 multiples of {side_step}; try {nearest}"
            );
        }
        Ok(())
    }
}
