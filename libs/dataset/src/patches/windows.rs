//! Covering a case with overlapping windows, and blending what a network makes of them.

use serde::{Deserialize, Serialize};

use super::Corner;
use super::spatial::{mirror, shared_rows};

/// Whose sliding window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WindowStyle {
    /// nnU-Net's: evenly spread, and weighted towards their middles.
    Gaussian,
    /// MONAI's: at a fixed step but for the last, and weighted evenly.
    Flat,
}

/// The windows over one case, with the weighted sum of their logits.
pub struct Windows {
    extent: [usize; 3],
    size: [usize; 3],
    /// Along each axis.
    starts: [Vec<isize>; 3],
    /// Of a window's voxels.
    weights: Vec<f32>,
    total_weights: Vec<f32>,
    /// By output and voxel.
    sums: Vec<Vec<f32>>,
}

impl Windows {
    /// Neighbours share at least `overlap` of their side.
    pub fn new(
        extent: [usize; 3],
        size: [usize; 3],
        style: WindowStyle,
        overlap: f64,
        outputs: usize,
    ) -> Self {
        let starts = [0, 1, 2].map(|i| {
            let (room, step) = (
                extent[i] as isize - size[i] as isize,
                (size[i] as f64 * (1.0 - overlap)).max(1.0),
            );
            let step = if style == WindowStyle::Flat { step.floor() } else { step };
            let gaps = (room as f64 / step).ceil();
            let start = |index: isize| match style {
                WindowStyle::Gaussian => {
                    (room as f64 / gaps * index as f64).round_ties_even() as isize
                }
                WindowStyle::Flat => room.min(index * step as isize),
            };
            if room <= 0 { vec![room / 2] } else { (0..=gaps as isize).map(start).collect() }
        });
        let [zs, ys, xs] = size.map(|side| -> Vec<_> {
            let weight = |at: usize| match style {
                WindowStyle::Gaussian => {
                    (-0.5 * (8.0 * at.abs_diff(side / 2) as f32 / side as f32).powi(2)).exp()
                }
                WindowStyle::Flat => 1.0,
            };
            (0..side).map(weight).collect()
        });
        let rows = zs.iter().flat_map(|z| ys.iter().map(move |y| z * y));
        let weights = rows.flat_map(|row| xs.iter().map(move |x| row * x)).collect();
        let zeros = vec![0.0; extent.iter().product()];
        Self {
            extent,
            size,
            starts,
            weights,
            sums: vec![zeros.clone(); outputs],
            total_weights: zeros,
        }
    }

    /// Of every window.
    pub fn corners(&self) -> Vec<Corner> {
        let [zs, ys, xs] = &self.starts;
        zs.iter()
            .flat_map(|&z| ys.iter().flat_map(move |&y| xs.iter().map(move |&x| [z, y, x])))
            .collect()
    }

    /// Adds the logits, by voxel and output, of a window that was mirrored along some axes.
    pub fn add(&mut self, corner: Corner, mirrored: [bool; 3], logits: &[f32]) {
        let (mut sources, outputs) = (Vec::from_iter(0..self.weights.len()), self.sums.len());
        mirror(&mut sources, self.size, mirrored);
        for [own, target] in shared_rows(self.extent, corner, self.size) {
            let (weights, sources) = (&self.weights[own.clone()], &sources[own]);
            self.total_weights[target.clone()]
                .iter_mut()
                .zip(weights)
                .for_each(|(total, weight)| *total += weight);
            for (output, sums) in self.sums.iter_mut().enumerate() {
                for ((sum, weight), source) in
                    sums[target.clone()].iter_mut().zip(weights).zip(sources)
                {
                    *sum += weight * logits[source * outputs + output];
                }
            }
        }
    }

    /// The weighted mean of all that was added, by output and voxel.
    pub fn blend(mut self) -> Vec<Vec<f32>> {
        for sums in &mut self.sums {
            sums.iter_mut().zip(&self.total_weights).for_each(|(sum, total)| *sum /= total);
        }
        self.sums
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CaseVoxels;
    use crate::patches::window;

    #[test]
    fn windows_start_where_nnunets_and_monais_do() {
        let gaussian = Windows::new([110, 233, 197], [64, 128, 128], WindowStyle::Gaussian, 0.5, 0);
        assert_eq!(gaussian.starts, [[0, 23, 46], [0, 52, 105], [0, 34, 69]]);
        let flat = Windows::new([300, 128, 40], [128, 128, 64], WindowStyle::Flat, 0.25, 0);
        assert_eq!(flat.corners(), [[0, 0, -12], [96, 0, -12], [172, 0, -12]]);
    }

    #[test]
    fn blending_mirrored_windows_of_a_case_gives_the_case() {
        let image: Vec<_> = (0..2 * 5 * 11 * 3).map(|i| (i as f32).sin()).collect();
        let case = CaseVoxels::new([5, 11, 3], image.clone(), Vec::new());
        for (size, style) in [([1, 4, 6], WindowStyle::Gaussian), ([4, 6, 2], WindowStyle::Flat)] {
            let mut windows = Windows::new(case.extent(), size, style, 0.5, 2);
            for (index, corner) in windows.corners().into_iter().enumerate() {
                let mirrored = [0, 1, 2].map(|axis| index >> axis & 1 == 1);
                windows.add(corner, mirrored, &window(&case, corner, size, mirrored).image);
            }
            assert!(windows.blend().concat().iter().zip(&image).all(|(a, b)| (a - b).abs() < 1e-6));
        }
    }
}
