//! The networks' names and the input sizes that they take.

use std::fmt;
use std::str::FromStr;

use anyhow::ensure;
use serde::{Deserialize, Serialize};

/// Pixels along one side of a sample.
const MAX_SIDE: usize = 2048;
const MAX_WIDTH: usize = 256;

/// A network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Architecture {
    /// nnU-Net's plain U-Net.
    #[serde(rename = "unet-2d")]
    Unet2d,
}

impl Architecture {
    /// The features of the first stage, as published.
    pub fn default_width(self) -> usize {
        match self {
            Self::Unet2d => 32,
        }
    }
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

/// All that decides a network's parameters and what it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkSpec {
    /// Which network.
    pub architecture: Architecture,
    /// The features of its first stage.
    pub width: usize,
    /// Rows and columns of its input.
    pub size: [usize; 2],
    /// Input channels.
    pub channels: usize,
    /// Outputs, the background included.
    pub classes: usize,
}

impl NetworkSpec {
    /// Refuses a size or width that the network cannot have.
    pub fn check(&self) -> anyhow::Result<()> {
        let Self { architecture, width, size, .. } = *self;
        ensure!(
            (1..=MAX_WIDTH).contains(&width),
            "width = {width}, but it must be 1 to {MAX_WIDTH}"
        );
        let nearest = size.map(|side| (side.clamp(16, MAX_SIDE) + 8) / 16 * 16);
        ensure!(
            size.iter().all(|&side| side <= MAX_SIDE) && unet_stages(size) > 1,
            "size = {size:?}, but {architecture} needs even sides from 8 to {MAX_SIDE}; try {nearest:?}"
        );
        Ok(())
    }
}

/// The resolutions of a U-Net, up to six: it halves the input while both sides are even and the
/// halves are at least 4.
pub fn unet_stages(size: [usize; 2]) -> usize {
    let fits =
        |&halvings: &usize| size.iter().all(|s| s % (1 << halvings) == 0 && s >> halvings >= 4);
    1 + (1..6).take_while(fits).count()
}
