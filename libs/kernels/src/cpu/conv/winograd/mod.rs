//! Winograd's F(4x4, 3x3) over rows and columns. Each *square* of 4x4 outputs comes from 6x6
//! inputs through 36 products, in place of 144. A kernel's depth counts as further input channels.

mod product;
mod transform;
mod weight_gradient;

pub use self::product::convolve;
pub use self::weight_gradient::weight_gradient;
use crate::cpu::gather::Gather;
use crate::window::{ConvShape, Side, Window};

/// The side of a square.
const SQUARE: usize = 4;
/// The side of the inputs that it reads, and of a transformed square.
const SPAN: usize = 6;
/// The products of a square.
const POINTS: usize = SPAN * SPAN;
/// With fewer squares in a sample, transforming the weights costs more than it saves.
const MIN_SQUARES: usize = 12;

/// The number of samples plays no part, so that a sample's result does not depend on how its batch
/// is divided.
pub fn suits(shape: &ConvShape) -> bool {
    let ([depth, ..], [layers, rows, columns]) = (shape.kernel, shape.input.size);
    // Whole panels of any tile.
    let fills_panels = |channels: usize| {
        channels == 16 || channels.is_multiple_of(32) || channels.is_multiple_of(48)
    };
    matches!(shape.kernel, [1 | 3, 3, 3])
        && shape.window == Window::new([1; 3], [depth / 2, 1, 1])
        && fills_panels(shape.input.channels)
        && fills_panels(shape.output.channels)
        && rows.min(columns) >= 3
        && layers * rows.div_ceil(SQUARE) * columns.div_ceil(SQUARE) >= MIN_SQUARES
}

/// A gather whose pixels are the squares of a map, and whose taps are `depth` layers of `side` by
/// `side` pixels around each.
fn squares(samples: usize, map: Side, depth: usize, side: usize) -> Gather {
    let [layers, rows, columns] = map.size;
    let margin = (side - SQUARE) / 2;
    Gather::forward(&ConvShape {
        samples,
        input: map,
        output: Side { size: [layers, rows.div_ceil(SQUARE), columns.div_ceil(SQUARE)], ..map },
        kernel: [depth, side, side],
        window: Window::new([1, SQUARE, SQUARE], [depth / 2, margin, margin]),
    })
}
