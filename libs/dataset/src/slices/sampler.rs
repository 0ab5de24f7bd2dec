//! Which slice each slot of each step draws.
//!
//! The training cases are shuffled once and their slices laid on a line. Slot `k` draws from the
//! `k`th of `batch` equal stretches, in a new order every epoch. So a worker needs only the cases
//! under its own slots, and the batch is the same however the slots are divided.

use willis_random::Key;

use super::Plane;
use crate::CaseSummary;

/// Which slices of a case are trained on.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    /// The planes to slice in.
    pub planes: Vec<Plane>,
    /// The share of each case's slices without any label that is kept.
    pub empty_share: f64,
}

impl Selection {
    /// `key` chooses among the empty slices; their number does not depend on it.
    fn slices(&self, case: &CaseSummary, key: Key) -> Vec<(Plane, usize)> {
        let all = self.planes.iter().flat_map(|&plane| {
            (0..plane.slice_count(case.canonical_shape)).map(move |index| (plane, index))
        });
        let (mut kept, empty): (Vec<_>, Vec<_>) = all.partition(|(plane, index)| {
            case.foreground_slices[plane].iter().any(|stretch| stretch.contains(index))
        });
        let count = (self.empty_share * empty.len() as f64).round() as usize;
        kept.extend((0..count).map(|i| empty[key.permute(i, empty.len())]));
        kept
    }
}

/// One slice of one training case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Draw {
    /// An index into the cases that the sampler was given.
    pub case: usize,
    /// The slice's plane.
    pub plane: Plane,
    /// Its number in that plane.
    pub index: usize,
}

/// The samples of a run, as a pure function of step and slot.
#[derive(Clone, Debug)]
pub struct Sampler {
    line: Vec<Draw>,
    batch: usize,
    key: Key,
}

impl Sampler {
    /// `None` if the selection leaves no slice.
    pub fn new(
        cases: &[&CaseSummary],
        selection: &Selection,
        batch: usize,
        key: Key,
    ) -> Option<Self> {
        let mut line = Vec::new();
        for place in 0..cases.len() {
            let case = key.named("case order").permute(place, cases.len());
            let slices = selection.slices(cases[case], key.named("empty slices").at(case as u64));
            // Shuffled within the case, so that a slot which gets part of it sees every plane.
            let order = key.named("slice order").at(case as u64);
            line.extend((0..slices.len()).map(|i| {
                let (plane, index) = slices[order.permute(i, slices.len())];
                Draw { case, plane, index }
            }));
        }
        (!line.is_empty()).then_some(Self { line, batch, key })
    }

    /// The number of slices that are trained on.
    pub fn slice_count(&self) -> usize {
        self.line.len()
    }

    /// The steps that it takes to draw every slice.
    pub fn steps_per_epoch(&self) -> u64 {
        self.line.len().div_ceil(self.batch) as u64
    }

    /// The slice in a slot of a step, both counted from 0.
    pub fn draw(&self, step: u64, slot: usize) -> Draw {
        let (epoch, turn) = (step / self.steps_per_epoch(), step % self.steps_per_epoch());
        let (slices, batch, key) = (self.line.len(), self.batch, self.key.named("epoch").at(epoch));
        // Equal stretches end within slices, so places are counted in `batch`ths of a slice.
        // Rounding them with a phase that changes each epoch makes every stretch short equally often.
        let place = |slot: usize, offset: usize| (slot * slices + offset) / batch;
        let phase = (epoch % batch as u64) as usize;
        let stretch = place(slot, phase)..place(slot + 1, phase);
        if slices >= batch && (turn as usize) < stretch.len() {
            let order = key.named("order").at(slot as u64);
            return self.line[stretch.start + order.permute(turn as usize, stretch.len())];
        }
        // A short stretch fills the epoch with a repeat. With one offset for all slots, every
        // slice is as likely, and no two slots repeat the same one unless they must.
        self.line[place(slot, key.named("repeat").stream().below(slices))]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};
    use std::ops::Range;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A case whose first slice in each plane holds a lesion.
    fn case(canonical_shape: [usize; 3]) -> CaseSummary {
        CaseSummary {
            shape: canonical_shape,
            spacing: [1.0; 3],
            label_voxels: BTreeMap::new(),
            read_as_one: None,
            canonical_shape,
            foreground_slices: Plane::ALL
                .map(|plane| (plane, vec![Range { start: 0, end: 1 }]))
                .into(),
        }
    }

    fn sampler(cases: &[CaseSummary], planes: &[Plane], empty_share: f64, batch: usize) -> Sampler {
        let selection = Selection { planes: planes.into(), empty_share };
        Sampler::new(&cases.iter().collect::<Vec<_>>(), &selection, batch, Key::new(3)).unwrap()
    }

    fn tally(sampler: &Sampler, epochs: Range<u64>) -> BTreeMap<Draw, usize> {
        let steps = sampler.steps_per_epoch();
        let mut counts = BTreeMap::new();
        for step in epochs.start * steps..epochs.end * steps {
            for slot in 0..sampler.batch {
                *counts.entry(sampler.draw(step, slot)).or_default() += 1;
            }
        }
        counts
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn an_epoch_draws_every_slice_equally_often_to_within_one(
            shapes in prop::collection::vec(prop::array::uniform3(1usize..20), 1..8),
            batch in 1usize..40,
            epoch in 0u64..100,
        ) {
            let cases: Vec<_> = shapes.iter().copied().map(case).collect();
            let counts = tally(&sampler(&cases, &Plane::ALL, 1.0, batch), epoch..epoch + 1);
            prop_assert_eq!(counts.len(), shapes.as_flattened().iter().sum::<usize>());
            prop_assert!(counts.values().max().unwrap() - counts.values().min().unwrap() <= 1);
        }
    }

    #[test]
    fn repeats_favour_no_slice() {
        // 44 slices in 8 stretches: with fixed cuts, half of them would be drawn 20% more often.
        let counts = tally(&sampler(&vec![case([1, 1, 11]); 4], &[Plane::Axial], 1.0, 8), 0..4000);
        let expected = 4000.0 * 48.0 / 44.0;
        assert!(counts.values().all(|&n| (n as f64 / expected - 1.0).abs() < 0.02), "{counts:?}");
    }

    #[test]
    fn a_slot_stays_within_its_shard_and_reorders_it_each_epoch() {
        let sampler = sampler(&vec![case([1, 1, 10]); 40], &[Plane::Axial], 1.0, 8);
        let epoch =
            |epoch: u64| (0..50).map(|t| sampler.draw(epoch * 50 + t, 5)).collect::<Vec<_>>();
        let cases: BTreeSet<_> = (0..10).flat_map(epoch).map(|draw| draw.case).collect();
        assert_eq!(cases.len(), 5);
        assert_ne!(epoch(0), epoch(1));
    }

    #[test]
    fn only_empty_slices_are_thinned() {
        let counts = tally(&sampler(&[case([1, 1, 21])], &[Plane::Axial], 0.25, 2), 0..3);
        assert_eq!(counts.len(), 1 + 5);
        assert!(counts.keys().any(|draw| draw.index == 0));
    }
}
