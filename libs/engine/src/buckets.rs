//! Summing a gradient over a gang, bucket by bucket, while the backward pass still makes the rest.

use std::cmp::Reverse;
use std::ops::Range;

use willis_collective::{Broken, Collective, Wire};
use willis_models::Arrivals;

/// Long enough to fill a link, and short enough that the last one keeps nobody waiting.
const BUCKET_VALUES: usize = 1 << 19;

/// Adds the parts to `gradient` as they arrive, and sums its first `learned` values over the gang.
pub(crate) fn reduce_on_arrival(
    arrivals: Arrivals,
    gradient: &mut [f32],
    learned: usize,
    gang: &mut dyn Collective,
    wire: Wire,
) -> Result<(), Broken> {
    let touched =
        |place: Range<usize>| place.start / BUCKET_VALUES..place.end.div_ceil(BUCKET_VALUES);
    let buckets = gradient.len().div_ceil(BUCKET_VALUES);
    let (mut missing, mut first_use) = (vec![0; buckets], vec![usize::MAX; buckets]);
    for (order, place) in arrivals.expected.iter().cloned().enumerate() {
        for bucket in touched(place) {
            missing[bucket] += 1;
            first_use[bucket] = first_use[bucket].min(order);
        }
    }
    // The forward pass has the same order on every member, which the backward pass need not have.
    let mut order: Vec<_> = touched(0..learned).collect();
    order.sort_by_key(|&bucket| Reverse(first_use[bucket]));

    let add = |gradient: &mut [f32],
               missing: &mut [u32],
               (start, part): (usize, willis_kernels::Values)| {
        gradient[start..].iter_mut().zip(&*part).for_each(|(sum, term)| *sum += term);
        touched(start..start + part.len()).for_each(|bucket| missing[bucket] -= 1);
    };
    let mut parts = arrivals.into_parts();
    for bucket in order {
        while missing[bucket] > 0
            && let Some(part) = parts.next()
        {
            add(gradient, &mut missing, part);
        }
        let start = bucket * BUCKET_VALUES;
        gang.all_reduce(&mut gradient[start..learned.min(start + BUCKET_VALUES)], wire)?;
    }
    parts.for_each(|part| add(gradient, &mut missing, part));
    Ok(())
}
