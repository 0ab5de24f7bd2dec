//! A U-Net's stages for a spacing and a size, and the memory that they take.

use crate::{Encoder, UnetStage};

/// No side is halved to less.
const MIN_SIDE: f64 = 4.0;
/// The features of the first stage that plans assume.
const WIDTH: usize = 32;

/// The stages of a U-Net, each with a number for each of its axes.
#[derive(Clone, Debug, PartialEq)]
pub struct Topology {
    /// The size that was asked for, rounded up to what the strides divide.
    pub patch: Vec<usize>,
    /// Of each stage.
    pub kernels: Vec<Vec<usize>>,
    /// Of each stage.
    pub strides: Vec<Vec<usize>>,
}

impl Topology {
    /// Halves the finest axes first. An axis gets kernel 3 once it is nearly as fine as the others.
    pub(super) fn new(spacing: &[f64], size: &[f64]) -> Self {
        let (axes, mut spacing, mut left) = (0..size.len(), spacing.to_vec(), size.to_vec());
        let mut kernel = vec![1; size.len()];
        let mut own =
            Self { patch: Vec::new(), kernels: Vec::new(), strides: vec![kernel.clone()] };
        loop {
            let is_fine = |axis: usize, among: &[usize]| {
                among.iter().all(|&other| spacing[axis] / spacing[other] < 2.0)
            };
            let long: Vec<_> = axes.clone().filter(|&axis| left[axis] >= 2.0 * MIN_SIDE).collect();
            let halved: Vec<_> =
                long.iter().copied().filter(|&axis| is_fine(axis, &long)).collect();
            match halved[..] {
                [] => break,
                [only] if left[only] < 3.0 * MIN_SIDE => break,
                _ => {}
            }
            let all: Vec<_> = axes.clone().collect();
            axes.clone().filter(|&axis| is_fine(axis, &all)).for_each(|axis| kernel[axis] = 3);
            own.kernels.push(kernel.clone());
            own.strides
                .push(axes.clone().map(|axis| 1 + usize::from(halved.contains(&axis))).collect());
            for axis in halved {
                (spacing[axis], left[axis]) = (2.0 * spacing[axis], (left[axis] / 2.0).ceil());
            }
        }
        own.kernels.push(vec![3; size.len()]);
        own.patch = axes
            .map(|axis| (size[axis].ceil() as usize).next_multiple_of(own.divisor(axis)))
            .collect();
        own
    }

    /// The product of an axis's strides.
    pub(super) fn divisor(&self, axis: usize) -> usize {
        self.strides.iter().map(|stride| stride[axis]).product()
    }

    /// At the published width.
    pub(super) fn stages(&self, encoder: Encoder) -> Vec<UnetStage> {
        encoder.stages(WIDTH, &self.kernels, &self.strides)
    }

    /// nnU-Net's measure of memory: the values in the feature maps of one sample.
    pub(super) fn feature_values(&self, encoder: Encoder, outputs: usize) -> f64 {
        let mut voxels: usize = self.patch.iter().product();
        let mut values = outputs * voxels;
        for (level, stage) in self.stages(encoder).into_iter().enumerate() {
            let encoder_maps = match encoder {
                Encoder::Plain => stage.blocks,
                // One more for the stem, or for the shortcut that changes size.
                Encoder::Residual => 2 * stage.blocks + 1,
            };
            let decoder_maps =
                if level + 1 < self.strides.len() { 1 + stage.decoder_blocks } else { 0 };
            voxels /= stage.stride.iter().product::<usize>();
            values += (encoder_maps + decoder_maps) * stage.features * voxels;
        }
        values as f64
    }
}
