//! nnU-Net's planner (Isensee et al.): from a fingerprint to a spacing, a patch, a U-Net and a batch.
//!
//! Rounding and the order of operations follow nnunetv2 2.8.1, so that the plans are the same.

mod export;
mod import;
mod reasons;
mod topology;

use std::ops::RangeInclusive;

use willis_dataset::Fingerprint;
use willis_imaging::resample::{ANISOTROPY, extent_at};
use willis_imaging::{Labelling, percentile};

pub use self::import::{Results, read_post_processing};
pub use self::reasons::Reason;
pub use self::topology::Topology;
use crate::Encoder;

/// What plans aim at unless told otherwise.
pub const DEFAULT_GPU_MEMORY_GB: f64 = 8.0;
/// What they can aim at.
pub const GPU_MEMORY_GB: RangeInclusive<f64> = 0.1..=1024.0;
const MIN_BATCH: usize = 2;
/// A patch that shows less than this of a typical case calls for a coarser configuration.
const ENOUGH_IN_VIEW: f64 = 0.25;
const COARSENING: f64 = 1.03;

/// What a plan is made from.
#[derive(Clone, Copy, Debug)]
pub struct Planner<'a> {
    /// Checked.
    pub fingerprint: &'a Fingerprint,
    /// The dataset's.
    pub labelling: &'a Labelling,
    /// The number of labelled cases.
    pub cases: usize,
    /// Of the U-Net.
    pub encoder: Encoder,
    /// Within [`GPU_MEMORY_GB`].
    pub gpu_memory_gb: f64,
}

/// The grid that cases are brought to.
#[derive(Clone, Debug)]
pub struct Target {
    /// The fingerprint's axes in their new order, which the fields below follow.
    pub axes: [usize; 3],
    /// In millimetres.
    pub spacing: [f64; 3],
    /// Of the resampled cases. A side may end in a half.
    pub median_shape: [f64; 3],
}

/// One way to train.
#[derive(Clone, Debug)]
pub struct Configuration {
    /// Along the patch's axes.
    pub spacing: Vec<f64>,
    /// Likewise.
    pub median_shape: Vec<f64>,
    /// The patch and the U-Net.
    pub topology: Topology,
    /// The samples that fit the memory.
    pub batch_for_memory: usize,
    /// The samples that make as much of the dataset as one step may see.
    pub batch_for_dataset: usize,
    /// Whether the Dice loss pools the batch.
    pub batch_dice: bool,
}

/// Feature values that fit a GPU's memory, in 2D and in 3D.
struct Preset {
    name: &'static str,
    gigabytes: f64,
    values: [f64; 2],
}

const PLAIN: Preset = Preset { name: "", gigabytes: 8.0, values: [85e6, 560e6] };
const RESIDUAL: [Preset; 3] = [
    Preset { name: "M", gigabytes: 8.0, values: [135e6, 680e6] },
    Preset { name: "L", gigabytes: 24.0, values: [380e6, 2100e6] },
    Preset { name: "XL", gigabytes: 40.0, values: [560e6, 3600e6] },
];

impl Configuration {
    /// Samples in a step.
    pub fn batch(&self) -> usize {
        self.batch_for_memory.min(self.batch_for_dataset).max(MIN_BATCH)
    }

    fn voxels(&self) -> f64 {
        self.topology.patch.iter().product::<usize>() as f64
    }
}

fn medians<T>(cases: &[T], triple: impl Fn(&T) -> [f64; 3]) -> [f64; 3] {
    [0, 1, 2].map(|axis| percentile(cases.iter().map(|case| triple(case)[axis]), 50.0))
}

/// The axis with the largest spacing, the first of equals, and then the other two.
fn coarsest_first(spacing: [f64; 3]) -> [usize; 3] {
    let mut axes = [0, 1, 2];
    axes[..=(1..3).fold(0, |best, axis| if spacing[axis] > spacing[best] { axis } else { best })]
        .rotate_right(1);
    axes
}

impl Planner<'_> {
    fn median_spacing(&self) -> [f64; 3] {
        medians(&self.fingerprint.spacings, |spacing| *spacing)
    }

    fn median_shape(&self) -> [f64; 3] {
        medians(&self.fingerprint.shapes_after_crop, |shape| shape.map(|side| side as f64))
    }

    /// The median spacing; but few, thick slices get a finer one, so that thinner scans lose less.
    fn spacing(&self) -> [f64; 3] {
        let (mut spacing, shape) = (self.median_spacing(), self.median_shape());
        let [thick, a, b] = coarsest_first(spacing);
        let in_plane = spacing[a].max(spacing[b]);
        if spacing[thick] > ANISOTROPY * in_plane
            && ANISOTROPY * shape[thick] < shape[a].min(shape[b])
        {
            let fine = percentile(self.fingerprint.spacings.iter().map(|own| own[thick]), 10.0);
            spacing[thick] = if fine < in_plane { in_plane + 1e-5 } else { fine };
        }
        spacing
    }

    /// The grid, given any wishes for the order of the axes and the spacing along the last of them.
    pub fn target(&self, axes: Option<[usize; 3]>, wished_spacing: &[f64]) -> Target {
        let own = self.spacing();
        let axes = axes.unwrap_or(coarsest_first(own));
        let mut spacing = axes.map(|axis| own[axis]);
        spacing[3 - wished_spacing.len()..].copy_from_slice(wished_spacing);
        let cases: Vec<_> =
            self.fingerprint.shapes_after_crop.iter().zip(&self.fingerprint.spacings).collect();
        let median_shape = medians(&cases, |(shape, own)| {
            extent_at(axes.map(|axis| shape[axis]), [axes.map(|axis| own[axis]), spacing])
                .map(|side| side as f64)
        });
        Target { axes, spacing, median_shape }
    }

    /// `2d` or `3d_fullres`, at the planned patch or else at a wished one.
    pub fn configuration(
        &self,
        target: &Target,
        axes: usize,
        patch: Option<&[usize]>,
    ) -> Configuration {
        let (spacing, shape) = (&target.spacing[3 - axes..], &target.median_shape[3 - axes..]);
        let own = self.configure(spacing, shape, target.median_shape.iter().product(), patch);
        Configuration {
            batch_dice: axes == 2 || self.low_resolution(target, &own).is_some(),
            ..own
        }
    }

    /// `3d_lowres`, if the full resolution shows too little of a case.
    fn low_resolution(&self, target: &Target, full: &Configuration) -> Option<Configuration> {
        let all_voxels: f64 = target.median_shape.iter().product();
        let (mut own, mut spacing, mut voxels) = (full.clone(), target.spacing, all_voxels);
        while own.voxels() / voxels < ENOUGH_IN_VIEW {
            let coarsest = spacing.into_iter().fold(0.0, f64::max);
            let is_fine = spacing.map(|side| coarsest / side > 2.0);
            let grows = |axis: &usize| is_fine[*axis] || !is_fine.contains(&true);
            (0..3).filter(grows).for_each(|axis| spacing[axis] *= COARSENING);
            let shape = [0, 1, 2].map(|i| target.spacing[i] / spacing[i] * target.median_shape[i]);
            voxels = shape.iter().product();
            own = self.configure(
                &spacing,
                &shape.map(|side| side.round_ties_even().max(1.0)),
                voxels,
                None,
            );
        }
        (all_voxels / voxels >= 2.0).then_some(own)
    }

    fn preset(&self) -> &'static Preset {
        match self.encoder {
            Encoder::Plain => &PLAIN,
            Encoder::Residual => RESIDUAL
                .iter()
                .rfind(|own| own.gigabytes <= self.gpu_memory_gb)
                .unwrap_or(&RESIDUAL[0]),
        }
    }

    fn configure(
        &self,
        spacing: &[f64],
        shape: &[f64],
        case_voxels: f64,
        patch: Option<&[usize]>,
    ) -> Configuration {
        let (axes, preset) = (spacing.len(), self.preset());
        let budget = preset.values[axes - 2] * (self.gpu_memory_gb / preset.gigabytes);
        // The batch that the presets were measured with, and the voxels of the largest patch.
        let (preset_batch, largest) =
            if axes == 2 { (12.0, 2048f64.powi(2)) } else { (2.0, 256f64.powi(3)) };
        let (least_batch, dataset_share) = match self.encoder {
            Encoder::Plain => (MIN_BATCH as f64, 0.05),
            Encoder::Residual => (preset_batch, 1.0),
        };
        let outputs =
            1 + self.labelling.labels.len() + usize::from(self.labelling.ignore.is_some());
        let memory = |topology: &Topology| topology.feature_values(self.encoder, outputs);
        let sides = |patch: &[usize]| patch.iter().map(|&side| side as f64).collect::<Vec<_>>();

        // From a patch as wide in every direction, in millimetres.
        let scale = (largest / spacing.iter().map(|side| side.recip()).product::<f64>())
            .powf(1.0 / axes as f64);
        let start = (0..axes)
            .map(|i| (spacing[i].recip() * scale).round_ties_even().min(shape[i]).max(1.0));
        let mut topology = Topology::new(spacing, &patch.map_or(start.collect(), sides));
        while patch.is_none() && memory(&topology) / preset_batch * least_batch > budget {
            let mut size = sides(&topology.patch);
            let shrinkable = (0..axes).filter(|&axis| size[axis] > 1.0);
            let axis =
                shrinkable.max_by(|&a, &b| (size[a] / shape[a]).total_cmp(&(size[b] / shape[b])));
            let axis = axis.expect("one voxel fits the least memory");
            // A smaller side may be halved less often, and then comes in finer steps.
            let mut trial = size.clone();
            trial[axis] -= topology.divisor(axis) as f64;
            size[axis] -= Topology::new(spacing, &trial).divisor(axis) as f64;
            topology = Topology::new(spacing, &size);
        }
        let patch_voxels = topology.patch.iter().product::<usize>() as f64;
        Configuration {
            spacing: spacing.into(),
            median_shape: shape.into(),
            batch_for_memory: (budget / memory(&topology) * preset_batch).round_ties_even()
                as usize,
            batch_for_dataset: (case_voxels * self.cases as f64 * dataset_share / patch_voxels)
                .round_ties_even() as usize,
            batch_dice: false,
            topology,
        }
    }

    /// Every configuration that nnU-Net would plan, by its name there.
    fn configurations(&self, target: &Target) -> Vec<(&'static str, Configuration)> {
        let mut all = vec![("2d", self.configuration(target, 2, None))];
        if target.median_shape[0] != 1.0 {
            let full = self.configuration(target, 3, None);
            all.extend(self.low_resolution(target, &full).map(|low| ("3d_lowres", low)));
            all.push(("3d_fullres", full));
        }
        all
    }
}
