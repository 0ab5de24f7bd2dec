//! With a stride, only some taps ever read a given input pixel. Pixels whose positions leave the same
//! remainders by the stride form a phase and have the same such taps, so a transposed convolution is
//! one product for each phase, with no zeros in it.

use cubecl::prelude::*;

use super::geometry::{Axis, Geometry, Point, point};

impl Axis {
    /// The positions of the longest phase.
    fn phase_len(self) -> usize {
        self.input.div_ceil(self.stride)
    }

    /// From one tap of a phase to its next.
    fn tap_step(self) -> usize {
        (1..self.stride)
            .find(|step| (step * self.dilation).is_multiple_of(self.stride))
            .unwrap_or(self.stride)
    }
}

impl Geometry {
    fn product(self, along: impl Fn(Axis) -> usize) -> usize {
        [self.depth, self.rows, self.columns].map(along).iter().product()
    }

    pub fn phases(self) -> usize {
        self.product(|axis| axis.stride)
    }

    /// In one sample. A shorter phase has some that are outside the map.
    pub fn pixels_per_phase(self) -> usize {
        self.product(Axis::phase_len)
    }
}

#[cube]
fn remainders(phase: usize, #[comptime] geometry: Geometry) -> Point {
    point(phase, geometry.depth.stride, geometry.rows.stride, geometry.columns.stride)
}

/// The input pixel at this index of a phase.
#[cube]
pub fn pixel_of(phase: usize, index: usize, #[comptime] geometry: Geometry) -> Point {
    let first = remainders(phase, geometry);
    let at = point(
        index,
        comptime![geometry.depth.phase_len()],
        comptime![geometry.rows.phase_len()],
        comptime![geometry.columns.phase_len()],
    );
    Point {
        sample: at.sample,
        depth: first.depth + at.depth * geometry.depth.stride,
        row: first.row + at.row * geometry.rows.stride,
        column: first.column + at.column * geometry.columns.stride,
    }
}

/// One that is too large if there is none.
#[cube]
fn first_tap(remainder: usize, #[comptime] axis: Axis) -> usize {
    let mut first = axis.taps.runtime();
    #[unroll]
    for tap in 0..comptime![axis.tap_step().min(axis.taps)] {
        let is_own = tap * axis.dilation % axis.stride == (remainder + axis.padding) % axis.stride;
        first = select(is_own, tap, first);
    }
    first
}

#[cube]
fn taps_along(remainder: usize, #[comptime] axis: Axis) -> usize {
    let step = comptime![axis.tap_step()];
    (axis.taps + step - 1 - first_tap(remainder, axis)) / step
}

#[cube]
pub fn tap_count(phase: usize, #[comptime] geometry: Geometry) -> usize {
    let own = remainders(phase, geometry);
    taps_along(own.depth, geometry.depth)
        * taps_along(own.row, geometry.rows)
        * taps_along(own.column, geometry.columns)
}

/// The tap at this index among those of a phase. Beyond them, its `sample` is not 0.
#[cube]
pub fn tap_of(phase: usize, index: usize, #[comptime] geometry: Geometry) -> Point {
    let own = remainders(phase, geometry);
    let at = point(
        index,
        taps_along(own.depth, geometry.depth),
        taps_along(own.row, geometry.rows),
        taps_along(own.column, geometry.columns),
    );
    Point {
        sample: at.sample,
        depth: first_tap(own.depth, geometry.depth)
            + at.depth * comptime![geometry.depth.tap_step()],
        row: first_tap(own.row, geometry.rows) + at.row * comptime![geometry.rows.tap_step()],
        column: first_tap(own.column, geometry.columns)
            + at.column * comptime![geometry.columns.tap_step()],
    }
}
