//! Transposing a square of values in vector registers.

use pulp::Simd;
use pulp::bytemuck;

use crate::cpu::lanes::unrolled;

/// Of the widest vector.
pub const MAX_LANES: usize = 16;

/// Of as many vectors as one has lanes. Each round of interleaving rotates a value's index by a bit.
#[inline(always)]
pub fn transposed<S: Simd>(simd: S, mut square: [S::f32s; MAX_LANES]) -> [S::f32s; MAX_LANES] {
    let half = S::F32_LANES / 2;
    for _ in 0..S::F32_LANES.ilog2() {
        let before = square;
        unrolled!(for i in 0..half {
            [square[2 * i], square[2 * i + 1]] = interleaved(simd, [before[i], before[i + half]]);
        });
    }
    square
}

/// Lanes of the two vectors in turn. On x86 the compiler would make gathers of the plain loop.
#[inline(always)]
fn interleaved<S: Simd>(_: S, pair: [S::f32s; 2]) -> [S::f32s; 2] {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a value of `S` proves that the processor has its instructions: AVX-512 for 16 lanes,
    // and AVX2 for 8.
    unsafe {
        use std::arch::x86_64::*;
        if S::F32_LANES == 16 {
            let [a, b]: [__m512; 2] = bytemuck::cast(pair);
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            let mixed = [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)];
            return bytemuck::cast(mixed);
        }
        if S::F32_LANES == 8 {
            let [a, b]: [__m256; 2] = bytemuck::cast(pair);
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let first = _mm256_permute2f128_ps::<0x20>(low, high);
            return bytemuck::cast([first, _mm256_permute2f128_ps::<0x31>(low, high)]);
        }
    }
    let (from, mut mixed): (&[f32], _) = (bytemuck::cast_slice(&pair), pair);
    for (lane, value) in bytemuck::cast_slice_mut(&mut mixed).iter_mut().enumerate() {
        *value = from[lane / 2 + lane % 2 * S::F32_LANES];
    }
    mixed
}
