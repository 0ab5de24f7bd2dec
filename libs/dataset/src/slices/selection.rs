//! Which slices of a case are trained on.

use willis_random::Key;

use super::Plane;
use crate::CaseSummary;

/// The rules for that.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    /// The planes to slice in.
    pub planes: Vec<Plane>,
    /// The share of each case's slices without any label that is kept.
    pub empty_share: f64,
    /// Slices whose mask has more separate pieces are left out.
    pub max_components: Option<usize>,
}

impl Selection {
    /// Each slice's plane and index. `key` chooses among the empty ones; their number does not
    /// depend on it.
    pub fn slices(&self, case: &CaseSummary, key: Key) -> Vec<(Plane, usize)> {
        let (mut kept, mut empty) = (Vec::new(), Vec::new());
        for &plane in &self.planes {
            for (index, &components) in case.components[&plane].iter().enumerate() {
                match components {
                    0 => empty.push((plane, index)),
                    _ if self.max_components.is_some_and(|most| components > most) => {}
                    _ => kept.push((plane, index)),
                }
            }
        }
        let count = (self.empty_share * empty.len() as f64).round() as usize;
        kept.extend((0..count).map(|i| empty[key.permute(i, empty.len())]));
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_slices_are_thinned_and_crowded_ones_dropped() {
        let case = CaseSummary {
            components: [(Plane::Axial, vec![1, 5, 6, 0, 0, 0, 0, 0, 0, 0, 0])].into(),
            ..CaseSummary::default()
        };
        let selection =
            Selection { planes: vec![Plane::Axial], empty_share: 0.25, max_components: Some(5) };
        let indices: Vec<_> =
            selection.slices(&case, Key::new(0)).into_iter().map(|slice| slice.1).collect();
        assert!(
            matches!(indices[..], [0, 1, 3..=10, 3..=10]) && indices[2] != indices[3],
            "{indices:?}"
        );
    }
}
