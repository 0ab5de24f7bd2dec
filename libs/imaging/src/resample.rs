//! Resizing volumes as nnU-Net does: axis by axis, without anti-aliasing, and with the edge
//! repeated beyond the ends. Only extents matter, not spacings.

use std::borrow::Cow;

/// An axis is resampled separately when its spacing exceeds the finest by more than this factor.
pub const ANISOTROPY: f64 = 3.0;
/// Copies of the edge on each side of a spline. Their influence falls by a factor of 3.7 each.
const SPLINE_MARGIN: usize = 12;
/// Neighbouring lines that are filtered together, so that they stay in the cache.
const LINES_AT_ONCE: usize = 128;

/// How values between voxels are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The nearest voxel's.
    Nearest,
    /// Linear.
    Linear,
    /// An interpolating cubic B-spline, held within the range of the input.
    Cubic,
}

/// A change of extent.
#[derive(Clone, Copy, Debug)]
pub struct Resize {
    /// Of the input.
    pub from: [usize; 3],
    /// Of the output.
    pub to: [usize; 3],
    /// The interpolation.
    pub order: Order,
    /// An axis of thick slices, which are picked and never blended.
    pub separate: Option<usize>,
}

/// The axis to treat separately, going from one spacing to another.
pub fn thick_axis(spacings: [[f64; 3]; 2]) -> Option<usize> {
    let coarsest = |spacing: &[f64; 3]| spacing.iter().copied().fold(0.0, f64::max);
    let spacing = spacings
        .into_iter()
        .find(|spacing| spacing.iter().any(|side| coarsest(spacing) / side > ANISOTROPY))?;
    let mut axes = (0..3).filter(|&axis| spacing[axis] == coarsest(&spacing));
    axes.next().filter(|_| axes.next().is_none())
}

/// The extent that spans the same millimetres at another spacing.
pub fn extent_at(extent: [usize; 3], [from, to]: [[f64; 3]; 2]) -> [usize; 3] {
    [0, 1, 2].map(|i| ((from[i] / to[i] * extent[i] as f64).round_ties_even() as usize).max(1))
}

/// The class with the most weight. A tie goes to the `nearest` voxel's, or else to the lowest, with
/// [`crate::OUTSIDE`] below background.
#[inline]
pub fn vote(neighbours: &[(u8, f64)], nearest: u8) -> u8 {
    if neighbours.iter().all(|&(class, _)| class == nearest) {
        return nearest;
    }
    let score =
        |class| neighbours.iter().filter(|own| own.0 == class).map(|own| own.1).sum::<f64>();
    let best = neighbours.iter().map(|own| score(own.0)).fold(0.0, f64::max);
    let tied = neighbours.iter().map(|own| own.0).filter(|&class| score(class) > best - 1e-12);
    tied.min_by_key(|&class| (class != nearest, class.wrapping_add(1))).unwrap_or(nearest)
}

impl Resize {
    /// Resizes intensities or logits.
    pub fn image<'a>(&self, values: impl Into<Cow<'a, [f32]>>) -> Vec<f32> {
        let (mut values, mut extent) = (values.into(), self.from);
        let ranges =
            (self.order == Order::Cubic && self.from != self.to).then(|| self.ranges(&values));
        let mut resize = |values: &mut Cow<[f32]>, axis: usize| {
            if extent[axis] != self.to[axis] {
                *values = self.along(axis, values, extent).into();
                extent[axis] = self.to[axis];
            }
            extent
        };
        let mut blended = self.from;
        for axis in (0..3).rev().filter(|&axis| Some(axis) != self.separate) {
            blended = resize(&mut values, axis);
        }
        if let Some(ranges) = ranges {
            let rows = values.to_mut().chunks_mut(self.slice_stride(blended));
            for (row, &[low, high]) in rows.zip(ranges.iter().cycle()) {
                row.iter_mut().for_each(|value| *value = value.clamp(low, high));
            }
        }
        if let Some(axis) = self.separate {
            resize(&mut values, axis);
        }
        values.into_owned()
    }

    /// Resizes classes: under any order but the nearest, by linear interpolation of each.
    pub fn classes(&self, classes: &[u8]) -> Vec<u8> {
        if self.from == self.to {
            return classes.into();
        }
        // For each axis and output: the two neighbours' offsets and weights, and the nearest.
        let [slices, rows, columns] = [0, 1, 2].map(|axis| -> Vec<_> {
            let stride: usize = self.from[axis + 1..].iter().product();
            let of_output = |index| {
                let (place, nearest) = (self.place(axis, index), self.nearest(axis, index));
                let pair = match self.order_along(axis) {
                    Order::Nearest => [(nearest, 1.0), (nearest, 0.0)],
                    _ => linear_taps(place, self.from[axis]),
                };
                (pair.map(|(at, weight)| (at * stride, weight)), nearest * stride)
            };
            (0..self.to[axis]).map(of_output).collect()
        });
        let mut resized = Vec::with_capacity(self.to.iter().product());
        for (z, y) in slices.iter().flat_map(|z| rows.iter().map(move |y| (z, y))) {
            resized.extend(columns.iter().map(|x| {
                let neighbours: [_; 8] = std::array::from_fn(|corner| {
                    let (z, y, x) = (z.0[corner >> 2], y.0[corner >> 1 & 1], x.0[corner & 1]);
                    (classes[z.0 + y.0 + x.0], z.1 * y.1 * x.1)
                });
                vote(&neighbours, classes[z.1 + y.1 + x.1])
            }));
        }
        resized
    }

    fn order_along(&self, axis: usize) -> Order {
        if Some(axis) == self.separate { Order::Nearest } else { self.order }
    }

    /// Where an output voxel's centre lies among those of the input.
    fn place(&self, axis: usize, index: usize) -> f64 {
        (index as f64 + 0.5) * (self.from[axis] as f64 / self.to[axis] as f64) - 0.5
    }

    fn nearest(&self, axis: usize, index: usize) -> usize {
        ((self.place(axis, index) + 0.5) as usize).min(self.from[axis] - 1)
    }

    /// The consecutive values that lie in one separated slice; without such an axis, all.
    fn slice_stride(&self, extent: [usize; 3]) -> usize {
        extent[self.separate.map_or(0, |axis| axis + 1)..].iter().product()
    }

    /// The smallest and largest value of each separated slice, or of the volume.
    fn ranges(&self, values: &[f32]) -> Vec<[f32; 2]> {
        let mut ranges =
            vec![[f32::MAX, f32::MIN]; self.separate.map_or(1, |axis| self.from[axis])];
        let slices = (0..ranges.len()).cycle();
        for (row, slice) in values.chunks(self.slice_stride(self.from)).zip(slices) {
            ranges[slice] =
                row.iter().fold(ranges[slice], |[low, high], &v| [low.min(v), high.max(v)]);
        }
        ranges
    }

    fn along(&self, axis: usize, values: &[f32], extent: [usize; 3]) -> Vec<f32> {
        let (order, len, new_len) = (self.order_along(axis), extent[axis], self.to[axis]);
        let taps_of = |index| match order {
            Order::Nearest => vec![(self.nearest(axis, index), 1.0)],
            Order::Linear => linear_taps(self.place(axis, index), len).into(),
            Order::Cubic => spline_taps(self.place(axis, index) + SPLINE_MARGIN as f64).into(),
        };
        let taps: Vec<Vec<(usize, f64)>> = (0..new_len).map(taps_of).collect();
        let margin = if order == Order::Cubic { SPLINE_MARGIN } else { 0 };

        // A line is the voxels along the axis. Lines are laid side by side, so that every loop below
        // runs across them and is vectorised.
        let (stride, line_count) =
            (extent[axis + 1..].iter().product::<usize>(), values.len() / len);
        let mut resized = vec![0.0; line_count * new_len];
        let (mut lines, mut sums) = (Vec::new(), Vec::new());
        for first in (0..line_count).step_by(LINES_AT_ONCE) {
            let starts = |len: usize| -> Vec<_> {
                let own = first..line_count.min(first + LINES_AT_ONCE);
                own.map(|line| line / stride * len * stride + line % stride).collect()
            };
            let (sources, targets) = (starts(len), starts(new_len));
            let width = sources.len();
            lines.clear();
            for padded in 0..len + 2 * margin {
                let offset = padded.saturating_sub(margin).min(len - 1) * stride;
                lines.extend(sources.iter().map(|start| f64::from(values[start + offset])));
            }
            if order == Order::Cubic {
                to_spline_coefficients(&mut lines, width);
            }
            for (index, taps) in taps.iter().enumerate() {
                sums.clear();
                sums.resize(width, 0.0);
                for &(at, weight) in taps {
                    sums.iter_mut()
                        .zip(&lines[at * width..])
                        .for_each(|(sum, v)| *sum += weight * v);
                }
                for (start, &sum) in targets.iter().zip(&sums) {
                    resized[start + index * stride] = sum as f32;
                }
            }
        }
        resized
    }
}

pub(crate) fn linear_taps(place: f64, len: usize) -> [(usize, f64); 2] {
    let place = place.clamp(0.0, (len - 1) as f64);
    [(place as usize, 1.0 - place.fract()), ((place as usize + 1).min(len - 1), place.fract())]
}

fn spline_taps(place: f64) -> [(usize, f64); 4] {
    [0, 1, 2, 3].map(|tap| {
        let at = place as usize + tap - 1;
        let weight = match (place - at as f64).abs() {
            near @ ..1.0 => 2.0 / 3.0 - near * near + near.powi(3) / 2.0,
            far => (2.0 - far).powi(3) / 6.0,
        };
        (at, weight)
    })
}

/// Solves `(c[i - 1] + 4 c[i] + c[i + 1]) / 6 = x[i]` for `width` interleaved lines, by one
/// recursive filter in each direction. Each starts in its steady state, as the ends are constant.
fn to_spline_coefficients(lines: &mut [f64], width: usize) {
    let pole = 3f64.sqrt() - 2.0;
    let mut previous: Vec<_> = lines[..width].iter().map(|first| first / (1.0 - pole)).collect();
    for row in lines.chunks_exact_mut(width) {
        for (value, previous) in row.iter_mut().zip(&mut previous) {
            *previous = *value + pole * *previous;
            *value = *previous;
        }
    }
    previous.iter_mut().for_each(|last| *last *= pole / (pole - 1.0));
    for row in lines.rchunks_exact_mut(width) {
        for (value, previous) in row.iter_mut().zip(&mut previous) {
            *previous = pole * (*previous - *value);
            *value = 6.0 * *previous;
        }
    }
}
