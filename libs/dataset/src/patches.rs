//! 3D patches of a case that is resampled to a common spacing. Resampling happens as a patch is
//! cut, so every spacing shares one prepared case.
//!
//! All triples are (right, anterior, superior). In a patch the last axis varies fastest.

use willis_random::Key;

use crate::sample::{Between, centre};
use crate::{CaseSummary, CaseVoxels, Sample};

/// Where a patch starts on the resampled grid. It is negative where the grid is the smaller.
pub type Corner = [isize; 3];

/// How one case is cut into patches.
#[derive(Clone, Copy, Debug)]
pub struct Patches {
    native: [usize; 3],
    /// The resampled grid, which spans the same millimetres.
    pub shape: [usize; 3],
    /// Of a patch.
    pub size: [usize; 3],
}

/// Whether a slot's patch is centred on a labelled voxel. Every step has that `share` of such
/// slots, to within one, and they rotate so that every shard has its turn.
pub fn is_forced(step: u64, slot: usize, batch: usize, share: f64) -> bool {
    // Multiples of the golden ratio fill the circle evenly and never fall into a cycle.
    let turn = step as f64 * 0.618_033_988_749_894_9;
    (turn + slot as f64 / batch as f64).fract() < share
}

impl Patches {
    /// At `spacing` millimetres between voxels.
    pub fn new(case: &CaseSummary, spacing: [f64; 3], size: [usize; 3]) -> Self {
        let native = case.canonical_shape;
        let side = |i: usize| {
            (native[i] as f64 * f64::from(case.canonical_spacing[i]) / spacing[i]).round()
        };
        Self { native, shape: [0, 1, 2].map(|i| (side(i) as usize).max(1)), size }
    }

    /// The nearest start that keeps a patch within the grid, or the grid in its middle.
    fn confine(&self, axis: usize, start: isize) -> isize {
        match self.shape[axis] as isize - self.size[axis] as isize {
            room @ 0.. => start.clamp(0, room),
            short => short / 2,
        }
    }

    /// Anywhere; or if `forced` and the case has labels, around a voxel of one of them.
    pub fn choose(
        &self,
        case: &CaseVoxels,
        summary: &CaseSummary,
        forced: bool,
        key: Key,
    ) -> Corner {
        let mut stream = key.stream();
        let present: Vec<(u8, u64)> = (1..=u8::MAX)
            .zip(summary.label_voxels.values().copied())
            .filter(|&(_, count)| count > 0)
            .collect();
        if !forced || present.is_empty() {
            return [0, 1, 2].map(|i| {
                self.confine(
                    i,
                    stream.below(self.shape[i].saturating_sub(self.size[i]) + 1) as isize,
                )
            });
        }
        let (class, count) = present[stream.below(present.len())];
        let index = nth_voxel(case.classes(), class, stream.below(count as usize));
        let [columns, rows, _] = self.native;
        let voxel = [index % columns, index / columns % rows, index / columns / rows];
        [0, 1, 2].map(|i| {
            let middle = (centre(voxel[i], self.native[i]) * self.shape[i] as f64) as isize;
            self.confine(i, middle - self.size[i] as isize / 2)
        })
    }

    /// Patches that cover the grid, neighbours sharing at least `overlap` of their side.
    pub fn windows(&self, overlap: f64) -> Vec<Corner> {
        let [xs, ys, zs] = [0, 1, 2].map(|i| {
            let step = ((self.size[i] as f64 * (1.0 - overlap)) as usize).max(1);
            let count = self.shape[i].saturating_sub(self.size[i]).div_ceil(step) + 1;
            (0..count).map(|index| self.confine(i, (index * step) as isize)).collect::<Vec<_>>()
        });
        let mut corners = Vec::new();
        for &x in &xs {
            for &y in &ys {
                corners.extend(zs.iter().map(|&z| [x, y, z]));
            }
        }
        corners
    }

    /// Visits a patch's voxels that lie on the grid: the index in the patch, and the place.
    pub fn for_each_voxel(&self, corner: Corner, mut visit: impl FnMut(usize, [usize; 3])) {
        let [xs, ys, zs] = [0, 1, 2].map(|i| {
            let place = |index: usize| {
                Some((index, index.checked_add_signed(corner[i]).filter(|&at| at < self.shape[i])?))
            };
            (0..self.size[i]).filter_map(place).collect::<Vec<_>>()
        });
        for &(i, x) in &xs {
            for &(j, y) in &ys {
                zs.iter().for_each(|&(k, z)| {
                    visit((i * self.size[1] + j) * self.size[2] + k, [x, y, z])
                });
            }
        }
    }

    /// Trilinear for the image and nearest for the classes; zeros and background beyond the grid.
    pub fn cut(&self, case: &CaseVoxels, corner: Corner) -> Sample {
        let (channels, voxels): (Vec<_>, usize) =
            (case.channels().collect(), self.size.iter().product());
        let mut sample =
            Sample { image: vec![0.0; voxels * channels.len()], classes: vec![0; voxels] };
        let to_native = Resampling::new(self.native, self.shape);
        let index = |[x, y, z]: [usize; 3]| x + self.native[0] * (y + self.native[1] * z);
        self.for_each_voxel(corner, |voxel, place| {
            for (value, channel) in sample.image[voxel * channels.len()..].iter_mut().zip(&channels)
            {
                *value = to_native.interpolate(place, |at| channel[index(at)]);
            }
            sample.classes[voxel] =
                case.classes()[index(to_native.around(place).map(Between::nearest))];
        });
        sample
    }

    /// From the resampled grid back to the case's own.
    pub fn back(&self) -> Resampling {
        Resampling::new(self.shape, self.native)
    }
}

/// For each voxel of a target grid, its place in a source grid that spans the same space.
#[derive(Clone, Debug)]
pub struct Resampling([Vec<Between>; 3]);

impl Resampling {
    fn new(source: [usize; 3], target: [usize; 3]) -> Self {
        Self([0, 1, 2].map(|i| {
            (0..target[i]).map(|at| Between::at(centre(at, target[i]), source[i])).collect()
        }))
    }

    #[inline]
    fn around(&self, [x, y, z]: [usize; 3]) -> [Between; 3] {
        [self.0[0][x], self.0[1][y], self.0[2][z]]
    }

    /// The value at a target voxel, given those at source voxels.
    #[inline]
    pub fn interpolate(&self, target: [usize; 3], value: impl Fn([usize; 3]) -> f32) -> f32 {
        let [xs, ys, zs] = self.around(target);
        zs.blend(|z| ys.blend(|y| xs.blend(|x| value([x, y, z]))))
    }
}

/// The index of the `n`th voxel of a class.
fn nth_voxel(classes: &[u8], class: u8, mut n: usize) -> usize {
    // Counting is vectorised, and searching is not.
    const STRETCH: usize = 128;
    for (stretch, voxels) in classes.chunks(STRETCH).enumerate() {
        let count = usize::from(voxels.iter().map(|&own| u8::from(own == class)).sum::<u8>());
        if n < count {
            let mut places = voxels.iter().enumerate().filter(|(_, own)| **own == class);
            return stretch * STRETCH + places.nth(n).expect("it was counted").0;
        }
        n -= count;
    }
    unreachable!("the summary counts the case's own voxels")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Voxels of 1 x 1 x 2 mm whose value is `x + 10 y + 100 z`, with one labelled.
    fn case() -> (CaseVoxels, CaseSummary) {
        let shape = [9, 8, 5];
        let image = (0..360).map(|i| (i % 9 + 10 * (i / 9 % 8) + 100 * (i / 72)) as f32).collect();
        let classes = (0..360).map(|i| u8::from(i == 8 + 9 * (1 + 8 * 3)) * 2).collect();
        let summary = CaseSummary {
            shape,
            spacing: [1., 1., 2.],
            label_voxels: [(1, 0), (7, 1)].into(),
            read_as_one: None,
            canonical_shape: shape,
            canonical_spacing: [1., 1., 2.],
            components: [].into(),
        };
        (CaseVoxels::new(shape, &[image], classes), summary)
    }

    #[test]
    fn a_patch_is_cut_from_the_resampled_grid_and_padded_evenly() {
        let (voxels, summary) = case();
        let patches = Patches::new(&summary, [1.0; 3], [1, 1, 14]);
        assert_eq!(patches.shape, [9, 8, 10]);
        let column = patches.cut(&voxels, [8, 1, patches.confine(2, 0)]);
        // F.interpolate(x, scale_factor=2, mode="linear") of 18, 118, 218, 318, 418
        let expected = [0., 0., 18., 43., 93., 143., 193., 243., 293., 343., 393., 418., 0., 0.];
        assert!(column.image.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{column:?}");
        assert_eq!(column.classes, [0, 0, 0, 0, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0]);
    }

    #[test]
    fn only_forced_patches_always_hold_a_label() {
        let (voxels, summary) = case();
        let patches = Patches::new(&summary, [0.7, 1.0, 1.0], [4, 3, 2]);
        let hits = |forced| {
            let patch = |seed| {
                patches.cut(&voxels, patches.choose(&voxels, &summary, forced, Key::new(seed)))
            };
            (0..200).filter(|&seed| patch(seed).classes.contains(&2)).count()
        };
        assert!(hits(true) == 200 && hits(false) < 30);
    }

    #[test]
    fn windows_start_where_monais_do_and_cover_the_grid() {
        let patches = Patches { native: [1; 3], shape: [300, 128, 40], size: [128, 128, 64] };
        assert_eq!(patches.windows(0.25), [[0, 0, -12], [96, 0, -12], [172, 0, -12]]);
        let mut covered = vec![false; 300 * 128 * 40];
        for corner in patches.windows(0.25) {
            patches.for_each_voxel(corner, |_, [x, y, z]| covered[(x * 128 + y) * 40 + z] = true);
        }
        assert!(!covered.contains(&false));
    }

    #[test]
    fn forced_slots_keep_their_share_and_take_turns() {
        for (batch, share) in [(1, 0.33), (2, 0.25), (2, 0.5), (5, 0.33), (3, 1.0), (3, 0.0)] {
            let in_step =
                |step| (0..batch).filter(|&slot| is_forced(step, slot, batch, share)).count();
            assert!(
                (0..1000).all(|step| (in_step(step) as f64 - share * batch as f64).abs() <= 1.0)
            );
            let in_slot =
                |slot| (0..1000).filter(|&step| is_forced(step, slot, batch, share)).count();
            assert!((0..batch).all(|slot| (in_slot(slot) as f64 - share * 1000.0).abs() < 5.0));
        }
    }
}
