//! Fixed mappings between pixels. One operation thus does for windows, shifts, padding, pooling
//! cells and upsampling.

use std::sync::Arc;

/// Every point of a box, in row-major order.
pub fn points([depths, rows, columns]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> + Clone {
    (0..depths * rows * columns).map(move |i| [i / columns / rows, i / columns % rows, i % columns])
}

/// For each pixel of a new map, the pixel of the old one that it copies.
#[derive(Clone, Debug)]
pub struct Rearrangement {
    pub(crate) from: [usize; 3],
    pub(crate) to: [usize; 3],
    /// Row-major indices. The old map's number of pixels stands for zeros.
    pub(crate) sources: Arc<[u32]>,
    /// Uploaded once, since a process has one device.
    #[cfg(feature = "gpu")]
    pub(crate) on_device: Arc<std::sync::OnceLock<crate::gpu::Tables>>,
}

impl Rearrangement {
    /// From a map of size `from` to one of size `to`, whose pixels copy `sources` in row-major
    /// order. A source outside the old map gives zeros.
    pub fn new(
        from: [usize; 3],
        to: [usize; 3],
        sources: impl Iterator<Item = [usize; 3]>,
    ) -> Self {
        let index = |at: [usize; 3]| match (0..3).all(|axis| at[axis] < from[axis]) {
            true => (at[0] * from[1] + at[1]) * from[2] + at[2],
            false => from.iter().product(),
        };
        let sources: Arc<[u32]> = sources.map(|at| index(at) as u32).collect();
        assert_eq!(sources.len(), to.iter().product::<usize>());
        Self::of(from, to, sources)
    }

    /// Puts back pixels that this one copies exactly once each, and drops the padding.
    #[must_use]
    pub fn inverse(&self) -> Self {
        let mut sources = vec![0; self.from.iter().product()];
        for (place, &source) in (0..).zip(&*self.sources) {
            if let Some(entry) = sources.get_mut(source as usize) {
                *entry = place;
            }
        }
        Self::of(self.to, self.from, sources.into())
    }

    fn of(from: [usize; 3], to: [usize; 3], sources: Arc<[u32]>) -> Self {
        Self {
            from,
            to,
            sources,
            #[cfg(feature = "gpu")]
            on_device: Arc::default(),
        }
    }

    pub(crate) fn target_dims(&self, [samples, .., channels]: [usize; 5]) -> [usize; 5] {
        [samples, self.to[0], self.to[1], self.to[2], channels]
    }
}
