//! Reading a patch out of a case through a matrix: linearly, for the image and for each class.

use std::ops::Range;

use willis_imaging::OUTSIDE;
use willis_imaging::resample::vote;

use super::Corner;
use super::spatial::{Matrix, Patch, is_flat};
use crate::CaseVoxels;

/// Places are counted in this fraction of a voxel, so that a shift finds their neighbours.
const VOXEL: f64 = (1u64 << 32) as f64;

#[inline(always)]
fn fraction(place: i64) -> f32 {
    place as u32 as f32 / VOXEL as f32
}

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
        let (sides, fraction) = ([place >> 32, (place >> 32) + 1], fraction(place));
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

/// The places that one row of a patch reads.
struct Line<'a> {
    start: [i64; 3],
    step: [i64; 3],
    readable: &'a [Range<i64>; 3],
    /// From a voxel to the same one in the next slice, and in the next row.
    strides: [usize; 2],
}

impl Line<'_> {
    #[inline(always)]
    fn place(&self, column: usize) -> [i64; 3] {
        let along = |axis: usize| self.start[axis] + column as i64 * self.step[axis];
        [along(0), along(1), along(2)]
    }

    #[inline(always)]
    fn pairs(&self, column: usize) -> [Pair; 3] {
        let (place, [slice, row]) = (self.place(column), self.strides);
        let pair = |axis: usize, stride| Pair::around(place[axis], &self.readable[axis], stride);
        [pair(0, slice), pair(1, row), pair(2, 1)]
    }

    /// Those of some columns whose first neighbour passes a test on each axis. A line enters and
    /// leaves a box once.
    fn within(&self, mut columns: Range<usize>, test: impl Fn(usize, i64) -> bool) -> Range<usize> {
        let is_out = |column| !(0..3).all(|axis| test(axis, self.place(column)[axis] >> 32));
        while !columns.is_empty() && is_out(columns.start) {
            columns.start += 1;
        }
        while !columns.is_empty() && is_out(columns.end - 1) {
            columns.end -= 1;
        }
        columns
    }

    /// From a column's first neighbour to its last, all of which may be read.
    #[inline(always)]
    fn near<'a, const LAYERS: usize, T>(&self, column: usize, values: &'a [T]) -> &'a [T] {
        let ([z, y, x], [slice, row]) = (self.place(column), self.strides);
        let first = (z >> 32) as usize * slice + (y >> 32) as usize * row + (x >> 32) as usize;
        &values[first..][..(LAYERS - 1) * slice + row + 2]
    }

    /// For a column whose neighbours may all be read: their class, if they have the same.
    #[inline(always)]
    fn common_class<const LAYERS: usize>(&self, column: usize, classes: &[u8]) -> Option<u8> {
        let (near, [slice, row]) = (self.near::<LAYERS, _>(column, classes), self.strides);
        let is_same = |at: usize| [near[at], near[at + 1]] == [near[0]; 2];
        (0..LAYERS).all(|z| is_same(z * slice) && is_same(z * slice + row)).then_some(near[0])
    }

    /// For a column whose neighbours may all be read.
    #[inline(always)]
    fn inner_value<const LAYERS: usize>(&self, column: usize, channel: &[f32]) -> f32 {
        let (near, [slice, row]) = (self.near::<LAYERS, _>(column, channel), self.strides);
        let ([z, y, x], blend) =
            (self.place(column), |a: f32, b: f32, at| a + fraction(at) * (b - a));
        let in_row = |at: usize| blend(near[at], near[at + 1], x);
        let first = blend(in_row(0), in_row(row), y);
        if LAYERS == 1 {
            first
        } else {
            blend(first, blend(in_row(slice), in_row(slice + row), y), z)
        }
    }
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
        let (step, strides) =
            (matrix.map(|row| counted(row[2])), [extent[1] * extent[2], extent[2]]);
        for row in 0..size[0] * size[1] {
            let start = [0, 1, 2].map(|i| {
                let place = [row / size[1], row % size[1], 0];
                let moved = (0..3).map(|j| matrix[i][j] * (place[j] as f64 - middle(size[j])));
                counted(corner[i] as f64 + middle(reach[i]) + moved.sum::<f64>())
            });
            let line = Line { start, step, readable: &readable, strides };
            let voxels = row * size[2]..(row + 1) * size[2];
            match is_flat(size) {
                true => patch.read_row::<1>(case, line, voxels),
                false => patch.read_row::<2>(case, line, voxels),
            }
        }
        patch
    }

    #[inline(never)]
    fn read_row<const LAYERS: usize>(
        &mut self,
        case: &CaseVoxels,
        line: Line,
        voxels: Range<usize>,
    ) {
        // The columns with a readable neighbour, and among them those with no other.
        let is_readable = |axis: usize, at: i64| line.readable[axis].contains(&at);
        let touching = line
            .within(0..voxels.len(), |i, first| is_readable(i, first) || is_readable(i, first + 1));
        let inner = line.within(touching.clone(), |i, first| {
            is_readable(i, first) && (is_readable(i, first + 1) || (i, LAYERS) == (0, 1))
        });
        let edges = (touching.start..inner.start).chain(inner.end..touching.end);

        let (row, classes) = (&mut self.classes[voxels.clone()], case.classes());
        let voted = |column| class_between::<LAYERS>(&line.pairs(column), classes);
        for (column, class) in inner.clone().zip(&mut row[inner.clone()]) {
            *class = line.common_class::<LAYERS>(column, classes).unwrap_or_else(|| voted(column));
        }
        edges.clone().for_each(|column| row[column] = voted(column));
        for (own, channel) in self.channels.iter_mut().zip(case.channels()) {
            let row = &mut own[voxels.clone()];
            for (column, value) in inner.clone().zip(&mut row[inner.clone()]) {
                *value = line.inner_value::<LAYERS>(column, channel);
            }
            for column in edges.clone() {
                let [zs, ys, xs] = line.pairs(column);
                row[column] = zs
                    .blend::<LAYERS>(|z| ys.blend::<2>(|y| xs.blend::<2>(|x| channel[z + y + x])));
            }
        }
    }
}
