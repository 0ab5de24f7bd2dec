//! Laying out weights for the register tiles.

use std::ops::Range;

use pulp::Simd;
use pulp::bytemuck::Zeroable;

use super::transpose::{MAX_LANES, transposed};
use crate::cpu::ahead::Ahead;
use crate::cpu::lanes::Place;
use crate::cpu::tile::{Row, pieces, shifted};
use crate::window::{ConvShape, Direction};

/// A convolution's weights, as one direction sees them.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub values: &'a [f32],
    pub shape: &'a ConvShape,
    pub direction: Direction,
}

impl Weights<'_> {
    #[inline(always)]
    fn start(&self, output: usize, tap: usize) -> usize {
        output * self.shape.weights_per_output() + tap * self.shape.input.channels
    }

    /// Those of one output channel and one tap, for some input channels.
    #[inline(always)]
    fn run(&self, output: usize, tap: usize, inputs: &Range<usize>) -> &[f32] {
        &self.values[self.start(output, tap)..][inputs.clone()]
    }

    /// Appends a row for each of some source channels, with one panel's target channels side by side
    /// and zeros after the last.
    #[inline(always)]
    pub fn pack<S: Simd, const VECTORS: usize>(
        &self,
        simd: S,
        tap: usize,
        [sources, targets]: [&Range<usize>; 2],
        packed: &mut Vec<Row<S, VECTORS>>,
    ) {
        let zero = S::f32s::zeroed();
        if self.direction == Direction::Transposed {
            for source in sources.clone() {
                let (run, mut row) = (self.run(source, tap, targets), [zero; VECTORS]);
                for (v, vector) in row.iter_mut().enumerate() {
                    *vector = Place::of(simd, v, run.len()).load(run);
                }
                packed.push(row);
            }
            return;
        }
        let stride = self.shape.weights_per_output();
        for part in pieces(sources.len(), S::F32_LANES) {
            let (part, mut rows) = (shifted(part, sources.start), [[zero; VECTORS]; MAX_LANES]);
            for (v, own) in pieces(targets.len(), S::F32_LANES).enumerate() {
                let (own, mut square) = (shifted(own, targets.start), [zero; MAX_LANES]);
                if [own.len(), part.len()] == [S::F32_LANES; 2] {
                    let values = &self.values[self.start(own.start, tap) + part.start..];
                    for lane in 0..S::F32_LANES {
                        square[lane] = Place::whole(simd, 0).load(&values[lane * stride..]);
                    }
                } else {
                    for (vector, target) in square.iter_mut().zip(own) {
                        *vector = simd.partial_load_f32s(self.run(target, tap, &part));
                    }
                }
                let square = transposed(simd, square);
                for lane in 0..S::F32_LANES {
                    rows[lane][v] = square[lane];
                }
            }
            packed.extend_from_slice(&rows[..part.len()]);
        }
    }

    /// Notes what [`Self::pack`] will read, for any number of panels.
    pub fn foresee(&self, tap: usize, [sources, targets]: [&Range<usize>; 2], ahead: &mut Ahead) {
        let [inputs, outputs] = match self.direction {
            Direction::Forward => [sources, targets],
            Direction::Transposed => [targets, sources],
        };
        ahead.add(outputs.clone().map(|own| self.run(own, tap, inputs).as_ptr()), inputs.len());
    }
}
