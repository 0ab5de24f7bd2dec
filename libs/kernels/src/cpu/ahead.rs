//! Fetching memory while arithmetic runs. Maps are larger than the caches, and the processor does not
//! foresee blocks whose rows lie far apart.

/// The values in a line of the cache.
pub const LINE: usize = 16;

/// An address in each line that will soon be used.
#[derive(Default)]
pub struct Ahead(Vec<*const f32>);

impl Ahead {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// `len` values from each of `starts`. They need not be readable.
    #[inline(always)]
    pub fn add(&mut self, starts: impl Iterator<Item = *const f32> + Clone, len: usize) {
        let lines = (0..len.div_ceil(LINE)).map(|line| line * LINE);
        // The inner loop must be long, or setting it up takes most of the time.
        if lines.len() < 8 {
            for offset in lines {
                self.0.extend(starts.clone().map(|start| start.wrapping_add(offset)));
            }
        } else {
            for start in starts {
                self.0.extend(lines.clone().map(|offset| start.wrapping_add(offset)));
            }
        }
    }

    /// One of `count` equal shares of another's lines.
    pub fn add_share(&mut self, other: &Self, index: usize, count: usize) {
        self.0.extend_from_slice(other.shares(count).nth(index).unwrap_or_default());
    }

    /// At most `count` equal shares.
    pub fn shares(&self, count: usize) -> std::slice::Chunks<'_, *const f32> {
        self.0.chunks(self.0.len().div_ceil(count).max(1))
    }
}

/// Starts to bring a line into the L2 cache. Stable Rust offers that on x86 alone.
#[inline(always)]
pub fn fetch(line: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has this instruction, which accepts any address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(line.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = line;
}
