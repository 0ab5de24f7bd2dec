//! Counting lesions as ISLES 2022 does: one shared voxel is a hit, and nothing is matched one to one.

use serde::{Deserialize, Serialize};
use willis_imaging::{Connectivity, Region};

/// The lesions of one label in one case. Field names are the keys of the JSON output.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Lesions {
    /// The components of the truth.
    pub lesions_truth: usize,
    /// Those of the prediction.
    pub lesions_prediction: usize,
    /// Between those two.
    pub lesion_count_difference: usize,
    /// True lesions that the prediction touches.
    pub lesion_tp: usize,
    /// Predicted lesions that touch no true one.
    pub lesion_fp: usize,
    /// True lesions that the prediction misses.
    pub lesion_fn: usize,
    /// Of those three; 1 when both masks are empty.
    pub lesion_f1: f64,
}

impl Lesions {
    pub(crate) fn count([truth, prediction]: &[Region; 2], connectivity: Connectivity) -> Self {
        let hits_and_misses = |own: &Region, other: &Region| {
            let lesions = own.components(connectivity);
            let hits = lesions.iter().filter(|lesion| lesion.touches(other)).count();
            (hits, lesions.len() - hits)
        };
        let (lesion_tp, lesion_fn) = hits_and_misses(truth, prediction);
        let (predicted_hits, lesion_fp) = hits_and_misses(prediction, truth);
        let (lesions_truth, lesions_prediction) =
            (lesion_tp + lesion_fn, predicted_hits + lesion_fp);
        Self {
            lesions_truth,
            lesions_prediction,
            lesion_count_difference: lesions_truth.abs_diff(lesions_prediction),
            lesion_tp,
            lesion_fp,
            lesion_fn,
            lesion_f1: match 2 * lesion_tp + lesion_fp + lesion_fn {
                0 => 1.0,
                total => (2 * lesion_tp) as f64 / total as f64,
            },
        }
    }
}
