//! How parameters start.

use willis_random::Stream;

/// The distribution of one parameter.
#[derive(Clone, Copy, Debug)]
pub enum Init {
    Constant(f32),
    /// With mean 0 and this standard deviation.
    Normal(f32),
    /// The same, drawn again beyond two standard deviations.
    TruncatedNormal(f32),
    /// Between this bound and its negative.
    Uniform(f32),
}

pub const ZERO: Init = Init::Constant(0.0);
pub const ONE: Init = Init::Constant(1.0);

impl Init {
    pub fn draw(self, stream: &mut Stream) -> f32 {
        match self {
            Self::Constant(value) => value,
            Self::Normal(deviation) => deviation * stream.normal(),
            Self::TruncatedNormal(deviation) => loop {
                let value = stream.normal();
                if value.abs() <= 2.0 {
                    break deviation * value;
                }
            },
            Self::Uniform(bound) => bound * stream.between(-1.0, 1.0) as f32,
        }
    }
}

/// PyTorch's fans: a weight's second and first axis, each times its taps.
#[derive(Clone, Copy, Debug)]
pub struct Fan {
    pub inward: f32,
    pub outward: f32,
}

/// The distributions of a layer's weight and bias.
pub type Scheme = fn(Fan) -> [Init; 2];

pub fn pytorch_default(fan: Fan) -> [Init; 2] {
    [Init::Uniform(fan.inward.sqrt().recip()); 2]
}

pub fn xavier(fan: Fan) -> [Init; 2] {
    [Init::Uniform((6.0 / (fan.inward + fan.outward)).sqrt()), ZERO]
}
