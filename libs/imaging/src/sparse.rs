//! A label mask as one region for each value.

use std::collections::BTreeMap;

use crate::{Grid, Region};

/// A mask on its grid. Those of a whole dataset fit in memory at once.
#[derive(Clone, Debug, PartialEq)]
pub struct SparseMask {
    grid: Grid,
    regions: BTreeMap<u16, Region>,
}

impl SparseMask {
    /// From voxels in file order, with 0 as background.
    pub fn new(grid: &Grid, voxels: &[u16]) -> Self {
        assert_eq!(voxels.len(), grid.voxel_count());
        let (shape, mut regions) = (grid.shape(), BTreeMap::new());
        for (row, voxels) in voxels.chunks_exact(shape[0]).enumerate() {
            // Most rows are background, and this test is vectorised.
            if voxels.iter().fold(0, |any, value| any | value) == 0 {
                continue;
            }
            let mut start = row * shape[0];
            for run in voxels.chunk_by(|a, b| a == b) {
                if run[0] != 0 {
                    let region = regions.entry(run[0]).or_insert_with(|| Region::empty(shape));
                    region.push(start..start + run.len());
                }
                start += run.len();
            }
        }
        Self { grid: grid.clone(), regions }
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

    /// The voxels that have one of these values.
    pub fn select(&self, values: &[u16]) -> Region {
        Region::union(self.grid.shape(), values.iter().filter_map(|value| self.regions.get(value)))
    }

    /// Makes these voxels background.
    pub fn erase(&mut self, region: &Region) {
        self.regions.values_mut().for_each(|own| *own = own.minus(region));
    }
}
