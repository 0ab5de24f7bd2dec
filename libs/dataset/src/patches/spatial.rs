//! Cutting a patch out of a case: straight, or rotated and scaled.

use willis_imaging::OUTSIDE;
use willis_imaging::resample::ANISOTROPY;
use willis_random::Key;

use super::Corner;
use crate::{CaseVoxels, Sample};

/// The box that a patch is taken from leaves room for this much zooming out.
const ZOOM_ROOM: f64 = 0.85;

pub(super) type Matrix = [[f64; 3]; 3];

/// The ranges of the spatial augmentations.
#[derive(Clone, Copy, Debug)]
pub struct Motion {
    /// The chance of rotation, and separately of scaling.
    pub probability: f64,
    /// The largest angle either way about each axis, in degrees.
    pub rotation: f64,
    /// The smallest and largest span of a patch, in multiples of its size.
    pub field_of_view: [f64; 2],
    /// Whether each axis is mirrored half of the time.
    pub flips: bool,
}

/// Whether a patch is so thin that its slices are all moved alike, each in its own plane.
pub(super) fn is_flat(size: [usize; 3]) -> bool {
    size[0] == 1 || size.iter().any(|&side| side as f64 / size[0] as f64 > ANISOTROPY)
}

/// nnU-Net's range of angles for a patch, in degrees.
pub fn default_rotation(size @ [depth, rows, columns]: [usize; 3]) -> f64 {
    match is_flat(size) {
        true if depth == 1 && rows.max(columns) as f64 / rows.min(columns) as f64 > 1.5 => 15.0,
        true => 180.0,
        false => 30.0,
    }
}

/// A patch with its channels apart.
pub(super) struct Patch {
    size: [usize; 3],
    pub channels: Vec<Vec<f32>>,
    pub classes: Vec<u8>,
}

impl Motion {
    /// The sides of the box that a patch of this size is taken from.
    pub(super) fn reach(&self, size: [usize; 3]) -> [usize; 3] {
        if self.probability == 0.0 {
            return size;
        }
        let (sin, cos) = self.rotation.min(90.0).to_radians().sin_cos();
        let (sides, fixed) = (size.map(|side| side as f64), usize::from(is_flat(size)));
        let mut reach = sides;
        for [a, b] in [[1, 2], [2, 0], [0, 1]].into_iter().filter(|&[a, b]| a.min(b) >= fixed) {
            reach[a] = reach[a].max((sides[a] * cos + sides[b] * sin).abs());
            reach[b] = reach[b].max((sides[b] * cos - sides[a] * sin).abs());
        }
        [0, 1, 2].map(|i| if i < fixed { size[i] } else { (reach[i] / ZOOM_ROOM) as usize })
    }

    /// The middle of the box of sides `reach` at `corner`, moved as `key` decides.
    pub(super) fn cut(
        &self,
        case: &CaseVoxels,
        corner: Corner,
        reach: [usize; 3],
        size: [usize; 3],
        key: Key,
    ) -> Patch {
        match self.matrix(is_flat(size), key) {
            Some(matrix) => Patch::interpolate(case, corner, reach, size, matrix),
            None => Patch::copy(
                case,
                [0, 1, 2].map(|i| corner[i] + (reach[i] / 2 - size[i] / 2) as isize),
                size,
            ),
        }
    }

    /// From a place in the patch to one in the box, both measured from their middles.
    fn matrix(&self, is_flat: bool, key: Key) -> Option<Matrix> {
        let [mut rotation, mut scaling] =
            ["rotation", "scaling"].map(|kind| key.named(kind).stream());
        let (rotates, scales) =
            (rotation.chance(self.probability), scaling.chance(self.probability));
        let zoom = if scales {
            scaling.between(self.field_of_view[0], self.field_of_view[1])
        } else {
            1.0
        };
        let mut matrix =
            [[if is_flat { 1.0 } else { zoom }, 0.0, 0.0], [0.0, zoom, 0.0], [0.0, 0.0, zoom]];
        for axis in (0..if is_flat { 1 } else { 3 }).filter(|_| rotates) {
            let (sin, cos) = rotation.between(-self.rotation, self.rotation).to_radians().sin_cos();
            let (a, b) = (matrix[(axis + 1) % 3], matrix[(axis + 2) % 3]);
            matrix[(axis + 1) % 3] = [0, 1, 2].map(|i| cos * a[i] - sin * b[i]);
            matrix[(axis + 2) % 3] = [0, 1, 2].map(|i| sin * a[i] + cos * b[i]);
        }
        (rotates || scales).then_some(matrix)
    }
}

/// Each row of a box at `corner` that lies in a volume: its indices in the box, and in the volume.
pub(super) fn shared_rows(
    extent: [usize; 3],
    corner: Corner,
    size: [usize; 3],
) -> impl Iterator<Item = [std::ops::Range<usize>; 2]> {
    let [zs, ys, xs] =
        [0, 1, 2].map(|i| corner[i].max(0)..(corner[i] + size[i] as isize).min(extent[i] as isize));
    let (first, len) = (xs.start, xs.len());
    let rows =
        zs.flat_map(move |z| ys.clone().map(move |y| [z, y, first])).filter(move |_| len > 0);
    rows.map(move |at| {
        [(size, corner), (extent, [0; 3])].map(|(sides, origin)| {
            let start = (0..3).fold(0, |index, i| index * sides[i] + (at[i] - origin[i]) as usize);
            start..start + len
        })
    })
}

impl Patch {
    pub fn blank(case: &CaseVoxels, size: [usize; 3]) -> Self {
        let voxels = size.iter().product();
        Self {
            size,
            channels: vec![vec![0.0; voxels]; case.channels().len()],
            classes: vec![OUTSIDE; voxels],
        }
    }

    pub fn copy(case: &CaseVoxels, corner: Corner, size: [usize; 3]) -> Self {
        let mut patch = Self::blank(case, size);
        for [own, source] in shared_rows(case.extent(), corner, size) {
            for (channel, values) in patch.channels.iter_mut().zip(case.channels()) {
                channel[own.clone()].copy_from_slice(&values[source.clone()]);
            }
            if let Some(classes) = case.classes().get(source) {
                patch.classes[own].copy_from_slice(classes);
            }
        }
        patch
    }

    /// Mirrored along some axes, with the channels side by side.
    pub fn into_sample(self, mirrored: [bool; 3]) -> Sample {
        let Self { size, mut channels, mut classes } = self;
        channels.iter_mut().for_each(|channel| mirror(channel, size, mirrored));
        mirror(&mut classes, size, mirrored);
        classes.iter_mut().for_each(|class| *class = if *class == OUTSIDE { 0 } else { *class });
        let image = <[_; 1]>::try_from(channels).map_or_else(side_by_side, |[only]| only);
        Sample { image, classes }
    }
}

fn side_by_side(channels: Vec<Vec<f32>>) -> Vec<f32> {
    let mut image = vec![0.0; channels.len() * channels[0].len()];
    for (index, channel) in channels.iter().enumerate() {
        image
            .chunks_exact_mut(channels.len())
            .zip(channel)
            .for_each(|(own, &value)| own[index] = value);
    }
    image
}

/// Mirrors the values of a box along some axes.
pub(super) fn mirror<T>(values: &mut [T], size: [usize; 3], mirrored: [bool; 3]) {
    // Reversing whole slices or rows is fast, but also mirrors along the later axes.
    for axis in (0..3).filter(|&i| mirrored[i] != (i > 0 && mirrored[i - 1])) {
        values.chunks_exact_mut(size[axis..].iter().product()).for_each(<[T]>::reverse);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn motion(size: [usize; 3], probability: f64) -> Motion {
        Motion {
            probability,
            rotation: default_rotation(size),
            field_of_view: [0.7, 1.4],
            flips: true,
        }
    }

    #[test]
    fn mirroring_reverses_the_chosen_axes_alone() {
        for choice in 0..8 {
            let (size, mirrored) = ([2, 3, 5], [4, 2, 1].map(|bit| choice & bit > 0));
            let mut places = Vec::from_iter((0..30).map(|i| [i / 15, i / 5 % 3, i % 5]));
            let flipped = |at: &[usize; 3]| {
                [0, 1, 2].map(|i| if mirrored[i] { size[i] - 1 - at[i] } else { at[i] })
            };
            let expected = Vec::from_iter(places.iter().map(flipped));
            mirror(&mut places, size, mirrored);
            assert_eq!(places, expected);
        }
    }

    #[test]
    fn beyond_the_case_a_moved_patch_fades_to_zeros_outside_the_anatomy() {
        let case = CaseVoxels::new([2; 3], vec![8.0; 8], vec![1; 8]);
        // Each row reads at -1.25, -0.75, ... 2.25, and likewise down and across.
        let zoom = [[0.5, 0.0, 0.0], [0.0, 0.5, 0.0], [0.0, 0.0, 0.5]];
        let patch = Patch::interpolate(&case, [-3; 3], [8; 3], [8; 3], zoom);
        let shares = [0.0, 0.25, 0.75, 1.0, 1.0, 0.75, 0.25, 0.0];
        for (i, (&value, &class)) in patch.channels[0].iter().zip(&patch.classes).enumerate() {
            let inside: f32 = shares[i / 64] * shares[i / 8 % 8] * shares[i % 8];
            assert_eq!((value, class), (8.0 * inside, if inside > 0.5 { 1 } else { OUTSIDE }));
        }
    }

    #[test]
    fn the_box_is_the_one_that_nnunet_loads() {
        for (size, reach) in [
            ([128; 3], [205; 3]),
            ([80, 96, 80], [137, 144, 128]),
            ([20, 320, 256], [20, 376, 376]),
            ([1, 96, 80], [1, 112, 112]),
            ([1, 320, 192], [1, 422, 225]),
        ] {
            assert_eq!(motion(size, 0.2).reach(size), reach);
        }
    }

    #[test]
    fn a_motion_is_a_rotation_times_one_zoom_as_often_as_asked() {
        let matrices: Vec<_> = (0..4000)
            .filter_map(|seed| motion([8; 3], 0.2).matrix(false, Key::new(seed)))
            .collect();
        assert!(matrices.len().abs_diff(1440) < 100);
        for rows in matrices {
            let dot = |a: usize, b: usize| (0..3).map(|i| rows[a][i] * rows[b][i]).sum::<f64>();
            assert!((0.7..1.4).contains(&dot(0, 0).sqrt()));
            assert!((0..3).all(
                |a| dot(a, (a + 1) % 3).abs() < 1e-12 && (dot(a, a) - dot(0, 0)).abs() < 1e-12
            ));
        }
    }

    #[test]
    fn a_ramp_and_its_labels_are_read_where_the_matrix_points() {
        let ramp = |[z, y, x]: [f64; 3]| 3.0 * z + 2.0 * y + x;
        let image: Vec<_> = (0..27_000)
            .map(|i| ramp([i / 900, i / 30 % 30, i % 30].map(f64::from)) as f32)
            .collect();
        let classes = image.iter().map(|&value| u8::from(value > 84.5)).collect();
        let case = CaseVoxels::new([30; 3], image, classes);
        for (seed, size) in (0..40).zip([[4, 6, 5], [1, 6, 5]].into_iter().cycle()) {
            let (motion, key) = (motion(size, 1.0), Key::new(seed));
            let (reach, matrix) = (
                [if size[0] == 1 { 1 } else { 21 }, 21, 21],
                motion.matrix(is_flat(size), key).unwrap(),
            );
            let patch =
                motion.cut(&case, reach.map(|side| 14 - side as isize / 2), reach, size, key);
            for (voxel, (&value, &class)) in
                patch.channels[0].iter().zip(&patch.classes).enumerate()
            {
                let place = [voxel / 30, voxel / 5 % 6, voxel % 5];
                let moved = |row: [f64; 3]| {
                    (0..3)
                        .map(|j| row[j] * (place[j] as f64 - (size[j] - 1) as f64 / 2.0))
                        .sum::<f64>()
                };
                assert!(
                    (f64::from(value) - ramp(matrix.map(|row| 14.0 + moved(row)))).abs() < 1e-3
                );
                assert!((value - 84.5).abs() < 1.0 || class == u8::from(value > 84.5));
            }
        }
    }
}
