//! Turning a mask's scaled voxels into labels.

/// How far from a whole number a label may lie. Masks saved as scaled integers miss by rounding:
/// the lesions of 47 ISLES 2022 cases read as 0.99999999977.
const ROUNDING: f32 = 1e-3;
/// Below this a value is background even in a mask that holds nothing else.
const ZERO: f32 = 1e-6;
/// A file with more distinct values is an image or a probability map.
const MAX_DISTINCT_VALUES: usize = 1024;

/// A mask as whole numbers, with 0 for background.
#[derive(Clone, Debug, PartialEq)]
pub struct Labels {
    /// The label of each voxel.
    pub voxels: Vec<u16>,
    /// The labels other than 0 that occur, ascending.
    pub present: Vec<u16>,
    /// The value that was read as the one label, in a mask of 0 and one other value (such as 0.01 or 255).
    /// That reading is only right in a dataset with a single label.
    pub read_as_one: Option<f32>,
}

/// The mask holds values that are not labels.
#[derive(Debug, thiserror::Error)]
#[error(
    "it holds values that are not labels: {found}. Labels are whole numbers from 0 to 65535; \
     threshold a soft mask first"
)]
pub struct LabelError {
    found: String,
}

impl Labels {
    /// Rounds voxels that lie next to whole numbers, and refuses to guess at others.
    pub fn from_voxels(voxels: &[f32]) -> Result<Self, LabelError> {
        let values = distinct_values(voxels);
        let (zeros, others): (Vec<f32>, Vec<f32>) = values.iter().partition(|v| v.abs() <= ZERO);
        if let [value] = others[..]
            && !zeros.is_empty()
            && value.is_finite()
            && value > 0.0
            && label(value).is_none_or(|label| label == 0)
        {
            return Ok(Self {
                voxels: voxels.iter().map(|&v| u16::from(v == value)).collect(),
                present: vec![1],
                read_as_one: Some(value),
            });
        }

        let strays: Vec<f32> = others.iter().copied().filter(|&v| label(v).is_none()).collect();
        if !strays.is_empty() || values.len() > MAX_DISTINCT_VALUES {
            let shown = if strays.is_empty() { &others } else { &strays };
            let mut found: Vec<_> = shown.iter().take(6).map(f32::to_string).collect();
            if shown.len() > found.len() {
                found.push("and more".into());
            }
            return Err(LabelError { found: found.join(", ") });
        }
        let mut present: Vec<u16> = others.into_iter().filter_map(label).collect();
        present.retain(|&label| label != 0);
        present.dedup();
        Ok(Self {
            voxels: voxels.iter().map(|&v| (v + 0.5) as u16).collect(),
            present,
            read_as_one: None,
        })
    }

    /// If the mask holds background and one other label, makes that `label`.
    pub fn make_binary(&mut self, label: u16) {
        if let [own] = self.present[..]
            && own != label
            && self.voxels.contains(&0)
        {
            self.voxels.iter_mut().for_each(|v| *v = if *v == 0 { 0 } else { label });
            self.present = vec![label];
            self.read_as_one.get_or_insert(own.into());
        }
    }
}

fn label(value: f32) -> Option<u16> {
    let whole = value.round();
    ((value - whole).abs() <= ROUNDING && (0.0..=65535.0).contains(&whole)).then_some(whole as u16)
}

/// Ascending; stops early once there are too many.
fn distinct_values(voxels: &[f32]) -> Vec<f32> {
    let mut values: Vec<f32> = Vec::new();
    for run in voxels.chunk_by(|a, b| a == b) {
        if let Err(place) = values.binary_search_by(|value| value.total_cmp(&run[0])) {
            values.insert(place, run[0]);
            if values.len() > MAX_DISTINCT_VALUES {
                break;
            }
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_next_to_whole_numbers_are_those_numbers() {
        let labels = Labels::from_voxels(&[-1e-7, 0.9999, 1.0, 200.0001, 0.0]).unwrap();
        assert_eq!(labels.voxels, [0, 1, 1, 200, 0]);
        assert_eq!((labels.present, labels.read_as_one), (vec![1, 200], None));
    }

    #[test]
    fn zero_and_one_other_value_is_binary() {
        for value in [0.01, 1.5e-5, 10.921457, 255.0] {
            let mut labels = Labels::from_voxels(&[0.0, value, 0.0]).unwrap();
            labels.make_binary(1);
            assert_eq!((&labels.voxels[..], labels.read_as_one), (&[0, 1, 0][..], Some(value)));
            labels.make_binary(7);
            assert_eq!((labels.voxels, labels.read_as_one), (vec![0, 7, 0], Some(value)));
        }
    }

    #[test]
    fn an_empty_mask_with_an_inexact_zero_stays_empty() {
        let labels = Labels::from_voxels(&[2e-5; 4]).unwrap();
        assert_eq!((labels.voxels, labels.present), (vec![0; 4], vec![]));
    }

    #[test]
    fn soft_negative_and_undefined_values_are_refused() {
        for (voxels, found) in
            [([0.0, 0.5, 1.0], "0.5"), ([0.0, -1.0, 0.0], "-1"), ([0.0, f32::NAN, 0.0], "NaN")]
        {
            assert_eq!(Labels::from_voxels(&voxels).unwrap_err().found, found);
        }
    }
}
