//! The most multiply-adds that this processor does, as a yardstick for benchmarks.

use std::hint::black_box;
use std::time::Instant;

use pulp::{Arch, Simd};

use super::{vectorised, with_simd};

/// Independent sums: enough to hide a multiply-add's latency, and few enough for any register file.
const SUMS: usize = 12;
const ROUNDS: usize = 10_000_000;
const TRIES: usize = 10;

/// In billions of 32-bit operations a second, on all threads, at the best of a few tries.
pub fn peak_gflops() -> f64 {
    with_simd!(Arch::new(), |simd| (0..TRIES).map(|_| gflops(simd)).fold(0.0, f64::max))
}

fn gflops<S: Simd>(simd: S) -> f64 {
    let start = Instant::now();
    rayon::broadcast(|_| {
        vectorised(
            simd,
            #[inline(always)]
            || {
                let (half, mut sums) =
                    black_box((simd.splat_f32s(0.5), [simd.splat_f32s(2.0); SUMS]));
                for _ in 0..ROUNDS {
                    for sum in &mut sums {
                        *sum = simd.mul_add_e_f32s(*sum, half, half);
                    }
                }
                black_box(sums);
            },
        );
    });
    let operations = 2 * SUMS * ROUNDS * S::F32_LANES * rayon::current_num_threads();
    operations as f64 / start.elapsed().as_secs_f64() / 1e9
}
