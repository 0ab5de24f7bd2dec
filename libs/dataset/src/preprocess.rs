//! From a scan to the grid that a network works on, and back: turn, crop, normalise, resample.
//!
//! Triples are in row-major order.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use willis_imaging::resample::{Order, Resize, extent_at, thick_axis};
use willis_imaging::{Connectivity, Grid, OUTSIDE, Orientation, Region, reversed};

use crate::images::{bounds, nonzero};
use crate::{CaseVoxels, Images, Look, Scaling};

/// Prediction keeps a value for each output at each voxel of a resampled case: at most 8 GiB.
const MAX_VALUES: f64 = (1u64 << 31) as f64;

/// How a volume is brought to another spacing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Interpolation {
    /// Linearly, and labels from the nearest voxel.
    Linear,
    /// By cubic splines, and labels linearly. Thick slices are picked, not blended.
    Cubic,
}

/// What is done to every scan, in training and in prediction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preprocessing {
    /// Whether the axes first become (up, front, right), or stay as the file has them.
    pub reorient: bool,
    /// Their order after that.
    pub axes: [usize; 3],
    /// Whether the zeros around the anatomy are cut off.
    pub crop: bool,
    /// For each channel.
    pub scalings: Vec<Scaling>,
    /// Millimetres along the last axes. The others keep the scan's own.
    pub spacing: Vec<f64>,
    /// How that spacing is reached.
    pub interpolation: Interpolation,
}

/// Where a preprocessed case lies in its scan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    orientation: Orientation,
    /// In the turned scan.
    crop: [Range<usize>; 3],
    resampled: [usize; 3],
    /// The axis that is resampled separately on the way back.
    thick_axis: Option<usize>,
}

impl Preprocessing {
    /// How a scan is turned before its axes are reordered.
    pub fn orientation(&self, grid: &Grid) -> Orientation {
        if self.reorient { Orientation::of(grid) } else { Orientation::as_stored(grid) }
    }

    /// The scan's spacing, and the one that it gets.
    fn spacings(&self, own: [f64; 3]) -> [[f64; 3]; 2] {
        let mut target = own;
        target[3 - self.spacing.len()..].copy_from_slice(&self.spacing);
        [own, target]
    }

    /// Refuses a scan whose prediction, with this many outputs, would exhaust memory.
    pub fn check_size(&self, look: &Look, outputs: usize) -> Result<(), String> {
        let extent =
            self.axes.map(|axis| if self.crop { look.cropped[axis] } else { look.extent[axis] });
        let resampled = extent_at(extent, self.spacings(self.axes.map(|axis| look.spacing[axis])));
        if resampled.iter().map(|&side| side as f64).product::<f64>() * outputs as f64 <= MAX_VALUES
        {
            return Ok(());
        }
        Err(format!(
            "spacing = {:?} mm makes it {resampled:?} voxels of {outputs} classes; the limit is {MAX_VALUES} values",
            self.spacing
        ))
    }

    /// `classes` are in file order, if the scan has a mask.
    pub fn apply(
        &self,
        images: Images,
        classes: Option<&[u8]>,
    ) -> Result<(CaseVoxels, Placement), String> {
        let orientation = self.orientation(images.geometry.grid()).transposed(self.axes);
        let shape = orientation.canonical_shape();
        let channels: Vec<_> =
            images.channels.into_iter().map(|own| orientation.to_canonical(&own)).collect();
        let needs_anatomy = self.crop || self.scalings.contains(&Scaling::ZScoreMasked);
        let marked = needs_anatomy.then(|| nonzero(shape, &channels));
        let crop = reversed(
            marked.as_ref().filter(|_| self.crop).map_or(shape.map(|side| 0..side), bounds),
        );

        let [own, target] = self
            .spacings(reversed(orientation.per_canonical_axis(images.geometry.grid().spacing())));
        let (from, is_cubic) =
            (crop.clone().map(|range| range.len()), self.interpolation == Interpolation::Cubic);
        let thick = |spacings| thick_axis(spacings).filter(|_| is_cubic);
        let resampled = extent_at(from, [own, target]);
        let placement =
            Placement { orientation, crop, resampled, thick_axis: thick([target, own]) };
        let resize = |order| Resize { from, to: resampled, order, separate: thick([own, target]) };
        let [image_order, class_order] =
            if is_cubic { [Order::Cubic, Order::Linear] } else { [Order::Linear, Order::Nearest] };

        let anatomy =
            marked.map_or(Vec::new(), |marked| placement.cut(&with_holes_filled(shape, &marked)));
        let mut image = Vec::new();
        for (channel, scaling) in channels.into_iter().zip(&self.scalings) {
            let mut channel = placement.cut(&channel);
            scaling.apply(&mut channel, &anatomy)?;
            image.extend(resize(image_order).image(channel));
        }
        let classes = classes.map_or(Vec::new(), |classes| {
            let mut classes = placement.cut(&orientation.to_canonical(classes));
            for (class, &inside) in classes.iter_mut().zip(&anatomy).filter(|_| self.crop) {
                *class = if inside || *class != 0 { *class } else { OUTSIDE };
            }
            resize(class_order).classes(&classes)
        });
        Ok((CaseVoxels::new(resampled, image, classes), placement))
    }
}

/// For each voxel, whether it is marked or has no way to the border.
fn with_holes_filled(shape: [usize; 3], marked: &Region) -> Vec<bool> {
    let unmarked = Region::from_fn(shape, |_| true).minus(marked).components(Connectivity::Faces);
    let mut inside = vec![true; shape.iter().product()];
    for run in unmarked.iter().filter(|piece| piece.reaches_border()).flat_map(Region::runs) {
        inside[run.clone()].fill(false);
    }
    inside
}

impl Placement {
    /// The rows of the crop, as indices in the turned scan.
    fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        let ([columns, rows, _], [zs, ys, xs]) = (self.orientation.canonical_shape(), &self.crop);
        let starts =
            zs.clone().flat_map(move |z| ys.clone().map(move |y| (z * rows + y) * columns));
        starts.map(|start| start + xs.start..start + xs.end)
    }

    fn cut<T: Copy>(&self, turned: &[T]) -> Vec<T> {
        self.rows().map(|row| &turned[row]).collect::<Vec<_>>().concat()
    }

    /// Brings each output's logits from the network's grid to the scan's spacing.
    pub fn unresample(&self, logits: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
        let to = self.crop.clone().map(|range| range.len());
        let resize =
            Resize { from: self.resampled, to, order: Order::Linear, separate: self.thick_axis };
        logits.into_iter().map(|output| resize.image(output)).collect()
    }

    /// From the scan's spacing to its whole grid in file order, with zeros where it was cropped.
    pub fn uncrop<T: Copy + Default>(&self, cropped: &[T]) -> Vec<T> {
        let mut turned = vec![T::default(); self.orientation.canonical_shape().iter().product()];
        for (row, values) in self.rows().zip(cropped.chunks(self.crop[2].len())) {
            turned[row].copy_from_slice(values);
        }
        self.orientation.to_file(&turned)
    }
}

#[cfg(test)]
mod tests {
    use willis_imaging::Geometry;

    use super::*;

    /// A hollow box, whose walls' voxels hold their own index, in a mirrored file.
    fn scan() -> Images {
        let grid =
            Grid::new([7, 6, 5], [[-1., 0., 0., 0.], [0., 1., 0., 0.], [0., 0., 2., 0.]]).unwrap();
        let in_box = |i: usize| {
            (1..5).contains(&(i % 7)) && (2..5).contains(&(i / 7 % 6)) && (1..4).contains(&(i / 42))
        };
        let voxels = (0..210)
            .map(|i| if in_box(i) && i != 2 + 7 * 3 + 42 * 2 && i != 57 { i as f32 } else { 0.0 });
        Images {
            geometry: Geometry::new(grid),
            channels: vec![voxels.collect()],
            resampled: Vec::new(),
        }
    }

    #[test]
    fn any_order_of_axes_comes_back_to_the_file_and_only_open_zeros_are_outside() {
        for axes in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            let preprocessing = Preprocessing {
                reorient: true,
                axes,
                crop: true,
                scalings: vec![Scaling::None],
                spacing: Vec::new(),
                interpolation: Interpolation::Cubic,
            };
            let (case, placement) = preprocessing.apply(scan(), Some(&[0; 210])).unwrap();
            assert_eq!(case.extent(), axes.map(|axis| [3, 3, 4][axis]));
            assert_eq!(placement.uncrop(case.channels().next().unwrap()), scan().channels[0]);
            let outside = placement
                .uncrop(case.classes())
                .into_iter()
                .enumerate()
                .filter(|voxel| voxel.1 != 0);
            assert_eq!(outside.collect::<Vec<_>>(), [(57, OUTSIDE)]);
        }
    }
}
