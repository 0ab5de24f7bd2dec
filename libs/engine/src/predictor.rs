//! Segmenting a whole case, slice by slice or window by window.

use burn::tensor::Tensor;
use willis_dataset::patches::Patches;
use willis_dataset::slices::{self, Bilinear, Plane, Slice, Warp};
use willis_dataset::{CaseSummary, CaseVoxels, Sample};
use willis_kernels::{Map, points};
use willis_models::{Network, Pass};
use willis_study::{Sampling, Settings};

use crate::Compute;
use crate::device::read;

/// Input pixels in one forward pass: eight slices of 256 x 256.
const PASS_PIXELS: usize = 1 << 19;

/// A trained network, and how its recipe applies it.
pub struct Predictor<'a> {
    compute: &'a Compute,
    network: &'a Network,
    settings: &'a Settings,
    values: Tensor<1>,
}

impl<'a> Predictor<'a> {
    /// `values` are laid out as the network's parameters say.
    pub fn new(
        compute: &'a Compute,
        network: &'a Network,
        settings: &'a Settings,
        values: Vec<f32>,
    ) -> Self {
        Self { compute, network, settings, values: compute.flat(values) }
    }

    /// The likeliest class of each voxel, in the case's order.
    pub fn predict(&self, case: &CaseVoxels, summary: &CaseSummary) -> anyhow::Result<Vec<u8>> {
        let scores = match &self.settings.sampling {
            Sampling::Slices(slices) => self.over_slices(case, &slices.prediction_planes)?,
            Sampling::Cats(own) => {
                let patches = self.settings.patches(summary).expect("the spacing is settled");
                self.over_windows(case, &patches, own.overlap)?
            }
        };
        // NaN would otherwise read as background.
        anyhow::ensure!(
            scores.iter().all(|score| score.is_finite()),
            "the network's output is not finite"
        );
        let likeliest = |scores: &[f32]| {
            (1..scores.len())
                .fold(0, |best, class| if scores[class] > scores[best] { class } else { best })
        };
        Ok(scores
            .chunks_exact(self.network.spec().classes)
            .map(|scores| likeliest(scores) as u8)
            .collect())
    }

    /// Runs the network on the sample of each of `places`, a few at a time. `take` gets what
    /// `finish` makes of a sample's logits, by pixel and class.
    fn apply<T: Copy>(
        &self,
        places: &[T],
        sample: impl Fn(T) -> Sample,
        finish: impl Fn(Map) -> Tensor<3>,
        mut take: impl FnMut(T, &[f32]),
    ) -> anyhow::Result<()> {
        let pass = Pass::evaluation(self.network.parameters(), &self.values, self.compute.kernels);
        let (spec, pixels) = (self.network.spec(), self.settings.size.iter().product());
        for places in places.chunks(PASS_PIXELS.div_ceil(pixels)) {
            let samples: Vec<_> = places.iter().copied().map(&sample).collect();
            let logits =
                self.network.forward(&pass, self.compute.images(&samples, spec)).swap_remove(0);
            let outputs = read(finish(logits))?;
            places
                .iter()
                .zip(outputs.chunks(pixels * spec.classes))
                .for_each(|(&place, output)| take(place, output));
        }
        Ok(())
    }

    /// The probabilities of the planes, resized to the case's grid and added; by voxel and class.
    fn over_slices(&self, case: &CaseVoxels, planes: &[Plane]) -> anyhow::Result<Vec<f32>> {
        let ([_, rows, columns], classes, shape) =
            (self.network.spec().extent(), self.network.spec().classes, case.shape());
        let in_plane = |plane: Plane| {
            (0..plane.slice_count(shape)).map(move |index| plane.slice(shape, index))
        };
        let all: Vec<Slice> = planes.iter().copied().flat_map(in_plane).collect();
        let mut sums = vec![0.0; case.classes().len() * classes];
        let add = |slice: Slice, probabilities: &[f32]| {
            for row in 0..slice.size[0] {
                for column in 0..slice.size[1] {
                    let around =
                        Bilinear::new([row, column], slice.size, &Warp::IDENTITY, [rows, columns]);
                    for (class, sum) in sums[slice.voxel([row, column]) * classes..][..classes]
                        .iter_mut()
                        .enumerate()
                    {
                        *sum += around.interpolate(|[r, c]| {
                            probabilities[(r * columns + c) * classes + class]
                        });
                    }
                }
            }
        };
        let softmax = |logits: Map| burn::tensor::activation::softmax(logits.flatten(1, 3), 2);
        self.apply(
            &all,
            |slice| slices::sample(case, slice, &Warp::IDENTITY, [rows, columns]),
            softmax,
            add,
        )?;
        Ok(sums)
    }

    /// The logits of overlapping windows, averaged and resampled to the case's grid; by voxel and
    /// class.
    fn over_windows(
        &self,
        case: &CaseVoxels,
        patches: &Patches,
        overlap: f64,
    ) -> anyhow::Result<Vec<f32>> {
        let (classes, [_, rows, columns]) = (self.network.spec().classes, patches.shape);
        let index = |[x, y, z]: [usize; 3]| (x * rows + y) * columns + z;
        let mut counts = vec![0u16; patches.shape.iter().product()];
        let mut means = vec![0.0; counts.len() * classes];
        let add = |corner, logits: &[f32]| {
            patches.for_each_voxel(corner, |voxel, place| {
                counts[index(place)] += 1;
                let share = f32::from(counts[index(place)]).recip();
                for (mean, logit) in means[index(place) * classes..][..classes]
                    .iter_mut()
                    .zip(&logits[voxel * classes..])
                {
                    *mean += (logit - *mean) * share;
                }
            });
        };
        self.apply(
            &patches.windows(overlap),
            |corner| patches.cut(case, corner),
            |logits| logits.flatten(1, 3),
            add,
        )?;

        let ([nx, ny, nz], back) = (case.shape(), patches.back());
        let mut scores = Vec::with_capacity(case.classes().len() * classes);
        for [z, y, x] in points([nz, ny, nx]) {
            scores.extend(
                (0..classes).map(|class| {
                    back.interpolate([x, y, z], |at| means[index(at) * classes + class])
                }),
            );
        }
        Ok(scores)
    }
}
