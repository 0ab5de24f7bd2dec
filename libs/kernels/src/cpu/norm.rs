//! Instance and batch normalisation fused with a leaky ReLU: two passes each way, and nothing saved
//! but the input and two numbers per group and channel.

use std::mem::MaybeUninit;

use pulp::Arch;
use rayon::prelude::*;

use super::strips::Strips;
use super::written;
use crate::NORM_EPSILON;

/// Of each channel of one group of samples.
#[derive(Clone, Debug)]
pub struct Statistics {
    pub mean: Vec<f32>,
    pub variance: Vec<f32>,
}

impl Statistics {
    /// For each `group_len` values of `x`.
    pub fn of_groups(arch: Arch, x: &[f32], channels: usize, group_len: usize) -> Vec<Self> {
        x.par_chunks(group_len).map(|x| Self::of(arch, x, channels)).collect()
    }

    fn of(arch: Arch, x: &[f32], channels: usize) -> Self {
        let (strips, pixels) = (Strips::new(arch, channels), x.len() / channels);
        // Summing distances from a typical value keeps the variance from cancelling away. Pixels
        // on the border are not typical, and half way through the map is one.
        let typical = &x[pixels * 4 / 9 * channels..][..channels];
        let repeated = strips.repeat(|c| typical[c]);
        let sums = strips.sums(
            x.len(),
            #[inline(always)]
            |strip, [sums, squares]| {
                add_moments(&x[strip], &repeated, sums, squares);
            },
        );
        let moments = sums.iter().zip(typical).map(|(sums, &typical)| {
            let [mean, square] = sums.map(|sum| sum / pixels as f64);
            ((f64::from(typical) + mean) as f32, (square - mean * mean).abs() as f32)
        });
        let (mean, variance) = moments.unzip();
        Self { mean, variance }
    }

    fn inverse_deviation(&self, channel: usize) -> f64 {
        (f64::from(self.variance[channel]) + NORM_EPSILON).sqrt().recip()
    }
}

pub struct Layer<'a> {
    pub arch: Arch,
    pub scale: &'a [f32],
    pub shift: &'a [f32],
    pub slope: f32,
    /// The values in a group; the last may have fewer.
    pub group_len: usize,
    pub statistics: &'a [Statistics],
}

impl Layer<'_> {
    pub fn forward(&self, x: &[f32]) -> Vec<f32> {
        let strips = Strips::new(self.arch, self.scale.len());
        let fill = |y: &mut [MaybeUninit<f32>]| {
            x.par_chunks(self.group_len)
                .zip(y.par_chunks_mut(self.group_len))
                .zip_eq(self.statistics)
                .for_each(|((x, y), statistics)| {
                    let map = self.map(&strips, statistics);
                    strips.for_each(
                        x,
                        y,
                        #[inline(always)]
                        |x, y| map.apply(x, y),
                    );
                })
        };
        // SAFETY: the groups cover the buffer, and each writes all of its part.
        unsafe { written(x.len(), fill) }
    }

    /// Turns `gradient` from the output's into the input's. Returns those of scale and shift.
    pub fn backward(&self, x: &[f32], gradient: &mut [f32]) -> [Vec<f32>; 2] {
        let groups = x.par_chunks(self.group_len).zip(gradient.par_chunks_mut(self.group_len));
        let per_group: Vec<_> = (groups.zip(self.statistics))
            .map(|((x, gradient), statistics)| self.backward_group(x, statistics, gradient))
            .collect();
        [0, 1].map(|term| {
            let total = |c: usize| per_group.iter().map(|sums| sums[c][term]).sum::<f64>() as f32;
            (0..self.scale.len()).map(total).collect()
        })
    }

    fn backward_group(
        &self,
        x: &[f32],
        statistics: &Statistics,
        gradient: &mut [f32],
    ) -> Vec<[f64; 2]> {
        let strips = Strips::new(self.arch, self.scale.len());
        let map = self.map(&strips, statistics);
        let mut sums = strips.sums(
            x.len(),
            #[inline(always)]
            |strip, [products, sums]| {
                map.add_gradients(&x[strip.clone()], &gradient[strip], products, sums);
            },
        );
        let inverse = |c: usize| statistics.inverse_deviation(c);
        sums.iter_mut().enumerate().for_each(|(c, sums)| sums[0] *= inverse(c));

        let pixels = (x.len() / self.scale.len()) as f64;
        let through_variance = strips.repeat(|c| (sums[c][0] * inverse(c) / pixels) as f32);
        let through_mean = strips.repeat(|c| (sums[c][1] / pixels) as f32);
        strips.for_each(
            x,
            gradient,
            #[inline(always)]
            |x, gradient| {
                map.propagate(x, gradient, &through_mean, &through_variance);
            },
        );
        sums
    }

    fn map(&self, strips: &Strips, statistics: &Statistics) -> StripMap {
        StripMap {
            mean: strips.repeat(|c| statistics.mean[c]),
            gain: strips.repeat(|c| statistics.inverse_deviation(c) as f32 * self.scale[c]),
            shift: strips.repeat(|c| self.shift[c]),
            slope: self.slope,
        }
    }
}

#[inline(always)]
fn add_moments(x: &[f32], typical: &[f32], sums: &mut [f32], squares: &mut [f32]) {
    for (((x, typical), sum), square) in x.iter().zip(typical).zip(sums).zip(squares) {
        *sum += x - typical;
        *square += (x - typical) * (x - typical);
    }
}

/// The layer's function on a strip of one group: `z = (x - mean) * gain + shift`, then the
/// activation. The loops have no branch and no bounds check, or they would not be vectorised.
struct StripMap {
    mean: Vec<f32>,
    gain: Vec<f32>,
    shift: Vec<f32>,
    slope: f32,
}

#[derive(Clone, Copy)]
struct Value {
    centred: f32,
    gain: f32,
    z: f32,
    /// The activation's derivative at `z`.
    steepness: f32,
}

impl StripMap {
    #[inline(always)]
    fn values(&self, x: &[f32]) -> impl Iterator<Item = Value> {
        let slope = self.slope;
        (x.iter().zip(&self.mean).zip(&self.gain).zip(&self.shift)).map(
            move |(((x, mean), &gain), shift)| {
                let z = (x - mean) * gain + shift;
                Value { centred: x - mean, gain, z, steepness: if z > 0.0 { 1.0 } else { slope } }
            },
        )
    }

    #[inline(always)]
    fn apply(&self, x: &[f32], y: &mut [MaybeUninit<f32>]) {
        for (value, y) in self.values(x).zip(y) {
            y.write(value.z * value.steepness);
        }
    }

    /// With `dz` the gradient before the activation, adds `dz * (x - mean)` and `dz`.
    #[inline(always)]
    fn add_gradients(&self, x: &[f32], dy: &[f32], products: &mut [f32], sums: &mut [f32]) {
        for (((value, dy), product), sum) in self.values(x).zip(dy).zip(products).zip(sums) {
            *product += dy * value.steepness * value.centred;
            *sum += dy * value.steepness;
        }
    }

    /// Besides its own output, every pixel moves the mean and the variance.
    #[inline(always)]
    fn propagate(
        &self,
        x: &[f32],
        gradient: &mut [f32],
        through_mean: &[f32],
        through_variance: &[f32],
    ) {
        for (((value, dy), mean), variance) in
            self.values(x).zip(gradient).zip(through_mean).zip(through_variance)
        {
            *dy = value.gain * (*dy * value.steepness - mean - value.centred * variance);
        }
    }
}
