//! A set of voxels as runs along rows. Lesions fill little of a scan, so this is small and quick.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Which neighbours belong to one component.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "u8", try_from = "u8")]
pub enum Connectivity {
    /// Those that share a face.
    Faces = 6,
    /// Those that share at least a corner. In a single slice there are 8.
    Corners = 26,
}

impl From<Connectivity> for u8 {
    fn from(connectivity: Connectivity) -> Self {
        connectivity as Self
    }
}

impl TryFrom<u8> for Connectivity {
    type Error = &'static str;

    fn try_from(neighbours: u8) -> Result<Self, Self::Error> {
        [Self::Faces, Self::Corners]
            .into_iter()
            .find(|&own| own as u8 == neighbours)
            .ok_or("give 6 or 26")
    }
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
        let (mut rest, mut cuts) = (Self::empty(self.shape), &other.runs[..]);
        for run in &self.runs {
            let mut start = run.start;
            cuts = &cuts[cuts.iter().take_while(|cut| cut.end <= run.start).count()..];
            for cut in cuts.iter().take_while(|cut| cut.start < run.end) {
                rest.runs.extend((start < cut.start).then_some(start..cut.start));
                start = cut.end;
            }
            rest.runs.extend((start < run.end).then_some(start..run.end));
        }
        rest
    }

    /// Whether the two share a voxel.
    pub fn touches(&self, other: &Self) -> bool {
        self.runs.iter().any(|run| {
            let first = other.runs.partition_point(|own| own.end <= run.start);
            other.runs.get(first).is_some_and(|own| own.start < run.end)
        })
    }

    /// The voxels with a face towards what is not the region, or towards the border.
    #[must_use]
    pub fn surface(&self) -> Self {
        let ([columns, rows, slices], with_runs) =
            (self.shape, |runs| Self { shape: self.shape, runs });
        let is_inner = |(run, (_, row, slice)): &(&Range<usize>, (_, usize, usize))| {
            run.len() > 2 && (1..rows - 1).contains(row) && (1..slices - 1).contains(slice)
        };
        let inner = self.runs.iter().zip(self.rows()).filter(is_inner);
        let mut inner = with_runs(inner.map(|(run, _)| run.start + 1..run.end - 1).collect());
        for step in
            [columns, columns * rows].into_iter().flat_map(|step| [step as isize, -(step as isize)])
        {
            let moved = |run: &Range<usize>| {
                Some(run.start.checked_add_signed(step)?..run.end.checked_add_signed(step)?)
            };
            inner =
                inner.minus(&inner.minus(&with_runs(self.runs.iter().filter_map(moved).collect())));
        }
        self.minus(&inner)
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
