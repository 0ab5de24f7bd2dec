//! Which source pixels each target pixel reads.

use std::ops::Range;

use super::Uninitialised;
use crate::points;
use crate::window::{ConvShape, Direction, Side};

/// A weight's place in the kernel, and the pixel that it multiplies.
#[derive(Clone, Copy, Debug)]
pub struct Tap {
    /// In the kernel's row-major order.
    pub index: usize,
    offset: [isize; 3],
}

/// A lattice of target pixels that all read through the same taps. Its point `p` is the target
/// pixel `origin + p * target_step`, and reads the source at `p * source_step + tap.offset`.
#[derive(Clone, Debug)]
pub struct Gather {
    pub source: Side,
    pub target: Side,
    pub taps: Vec<Tap>,
    samples: usize,
    lattice: [usize; 3],
    origin: [usize; 3],
    target_step: [usize; 3],
    source_step: [usize; 3],
}

impl Gather {
    /// Lattices that together hold each target pixel once.
    pub fn all(shape: &ConvShape, direction: Direction) -> Vec<Self> {
        match direction {
            Direction::Forward => vec![Self::forward(shape)],
            Direction::Transposed => points(shape.window.stride)
                .map(|origin| Self::transposed(shape, origin))
                .filter(|gather| gather.pixels() > 0)
                .collect(),
        }
    }

    pub fn forward(shape: &ConvShape) -> Self {
        let tap = |(index, at)| Tap { index, offset: shape.reach(at) };
        Self {
            source: shape.input,
            target: shape.output,
            taps: points(shape.kernel).enumerate().map(tap).collect(),
            samples: shape.samples,
            lattice: shape.output.size,
            origin: [0; 3],
            target_step: [1; 3],
            source_step: shape.window.stride,
        }
    }

    /// With a stride, a tap only ever lands on input pixels of one remainder. Treating each
    /// remainder apart avoids multiplying by the zeros in between.
    fn transposed(shape: &ConvShape, origin: [usize; 3]) -> Self {
        let stride = shape.window.stride;
        let tap = |(index, at)| {
            let distance = [0, 1, 2].map(|i| origin[i] as isize - shape.reach(at)[i]);
            let lands = (0..3).all(|i| distance[i] % stride[i] as isize == 0);
            lands
                .then(|| Tap { index, offset: [0, 1, 2].map(|i| distance[i] / stride[i] as isize) })
        };
        Self {
            source: shape.output,
            target: shape.input,
            taps: points(shape.kernel).enumerate().filter_map(tap).collect(),
            samples: shape.samples,
            lattice: [0, 1, 2]
                .map(|i| shape.input.size[i].saturating_sub(origin[i]).div_ceil(stride[i])),
            origin,
            target_step: stride,
            source_step: [1; 3],
        }
    }

    /// The lattice's points over all samples.
    pub fn pixels(&self) -> usize {
        self.samples * self.lattice.iter().product::<usize>()
    }

    /// For each of `pixels`, the address of one of its channels in the target.
    #[inline(always)]
    pub fn target_table(
        &self,
        target: &Uninitialised,
        pixels: Range<usize>,
        channel: usize,
        table: &mut Vec<*mut f32>,
    ) {
        table.clear();
        self.for_each_row(pixels, |sample, [depth, row], columns| {
            let place = |axis: usize, at: usize| self.origin[axis] + at * self.target_step[axis];
            let line = line_start(self.target, sample, [place(0, depth), place(1, row)]) + channel;
            table.extend(columns.map(|own| target.at(line + place(2, own) * self.target.channels)));
        });
    }

    /// Fills `table` with one row of `row_len` pointers for each of `taps`: the channels that each
    /// of `pixels` reads through that tap. Padding, and the rest of the row, point to `zeros`. So
    /// every pointer is to `source.channels` values.
    #[inline(always)]
    pub fn source_table(
        &self,
        [source, zeros]: [&[f32]; 2],
        taps: &[Tap],
        pixels: Range<usize>,
        row_len: usize,
        table: &mut Vec<*const f32>,
    ) {
        let Side { size, channels } = self.source;
        assert!(source.len() == self.samples * self.source.values() && zeros.len() >= channels);
        assert!(pixels.end <= self.pixels() && pixels.len() <= row_len);
        table.clear();
        table.resize(taps.len() * row_len, zeros.as_ptr());
        let mut done = 0;
        self.for_each_row(
            pixels,
            #[inline(always)]
            |sample, [depth, row], columns| {
                for (tap, entries) in taps.iter().zip(table.chunks_exact_mut(row_len)) {
                    // A place before the first pixel wraps around to one beyond the last.
                    let place = |axis: usize, at: usize| {
                        (at * self.source_step[axis]).wrapping_add_signed(tap.offset[axis])
                    };
                    if place(0, depth) >= size[0] || place(1, row) >= size[1] {
                        continue;
                    }
                    let line = &source
                        [line_start(self.source, sample, [place(0, depth), place(1, row)])..];
                    for (entry, column) in entries[done..].iter_mut().zip(columns.clone()) {
                        let column = place(2, column);
                        let pixel = line.as_ptr().wrapping_add(column.wrapping_mul(channels));
                        *entry = if column < size[2] { pixel } else { zeros.as_ptr() };
                    }
                }
                done += columns.len();
            },
        );
    }

    /// Cuts `pixels` where rows end; visits the sample, depth and row, and columns of each piece.
    #[inline(always)]
    fn for_each_row(
        &self,
        pixels: Range<usize>,
        mut visit: impl FnMut(usize, [usize; 2], Range<usize>),
    ) {
        let [depths, rows, columns] = self.lattice;
        let mut pixel = pixels.start;
        while pixel < pixels.end {
            let (line, column) = (pixel / columns, pixel % columns);
            let count = (columns - column).min(pixels.end - pixel);
            visit(
                line / rows / depths,
                [line / rows % depths, line % rows],
                column..column + count,
            );
            pixel += count;
        }
    }
}

fn line_start(map: Side, sample: usize, [depth, row]: [usize; 2]) -> usize {
    ((sample * map.size[0] + depth) * map.size[1] + row) * map.size[2] * map.channels
}
