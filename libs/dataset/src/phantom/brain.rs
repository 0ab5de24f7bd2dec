//! One synthetic head: folded cortex, white matter, two ventricles and lesions.

use willis_imaging::{Geometry, Grid};
use willis_random::{Key, Stream};

use super::Lesions;

/// Millimetres that the volume spans, whatever its shape.
const FIELD_OF_VIEW: [f64; 3] = [168.0, 192.0, 144.0];
/// Standard deviation, on the scale of [`Contrast::brightness`].
const NOISE: f64 = 4.0;

/// Millimetres from the centre of the volume.
type Point = [f64; 3];

#[derive(Clone, Copy, PartialEq)]
enum Tissue {
    Air,
    Fluid,
    Grey,
    White,
    Rim,
    Core,
}

#[derive(Clone, Copy)]
pub(super) enum Contrast {
    Dwi,
    Adc,
    Flair,
    T1,
}

impl Contrast {
    fn brightness(self, tissue: Tissue) -> f64 {
        let by_tissue = match self {
            Self::Dwi => [0, 20, 62, 50, 100, 120],
            Self::Adc => [0, 140, 55, 45, 26, 20],
            Self::Flair => [0, 12, 64, 48, 95, 135],
            Self::T1 => [0, 12, 68, 100, 42, 34],
        };
        by_tissue[tissue as usize].into()
    }
}

/// An ellipsoid with a wavy surface.
struct Blob {
    centre: Point,
    radii: [f64; 3],
    roughness: f64,
    phase: f64,
}

impl Blob {
    /// 0 at the centre and 1 on the surface.
    fn depth(&self, point: Point) -> f64 {
        let [x, y, z] = [0, 1, 2].map(|i| (point[i] - self.centre[i]) / self.radii[i]);
        let distance = (x * x + y * y + z * z).sqrt();
        if distance > 1.5 {
            return distance;
        }
        let wave = (4.0 * x + self.phase).sin() * (5.0 * y - self.phase).sin() * (3.0 * z).cos();
        distance * (1.0 + self.roughness * wave)
    }
}

pub(super) struct Brain {
    pub geometry: Geometry,
    /// In file order.
    tissues: Vec<Tissue>,
    key: Key,
}

impl Brain {
    pub fn grow(shape: [usize; 3], lesions: Lesions, key: Key) -> Self {
        let stream = &mut key.named("anatomy").stream();
        let blob = |stream: &mut Stream, centre, radii: [f64; 3], spread: f64, roughness| Blob {
            centre,
            radii: radii.map(|radius| radius * stream.between(1.0 - spread, 1.0 + spread)),
            roughness,
            phase: stream.between(0.0, std::f64::consts::TAU),
        };
        let head = blob(stream, [0.0; 3], [70.0, 84.0, 62.0], 0.07, 0.02);
        let white = blob(stream, [0.0; 3], head.radii.map(|radius| 0.78 * radius), 0.0, 0.12);
        let ventricles =
            [-11.0, 11.0].map(|x| blob(stream, [x, -4.0, 6.0], [7.0, 28.0, 11.0], 0.25, 0.1));
        let count = match lesions {
            Lesions::Mixed => 1 + stream.below(5),
            Lesions::Embolic if stream.chance(0.2) => 0,
            Lesions::Embolic => 1 + stream.below(12),
        };
        let lesions: Vec<_> = (0..count)
            .map(|index| {
                let radius = match (lesions, index) {
                    (Lesions::Mixed, 0) => stream.between(12.0, 30.0),
                    (Lesions::Mixed, _) => stream.between(4.0, 10.0),
                    (Lesions::Embolic, _) => stream.between(2.0, 5.0),
                };
                let centre = head.radii.map(|extent| extent * stream.between(-0.48, 0.48));
                blob(stream, centre, [radius; 3], 0.25, 0.2)
            })
            .collect();

        let tissue = |point: Point| {
            let lesion =
                || lesions.iter().map(|blob| blob.depth(point)).fold(f64::INFINITY, f64::min);
            match head.depth(point) {
                1.0.. => Tissue::Air,
                0.95.. => Tissue::Fluid,
                _ => match lesion() {
                    ..0.65 => Tissue::Core,
                    ..1.0 => Tissue::Rim,
                    _ if ventricles.iter().any(|blob| blob.depth(point) < 1.0) => Tissue::Fluid,
                    _ if white.depth(point) < 1.0 => Tissue::White,
                    _ => Tissue::Grey,
                },
            }
        };
        // The first axis runs from right to left, as in ISLES 2022.
        let steps = [0, 1, 2].map(|i| [-1.0, 1.0, 1.0][i] * FIELD_OF_VIEW[i] / shape[i] as f64);
        let origin = [0, 1, 2].map(|i| -steps[i] * (shape[i] - 1) as f64 / 2.0);
        let tissues = (0..shape.iter().product())
            .map(|i: usize| [i % shape[0], i / shape[0] % shape[1], i / shape[0] / shape[1]])
            .map(|voxel| tissue([0, 1, 2].map(|i| origin[i] + steps[i] * voxel[i] as f64)))
            .collect();
        let affine = [
            [steps[0], 0.0, 0.0, origin[0]],
            [0.0, steps[1], 0.0, origin[1]],
            [0.0, 0.0, steps[2], origin[2]],
        ];
        let grid = Grid::new(shape, affine).expect("the steps are not zero");
        Self { geometry: Geometry::new(grid), tissues, key }
    }

    /// Skull-stripped, with noise, an uneven coil sensitivity and the scanner's own scale.
    pub fn image(&self, contrast: Contrast) -> Vec<i16> {
        let mut stream = self.key.named("image").at(contrast as u64).stream();
        let (gain, tilt) = (stream.between(4.0, 16.0), stream.between(-0.2, 0.2));
        let [columns, rows, _] = self.geometry.grid().shape();
        let voxel = |(index, &tissue): (usize, &Tissue)| {
            if tissue == Tissue::Air {
                return 0;
            }
            let sensitivity = 1.0 + tilt * ((index / columns % rows) as f64 / rows as f64 - 0.5);
            let noise = NOISE * f64::from(stream.normal());
            (gain * (sensitivity * contrast.brightness(tissue) + noise).abs()) as i16
        };
        self.tissues.iter().enumerate().map(voxel).collect()
    }

    /// 1 for the rims of lesions and `core_label` for their cores.
    pub fn mask(&self, core_label: u8) -> Vec<u8> {
        let label = |tissue: &Tissue| match tissue {
            Tissue::Rim => 1,
            Tissue::Core => core_label,
            _ => 0,
        };
        self.tissues.iter().map(label).collect()
    }
}
