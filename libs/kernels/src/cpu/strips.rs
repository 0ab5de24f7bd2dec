//! Passes over channels-last maps, for operations with a value per channel.
//!
//! Loops run over *strips* of several pixels, with the per-channel values repeated to match. That
//! gives the compiler long loops to vectorise, however few channels there are.

use std::ops::Range;

use pulp::Arch;
use rayon::prelude::*;

use super::vectorised_for;

const MIN_STRIP_VALUES: usize = 256;
/// Also the most terms that are added in 32 bits; blocks are added in 64.
const STRIPS_PER_BLOCK: usize = 64;

/// The sum of each channel over all pixels.
pub fn channel_totals(arch: Arch, x: &[f32], channels: usize) -> Vec<f32> {
    let sums = Strips::new(arch, channels).sums(
        x.len(),
        #[inline(always)]
        |strip, [sums]| {
            sums.iter_mut().zip(&x[strip]).for_each(|(sum, x)| *sum += x);
        },
    );
    sums.into_iter().map(|[sum]| sum as f32).collect()
}

/// The division of pixels into strips, and of strips into blocks for the threads.
pub struct Strips {
    arch: Arch,
    channels: usize,
    /// Values in a strip; the last one of a sample may have fewer.
    len: usize,
}

impl Strips {
    pub fn new(arch: Arch, channels: usize) -> Self {
        Self { arch, channels, len: MIN_STRIP_VALUES.next_multiple_of(channels) }
    }

    pub fn repeat(&self, of_channel: impl Fn(usize) -> f32) -> Vec<f32> {
        (0..self.channels).map(of_channel).collect::<Vec<_>>().repeat(self.len / self.channels)
    }

    /// `N` sums per channel over `count` values. `add` adds one strip to the running sums.
    pub fn sums<const N: usize>(
        &self,
        count: usize,
        add: impl Fn(Range<usize>, [&mut [f32]; N]) + Sync,
    ) -> Vec<[f64; N]> {
        let block_len = self.len * STRIPS_PER_BLOCK;
        let block_sums = |block: usize| {
            let mut sums = [(); N].map(|()| vec![0.0; self.len]);
            let end = count.min((block + 1) * block_len);
            vectorised_for(
                self.arch,
                #[inline(always)]
                || {
                    for start in (block * block_len..end).step_by(self.len) {
                        add(
                            start..end.min(start + self.len),
                            sums.each_mut().map(Vec::as_mut_slice),
                        );
                    }
                },
            );
            sums
        };
        let blocks: Vec<_> =
            (0..count.div_ceil(block_len)).into_par_iter().map(block_sums).collect();
        let mut totals = vec![[0.0; N]; self.channels];
        for (term, sums) in blocks.iter().flat_map(|block| block.iter().enumerate()) {
            for pixel in sums.chunks_exact(self.channels) {
                totals
                    .iter_mut()
                    .zip(pixel)
                    .for_each(|(total, &sum)| total[term] += f64::from(sum));
            }
        }
        totals
    }

    pub fn for_each<T: Send>(&self, x: &[f32], y: &mut [T], map: impl Fn(&[f32], &mut [T]) + Sync) {
        let block_len = self.len * STRIPS_PER_BLOCK;
        x.par_chunks(block_len).zip_eq(y.par_chunks_mut(block_len)).for_each(|(x, y)| {
            vectorised_for(
                self.arch,
                #[inline(always)]
                || {
                    for (x, y) in x.chunks(self.len).zip(y.chunks_mut(self.len)) {
                        map(x, y);
                    }
                },
            );
        });
    }
}
