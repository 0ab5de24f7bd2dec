//! Counter-based randomness.
//!
//! A value depends only on the path of names and numbers that leads to its [`Key`], never on what
//! was drawn before it or on which process asks. That is what makes a run independent of the
//! number of workers and of restarts.
//!
//! ```
//! use willis_random::Key;
//!
//! let sample = |step, slot| Key::new(7).named("augment").at(step).at(slot).stream().unit();
//! assert_eq!(sample(100, 3), sample(100, 3));
//! assert_ne!(sample(100, 3), sample(3, 100));
//! ```
//!
//! Stored runs resume with these numbers, so changing any of them changes the store's format.

/// The increment of SplitMix64. It is public, like the next, for kernels that draw the same values on a GPU.
pub const GOLDEN_GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;
/// The factors of its output function.
pub const MIXERS: [u64; 2] = [0xBF58_476D_1CE4_E5B9, 0x94D0_49BB_1331_11EB];

/// The output function of SplitMix64.
fn mix(mut z: u64) -> u64 {
    z = (z ^ (z >> 30)).wrapping_mul(MIXERS[0]);
    z = (z ^ (z >> 27)).wrapping_mul(MIXERS[1]);
    z ^ (z >> 31)
}

/// A place in the tree of random values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    /// The root for a user's seed.
    pub fn new(seed: u64) -> Self {
        Self(0).at(seed)
    }

    /// The child with this number.
    #[must_use]
    pub fn at(self, index: u64) -> Self {
        Self(mix(self.0 ^ mix(index.wrapping_add(GOLDEN_GAMMA))))
    }

    /// The child with this name.
    #[must_use]
    pub fn named(self, name: &str) -> Self {
        Self::path(name).fold(self, Self::at)
    }

    /// The numbers of the descendants that lead to the child with this name.
    pub fn path(name: &str) -> impl Iterator<Item = u64> {
        [name.len() as u64].into_iter().chain(name.bytes().map(u64::from))
    }

    /// All that it is.
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of [`Self::to_bits`].
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The sequence of values that belongs to this key.
    pub fn stream(self) -> Stream {
        Stream(self.0)
    }

    /// Where `index` goes in this key's permutation of `0..len`, in constant time and memory.
    pub fn permute(self, index: usize, len: usize) -> usize {
        assert!(index < len, "index {index} is outside 0..{len}");
        // A Feistel network permutes the next power of four, and walking its cycle returns to
        // `0..len`. Networks narrower than this mix poorly.
        let half_bits = len.next_power_of_two().ilog2().div_ceil(2).max(3);
        let half_mask = (1 << half_bits) - 1;
        let mut value = index as u64;
        loop {
            let (mut left, mut right) = (value >> half_bits, value & half_mask);
            for round in 0..8 {
                (left, right) = (right, left ^ (self.at(round).at(right).0 & half_mask));
            }
            value = left << half_bits | right;
            if value < len as u64 {
                return value as usize;
            }
        }
    }
}

/// The values of one [`Key`], in order.
#[derive(Clone, Debug)]
pub struct Stream(u64);

impl Stream {
    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(GOLDEN_GAMMA);
        mix(self.0)
    }

    /// Uniform in `[0, 1)`.
    pub fn unit(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Uniform in `[low, high)`.
    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.unit()
    }

    /// Uniform in `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// True with the given probability.
    pub fn chance(&mut self, probability: f64) -> bool {
        self.unit() < probability
    }

    /// Standard normal.
    pub fn normal(&mut self) -> f32 {
        self.normal_pair()[0]
    }

    /// Two independent ones for nearly the cost of one, by the Box-Muller transform.
    #[inline]
    pub fn normal_pair(&mut self) -> [f32; 2] {
        let radius = (-2.0 * ((1.0 - self.unit()) as f32).ln()).sqrt();
        let (sin, cos) = (std::f32::consts::TAU * self.unit() as f32).sin_cos();
        [radius * cos, radius * sin]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stream_is_splitmix64() {
        // The first outputs of the reference implementation from state 0.
        let mut stream = Stream(0);
        assert_eq!(stream.bits(), 0xE220_A839_7B1D_CDAF);
        assert_eq!(stream.bits(), 0x6E78_9E6A_A1B9_65F4);
    }

    #[test]
    fn permute_is_a_bijection() {
        for len in (1..70).chain([255, 256, 257, 5000]) {
            let key = Key::new(len as u64);
            let mut places: Vec<_> = (0..len).map(|index| key.permute(index, len)).collect();
            places.sort_unstable();
            assert!(places.into_iter().eq(0..len), "length {len}");
        }
    }

    #[test]
    fn permute_favours_no_place() {
        let mut counts = [0; 5];
        for seed in 0..10_000 {
            counts[Key::new(seed).permute(0, 5)] += 1;
        }
        // Four standard deviations of a binomial(10000, 0.2).
        assert!(counts.iter().all(|n| (1840..2160).contains(n)), "{counts:?}");
    }

    #[test]
    fn normal_values_have_unit_variance_and_a_pair_is_uncorrelated() {
        let mut stream = Key::new(1).stream();
        let pairs = Vec::from_iter((0..100_000).map(|_| stream.normal_pair().map(f64::from)));
        for side in [0, 1] {
            let moment = |power| pairs.iter().map(|own| own[side].powi(power)).sum::<f64>() / 1e5;
            assert!(moment(1).abs() < 0.015);
            assert!((moment(2) - 1.0).abs() < 0.02);
            assert!((moment(4) - 3.0).abs() < 0.15);
        }
        assert!(pairs.iter().map(|[a, b]| a * b).sum::<f64>().abs() / 1e5 < 0.015);
    }
}
