//! Copying pixels by a table. The backward pass gathers too, by the table's inverse.

use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable, vector_len};
use crate::{Map, Rearrangement};

/// For each direction: where each written pixel's list of sources starts, and those lists.
#[derive(Debug)]
pub struct Tables([[Buffer; 2]; 2]);

impl Tables {
    fn upload(plan: &Rearrangement, like: &Buffer) -> Self {
        let old_pixels = plan.from.iter().product::<usize>();
        let copies = || {
            (0..)
                .zip(plan.sources.iter().copied())
                .filter(|&(_, source)| (source as usize) < old_pixels)
        };
        let table = |pixels: usize, mut pairs: Vec<(u32, u32)>| {
            pairs.sort_unstable();
            let starts: Vec<_> = (0..=pixels as u32)
                .map(|pixel| pairs.partition_point(|pair| pair.0 < pixel) as u32)
                .collect();
            // No buffer may be empty.
            [
                like.indices(&starts),
                like.indices(&Vec::from_iter(pairs.iter().map(|pair| pair.1).chain([0]))),
            ]
        };
        Self([
            table(plan.sources.len(), copies().collect()),
            table(old_pixels, copies().map(|(new, old)| (old, new)).collect()),
        ])
    }
}

pub fn rearrange(x: Map, plan: &Rearrangement) -> Map {
    let (dims @ [samples, .., channels], plan) = (x.dims(), plan.clone());
    let apply = move |source: &Buffer, [starts, lists]: &[Buffer; 2]| {
        let (from, to) = (source.len() / samples / channels, starts.len() - 1);
        let target = source.fresh(samples * to * channels);
        let vector = vector_len(channels);
        let threads = target.len() / vector;
        launch_on!(
            gather,
            source,
            source.grid(threads),
            vector,
            source.arg(),
            starts.arg(),
            lists.arg(),
            target.arg(),
            threads,
            from,
            to,
            channels / vector
        );
        target
    };
    differentiable(&x.device(), [x.into_dispatch()], plan.target_dims(dims), move |[x]| {
        let [forward, backward] =
            plan.on_device.get_or_init(|| Tables::upload(&plan, &x)).0.clone();
        (apply(&x, &forward), move |dy: Buffer| [apply(&dy, &backward)])
    })
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn gather<F: Float, N: Size>(
    source: &[Vector<F, N>],
    starts: &[u32],
    lists: &[u32],
    target: &mut [Vector<F, N>],
    threads: usize,
    source_pixels: usize,
    target_pixels: usize,
    vectors: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let pixel = ABSOLUTE_POS / vectors % target_pixels;
        let first = ABSOLUTE_POS / vectors / target_pixels * source_pixels;
        let mut sum = Vector::<f32, N>::new(0f32);
        for entry in starts[pixel] as usize..starts[pixel + 1] as usize {
            sum += Vector::cast_from(
                source[(first + lists[entry] as usize) * vectors + ABSOLUTE_POS % vectors],
            );
        }
        target[ABSOLUTE_POS] = Vector::cast_from(sum);
    }
}
