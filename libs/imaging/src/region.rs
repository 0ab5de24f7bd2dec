//! A set of voxels as runs along rows. Lesions fill little of a scan, so this is small and quick.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Which neighbours belong to one component.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Connectivity {
    /// Those that share a face.
    #[serde(rename = "6")]
    Faces,
    /// Those that share at least a corner. In a single slice there are 8.
    #[serde(rename = "26")]
    Corners,
}

/// Some voxels of a volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    shape: [usize; 3],
    /// Of indices; ascending, each within one row, and with a gap between any two of a row.
    runs: Vec<Range<usize>>,
}

impl Region {
    /// Without voxels.
    pub fn empty(shape: [usize; 3]) -> Self {
        Self { shape, runs: Vec::new() }
    }

    /// The voxels whose index passes a test.
    pub fn from_fn(shape: [usize; 3], is_set: impl Fn(usize) -> bool) -> Self {
        let mut region = Self::empty(shape);
        for row in 0..shape[1] * shape[2] {
            let (mut next, end) = (row * shape[0], (row + 1) * shape[0]);
            while let Some(start) = (next..end).find(|&index| is_set(index)) {
                next = (start..end).find(|&index| !is_set(index)).unwrap_or(end);
                region.runs.push(start..next);
            }
        }
        region
    }

    /// Adds a run within one row, which starts no earlier than the last.
    pub(crate) fn push(&mut self, run: Range<usize>) {
        match self.runs.last_mut() {
            Some(last)
                if run.start <= last.end
                    && run.start / self.shape[0] == last.start / self.shape[0] =>
            {
                last.end = last.end.max(run.end)
            }
            _ => self.runs.push(run),
        }
    }

    /// The ranges of the voxels' indices.
    pub fn runs(&self) -> &[Range<usize>] {
        &self.runs
    }

    /// For each run, its columns, its row and its slice.
    pub fn rows(&self) -> impl Iterator<Item = (Range<usize>, usize, usize)> {
        let [columns, rows, _] = self.shape;
        self.runs.iter().map(move |run| {
            let (row, column) = (run.start / columns, run.start % columns);
            (column..column + run.len(), row % rows, row / rows)
        })
    }

    /// The number of voxels.
    pub fn count(&self) -> usize {
        self.runs.iter().map(Range::len).sum()
    }

    /// The voxels of any of these regions.
    pub fn union<'a>(shape: [usize; 3], regions: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut runs: Vec<_> = regions.into_iter().flat_map(|region| region.runs.clone()).collect();
        runs.sort_by_key(|run| run.start);
        let mut union = Self::empty(shape);
        runs.into_iter().for_each(|run| union.push(run));
        union
    }

    /// The voxels that `other` lacks.
    #[must_use]
    pub fn minus(&self, other: &Self) -> Self {
        let mut rest = Self::empty(self.shape);
        for run in &self.runs {
            let mut start = run.start;
            for cut in other.within(run) {
                rest.runs.extend((start < cut.start).then_some(start..cut.start));
                start = cut.end;
            }
            rest.runs.extend((start < run.end).then_some(start..run.end));
        }
        rest
    }

    /// Whether the two share a voxel.
    pub fn touches(&self, other: &Self) -> bool {
        self.runs.iter().any(|run| other.within(run).next().is_some())
    }

    /// Whether a voxel lies on a face of the volume.
    pub fn reaches_border(&self) -> bool {
        let is_edge = |at: usize, axis: usize| at == 0 || at + 1 == self.shape[axis];
        self.rows().any(|(columns, row, slice)| {
            columns.start == 0
                || columns.end == self.shape[0]
                || is_edge(row, 1)
                || is_edge(slice, 2)
        })
    }

    /// The runs that share a voxel with `range`.
    fn within(&self, range: &Range<usize>) -> impl Iterator<Item = &Range<usize>> {
        let first = self.runs.partition_point(|run| run.end <= range.start);
        self.runs[first..].iter().take_while(|run| run.start < range.end)
    }

    /// The separate pieces, in the order of their first voxels.
    pub fn components(&self, connectivity: Connectivity) -> Vec<Self> {
        // The rows that come earlier and can touch a run, as steps along the second and third axis.
        let (reach, steps): (_, &[[isize; 2]]) = match connectivity {
            Connectivity::Faces => (0, &[[-1, 0], [0, -1]]),
            Connectivity::Corners => (1, &[[-1, 0], [-1, -1], [0, -1], [1, -1]]),
        };
        // A forest over the runs, in which a root is the first run of its component.
        let mut parents: Vec<usize> = (0..self.runs.len()).collect();
        let mut first_near = [0; 4];
        for (own, (columns, row, slice)) in self.rows().enumerate() {
            for ([row_step, slice_step], first) in steps.iter().zip(&mut first_near) {
                let row = row.checked_add_signed(*row_step).filter(|&row| row < self.shape[1]);
                let Some((row, slice)) = row.zip(slice.checked_add_signed(*slice_step)) else {
                    continue;
                };
                let origin = self.shape[0] * (row + self.shape[1] * slice);
                let start = origin + columns.start.saturating_sub(reach);
                let end = origin + (columns.end + reach).min(self.shape[0]);
                *first += self.runs[*first..].iter().take_while(|run| run.end <= start).count();
                for other in (*first..own).take_while(|&other| self.runs[other].start < end) {
                    let [a, b] = [own, other].map(|run| root(&mut parents, run));
                    parents[a.max(b)] = a.min(b);
                }
            }
        }
        let (mut components, mut numbers) = (Vec::new(), vec![0; self.runs.len()]);
        for (index, run) in self.runs.iter().enumerate() {
            let root = root(&mut parents, index);
            if root == index {
                numbers[index] = components.len();
                components.push(Self::empty(self.shape));
            }
            components[numbers[root]].runs.push(run.clone());
        }
        components
    }
}

fn root(parents: &mut [usize], mut node: usize) -> usize {
    while parents[node] != node {
        parents[node] = parents[parents[node]];
        node = parents[node];
    }
    node
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SHAPE: [usize; 3] = [5, 4, 3];

    /// By flooding from each voxel in turn.
    fn component_sizes(voxels: &[bool], most_axes: usize) -> Vec<usize> {
        let place = |index: usize| [index % 5, index / 5 % 4, index / 20];
        let touch = |a, b| {
            let steps = [0, 1, 2].map(|axis| place(a)[axis].abs_diff(place(b)[axis]));
            steps.iter().all(|&step| step <= 1) && steps.iter().sum::<usize>() <= most_axes
        };
        let (mut left, mut sizes) = (voxels.to_vec(), Vec::new());
        while let Some(seed) = left.iter().position(|&set| set) {
            let (mut front, mut size) = (vec![seed], 0);
            left[seed] = false;
            while let Some(voxel) = front.pop() {
                size += 1;
                front.extend(
                    (0..60).filter(|&next| touch(voxel, next) && std::mem::take(&mut left[next])),
                );
            }
            sizes.push(size);
        }
        sizes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn runs_agree_with_voxels(
            a in prop::collection::vec(prop::bool::weighted(0.2), 60),
            b in prop::collection::vec(prop::bool::weighted(0.5), 60),
        ) {
            let [first, second] = [&a, &b].map(|voxels| Region::from_fn(SHAPE, |i| voxels[i]));
            prop_assert_eq!(second.minus(&first), Region::from_fn(SHAPE, |i| b[i] && !a[i]));
            prop_assert_eq!(Region::union(SHAPE, [&first, &second]), Region::from_fn(SHAPE, |i| a[i] || b[i]));
            for (voxels, region) in [(&a, &first), (&b, &second)] {
                for (connectivity, axes) in [(Connectivity::Faces, 1), (Connectivity::Corners, 3)] {
                    let sizes: Vec<_> = region.components(connectivity).iter().map(Region::count).collect();
                    prop_assert_eq!(sizes, component_sizes(voxels, axes));
                }
            }
        }
    }
}
