//! Reading a patch out of a case through a matrix: linearly, for the image and for each class.

use std::ops::Range;

use willis_imaging::OUTSIDE;
use willis_imaging::resample::vote;

use super::Corner;
use super::spatial::{Matrix, Patch, is_flat};
use crate::CaseVoxels;

/// Places are counted in this fraction of a voxel, so that a shift finds their neighbours.
const VOXEL: f64 = (1u64 << 32) as f64;

/// The two neighbours of a place along one axis.
#[derive(Clone, Copy)]
struct Pair {
    /// Of one that may not be read, that of some voxel.
    offsets: [usize; 2],
    is_readable: [bool; 2],
    weights: [f32; 2],
}

impl Pair {
    #[inline(always)]
    fn around(place: i64, readable: &Range<i64>, stride: usize) -> Self {
        let (sides, fraction) =
            ([place >> 32, (place >> 32) + 1], place as u32 as f32 / VOXEL as f32);
        let is_readable = sides.map(|side| readable.contains(&side));
        Self {
            offsets: [0, 1].map(|i| if is_readable[i] { sides[i] as usize * stride } else { 0 }),
            is_readable,
            weights: [1.0 - fraction, fraction],
        }
    }

    /// Over its first `SIDES` neighbours, with 0 for one that may not be read.
    #[inline(always)]
    fn blend<const SIDES: usize>(&self, value: impl Fn(usize) -> f32) -> f32 {
        let weight = |i: usize| if self.is_readable[i] { self.weights[i] } else { 0.0 };
        (0..SIDES).map(|i| weight(i) * value(self.offsets[i])).sum()
    }
}

/// The class with the most weight among the neighbours in `LAYERS` slices.
#[inline(always)]
fn class_between<const LAYERS: usize>(pairs: &[Pair; 3], classes: &[u8]) -> u8 {
    let sides = |neighbour: usize| [neighbour >> 2, neighbour >> 1 & 1, neighbour & 1];
    let class = |sides: [usize; 3]| match (0..3).all(|i| pairs[i].is_readable[sides[i]]) {
        true => classes[(0..3).map(|i| pairs[i].offsets[sides[i]]).sum::<usize>()],
        false => OUTSIDE,
    };
    let first = class([0; 3]);
    if (1..4 * LAYERS).all(|neighbour| class(sides(neighbour)) == first) {
        return first;
    }
    let votes: [_; 8] = std::array::from_fn(|neighbour| {
        let sides = sides(neighbour);
        (class(sides), (0..3).map(|i| f64::from(pairs[i].weights[sides[i]])).product())
    });
    vote(&votes[..4 * LAYERS], class(pairs.map(|pair| usize::from(pair.weights[1] >= 0.5))))
}

impl Patch {
    /// From the box of sides `reach` at `corner`. Nothing beyond that is read.
    pub(super) fn interpolate(
        case: &CaseVoxels,
        corner: Corner,
        reach: [usize; 3],
        size: [usize; 3],
        matrix: Matrix,
    ) -> Self {
        let (mut patch, extent) = (Self::blank(case, size), case.extent());
        let readable = [0, 1, 2].map(|i| {
            corner[i].max(0) as i64..(corner[i] as i64 + reach[i] as i64).min(extent[i] as i64)
        });
        let (middle, counted) =
            (|side: usize| (side - 1) as f64 / 2.0, |voxels: f64| (voxels * VOXEL).round() as i64);
        let step = matrix.map(|row| counted(row[2]));
        for row in 0..size[0] * size[1] {
            let start = [0, 1, 2].map(|i| {
                let place = [row / size[1], row % size[1], 0];
                let moved = (0..3).map(|j| matrix[i][j] * (place[j] as f64 - middle(size[j])));
                counted(corner[i] as f64 + middle(reach[i]) + moved.sum::<f64>())
            });
            let voxels = row * size[2]..(row + 1) * size[2];
            match is_flat(size) {
                true => patch.read_row::<1>(case, &readable, [start, step], voxels),
                false => patch.read_row::<2>(case, &readable, [start, step], voxels),
            }
        }
        patch
    }

    fn read_row<const LAYERS: usize>(
        &mut self,
        case: &CaseVoxels,
        readable: &[Range<i64>; 3],
        [start, step]: [[i64; 3]; 2],
        voxels: Range<usize>,
    ) {
        let ([_, rows, columns], classes) = (case.extent(), case.classes());
        let (strides, channels) = ([rows * columns, columns, 1], Vec::from_iter(case.channels()));
        for (column, voxel) in (0..).zip(voxels) {
            let pair =
                |i: usize| Pair::around(start[i] + column * step[i], &readable[i], strides[i]);
            let pairs @ [zs, ys, xs] = [pair(0), pair(1), pair(2)];
            if pairs.iter().any(|pair| pair.is_readable == [false; 2]) {
                continue;
            }
            self.classes[voxel] = class_between::<LAYERS>(&pairs, classes);
            for (own, channel) in self.channels.iter_mut().zip(&channels) {
                own[voxel] = zs
                    .blend::<LAYERS>(|z| ys.blend::<2>(|y| xs.blend::<2>(|x| channel[z + y + x])));
            }
        }
    }
}
