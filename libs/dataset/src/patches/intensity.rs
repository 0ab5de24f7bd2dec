//! nnU-Net's changes of intensity. Their strengths are fixed; a study sets how often each happens.

use std::ops::Range;

use willis_imaging::resample::{Order, Resize};
use willis_random::{Key, Stream};

/// Keeps divisions by a constant channel's range or deviation finite.
const TINY: f32 = 1e-7;

/// The chance of each change in a sample, in the order in which they happen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chances {
    /// Normal noise with a deviation of up to 0.1.
    pub noise: f64,
    /// On half of the channels, a Gaussian of 0.5 to 1 voxel.
    pub blur: f64,
    /// A factor of 0.75 to 1.25.
    pub brightness: f64,
    /// The same about the mean, within the former range.
    pub contrast: f64,
    /// On half of the channels, down to half of the resolution and back.
    pub low_resolution: f64,
    /// Gamma on the negated image.
    pub inverted_gamma: f64,
    /// A power of 0.7 to 1.5, which keeps the mean and the deviation.
    pub gamma: f64,
}

impl Chances {
    /// A flat patch keeps its resolution across the slices.
    pub(super) fn apply(
        &self,
        channels: &mut [Vec<f32>],
        size: [usize; 3],
        is_flat: bool,
        key: Key,
    ) {
        let mut each = |kind: &str, chance: f64, change: &dyn Fn(&mut Vec<f32>, &mut Stream)| {
            let mut stream = key.named(kind).stream();
            if stream.chance(chance) {
                channels.iter_mut().for_each(|channel| change(channel, &mut stream));
            }
        };
        let deviation = key.named("noise level").stream().between(0.0, 0.1) as f32;
        each("noise", self.noise, &|channel, stream| {
            for pair in channel.chunks_mut(2) {
                pair.iter_mut()
                    .zip(stream.normal_pair())
                    .for_each(|(own, noise)| *own += deviation * noise);
            }
        });
        each("blur", self.blur, &|channel, stream| {
            if stream.chance(0.5) {
                (0..3).for_each(|axis| blur(channel, size, axis, stream.between(0.5, 1.0)));
            }
        });
        each("brightness", self.brightness, &|channel, stream| {
            let factor = around_one(stream, 0.75, 1.25);
            channel.iter_mut().for_each(|value| *value *= factor);
        });
        each("contrast", self.contrast, &|channel, stream| {
            let (factor, [mean, _], [low, high]) =
                (around_one(stream, 0.75, 1.25), moments(channel), range(channel));
            channel
                .iter_mut()
                .for_each(|value| *value = (mean + (*value - mean) * factor).clamp(low, high));
        });
        each("low resolution", self.low_resolution, &|channel, stream| {
            if stream.chance(0.5) {
                let factor = stream.between(0.5, 1.0);
                let side = |i: usize| ((factor * size[i] as f64).round_ties_even() as usize).max(1);
                let coarse = [if is_flat { size[0] } else { side(0) }, side(1), side(2)];
                let down = Resize { from: size, to: coarse, order: Order::Nearest, separate: None };
                *channel = Resize { from: coarse, to: size, order: Order::Linear, ..down }
                    .image(down.image(&channel[..]));
            }
        });
        each("inverted gamma", self.inverted_gamma, &|channel, stream| {
            channel.iter_mut().for_each(|value| *value = -*value);
            gamma(channel, around_one(stream, 0.7, 1.5));
            channel.iter_mut().for_each(|value| *value = -*value);
        });
        each("gamma", self.gamma, &|channel, stream| gamma(channel, around_one(stream, 0.7, 1.5)));
    }
}

/// As often below 1 as above.
fn around_one(stream: &mut Stream, low: f64, high: f64) -> f32 {
    let end = if stream.chance(0.5) { low } else { high };
    stream.between(1.0, end) as f32
}

/// Folds every eighth value into each of eight results, which vectorises where one would not.
fn fold_by_lanes<T: Copy>(values: &[f32], start: T, add: impl Fn(T, f32) -> T) -> [T; 8] {
    let (mut results, (whole, rest)) = ([start; 8], values.as_chunks::<8>());
    let mut add_all = |values: &[f32]| {
        results.iter_mut().zip(values).for_each(|(result, &value)| *result = add(*result, value));
    };
    whole.iter().for_each(|values| add_all(values));
    add_all(rest);
    results
}

fn range(values: &[f32]) -> [f32; 2] {
    let lows = fold_by_lanes(values, f32::MAX, |low, own| if own < low { own } else { low });
    let highs = fold_by_lanes(values, f32::MIN, |high, own| if own > high { own } else { high });
    [lows.into_iter().fold(f32::MAX, f32::min), highs.into_iter().fold(f32::MIN, f32::max)]
}

/// The mean, and the unbiased deviation.
fn moments(values: &[f32]) -> [f32; 2] {
    let count = values.len() as f64;
    let sums = fold_by_lanes(values, 0.0, |sum, own| sum + f64::from(own));
    let mean = sums.iter().sum::<f64>() / count;
    let squares = fold_by_lanes(values, 0.0, |sum, own| sum + (f64::from(own) - mean).powi(2));
    [mean as f32, (squares.iter().sum::<f64>() / (count - 1.0)).sqrt() as f32]
}

/// `share.powf(power)` to 2e-6 of its value, and several times as fast. It looks up the power of a
/// float's exponent, and interpolates that of its mantissa.
fn power_of_share(power: f32) -> impl Fn(f32) -> f32 {
    const STEP_BITS: u32 = 15;
    // By biased exponent, of which a share has at most 127. The lowest stands for 0.
    let of_exponent: [f32; 128] =
        std::array::from_fn(|own| f32::from_bits((own as u32) << 23).powf(power));
    let of_mantissa: [f32; 257] =
        std::array::from_fn(|step| (1.0 + step as f32 / 256.0).powf(power));
    move |share| {
        let bits = share.to_bits();
        let (step, rest) = ((bits >> STEP_BITS) as usize % 256, bits % (1 << STEP_BITS));
        let (below, above) = (of_mantissa[step], of_mantissa[step + 1]);
        let mantissa = below + (above - below) * (rest as f32 / (1 << STEP_BITS) as f32);
        of_exponent[(bits >> 23) as usize % 128] * mantissa
    }
}

fn gamma(channel: &mut [f32], power: f32) {
    let ([mean, deviation], [low, high]) = (moments(channel), range(channel));
    let (scale, raise) = ((high - low).max(TINY).recip(), power_of_share(power));
    // `low` is not added again, since the mean is restored.
    channel.iter_mut().for_each(|value| *value = raise((*value - low) * scale) * (high - low));
    let [new_mean, new_deviation] = moments(channel);
    let gain = deviation / new_deviation.max(TINY);
    channel.iter_mut().for_each(|value| *value = (*value - new_mean) * gain + mean);
}

/// Along one axis. The border is mirrored without repeating its edge.
fn blur(channel: &mut [f32], size: [usize; 3], axis: usize, deviation: f64) {
    let (len, stride) = (size[axis] as isize, size[axis + 1..].iter().product::<usize>());
    if len == 1 {
        return;
    }
    let radius = ((6.0 * deviation + 0.5) / 2.0) as isize;
    let weight = |offset: isize| (-0.5 * (offset as f64 / deviation).powi(2)).exp();
    let total: f64 = (-radius..=radius).map(weight).sum();
    let weights = Vec::from_iter((-radius..=radius).map(|offset| (weight(offset) / total) as f32));
    let mut padded = Vec::new();
    for block in channel.chunks_exact_mut(size[axis] * stride) {
        let beyond = |padded: &mut Vec<f32>, places: Range<isize>| {
            for folded in places.map(|at| at.rem_euclid(2 * len - 2)) {
                padded
                    .extend(&block[folded.min(2 * len - 2 - folded) as usize * stride..][..stride]);
            }
        };
        padded.clear();
        beyond(&mut padded, -radius..0);
        padded.extend(&*block);
        beyond(&mut padded, len..len + radius);
        block.fill(0.0);
        for (tap, weight) in weights.iter().enumerate() {
            let values = &padded[tap * stride..];
            block.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blurring_matches_scipy() {
        // gaussian_filter1d([1., 0, 0, 4, 0], 0.7, mode="mirror", radius=2)
        let mut line = vec![1., 0., 0., 4., 0.];
        blur(&mut line, [1, 5, 1], 1, 0.7);
        let expected = [0.56991, 0.24390, 0.83131, 2.31813, 1.64339];
        assert!(line.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5), "{line:?}");
    }

    #[test]
    fn a_share_is_raised_as_by_powf() {
        let mut stream = Key::new(0).stream();
        for power in [0.7, 0.99, 1.5] {
            let (raise, shares) =
                (power_of_share(power), (0..5000).map(|_| stream.unit().powi(3) as f32));
            for share in shares.chain([0.0, 0.5, 1.0]) {
                assert!(
                    (raise(share) - share.powf(power)).abs() <= 2e-6 * share.powf(power),
                    "{share}"
                );
            }
        }
    }

    #[test]
    fn each_change_happens_as_often_as_asked_and_keeps_what_it_should() {
        let mut stream = Key::new(0).stream();
        let image: Vec<_> = (0..4 * 8 * 8).map(|_| 1.0 + stream.normal()).collect();
        let same_moments = |own: &[f32]| {
            moments(own).iter().zip(moments(&image)).all(|(a, b)| (a - b).abs() < 1e-5)
        };
        let within_range =
            |own: &[f32]| range(own)[0] >= range(&image)[0] && range(own)[1] <= range(&image)[1];
        let is_near = |own: &[f32]| own.iter().zip(&image).all(|(a, b)| (a - b).abs() < 0.6);
        let is_scaled = |own: &[f32]| (0.75..1.25).contains(&(own[0] / image[0]));
        let none = Chances::default();
        type Check<'a> = &'a dyn Fn(&[f32]) -> bool;
        let kinds: [(_, usize, Check); 7] = [
            (Chances { noise: 0.4, ..none }, 400, &is_near),
            (Chances { blur: 0.4, ..none }, 200, &within_range),
            (Chances { brightness: 0.4, ..none }, 400, &is_scaled),
            (Chances { contrast: 0.4, ..none }, 400, &within_range),
            // An eighth of the factors round to the full size.
            (Chances { low_resolution: 0.4, ..none }, 175, &within_range),
            (Chances { inverted_gamma: 0.4, ..none }, 400, &same_moments),
            (Chances { gamma: 0.4, ..none }, 400, &same_moments),
        ];
        for (chances, expected, holds) in kinds {
            let mut samples = vec![[image.clone()]; 1000];
            (0..)
                .zip(&mut samples)
                .for_each(|(seed, own)| chances.apply(own, [4, 8, 8], false, Key::new(seed)));
            samples.retain(|[own]| *own != image);
            assert!(samples.len().abs_diff(expected) < 50, "{chances:?}: {}", samples.len());
            assert!(samples.iter().all(|[own]| holds(own)), "{chances:?}");
        }
    }
}
