//! Post-processing: removing components from a predicted mask.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Connectivity, Region, SparseMask};

/// One step of post-processing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cleaning {
    /// The values that are treated as one mask.
    pub values: Vec<u16>,
    /// Which of its 26-connected components stay.
    pub keep: Keep,
}

/// A rule for components.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Keep {
    /// The largest, and any as large.
    Largest,
    /// Those of at least this many millilitres.
    AtLeastMl(f64),
}

impl Cleaning {
    /// Makes the other components background.
    pub fn apply(&self, mask: &mut SparseMask) {
        let components = mask.select(&self.values).components(Connectivity::Corners);
        let least_voxels = match self.keep {
            Keep::Largest => components.iter().map(Region::count).max().unwrap_or(0) as f64,
            Keep::AtLeastMl(volume) => volume / mask.grid().voxel_ml(),
        };
        let small = components.iter().filter(|component| (component.count() as f64) < least_voxels);
        mask.erase(&Region::union(mask.grid().shape(), small));
    }
}

impl fmt::Display for Cleaning {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.keep {
            Keep::Largest => write!(formatter, "keep the largest component")?,
            Keep::AtLeastMl(volume) => write!(formatter, "keep components of {volume} mL or more")?,
        }
        write!(formatter, " of labels {:?}", self.values)
    }
}
