//! Segmenting a whole case, slice by slice.

use std::sync::Arc;

use burn::tensor::Tensor;
use burn::tensor::activation::softmax;
use willis_dataset::CaseVoxels;
use willis_dataset::slices::{Bilinear, Plane, Slice, Warp, sample};
use willis_models::{Network, Pass};

use crate::Compute;
use crate::device::read;

/// Input pixels in one forward pass: eight slices of 256 x 256.
const PASS_PIXELS: usize = 1 << 19;

/// A trained network, and the planes whose probabilities it averages.
pub struct Predictor {
    compute: Compute,
    network: Arc<Network>,
    weights: Tensor<1>,
    planes: Vec<Plane>,
}

impl Predictor {
    /// `weights` are laid out as the network's parameters say.
    pub fn new(
        compute: Compute,
        network: Arc<Network>,
        weights: Vec<f32>,
        planes: Vec<Plane>,
    ) -> Self {
        Self { weights: compute.flat(weights), compute, network, planes }
    }

    /// The most probable class of each voxel, in the case's order.
    pub fn predict(&self, case: &CaseVoxels) -> anyhow::Result<Vec<u8>> {
        let spec = self.network.spec();
        let pass = Pass::inference(self.network.parameters(), &self.weights, self.compute.kernels);
        let (shape, pixels) = (case.shape(), spec.size[0] * spec.size[1]);
        let slices: Vec<Slice> = (self.planes.iter())
            .flat_map(|plane| (0..plane.slice_count(shape)).map(|index| plane.slice(shape, index)))
            .collect();
        // By voxel and class.
        let mut sums = vec![0f32; case.classes().len() * spec.classes];
        for slices in slices.chunks(PASS_PIXELS.div_ceil(pixels)) {
            let samples: Vec<_> = slices
                .iter()
                .map(|&slice| sample(case, slice, &Warp::IDENTITY, spec.size))
                .collect();
            let logits = self.network.forward(&pass, self.compute.images(&samples, spec));
            let probabilities = read(softmax(logits, 3))?;
            for (slice, probabilities) in
                slices.iter().zip(probabilities.chunks(pixels * spec.classes))
            {
                self.add_resized(&mut sums, slice, probabilities);
            }
        }
        let most_probable = |sums: &[f32]| {
            (1..sums.len())
                .fold(0, |best, class| if sums[class] > sums[best] { class } else { best })
                as u8
        };
        // NaN would otherwise read as background.
        anyhow::ensure!(
            sums.iter().all(|sum| sum.is_finite()),
            "the network's output is not finite"
        );
        Ok(sums.chunks_exact(spec.classes).map(most_probable).collect())
    }

    /// Brings a slice's probabilities, by row, column and class, back to the case's grid.
    fn add_resized(&self, sums: &mut [f32], slice: &Slice, probabilities: &[f32]) {
        let spec = self.network.spec();
        for row in 0..slice.size[0] {
            for column in 0..slice.size[1] {
                let around = Bilinear::new([row, column], slice.size, &Warp::IDENTITY, spec.size);
                let sums = &mut sums[slice.voxel([row, column]) * spec.classes..][..spec.classes];
                for (class, sum) in sums.iter_mut().enumerate() {
                    *sum += around.interpolate(|[r, c]| {
                        probabilities[(r * spec.size[1] + c) * spec.classes + class]
                    });
                }
            }
        }
    }
}
