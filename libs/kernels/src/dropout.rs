//! Dropout, whose mask depends on the step, the layer and a sample's slot alone.

use burn::tensor::{Device, Tensor};
use rayon::prelude::*;
use willis_random::Key;

/// A key in a device's memory, where a recorded step finds a new one each time: its bytes, lowest first.
#[derive(Clone, Debug)]
pub struct DeviceKey(pub Tensor<1>);

impl DeviceKey {
    /// `device` has no autodiff.
    pub fn new(key: Key, device: &Device) -> Self {
        Self(Tensor::from_data(key.to_bits().to_le_bytes().map(f32::from), device))
    }

    fn read(&self) -> Key {
        let bytes: Vec<f32> = self.0.clone().try_into_vec_as().expect("the device works");
        Key::from_bits(u64::from_le_bytes(std::array::from_fn(|index| bytes[index] as u8)))
    }
}

/// One use of dropout.
#[derive(Clone, Copy, Debug)]
pub struct Dropout<'a> {
    /// The share of the values that become 0.
    pub rate: f64,
    /// Of the step.
    pub key: &'a DeviceKey,
    /// The layer's name.
    pub site: &'a str,
    /// The slot of the first sample.
    pub first_slot: usize,
}

impl Dropout<'_> {
    /// The factor of the values that stay.
    pub(crate) fn gain(&self) -> f32 {
        (1.0 - self.rate).recip() as f32
    }

    /// Which values of a map stay, drawn on the host.
    pub(crate) fn mask(&self, dims: [usize; 5]) -> Vec<bool> {
        let (key, mut mask) =
            (self.key.read().named(self.site), vec![false; dims.iter().product()]);
        mask.par_chunks_mut(dims[1..].iter().product()).enumerate().for_each(|(sample, mask)| {
            let mut stream = key.at((self.first_slot + sample) as u64).stream();
            mask.fill_with(|| !stream.chance(self.rate));
        });
        mask
    }
}
