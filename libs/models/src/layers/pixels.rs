//! Pooling and upsampling. Each is built for the size of its input: (depth, rows, columns).

use willis_kernels::{Rearrangement, points};

use super::Bias;
use crate::scope::{Layer, Scope};

/// A factor for each axis; in a 2D network, 1 for the depth.
fn factors(axes: usize, factor: usize) -> [usize; 3] {
    [if axes == 2 { 1 } else { factor }, factor, factor]
}

pub fn shrunk(scope: &Scope, size: [usize; 3], factor: usize) -> [usize; 3] {
    [0, 1, 2].map(|axis| size[axis] / factors(scope.axes, factor)[axis])
}

pub fn enlarged(scope: &Scope, size: [usize; 3], factor: usize) -> [usize; 3] {
    [0, 1, 2].map(|axis| size[axis] * factors(scope.axes, factor)[axis])
}

fn cells(size: [usize; 3], cell: [usize; 3], offsets: &[[usize; 3]]) -> Rearrangement {
    let coarse @ [depth, rows, columns] = [0, 1, 2].map(|i| size[i] / cell[i]);
    let members = |at: [usize; 3]| {
        offsets.iter().map(move |offset| [0, 1, 2].map(|i| at[i] * cell[i] + offset[i]))
    };
    Rearrangement::new(
        size,
        [depth, rows, columns * offsets.len()],
        points(coarse).flat_map(members),
    )
}

/// The rearrangement into whole cells, and their number of pixels.
fn whole_cells(size: [usize; 3], cell: [usize; 3]) -> (Rearrangement, usize) {
    let offsets: Vec<_> = points(cell).collect();
    (cells(size, cell, &offsets), offsets.len())
}

impl Scope<'_> {
    /// Lays out the pixels at `offsets` in each cell of this side as consecutive columns.
    pub fn cells(&self, size: [usize; 3], side: usize, offsets: &[[usize; 3]]) -> Rearrangement {
        cells(size, factors(self.axes, side), offsets)
    }

    /// Upsampling by a linear layer whose outputs are a cell of pixels, then a layer norm. By 2 it
    /// halves the channels, and by 4 it keeps them.
    pub fn expand(&self, size: [usize; 3], channels: usize, factor: usize) -> Layer {
        let outputs = if factor == 2 { channels / 2 } else { channels };
        let (cells, pixels) = whole_cells(enlarged(self, size, factor), factors(self.axes, factor));
        let (spread, expand) =
            (cells.inverse(), self.at("expand").linear([channels, pixels * outputs], Bias::None));
        let norm = self.at("norm").layer_norm(outputs);
        self.layer(move |pass, x| {
            let cells = expand(pass, x).reshape([
                -1,
                size[0] as isize,
                size[1] as isize,
                (size[2] * pixels) as isize,
                outputs as isize,
            ]);
            norm(pass, pass.kernels.rearrange(cells, &spread))
        })
    }
}

/// Halves the map.
pub fn max_pool(scope: &Scope, size: [usize; 3]) -> Layer {
    let (cells, pixels) = whole_cells(size, factors(scope.axes, 2));
    Box::new(move |pass, x| pass.kernels.max_of_runs(pass.kernels.rearrange(x, &cells), pixels))
}

pub fn average_pool(scope: &Scope, size: [usize; 3], factor: usize) -> Layer {
    cell_means(size, factors(scope.axes, factor))
}

/// An average pool with a factor for each axis.
pub fn cell_means(size: [usize; 3], cell: [usize; 3]) -> Layer {
    let ((cells, pixels), [depth, rows, columns]) =
        (whole_cells(size, cell), [0, 1, 2].map(|i| size[i] / cell[i]));
    Box::new(move |pass, x| {
        let [samples, .., channels] = x.dims();
        let by_cell = pass.kernels.rearrange(x, &cells).reshape([
            samples * depth * rows * columns,
            pixels,
            channels,
        ]);
        by_cell.mean_dim(1).reshape([samples, depth, rows, columns, channels])
    })
}

/// Doubles the map by repeating its pixels.
pub fn upsample(scope: &Scope, size: [usize; 3]) -> Layer {
    let (fine, cell) = (enlarged(scope, size, 2), factors(scope.axes, 2));
    let plan =
        Rearrangement::new(size, fine, points(fine).map(|at| [0, 1, 2].map(|i| at[i] / cell[i])));
    Box::new(move |pass, x| pass.kernels.rearrange(x, &plan))
}
