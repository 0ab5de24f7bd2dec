//! Samples on a device.

use std::ops::Range;

use willis_dataset::Sample;
use willis_kernels::Map;
use willis_study::NetworkSpec;

use crate::Compute;

/// Some consecutive slots of a step.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(crate) images: Map,
    /// In one channel.
    pub(crate) classes: Map,
}

impl Batch {
    /// The number of samples.
    pub fn slots(&self) -> usize {
        self.images.dims()[0]
    }

    /// Some of them, counted from its first.
    #[must_use]
    pub fn part(&self, slots: Range<usize>) -> Self {
        let [images, classes] =
            [&self.images, &self.classes].map(|all| all.clone().slice(slots.clone()));
        Self { images, classes }
    }
}

impl Compute {
    /// It does not wait for the device, and may be called on any thread, ahead of the step.
    pub fn upload(&self, samples: &[Sample], network: &NetworkSpec) -> Batch {
        let _turn = self.take_turn();
        Batch {
            images: self.images(samples, network),
            classes: self.classes(samples, network.extent()),
        }
    }

    /// The network's input.
    pub(crate) fn images(&self, samples: &[Sample], network: &NetworkSpec) -> Map {
        let [depth, rows, columns] = network.extent();
        let values = samples.iter().map(|sample| &sample.image[..]).collect::<Vec<_>>().concat();
        self.tensor(values, [samples.len(), depth, rows, columns, network.channels])
    }

    pub(crate) fn classes(&self, samples: &[Sample], [depth, rows, columns]: [usize; 3]) -> Map {
        let mut values = Vec::with_capacity(samples.len() * depth * rows * columns);
        for sample in samples {
            values.extend(sample.classes.iter().copied().map(f32::from));
        }
        self.tensor(values, [samples.len(), depth, rows, columns, 1])
    }
}
