//! Declaring a network's weights, and their initial values.

use std::ops::Range;

use rayon::prelude::*;
use willis_random::Key;

/// How a parameter starts.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Init {
    Constant(f32),
    /// With mean 0 and this standard deviation.
    Normal(f32),
}

/// A network's handle to one of its parameters.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Param<const D: usize> {
    pub index: usize,
    pub dims: [usize; D],
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// As in the authors' PyTorch code.
    pub name: String,
    /// Channels-last: PyTorch's shape with its second axis moved to the end.
    pub dims: Vec<usize>,
    /// In the flat buffer.
    pub place: Range<usize>,
    init: Init,
}

/// The layout of a network's flat buffer.
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    entries: Vec<Entry>,
}

impl Parameters {
    pub(crate) fn declare<const D: usize>(
        &mut self,
        name: String,
        dims: [usize; D],
        init: Init,
    ) -> Param<D> {
        let start = self.value_count();
        let place = start..start + dims.iter().product::<usize>();
        self.entries.push(Entry { name, dims: dims.into(), place, init });
        Param { index: self.entries.len() - 1, dims }
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The length of the buffer.
    pub fn value_count(&self) -> usize {
        self.entries.last().map_or(0, |entry| entry.place.end)
    }

    /// The buffer that training starts from. A tensor depends on the seed and its name alone.
    pub fn initial_values(&self, seed: u64) -> Vec<f32> {
        let values = |entry: &Entry| match entry.init {
            Init::Constant(value) => vec![value; entry.place.len()],
            Init::Normal(deviation) => {
                let mut stream = Key::new(seed).named("weights").named(&entry.name).stream();
                entry.place.clone().map(|_| deviation * stream.normal()).collect()
            }
        };
        self.entries.par_iter().map(values).collect::<Vec<_>>().concat()
    }
}
