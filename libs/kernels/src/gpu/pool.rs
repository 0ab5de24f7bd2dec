//! The largest of each run of pixels. The backward pass finds it again.

use cubecl::prelude::*;

use super::buffer::{Buffer, differentiable, vector_len};
use super::columns::Wide;
use crate::Map;

pub fn max_of_runs(x: Map, run: usize) -> Map {
    let [samples, depth, rows, columns, channels] = x.dims();
    let (dims, vector) = ([samples, depth, rows, columns / run, channels], vector_len(channels));
    differentiable(&x.device(), [x.into_dispatch()], dims, move |[x]| {
        let (y, vectors) = (x.fresh(x.len() / run), channels / vector);
        let threads = y.len() / vector;
        launch_on!(
            pool_forward,
            x,
            x.grid(threads),
            vector,
            x.arg(),
            y.arg(),
            threads,
            vectors,
            run
        );
        (y, move |dy: Buffer| {
            let dx = x.fresh(x.len());
            launch_on!(
                pool_backward,
                x,
                x.grid(threads),
                vector,
                x.arg(),
                dy.arg(),
                dx.arg(),
                threads,
                vectors,
                run
            );
            [dx]
        })
    })
}

#[cube]
fn member(index: usize, vectors: usize, #[comptime] run: usize) -> usize {
    (ABSOLUTE_POS / vectors * run + index) * vectors + ABSOLUTE_POS % vectors
}

#[cube]
fn largest<F: Float, N: Size>(
    x: &[Vector<F, N>],
    vectors: usize,
    #[comptime] run: usize,
) -> Wide<N> {
    let mut largest = Wide::<N>::cast_from(x[member(0, vectors, run)]);
    for index in 1..run {
        largest = largest.max(Wide::<N>::cast_from(x[member(index, vectors, run)]));
    }
    largest
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn pool_forward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    y: &mut [Vector<F, N>],
    threads: usize,
    vectors: usize,
    #[comptime] run: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        y[ABSOLUTE_POS] = Vector::cast_from(largest::<F, N>(x, vectors, run));
    }
}

#[cube(launch_unchecked, create_dummy_kernel)]
fn pool_backward<F: Float, N: Size>(
    x: &[Vector<F, N>],
    dy: &[Vector<F, N>],
    dx: &mut [Vector<F, N>],
    threads: usize,
    vectors: usize,
    #[comptime] run: usize,
    #[define(F)] _element: ElemType,
) {
    if ABSOLUTE_POS < threads {
        let (largest, zero) = (largest::<F, N>(x, vectors, run), Wide::<N>::new(0f32));
        let mut left = Wide::<N>::cast_from(dy[ABSOLUTE_POS]);
        for index in 0..run {
            let is_largest = Wide::<N>::cast_from(x[member(index, vectors, run)]).equal(&largest);
            dx[member(index, vectors, run)] =
                Vector::cast_from(select_many(is_largest, left, zero));
            left = select_many(is_largest, zero, left);
        }
    }
}
