//! The tuned operations for the CPU. `operations` ties them to Burn through `extension`; the other
//! files work on slices.
//!
//! Sums are cut by shape alone, and their parts are added in a fixed order, so that
//! results are the same bit for bit on any number of threads.

#![expect(unsafe_code, reason = "register tiles read through pointer tables, into fresh memory")]

mod activation;
mod ahead;
mod attention;
mod channels;
mod conv;
mod deformable;
mod depthwise;
pub(crate) mod extension;
mod gather;
mod lanes;
mod layer_norm;
mod norm;
pub(crate) mod operations;
mod optimiser;
pub(crate) mod peak;
mod pixels;
mod softmax;
mod strips;
mod tile;

use std::mem::MaybeUninit;
use std::ops::Deref;

use pulp::{Arch, Simd};
use rayon::prelude::*;

use self::lanes::task_len;

/// Compiles `work` with these vector instructions. That reaches only what is inlined into it, so
/// the closure and all that it calls in a hot loop are `#[inline(always)]`. The `FnOnce` bound
/// matters too: without it the closure is called through a shim that is not inlined, and every
/// instruction becomes a function call.
#[inline(always)]
fn vectorised(simd: impl Simd, work: impl FnOnce()) {
    simd.vectorize(work);
}

/// As [`vectorised`], for loops that the compiler vectorises by itself.
#[inline(always)]
fn vectorised_for(arch: Arch, work: impl FnOnce()) {
    arch.dispatch(work);
}

/// So many values, without a pass to clear them first.
///
/// # Safety
/// `fill` writes all of them.
unsafe fn written<T>(len: usize, fill: impl FnOnce(&mut [MaybeUninit<T>])) -> Vec<T> {
    let mut values = Vec::with_capacity(len);
    fill(&mut values.spare_capacity_mut()[..len]);
    // SAFETY: the caller's promise.
    unsafe { values.set_len(len) };
    values
}

/// One part after another.
fn joined(parts: &[impl Deref<Target = [f32]> + Sync]) -> Vec<f32> {
    let fill = |mut rest: &mut [MaybeUninit<f32>]| {
        let places: Option<Vec<_>> =
            parts.iter().map(|part| rest.split_off_mut(..part.len())).collect();
        places.expect("the lengths add up").into_par_iter().zip(parts).for_each(|(place, part)| {
            let pieces = place.par_chunks_mut(task_len(1)).zip(part.par_chunks(task_len(1)));
            pieces.for_each(|(place, piece)| _ = place.write_copy_of_slice(piece));
        });
    };
    // SAFETY: the parts fill the buffer.
    unsafe { written(parts.iter().map(|part| part.len()).sum(), fill) }
}

/// As [`written`], for tasks whose parts are interleaved.
struct Uninitialised {
    buffer: Vec<f32>,
    start: *mut f32,
    len: usize,
}

// SAFETY: sharing only hands out the pointer; those who write through it keep to their own parts.
unsafe impl Sync for Uninitialised {}

impl Uninitialised {
    fn new(len: usize) -> Self {
        let mut buffer = Vec::with_capacity(len);
        Self { start: buffer.as_mut_ptr(), buffer, len }
    }

    /// The address of a value.
    fn at(&self, index: usize) -> *mut f32 {
        assert!(index < self.len);
        self.start.wrapping_add(index)
    }

    /// # Safety
    /// Every value has been written.
    unsafe fn finish(mut self) -> Vec<f32> {
        // SAFETY: the capacity is `len`, and the caller vouches for the values.
        unsafe { self.buffer.set_len(self.len) };
        self.buffer
    }
}

/// Runs `$body` with `$simd` bound to the instruction set's type, which a closure cannot do.
macro_rules! with_simd {
    ($arch:expr, |$simd:ident| $body:expr) => {
        match $arch {
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V4($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            pulp::Arch::V3($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            pulp::Arch::Neon($simd) => $body,
            _ => {
                let $simd = pulp::Scalar::new();
                $body
            }
        }
    };
}
use with_simd;

/// Adds up equally long partial results, in their order.
fn total(parts: impl IntoIterator<Item = Vec<f32>>) -> Vec<f32> {
    let add = |mut sums: Vec<f32>, part: Vec<f32>| {
        sums.iter_mut().zip(part).for_each(|(sum, term)| *sum += term);
        sums
    };
    parts.into_iter().reduce(add).expect("there is at least one part")
}
