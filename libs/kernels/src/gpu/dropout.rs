//! Dropout that draws the host's mask on the GPU, and again in the backward pass.

use cubecl::prelude::*;
use willis_random::{GOLDEN_GAMMA, Key, MIXERS};

use super::buffer::{Buffer, differentiable};
use crate::{Dropout, Map};

const FIRST_MIXER: u64 = MIXERS[0];
const SECOND_MIXER: u64 = MIXERS[1];

pub fn dropout(x: Map, dropout: Dropout) -> Map {
    let (dims @ [samples, ..], step_key) = (x.dims(), Buffer::read(dropout.key.0.clone()));
    let path = step_key.constant(&Vec::from_iter(Key::path(dropout.site).map(|own| own as f32)));
    let keys = step_key.fresh_f32(2 * samples);
    launch!(
        derive_keys,
        step_key,
        samples,
        step_key.arg(),
        path.arg(),
        keys.arg(),
        path.len(),
        dropout.first_slot
    );
    // A draw of 53 bits is below the rate if it is below this.
    let (threshold, gain) = ((dropout.rate * (1u64 << 53) as f64).ceil() as u64, dropout.gain());
    let apply = move |x: Buffer| {
        let (y, values) = (x.fresh(x.len()), x.len() / samples);
        launch!(mask, x, x.len(), x.arg(), keys.arg(), y.arg(), gain, threshold, values);
        y
    };
    differentiable(&x.device(), [x.into_dispatch()], dims, move |[x]| {
        (apply(x), move |dy: Buffer| [apply(dy)])
    })
}

#[cube]
fn mix(seed: u64) -> u64 {
    let first = (seed ^ (seed >> 30)) * FIRST_MIXER;
    let second = (first ^ (first >> 27)) * SECOND_MIXER;
    second ^ (second >> 31)
}

#[cube]
fn child(key: u64, index: u64) -> u64 {
    mix(key ^ mix(index + GOLDEN_GAMMA))
}

/// Each sample's key, as its lower and its upper half.
#[cube(launch, create_dummy_kernel)]
fn derive_keys<F: Float>(
    threads: usize,
    step_key: &[F],
    path: &[f32],
    keys: &mut [u32],
    path_len: usize,
    first_slot: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let mut key = 0u64;
        for byte in 0..8usize {
            key = key * 256 + u64::cast_from(u32::cast_from(step_key[7 - byte]));
        }
        for index in 0..path_len {
            key = child(key, u64::cast_from(u32::cast_from(path[index])));
        }
        key = child(key, u64::cast_from(first_slot + ABSOLUTE_POS));
        keys[2 * ABSOLUTE_POS] = u32::cast_from(key & 0xffff_ffff);
        keys[2 * ABSOLUTE_POS + 1] = u32::cast_from(key >> 32);
    }
}

#[cube(launch, create_dummy_kernel)]
fn mask<F: Float>(
    threads: usize,
    x: &[F],
    keys: &[u32],
    y: &mut [F],
    gain: f32,
    #[comptime] threshold: u64,
    #[comptime] values_per_sample: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let sample = ABSOLUTE_POS / values_per_sample;
        let key = u64::cast_from(keys[2 * sample]) | (u64::cast_from(keys[2 * sample + 1]) << 32);
        let draw = mix(key + u64::cast_from(ABSOLUTE_POS % values_per_sample + 1) * GOLDEN_GAMMA);
        let factor = select((draw >> 11) < threshold, 0f32, gain);
        y[ABSOLUTE_POS] = F::cast_from(f32::cast_from(x[ABSOLUTE_POS]) * factor);
    }
}
