//! Dropout that draws the host's mask on the GPU, and again in the backward pass.

use cubecl::prelude::*;
use willis_random::{GOLDEN_GAMMA, Key, MIXERS};

use super::buffer::{Buffer, differentiable, vector_len};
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
        let vector = vector_len(values);
        let threads = x.len() / vector;
        launch_on!(
            dropout_mask,
            x,
            x.grid(threads),
            vector,
            x.arg(),
            keys.arg(),
            y.arg(),
            threads,
            values / vector,
            gain,
            threshold
        );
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
#[cube(launch_unchecked, create_dummy_kernel)]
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

#[cube(launch_unchecked, create_dummy_kernel)]
fn dropout_mask<F: Float, N: Size>(
    x: &[Vector<F, N>],
    keys: &[u32],
    y: &mut [Vector<F, N>],
    threads: usize,
    vectors_per_sample: usize,
    gain: f32,
    #[comptime] threshold: u64,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let sample = ABSOLUTE_POS / vectors_per_sample;
        let key = u64::cast_from(keys[2 * sample]) | (u64::cast_from(keys[2 * sample + 1]) << 32);
        let mut seed =
            key + u64::cast_from(ABSOLUTE_POS % vectors_per_sample * N::value()) * GOLDEN_GAMMA;
        let mut factors = Vector::<f32, N>::empty();
        #[unroll]
        for index in 0..N::value() {
            seed += GOLDEN_GAMMA;
            factors.insert(index, select((mix(seed) >> 11) < threshold, 0f32, gain));
        }
        y[ABSOLUTE_POS] = Vector::cast_from(Vector::<f32, N>::cast_from(x[ABSOLUTE_POS]) * factors);
    }
}
