//! Cutting a slice out of a case at the network's size. Augmentation and resizing are one
//! interpolation, so the image is blurred only once.

use super::{Slice, Warp};
use crate::sample::{Between, centre};
use crate::{CaseVoxels, Sample};

/// The place of a point among the rows and among the columns of an image.
#[derive(Clone, Copy, Debug)]
pub struct Bilinear([Between; 2]);

impl Bilinear {
    /// Of the point of an image of size `source` that `warp` shows at `pixel` of an image of size
    /// `target`.
    #[inline]
    pub fn new(pixel: [usize; 2], target: [usize; 2], warp: &Warp, source: [usize; 2]) -> Self {
        let point = warp.apply([0, 1].map(|i| centre(pixel[i], target[i]) - 0.5));
        Self([0, 1].map(|i| Between::at(point[i] + 0.5, source[i])))
    }

    /// The value at the point, given those at pixels.
    #[inline]
    pub fn interpolate(&self, value: impl Fn([usize; 2]) -> f32) -> f32 {
        self.0[0].blend(|row| self.0[1].blend(|column| value([row, column])))
    }
}

/// The slice seen through `warp` at `size`: bilinear for the image, nearest for the classes.
pub fn sample(case: &CaseVoxels, slice: Slice, warp: &Warp, size: [usize; 2]) -> Sample {
    let (channels, classes): (Vec<_>, _) = (case.channels().collect(), case.classes());
    let pixels = size[0] * size[1];
    let mut sample = Sample {
        image: Vec::with_capacity(pixels * channels.len()),
        classes: Vec::with_capacity(pixels),
    };
    for row in 0..size[0] {
        for column in 0..size[1] {
            let around = Bilinear::new([row, column], size, warp, slice.size);
            for channel in &channels {
                sample.image.push(around.interpolate(|pixel| channel[slice.voxel(pixel)]));
            }
            sample.classes.extend(classes.get(slice.voxel(around.0.map(Between::nearest))));
        }
    }
    sample
}

#[cfg(test)]
mod tests {
    use willis_random::Key;

    use super::*;
    use crate::slices::{Augmentation, Plane};

    #[test]
    fn resizing_matches_pytorch() {
        let case = CaseVoxels::new([1, 2, 2], vec![0., 4., 8., 12.], vec![0, 1, 2, 0]);
        let resized = sample(&case, Plane::Axial.slice(case.shape(), 0), &Warp::IDENTITY, [2, 4]);
        // F.interpolate(torch.tensor([[[[0., 4], [8, 12]]]]), (2, 4), mode="bilinear")
        assert_eq!(resized.image, [0., 1., 3., 4., 8., 9., 11., 12.]);
        assert_eq!(resized.classes, [0, 0, 1, 1, 2, 2, 0, 0]);
    }

    #[test]
    fn classes_move_with_the_image() {
        let shape = [9, 12, 7];
        let classes: Vec<u8> =
            (0..756).map(|i| u8::from(i % 9 > 3 && i / 9 % 12 > 4 && i > 300)).collect();
        let image: Vec<f32> = classes.iter().map(|&class| class.into()).collect();
        let case = CaseVoxels::new(willis_imaging::reversed(shape), image, classes);
        let augmentation = Augmentation {
            probability: 1.0,
            rotation: 40.0,
            scale: [0.5, 2.0],
            shear: 16.0,
            translation: 0.2,
            flips: true,
        };
        for (seed, plane) in (0..60).zip(Plane::ALL.into_iter().cycle()) {
            let warp = augmentation.warp(Key::new(seed));
            let Sample { image, classes } = sample(&case, plane.slice(shape, 6), &warp, [16, 20]);
            // The nearest of four pixels has at least a quarter of the weight.
            let agree = |(value, &class): (&f32, &u8)| (value - f32::from(class)).abs() <= 0.75;
            assert!(image.iter().zip(&classes).all(agree) && classes.contains(&1), "seed {seed}");
        }
    }
}
