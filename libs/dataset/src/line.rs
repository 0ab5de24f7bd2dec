//! Sharding: which item each slot of each step draws.
//!
//! The training cases are shuffled once and their items laid on a line. Slot `k` draws from the
//! `k`th of `batch` equal stretches, in a new order every round. So a worker needs only the cases
//! under its own slots, and the batch is the same however the slots are divided.

use willis_random::Key;

/// The items of a run, such as slices, as a pure function of step and slot.
#[derive(Clone, Debug)]
pub struct Line<T> {
    /// With the index of their case.
    items: Vec<(usize, T)>,
    batch: usize,
    key: Key,
}

impl<T: Copy> Line<T> {
    /// `items_of` gives the items of a case, given its index and a key of its own. `None` if there
    /// are no items at all.
    pub fn new(
        cases: usize,
        items_of: impl Fn(usize, Key) -> Vec<T>,
        batch: usize,
        key: Key,
    ) -> Option<Self> {
        let mut items = Vec::new();
        for place in 0..cases {
            let case = key.named("case order").permute(place, cases);
            let own = items_of(case, key.named("choice").at(case as u64));
            // Shuffled within the case, so that a slot which gets part of it sees every kind.
            let order = key.named("item order").at(case as u64);
            items.extend((0..own.len()).map(|i| (case, own[order.permute(i, own.len())])));
        }
        (!items.is_empty()).then_some(Self { items, batch, key })
    }

    /// The number of items.
    pub fn item_count(&self) -> usize {
        self.items.len()
    }

    /// The steps that it takes to draw every item.
    pub fn steps_per_round(&self) -> u64 {
        self.items.len().div_ceil(self.batch) as u64
    }

    /// The case and the item in a slot of a step, both counted from 0.
    pub fn draw(&self, step: u64, slot: usize) -> (usize, T) {
        let (round, turn) = (step / self.steps_per_round(), step % self.steps_per_round());
        let (count, batch, key) = (self.items.len(), self.batch, self.key.named("round").at(round));
        // Equal stretches end within items, so places are counted in `batch`ths of an item.
        // Rounding them with a phase that changes each round makes every stretch short equally often.
        let place = |slot: usize, offset: usize| (slot * count + offset) / batch;
        let phase = (round % batch as u64) as usize;
        let stretch = place(slot, phase)..place(slot + 1, phase);
        if count >= batch && (turn as usize) < stretch.len() {
            let order = key.named("order").at(slot as u64);
            return self.items[stretch.start + order.permute(turn as usize, stretch.len())];
        }
        // A short stretch fills the round with a repeat. With one offset for all slots, every
        // item is as likely, and no two slots repeat the same one unless they must.
        self.items[place(slot, key.named("repeat").stream().below(count))]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};
    use std::ops::Range;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn line(sizes: &[usize], batch: usize) -> Line<usize> {
        Line::new(sizes.len(), |case, _| (0..sizes[case]).collect(), batch, Key::new(3)).unwrap()
    }

    fn tally(line: &Line<usize>, rounds: Range<u64>) -> BTreeMap<(usize, usize), usize> {
        let (steps, mut counts) = (line.steps_per_round(), BTreeMap::new());
        for step in rounds.start * steps..rounds.end * steps {
            for slot in 0..line.batch {
                *counts.entry(line.draw(step, slot)).or_default() += 1;
            }
        }
        counts
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_round_draws_every_item_equally_often_to_within_one(
            sizes in prop::collection::vec(1usize..60, 1..8),
            batch in 1usize..40,
            round in 0u64..100,
        ) {
            let counts = tally(&line(&sizes, batch), round..round + 1);
            prop_assert_eq!(counts.len(), sizes.iter().sum::<usize>());
            prop_assert!(counts.values().max().unwrap() - counts.values().min().unwrap() <= 1);
        }
    }

    #[test]
    fn repeats_favour_no_item() {
        // 44 items in 8 stretches: with fixed cuts, half of them would be drawn 20% more often.
        let counts = tally(&line(&[11; 4], 8), 0..4000);
        let expected = 4000.0 * 48.0 / 44.0;
        assert!(counts.values().all(|&n| (n as f64 / expected - 1.0).abs() < 0.02), "{counts:?}");
    }

    #[test]
    fn a_slot_stays_within_its_shard_and_reorders_it_each_round() {
        let line = line(&[10; 40], 8);
        let round = |round: u64| (0..50).map(|t| line.draw(round * 50 + t, 5)).collect::<Vec<_>>();
        let cases: BTreeSet<_> = (0..10).flat_map(round).map(|(case, _)| case).collect();
        assert_eq!(cases.len(), 5);
        assert_ne!(round(0), round(1));
    }
}
