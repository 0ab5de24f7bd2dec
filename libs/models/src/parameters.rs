//! The layout of a network's flat buffer.

use std::ops::Range;

use rayon::prelude::*;
use willis_random::Key;

use crate::init::Init;

/// A network's handle to one of its parameters.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Param(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Learned,
    /// A running mean or variance of a batch norm.
    Statistic,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// As in the authors' code.
    pub name: String,
    /// As in PyTorch. The values are channels-last: its second axis varies fastest.
    pub shape: Vec<usize>,
    pub kind: Kind,
    pub init: Init,
    /// In the flat buffer.
    pub place: Range<usize>,
}

/// Where each parameter lies: first all that are learned, then the running statistics. Gradients
/// and the optimiser's moments are laid out like the first part.
#[derive(Clone, Debug)]
pub struct Parameters {
    entries: Vec<Entry>,
    learned_count: usize,
    value_count: usize,
}

impl Parameters {
    /// Gives each entry its place.
    pub(crate) fn new(mut entries: Vec<Entry>) -> Self {
        let mut end = 0;
        let [learned_count, value_count] = [Kind::Learned, Kind::Statistic].map(|kind| {
            for entry in entries.iter_mut().filter(|entry| entry.kind == kind) {
                entry.place = end..end + entry.shape.iter().product::<usize>();
                end = entry.place.end;
            }
            end
        });
        Self { entries, learned_count, value_count }
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The entries of a buffer of this length, in its order.
    pub(crate) fn entries_within(&self, len: usize) -> Vec<&Entry> {
        assert!(len == self.learned_count || len == self.value_count);
        let mut entries: Vec<_> =
            self.entries.iter().filter(|entry| entry.place.end <= len).collect();
        entries.sort_by_key(|entry| entry.place.start);
        entries
    }

    /// The values that the optimiser changes.
    pub fn learned_count(&self) -> usize {
        self.learned_count
    }

    /// The length of the whole buffer.
    pub fn value_count(&self) -> usize {
        self.value_count
    }

    /// The buffer that training starts from. A tensor depends on the seed and its name alone.
    pub fn initial_values(&self, seed: u64) -> Vec<f32> {
        let values = |entry: &&Entry| {
            let mut stream = Key::new(seed).named("weights").named(&entry.name).stream();
            entry.place.clone().map(|_| entry.init.draw(&mut stream)).collect::<Vec<_>>()
        };
        self.entries_within(self.value_count).par_iter().map(values).collect::<Vec<_>>().concat()
    }
}
