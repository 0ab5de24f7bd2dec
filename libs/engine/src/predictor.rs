//! Segmenting a whole case, slice by slice or window by window, with one network or several.

use std::sync::{Arc, Mutex};

use anyhow::{anyhow, ensure};
use burn::tensor::Tensor;
use burn::tensor::activation::{sigmoid, softmax};
use willis_dataset::patches::{Windows, window};
use willis_dataset::slices::{self, Bilinear, Plane, Slice, Warp};
use willis_dataset::{CaseVoxels, Images, Placement, Sample};
use willis_imaging::Geometry;
use willis_kernels::{Map, points};
use willis_models::{Network, Pass};
use willis_study::{Inference, Pipeline};

use crate::Compute;
use crate::device::read;

/// Input pixels in one forward pass: eight slices of 256 x 256.
const PASS_PIXELS: usize = 1 << 19;
/// Keeps the logarithm of a probability finite.
const TINY: f32 = 1e-30;

/// Trained networks of one shape, and how they are applied.
pub struct Predictor {
    compute: Compute,
    network: Arc<Network>,
    pipeline: Pipeline,
    /// Locked while the device works, so that callers overlap only their reading and writing.
    members: Mutex<Vec<Tensor<1>>>,
}

/// A scan's prediction, in file order and before any post-processing.
pub struct Segmentation {
    /// The scan's.
    pub geometry: Geometry,
    /// The value of each voxel.
    pub mask: Vec<u16>,
    /// If they were asked for, label after label.
    pub probabilities: Option<Vec<f32>>,
    /// How the scan is unlike the training data.
    pub warnings: Vec<String>,
}

impl Predictor {
    /// Each of `members` is laid out as the network's parameters say.
    pub fn new(
        compute: &Compute,
        network: Arc<Network>,
        pipeline: Pipeline,
        members: Vec<Vec<f32>>,
    ) -> Self {
        let members = Mutex::new(members.into_iter().map(|values| compute.flat(values)).collect());
        Self { compute: compute.clone(), network, pipeline, members }
    }

    /// From a scan as it was read.
    pub fn segment(
        &self,
        images: Images,
        with_probabilities: bool,
    ) -> anyhow::Result<Segmentation> {
        let Pipeline { preprocessing, labelling, appearance, network, .. } = &self.pipeline;
        let (geometry, look) = (
            images.geometry.clone(),
            images.look(preprocessing.orientation(images.geometry.grid())),
        );
        preprocessing.check_size(&look, network.classes).map_err(|why| anyhow!(why))?;
        let (case, placement) = preprocessing.apply(images, None).map_err(|why| anyhow!(why))?;
        let logits = placement.unresample(self.logits(&case)?);
        let probabilities = with_probabilities.then(|| {
            labelling
                .probabilities(&logits)
                .iter()
                .flat_map(|label| placement.uncrop(label))
                .collect()
        });
        let mask = labelling.to_values(&placement.uncrop(&labelling.decide(&logits)));
        Ok(Segmentation { geometry, mask, probabilities, warnings: appearance.warnings(&look) })
    }

    /// The class of each voxel of a prepared case: on its own grid, or given its placement, on the
    /// scan's in file order.
    pub fn classes(
        &self,
        case: &CaseVoxels,
        placement: Option<&Placement>,
    ) -> anyhow::Result<Vec<u8>> {
        let (logits, labelling) = (self.logits(case)?, &self.pipeline.labelling);
        Ok(match placement {
            Some(placement) => placement.uncrop(&labelling.decide(&placement.unresample(logits))),
            None => labelling.decide(&logits),
        })
    }

    /// By output and voxel.
    fn logits(&self, case: &CaseVoxels) -> anyhow::Result<Vec<Vec<f32>>> {
        let network = &self.pipeline.network;
        match self.pipeline.inference {
            Inference::Slices(ref planes) => self.over_slices(case, planes),
            Inference::Windows { style, overlap, mirrored } => {
                let mut windows =
                    Windows::new(case.extent(), network.extent(), style, overlap, network.classes);
                let flips = || {
                    points(mirrored.map(|may| 1 + usize::from(may)))
                        .map(|axes| axes.map(|flip| flip == 1))
                };
                let views: Vec<_> = windows
                    .corners()
                    .into_iter()
                    .flat_map(|corner| flips().map(move |flip| (corner, flip)))
                    .collect();
                self.apply(
                    &views,
                    |(corner, flip)| window(case, corner, network.extent(), flip),
                    |logits| logits.flatten(1, 3),
                    |(corner, flip), logits| windows.add(corner, flip, logits),
                )?;
                Ok(windows.blend())
            }
        }
    }

    /// Runs the networks on the sample of each of `places`, a few at a time. `take` gets the mean
    /// over the networks of what `finish` makes of a sample's logits, by pixel and output.
    fn apply<T: Copy>(
        &self,
        places: &[T],
        sample: impl Fn(T) -> Sample,
        finish: impl Fn(Map) -> Tensor<3> + Sync,
        mut take: impl FnMut(T, &[f32]),
    ) -> anyhow::Result<()> {
        let members = self.members.lock().map_err(|_| anyhow!("an earlier prediction crashed"))?;
        let pass =
            |values| Pass::evaluation(self.network.parameters(), values, self.compute.kernels);
        let (mut passes, spec): (Vec<_>, _) =
            (members.iter().map(pass).collect(), self.network.spec());
        let pixels = spec.size.iter().product();
        for places in places.chunks(PASS_PIXELS.div_ceil(pixels)) {
            let samples: Vec<_> = places.iter().copied().map(&sample).collect();
            let images = self.compute.images(&samples, spec);
            let each = passes.iter_mut().map(|pass| {
                let (images, finish) = (images.clone(), &finish);
                self.compute.run(move || finish(self.network.forward(pass, images).swap_remove(0)))
            });
            let sum = each.reduce(|sum, own| sum + own).expect("there is a member");
            let outputs = read(sum / members.len() as f64)?;
            // NaN would otherwise read as background.
            ensure!(
                outputs.iter().all(|value| value.is_finite()),
                "the network's output is not finite"
            );
            places
                .iter()
                .zip(outputs.chunks(pixels * spec.classes))
                .for_each(|(&place, output)| take(place, output));
        }
        Ok(())
    }

    /// The logits of the planes' mean probabilities, each resized to the case's grid.
    fn over_slices(&self, case: &CaseVoxels, planes: &[Plane]) -> anyhow::Result<Vec<Vec<f32>>> {
        let (network, has_regions) =
            (&self.pipeline.network, self.pipeline.labelling.has_regions());
        let ([_, rows, columns], outputs, shape) =
            (network.extent(), network.classes, case.shape());
        let in_plane = |plane: Plane| {
            (0..plane.slice_count(shape)).map(move |index| plane.slice(shape, index))
        };
        let all: Vec<Slice> = planes.iter().copied().flat_map(in_plane).collect();
        let mut sums = vec![vec![0.0; shape.iter().product()]; outputs];
        let add = |slice: Slice, probabilities: &[f32]| {
            for [_, row, column] in points([1, slice.size[0], slice.size[1]]) {
                let around =
                    Bilinear::new([row, column], slice.size, &Warp::IDENTITY, [rows, columns]);
                for (output, sums) in sums.iter_mut().enumerate() {
                    sums[slice.voxel([row, column])] += around
                        .interpolate(|[r, c]| probabilities[(r * columns + c) * outputs + output]);
                }
            }
        };
        self.apply(
            &all,
            |slice| slices::sample(case, slice, &Warp::IDENTITY, [rows, columns]),
            |logits| {
                if has_regions {
                    sigmoid(logits.flatten(1, 3))
                } else {
                    softmax(logits.flatten(1, 3), 2)
                }
            },
            add,
        )?;
        for sum in sums.iter_mut().flatten() {
            let against = if has_regions { planes.len() as f32 - *sum } else { 1.0 };
            *sum = (sum.max(TINY) / against.max(TINY)).ln();
        }
        Ok(sums)
    }
}
