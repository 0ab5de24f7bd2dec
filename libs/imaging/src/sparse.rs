//! A label mask as one region for each value.

use std::collections::BTreeMap;

use crate::{Grid, GridError, Orientation, Region};

/// A mask on its grid. Those of a whole dataset fit in memory at once.
#[derive(Clone, Debug, PartialEq)]
pub struct SparseMask {
    grid: Grid,
    regions: BTreeMap<u16, Region>,
}

impl SparseMask {
    /// From voxels in file order, with 0 as background.
    pub fn new(grid: &Grid, voxels: &[u16]) -> Self {
        Self::from_runs(grid, voxels.chunk_by(|a, b| a == b).map(|run| (run[0], run.len())))
    }

    /// From the value and the length of each stretch of voxels.
    pub fn from_runs(grid: &Grid, runs: impl Iterator<Item = (u16, usize)>) -> Self {
        let (shape, mut mask, mut end) = (grid.shape(), Self::empty(grid), 0);
        for (value, length) in runs {
            let mut start = end;
            end += length;
            while value != 0 && start < end {
                let in_row = start..end.min((start + 1).next_multiple_of(shape[0]));
                start = in_row.end;
                mask.regions.entry(value).or_insert_with(|| Region::empty(shape)).push(in_row);
            }
        }
        assert_eq!(end, grid.voxel_count());
        mask
    }

    /// All background.
    pub fn empty(grid: &Grid) -> Self {
        Self { grid: grid.clone(), regions: BTreeMap::new() }
    }

    /// The grid.
    pub fn grid(&self) -> &Grid {
        &self.grid
    }

    /// The voxels in file order.
    pub fn voxels(&self) -> Vec<u16> {
        let mut voxels = vec![0; self.grid.voxel_count()];
        for (&value, region) in &self.regions {
            region.runs().iter().for_each(|run| voxels[run.clone()].fill(value));
        }
        voxels
    }

    /// In the axis order of `target`, which must have the same voxels.
    pub fn aligned_to(self, target: &Grid) -> Result<Self, GridError> {
        if self.grid.check_same(target).is_ok() {
            return Ok(self);
        }
        let orientation = Orientation::towards(&self.grid, target)?;
        Ok(Self::new(&orientation.turn(&self.grid), &orientation.to_canonical(&self.voxels())))
    }

    /// The voxels that have one of these values.
    pub fn select(&self, values: &[u16]) -> Region {
        Region::union(self.grid.shape(), values.iter().filter_map(|value| self.regions.get(value)))
    }

    /// Makes these voxels background.
    pub fn erase(&mut self, region: &Region) {
        self.regions.values_mut().for_each(|own| *own = own.minus(region));
    }
}
