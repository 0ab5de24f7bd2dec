//! Summing buffers over the workers of a gang.

mod link;
mod ring;

use std::ops::Range;

pub use self::ring::{Membership, Ring};

/// The communication that a training step needs. Every member makes the same calls in the same
/// order, with buffers of the same length.
pub trait Collective {
    /// Replaces `values` by their sum over all members. Every member ends with the same bits, and
    /// the order of addition is fixed. After an error `values` is garbage and the gang is over.
    fn all_reduce(&mut self, values: &mut [f32]) -> Result<(), Broken>;
}

/// The gang can no longer communicate. This is an effect: the cause lies with another member, or
/// with whoever asked the gang to stop.
#[derive(Debug, thiserror::Error)]
#[error("the link to another worker broke: {0}")]
pub struct Broken(std::io::Error);

/// A gang of one.
#[derive(Debug)]
pub struct Alone;

impl Collective for Alone {
    fn all_reduce(&mut self, _: &mut [f32]) -> Result<(), Broken> {
        Ok(())
    }
}

/// Part `index` of `0..len` when that is cut into `parts` stretches, the longer ones first.
pub fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}
