//! All that turns a scan into a mask, but for the weights.

use serde::{Deserialize, Serialize};
use willis_dataset::inputs::Wanted;
use willis_dataset::patches::WindowStyle;
use willis_dataset::slices::Plane;
use willis_dataset::{Appearance, Preprocessing};
use willis_imaging::Labelling;

use crate::NetworkSpec;

/// A model from its input to its output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pipeline {
    /// Its inputs, in order.
    pub channels: Vec<String>,
    /// See [`Wanted::numbers`].
    pub numbers: Vec<usize>,
    /// See [`Wanted::numbered`].
    pub numbered: usize,
    /// What it marks.
    pub labelling: Labelling,
    /// Of the scans that it learnt from.
    pub appearance: Appearance,
    /// From a scan to the network's grid.
    pub preprocessing: Preprocessing,
    /// The network.
    pub network: NetworkSpec,
    /// How that covers the grid.
    pub inference: Inference,
}

/// How a network is applied to a case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Inference {
    /// To every resized slice of these planes; probabilities are averaged.
    Slices(Vec<Plane>),
    /// To overlapping windows; logits are averaged.
    Windows {
        /// Their places and weights.
        style: WindowStyle,
        /// The share of their side that neighbours have in common.
        overlap: f64,
        /// Each window is also predicted mirrored along any of these axes.
        mirrored: [bool; 3],
    },
}

impl Pipeline {
    /// The files that it needs of a scan.
    pub fn wanted(&self) -> Wanted<'_> {
        Wanted { channels: &self.channels, numbers: &self.numbers, numbered: self.numbered }
    }
}
