//! The five linear maps of the algorithm, on vectors of channels.

use pulp::Simd;
use pulp::bytemuck::Zeroable;

use super::{POINTS, SPAN, SQUARE};
use crate::cpu::lanes::unrolled;

/// Polynomials are evaluated at 0, ±A, ±B and infinity. These two lose several times less accuracy
/// than the textbook's 1 and 2, and their powers are exact.
const A: f32 = 0.625;
const B: f32 = 1.5;
const A2: f32 = A * A;
const B2: f32 = B * B;

pub const INPUT: [[f32; SPAN]; SPAN] = [
    [A2 * B2, 0.0, -(A2 + B2), 0.0, 1.0, 0.0],
    [0.0, -A * B2, -B2, A, 1.0, 0.0],
    [0.0, A * B2, -B2, -A, 1.0, 0.0],
    [0.0, -B * A2, -A2, B, 1.0, 0.0],
    [0.0, B * A2, -A2, -B, 1.0, 0.0],
    [0.0, A2 * B2, 0.0, -(A2 + B2), 0.0, 1.0],
];

pub const WEIGHT: [[f32; 3]; SPAN] = {
    let (a, b) = (2.0 * A2 * (A2 - B2), 2.0 * B2 * (B2 - A2));
    [
        [1.0 / (A2 * B2), 0.0, 0.0],
        [1.0 / a, A / a, A2 / a],
        [1.0 / a, -A / a, A2 / a],
        [1.0 / b, B / b, B2 / b],
        [1.0 / b, -B / b, B2 / b],
        [0.0, 0.0, 1.0],
    ]
};

pub const OUTPUT: [[f32; SPAN]; SQUARE] = [
    [1.0, 1.0, 1.0, 1.0, 1.0, 0.0],
    [0.0, A, -A, B, -B, 0.0],
    [0.0, A2, A2, B2, B2, 0.0],
    [0.0, A * A2, -A * A2, B * B2, -B * B2, 1.0],
];

pub const OUTPUT_GRADIENT: [[f32; SQUARE]; SPAN] = transposed(OUTPUT);
pub const WEIGHT_GRADIENT: [[f32; SPAN]; 3] = transposed(WEIGHT);

const fn transposed<const R: usize, const C: usize>(matrix: [[f32; C]; R]) -> [[f32; R]; C] {
    let (mut result, mut i) = ([[0.0; R]; C], 0);
    while i < R * C {
        result[i % C][i / C] = matrix[i / C][i % C];
        i += 1;
    }
    result
}

/// `matrix * X * matrixᵀ`. `load` gives X's entries and `store` takes the result's, both by their
/// row-major index.
#[inline(always)]
pub fn transform<S: Simd, const FROM: usize, const TO: usize>(
    simd: S,
    matrix: [[f32; FROM]; TO],
    load: impl Fn(usize) -> S::f32s,
    mut store: impl FnMut(usize, S::f32s),
) {
    let mut half = [[S::f32s::zeroed(); TO]; FROM];
    let mut line = [S::f32s::zeroed(); FROM];
    unrolled!(for row in 0..FROM {
        unrolled!(for column in 0..FROM {
            line[column] = load(row * FROM + column);
        });
        half[row] = times(simd, matrix, line);
    });
    unrolled!(for column in 0..TO {
        unrolled!(for row in 0..FROM {
            line[row] = half[row][column];
        });
        let result = times(simd, matrix, line);
        unrolled!(for row in 0..TO {
            store(row * TO + column, result[row]);
        });
    });
}

/// The matrix is a constant, so its zeros and ones cost nothing.
#[inline(always)]
fn times<S: Simd, const FROM: usize, const TO: usize>(
    simd: S,
    matrix: [[f32; FROM]; TO],
    line: [S::f32s; FROM],
) -> [S::f32s; TO] {
    // Adding to minus zero changes no value, which lets the compiler drop each first addition.
    let mut result = [simd.splat_f32s(-0.0); TO];
    unrolled!(for row in 0..TO {
        unrolled!(for column in 0..FROM {
            if matrix[row][column] != 0.0 {
                let factor = simd.splat_f32s(matrix[row][column]);
                result[row] = simd.mul_add_e_f32s(factor, line[column], result[row]);
            }
        });
    });
    result
}

/// Transforms one layer of taps of one square for a stretch of channels. `pixel` points to the
/// first of those channels at each tap, and `store` takes a point, the vector's index and its value.
///
/// # Safety
/// Each pointer can be read for `vectors` vectors.
#[inline(always)]
pub unsafe fn transform_pixels<S: Simd, const FROM: usize>(
    simd: S,
    matrix: [[f32; FROM]; SPAN],
    pixel: impl Fn(usize) -> *const f32,
    vectors: usize,
    mut store: impl FnMut(usize, usize, S::f32s),
) {
    let mut pixels = [std::ptr::null(); POINTS];
    for tap in 0..FROM * FROM {
        pixels[tap] = pixel(tap).cast::<S::f32s>();
    }
    for v in 0..vectors {
        transform(
            simd,
            matrix,
            // SAFETY: the caller's promise.
            #[inline(always)]
            |tap| unsafe { pixels[tap].add(v).read_unaligned() },
            #[inline(always)]
            |point, value| store(point, v, value),
        );
    }
}
