//! Dice slice by slice.

use serde::{Deserialize, Serialize};
use willis_imaging::{Grid, Orientation, Region};

use crate::Counts;
use crate::figure::ratio;

/// Means of Dice over slices. A slice is null when both masks are empty in it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SliceDice {
    /// The number of axial slices.
    pub slices: u64,
    /// How many of them are null.
    pub null_slices: u64,
    /// A null slice scores 1.
    pub slice_dice_with_null: Option<f64>,
    /// Null slices are left out.
    pub slice_dice_without_null: Option<f64>,
    /// The number of slices across all three axes.
    pub slices_all_planes: u64,
    /// How many of them are null.
    pub null_slices_all_planes: u64,
    /// A null slice scores 1.
    pub slice_dice_with_null_all_planes: Option<f64>,
    /// Null slices are left out.
    pub slice_dice_without_null_all_planes: Option<f64>,
}

/// A set of slices.
#[derive(Clone, Copy, Default)]
struct Slices {
    total: u64,
    null: u64,
    /// Over the slices that are not null.
    dice_sum: f64,
}

impl Slices {
    fn pooled(parts: impl Iterator<Item = Self>) -> Self {
        parts.fold(Self::default(), |all, own| Self {
            total: all.total + own.total,
            null: all.null + own.null,
            dice_sum: all.dice_sum + own.dice_sum,
        })
    }
}

impl SliceDice {
    pub(crate) fn between(grid: &Grid, [truth, prediction]: &[Region; 2]) -> Self {
        // For each axis, the voxels in each slice across it.
        let profile = |region: &Region| {
            let mut axes = grid.shape().map(|side| vec![0; side]);
            for (columns, row, slice) in region.rows() {
                axes[1][row] += columns.len() as u64;
                axes[2][slice] += columns.len() as u64;
                axes[0][columns].iter_mut().for_each(|count| *count += 1);
            }
            axes
        };
        let [actual, missed, extra] =
            [truth, &truth.minus(prediction), &prediction.minus(truth)].map(profile);
        let axes = [0, 1, 2].map(|axis| {
            Slices::pooled((0..grid.shape()[axis]).map(|i| {
                let dice = Counts {
                    tp: actual[axis][i] - missed[axis][i],
                    fp: extra[axis][i],
                    r#fn: missed[axis][i],
                }
                .dice();
                Slices { total: 1, null: dice.is_none().into(), dice_sum: dice.unwrap_or(0.0) }
            }))
        });
        Self::new(axes[Orientation::of(grid).axial_axis()], Slices::pooled(axes.into_iter()))
    }

    /// Over the slices of several cases.
    pub(crate) fn pooled(cases: impl Iterator<Item = Self> + Clone) -> Self {
        let slices = |total: u64, null, mean: Option<f64>| Slices {
            total,
            null,
            dice_sum: mean.unwrap_or(0.0) * (total - null) as f64,
        };
        Self::new(
            Slices::pooled(
                cases
                    .clone()
                    .map(|own| slices(own.slices, own.null_slices, own.slice_dice_without_null)),
            ),
            Slices::pooled(cases.map(|own| {
                slices(
                    own.slices_all_planes,
                    own.null_slices_all_planes,
                    own.slice_dice_without_null_all_planes,
                )
            })),
        )
    }

    fn new(axial: Slices, all_planes: Slices) -> Self {
        let with_null = |slices: Slices| ratio(slices.dice_sum + slices.null as f64, slices.total);
        let without_null = |slices: Slices| ratio(slices.dice_sum, slices.total - slices.null);
        Self {
            slices: axial.total,
            null_slices: axial.null,
            slice_dice_with_null: with_null(axial),
            slice_dice_without_null: without_null(axial),
            slices_all_planes: all_planes.total,
            null_slices_all_planes: all_planes.null,
            slice_dice_with_null_all_planes: with_null(all_planes),
            slice_dice_without_null_all_planes: without_null(all_planes),
        }
    }
}
