//! Summing buffers over the workers of a gang.

mod link;
#[cfg(feature = "nccl")]
mod nccl;
mod ring;

use std::ops::Range;

use serde::{Deserialize, Serialize};

#[cfg(feature = "nccl")]
pub use self::nccl::{add_nccl, nccl_version};
pub use self::ring::{Membership, Ring};

/// How values travel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wire {
    /// As they are.
    #[default]
    F32,
    /// Rounded to 8 significant bits, in half the bytes. They are still added in 32 bits.
    Bf16,
}

/// The communication that a gang needs. Every member makes the same calls in the same order, with
/// buffers of the same length. After an error the buffer is garbage and the gang is over.
pub trait Collective: Send {
    /// The number of members.
    fn size(&self) -> usize;

    /// Replaces `values` by their sum over all members. Every member ends with the same bits, and
    /// the order of addition is fixed.
    fn all_reduce(&mut self, values: &mut [f32], wire: Wire) -> Result<(), Broken>;

    /// Replaces `bytes` by those of the member with the rank `root`.
    fn broadcast(&mut self, bytes: &mut [u8], root: usize) -> Result<(), Broken>;

    /// The link between the members' GPUs. Either all of them have one, or none.
    fn between_gpus(&mut self) -> Option<&mut dyn GpuCollective> {
        None
    }
}

/// The part of a [`Collective`] that works in the GPUs' memory.
pub trait GpuCollective {
    /// Replaces `values` by their sum over all members, who end with the same bits. When it returns,
    /// with an error too, nothing works on them any more.
    fn all_reduce_on_gpu(&mut self, values: GpuValues) -> Result<(), Broken>;
}

/// Values in the memory of a member's GPU.
#[derive(Debug)]
#[cfg_attr(not(feature = "nccl"), expect(dead_code, reason = "only NCCL reads them"))]
pub struct GpuValues {
    address: u64,
    len: usize,
    wire: Wire,
}

impl GpuValues {
    /// `len` values of the type `wire`.
    ///
    /// # Safety
    ///
    /// They lie at `address` in the primary context of the member's GPU, and until this is dropped
    /// they stay there and nothing else uses them.
    #[expect(unsafe_code, reason = "a raw address")]
    pub unsafe fn new(address: u64, len: usize, wire: Wire) -> Self {
        Self { address, len, wire }
    }
}

/// The gang can no longer communicate. This is an effect: the cause lies with another member, with
/// the network, or with whoever asked the gang to stop.
#[derive(Debug, thiserror::Error)]
#[error("the link to another worker broke: {reason}")]
pub struct Broken {
    reason: std::io::Error,
    /// The rank of a member that this one could not connect to.
    pub unreachable: Option<usize>,
}

impl From<std::io::Error> for Broken {
    fn from(reason: std::io::Error) -> Self {
        Self { reason, unreachable: None }
    }
}

/// A gang of one.
#[derive(Debug)]
pub struct Alone;

impl Collective for Alone {
    fn size(&self) -> usize {
        1
    }

    fn all_reduce(&mut self, _: &mut [f32], _: Wire) -> Result<(), Broken> {
        Ok(())
    }

    fn broadcast(&mut self, _: &mut [u8], _: usize) -> Result<(), Broken> {
        Ok(())
    }
}

/// Part `index` of `0..len` when that is cut into `parts` stretches, the longer ones first.
pub fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}
