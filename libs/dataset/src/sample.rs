//! What a network is shown, and the interpolation that makes it.

/// A network's input and its target, with pixels in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// By pixel and channel.
    pub image: Vec<f32>,
    /// By pixel.
    pub classes: Vec<u8>,
}

/// A place between two voxels along one axis. Voxel centres are aligned as in PyTorch's
/// `align_corners=False`, and beyond the ends the outermost voxels repeat.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Between {
    sides: [usize; 2],
    /// How far it lies towards the second.
    fraction: f32,
}

impl Between {
    /// At a share of the way along an axis of `len` voxels.
    #[inline]
    pub fn at(share: f64, len: usize) -> Self {
        let place = (share * len as f64 - 0.5).clamp(0.0, (len - 1) as f64);
        let before = place as usize;
        Self {
            sides: [before, (before + 1).min(len - 1)],
            fraction: (place - before as f64) as f32,
        }
    }

    #[inline]
    pub fn blend(self, value: impl Fn(usize) -> f32) -> f32 {
        let (before, after) = (value(self.sides[0]), value(self.sides[1]));
        before + (after - before) * self.fraction
    }

    #[inline]
    pub fn nearest(self) -> usize {
        self.sides[usize::from(self.fraction >= 0.5)]
    }
}

/// The share of the way along an axis of `len` voxels at which a voxel's centre lies.
#[inline]
pub(crate) fn centre(index: usize, len: usize) -> f64 {
    (index as f64 + 0.5) / len as f64
}
