//! Patches of a prepared case: where they lie, how they are augmented, and the windows that cover
//! a case in prediction. Triples are in row-major order; a 2D patch has a first side of 1.

mod intensity;
mod interpolation;
mod spatial;
mod windows;

use willis_imaging::OUTSIDE;
use willis_random::{Key, Stream};

pub use self::intensity::Chances;
pub use self::spatial::{Motion, default_rotation};
use self::spatial::{Patch, is_flat};
pub use self::windows::{WindowStyle, Windows};
use crate::{CaseVoxels, Sample};

/// Where a box starts in a case. It is negative where the box sticks out.
pub type Corner = [isize; 3];

/// How training samples are cut.
#[derive(Clone, Debug)]
pub struct Patches {
    /// Of a patch.
    pub size: [usize; 3],
    /// Rotation, scaling and mirroring.
    pub motion: Motion,
    /// Changes of intensity.
    pub chances: Chances,
    /// For each channel, whether it is 0 outside the anatomy, and must stay so.
    pub masked: Vec<bool>,
}

/// Whether a slot's patch is centred on a labelled voxel. Each step has as many such slots as
/// nnU-Net gives that `share` of a batch, and they rotate so that every shard has its turn. Where
/// that number rounds to none, the share holds over the steps.
pub fn is_forced(step: u64, slot: usize, batch: usize, share: f64) -> bool {
    // Multiples of the golden ratio fill the circle evenly and never fall into a cycle.
    let turn = (step as f64 * 0.618_033_988_749_894_9).fract() * batch as f64;
    let place = (turn as usize + slot) % batch;
    match batch - (batch as f64 * (1.0 - share)).round_ties_even() as usize {
        0 => place as f64 + turn.fract() < share * batch as f64,
        count => place < count,
    }
}

impl Patches {
    /// A patch from anywhere; or if `forced` and the case has labels, around a voxel of one of them.
    pub fn sample(&self, case: &CaseVoxels, forced: bool, key: Key) -> Sample {
        let reach = self.motion.reach(self.size);
        let corner = self.position(case, reach, forced, &mut key.named("position").stream());
        let mut patch = self.motion.cut(case, corner, reach, self.size, key);
        self.chances.apply(&mut patch.channels, self.size, is_flat(self.size), key);
        for (channel, _) in patch.channels.iter_mut().zip(&self.masked).filter(|own| *own.1) {
            for (value, &class) in channel.iter_mut().zip(&patch.classes) {
                *value = if class == OUTSIDE { 0.0 } else { *value };
            }
        }
        let mut stream = key.named("mirror").stream();
        patch.into_sample([(); 3].map(|()| self.motion.flips && stream.chance(0.5)))
    }

    /// Of the box of sides `reach` that the patch is taken from.
    fn position(
        &self,
        case: &CaseVoxels,
        reach: [usize; 3],
        forced: bool,
        stream: &mut Stream,
    ) -> Corner {
        let (labelled, extent @ [_, rows, columns]) = (case.labelled(), case.extent());
        let candidates = if forced && !labelled.is_empty() {
            labelled[stream.below(labelled.len())]
        } else {
            case.annotated()
        };
        let centre = candidates.get(stream.below(candidates.len())).map(|&index| {
            let index = index as usize;
            [index / columns / rows, index / columns % rows, index % columns]
        });
        [0, 1, 2].map(|i| {
            let overhang = (reach[i] - self.size[i].min(extent[i])).div_ceil(2) as isize;
            let (first, last) = (-overhang, extent[i] as isize + overhang - reach[i] as isize);
            match centre.map(|centre| first.max(centre[i] as isize - reach[i] as isize / 2)) {
                // A patch that is never moved need not leave the case.
                Some(start) if reach == self.size => start.min(last),
                Some(start) => start,
                None => first + stream.below((last - first + 1) as usize) as isize,
            }
        })
    }
}

/// The patch at a corner, mirrored along some axes and otherwise as it is.
pub fn window(case: &CaseVoxels, corner: Corner, size: [usize; 3], mirrored: [bool; 3]) -> Sample {
    Patch::copy(case, corner, size).into_sample(mirrored)
}

#[cfg(test)]
mod tests {
    use willis_imaging::{IGNORED, Labelling};

    use super::*;

    const STILL: Motion =
        Motion { probability: 0.0, rotation: 30.0, field_of_view: [0.7, 1.4], flips: false };

    /// Each voxel holds its index plus 1, and `class_of` that index.
    fn case(ignore: Option<u16>, class_of: impl Fn(usize) -> u8) -> CaseVoxels {
        let image = (1..=20 * 30 * 40).map(|value| value as f32).collect();
        CaseVoxels::new([20, 30, 40], image, (0..20 * 30 * 40).map(class_of).collect())
            .with_locations(&Labelling { ignore, ..Labelling::numbered(&["large", "tiny"]) })
    }

    fn patches(size: [usize; 3], motion: Motion) -> Patches {
        Patches { size, motion, chances: Chances::default(), masked: vec![false] }
    }

    fn count(
        patches: &Patches,
        case: &CaseVoxels,
        forced: bool,
        test: impl Fn(Sample) -> bool,
    ) -> usize {
        (0..400).filter(|&seed| test(patches.sample(case, forced, Key::new(seed)))).count()
    }

    #[test]
    fn forced_patches_serve_each_label_equally_whatever_its_size() {
        let case = case(None, |i| if i == 23_999 { 2 } else { u8::from(i < 2400) });
        for size in [[4, 6, 8], [1, 6, 8]] {
            let patches = patches(size, Motion { probability: 1e-9, ..STILL });
            let holding =
                |class, forced| count(&patches, &case, forced, |own| own.classes.contains(&class));
            assert_eq!(holding(1, true) + holding(2, true), 400);
            assert!((170..230).contains(&holding(2, true)) && holding(2, false) < 8);
        }
    }

    #[test]
    fn a_patch_that_is_never_moved_stays_within_the_case_or_around_it() {
        let case = case(None, |i| u8::from(i == 23_999));
        let padding = |own: Sample| own.image.iter().filter(|&&value| value == 0.0).count();
        for forced in [false, true] {
            assert_eq!(
                count(&patches([8, 8, 45], STILL), &case, forced, |own| padding(own) == 8 * 8 * 5),
                400
            );
        }
    }

    #[test]
    fn with_an_ignore_label_every_patch_holds_an_annotation() {
        let case = case(Some(3), |i| if i / 1200 == 7 { 0 } else { IGNORED });
        assert_eq!(
            count(&patches([1, 8, 8], STILL), &case, false, |own| own.classes == [0; 64]),
            400
        );
    }

    #[test]
    fn noise_stays_out_of_the_zeros_around_a_masked_channel() {
        let case = case(None, |i| if i % 2 == 0 { OUTSIDE } else { 1 });
        let chances = Chances { noise: 1.0, ..Chances::default() };
        let patches = Patches {
            chances,
            masked: vec![true],
            ..patches([2, 4, 4], Motion { flips: true, ..STILL })
        };
        let is_masked = |own: Sample| {
            own.image.iter().zip(own.classes).all(|(&v, class)| (v == 0.0) == (class == 0))
        };
        assert_eq!(count(&patches, &case, false, is_masked), 400);
    }

    #[test]
    fn forced_slots_are_as_many_as_nnunets_and_take_turns() {
        for (batch, expected) in [(2, 1), (3, 1), (4, 1), (8, 3), (12, 4), (24, 8)] {
            let in_step =
                |step| (0..batch).filter(|&slot| is_forced(step, slot, batch, 0.33)).count();
            assert!((0..1200).all(|step| in_step(step) == expected));
            let in_slot =
                |slot| (0..1200).filter(|&step| is_forced(step, slot, batch, 0.33)).count();
            assert!((0..batch).all(|slot| in_slot(slot).abs_diff(1200 * expected / batch) < 5));
        }
        assert!((0..1000).filter(|&step| is_forced(step, 0, 1, 0.33)).count().abs_diff(330) < 5);
    }
}
