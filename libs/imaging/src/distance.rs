//! Exact Euclidean distances from one set of voxels to another.
//!
//! This is the separable distance transform of Felzenszwalb and Huttenlocher, but each pass starts
//! only from rows and slices that hold a target, and ends only where a distance is wanted.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::Region;

/// A place along an axis, and a squared distance from it along the other axes; in millimetres.
type Site = (f64, f64);

/// For each voxel of `from`, in no particular order, the millimetres to the nearest of `to`, which
/// has voxels.
pub fn distances(from: &Region, to: &Region, spacing: [f64; 3]) -> Vec<f64> {
    // By column and row, the slices; each ascending.
    let mut wanted: BTreeMap<usize, Vec<(usize, usize)>> = BTreeMap::new();
    for (columns, row, slice) in from.rows() {
        columns.for_each(|column| wanted.entry(column).or_default().push((row, slice)));
    }
    let runs: Vec<_> = to.rows().collect();
    let rows: Vec<_> = runs.chunk_by(|a, b| (a.1, a.2) == (b.1, b.2)).collect();
    let slices: Vec<_> = rows.chunk_by(|a, b| a[0].2 == b[0].2).collect();

    let (mut envelope, mut in_slices, mut found) =
        (Envelope::default(), Vec::new(), Vec::with_capacity(from.count()));
    let millimetres = |index: usize, axis: usize| index as f64 * spacing[axis];
    for (column, mut places) in wanted {
        places.sort_unstable();
        let lines: Vec<_> = places.chunk_by(|a, b| a.0 == b.0).collect();
        // By the target's slice and the wanted row: the squared distance within that slice.
        in_slices.clear();
        for rows in &slices {
            envelope.fit(rows.iter().map(|runs| {
                let gap = |run: &Range<usize>| {
                    run.start.saturating_sub(column).max(column.saturating_sub(run.end - 1))
                };
                let nearest = runs.iter().fold(usize::MAX, |least, run| least.min(gap(&run.0)));
                (millimetres(runs[0].1, 1), millimetres(nearest, 0).powi(2))
            }));
            in_slices.extend(envelope.at(lines.iter().map(|line| millimetres(line[0].0, 1))));
        }
        for (index, line) in lines.iter().enumerate() {
            let squares = in_slices[index..].iter().step_by(lines.len());
            envelope.fit(
                slices
                    .iter()
                    .zip(squares)
                    .map(|(rows, &square)| (millimetres(rows[0][0].2, 2), square)),
            );
            found.extend(
                envelope.at(line.iter().map(|place| millimetres(place.1, 2))).map(f64::sqrt),
            );
        }
    }
    found
}

/// The lowest of some parabolas: each site that is the nearest somewhere, and from where on.
#[derive(Default)]
struct Envelope(Vec<(Site, f64)>);

impl Envelope {
    /// The sites ascend by place.
    fn fit(&mut self, sites: impl Iterator<Item = Site>) {
        self.0.clear();
        for site @ (place, square) in sites {
            let mut start = f64::NEG_INFINITY;
            while let Some(&((other_place, other_square), other_start)) = self.0.last() {
                start =
                    ((square - other_square) / (place - other_place) + place + other_place) / 2.0;
                if start > other_start {
                    break;
                }
                self.0.pop();
            }
            self.0.push((site, start));
        }
    }

    /// The squared distance at each of some ascending places.
    fn at(&self, places: impl Iterator<Item = f64>) -> impl Iterator<Item = f64> {
        let mut nearest = 0;
        places.map(move |place| {
            nearest += self.0[nearest + 1..].iter().take_while(|next| next.1 < place).count();
            let (own_place, square) = self.0[nearest].0;
            (place - own_place).powi(2) + square
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn distances_are_those_of_trying_every_pair(
            from in prop::collection::btree_set(0usize..504, 1..60),
            to in prop::collection::btree_set(0usize..504, 1..60),
            spacing in prop::array::uniform3(0.3f64..5.0),
        ) {
            let place = |index: usize| [index % 9, index / 9 % 8, index / 72];
            let between = |a, b| (0..3).map(|i| (place(a)[i].abs_diff(place(b)[i]) as f64 * spacing[i]).powi(2)).sum::<f64>().sqrt();
            let mut expected: Vec<_> = from.iter().map(|&a| to.iter().map(|&b| between(a, b)).fold(f64::MAX, f64::min)).collect();
            let [from, to] = [from, to].map(|own| Region::from_fn([9, 8, 7], |index| own.contains(&index)));
            let mut found = distances(&from, &to, spacing);
            [&mut found, &mut expected].into_iter().for_each(|own| own.sort_by(f64::total_cmp));
            prop_assert!(found.len() == expected.len() && found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-9));
        }
    }
}
