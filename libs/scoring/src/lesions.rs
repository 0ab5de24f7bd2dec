//! Counting lesions as ISLES 2022 does: one shared voxel is a hit, and nothing is matched one to one.

use serde::{Deserialize, Serialize};
use willis_imaging::{Connectivity, Region};

/// The lesions of one label in one case. Field names are the keys of the JSON output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lesions {
    /// True lesions that the prediction touches.
    pub lesion_tp: usize,
    /// Predicted lesions that touch no true one.
    pub lesion_fp: usize,
    /// True lesions that the prediction misses.
    pub lesion_fn: usize,
}

impl Lesions {
    pub(crate) fn count([truth, prediction]: &[Region; 2], connectivity: Connectivity) -> Self {
        let hits_and_misses = |own: &Region, other: &Region| {
            let lesions = own.components(connectivity);
            let hits = lesions.iter().filter(|lesion| lesion.touches(other)).count();
            (hits, lesions.len() - hits)
        };
        let (lesion_tp, lesion_fn) = hits_and_misses(truth, prediction);
        Self { lesion_tp, lesion_fn, lesion_fp: hits_and_misses(prediction, truth).1 }
    }

    /// 1 when both masks are empty.
    pub(crate) fn f1(self) -> f64 {
        match 2 * self.lesion_tp + self.lesion_fp + self.lesion_fn {
            0 => 1.0,
            total => (2 * self.lesion_tp) as f64 / total as f64,
        }
    }
}
