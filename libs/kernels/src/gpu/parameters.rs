//! Cutting a flat buffer into a network's parameters, and joining their gradients. There are hundreds,
//! and a launch for each would take longer than the copying.

use burn::tensor::Tensor as Burn;
use cubecl::prelude::*;

use super::buffer::{Buffer, keep_failure};

/// In one launch.
const MOST_PARTS: usize = 24;

pub fn split(flat: Burn<1>, lens: &[usize]) -> Vec<Burn<1>> {
    let flat = Buffer::read(flat);
    let parts = Vec::from_iter(lens.iter().map(|&len| flat.fresh(len)));
    copy(&flat, &parts, false);
    parts.into_iter().zip(lens).map(|(part, &len)| part.into_tensor([len])).collect()
}

pub fn join(parts: Vec<Burn<1>>) -> Burn<1> {
    let parts = Vec::from_iter(parts.into_iter().map(Buffer::read));
    let len = parts.iter().map(Buffer::len).sum();
    let flat = parts[0].fresh(len);
    copy(&flat, &parts, true);
    flat.into_tensor([len])
}

fn copy(flat: &Buffer, parts: &[Buffer], is_joining: bool) {
    let mut start = 0;
    for parts in parts.chunks(MOST_PARTS) {
        let (len, buffers, lens) = (
            parts.iter().map(Buffer::len).sum::<usize>(),
            || parts.iter().map(Buffer::arg).collect::<SequenceArg<_>>(),
            || parts.iter().map(Buffer::len).collect::<SequenceArg<_>>(),
        );
        launch!(copy_parts, flat, len, flat.arg(), buffers(), lens(), start, is_joining);
        start += len;
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn copy_parts<F: Float>(
    threads: usize,
    flat: &mut [F],
    parts: &mut Sequence<Box<[F]>>,
    lens: Sequence<usize>,
    start: usize,
    #[comptime] is_joining: bool,
    #[define(F)] _element: ElemType,
) {
    if comptime![is_joining] {
        keep_failure::<F>(flat, threads);
    }
    if ABSOLUTE_POS < threads {
        // It wraps around after this thread's part.
        let mut own = ABSOLUTE_POS;
        #[unroll]
        for part in 0..lens.len() {
            let values: &mut [F] = parts.index_mut(part);
            if own < lens[part] {
                if comptime![is_joining] {
                    flat[start + ABSOLUTE_POS] = values[own];
                } else {
                    values[own] = flat[start + ABSOLUTE_POS];
                }
            }
            own -= lens[part];
        }
    }
}
