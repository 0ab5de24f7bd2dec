//! Who computes what. Pure functions.

use std::ops::Range;

use willis_collective::share;
use willis_study::Settings;

/// The number of workers for each of a study's runs, given the most that each can use.
///
/// Whole runs side by side need no communication, so runs get one worker each for as long as they
/// fill all workers, and the last few share them out. Finished runs are counted too: a resumed run
/// then divides its batch as before, and so ends with the same bits.
pub fn gang_sizes(limits: &[usize], workers: usize) -> Vec<usize> {
    let left_over = limits.len() % workers;
    let alone = limits.len() - left_over;
    let size = |(run, &limit): (usize, &usize)| match run.checked_sub(alone) {
        None => 1,
        Some(index) => share(workers, left_over, index).len().min(limit),
    };
    limits.iter().enumerate().map(size).collect()
}

/// The most workers that a run can use.
pub fn most_members(settings: &Settings) -> usize {
    settings.batch.div_ceil(settings.slot_group())
}

/// The slots of each member of a gang. Each `group` of consecutive slots stays together.
pub fn slots(batch: usize, group: usize, members: usize) -> Vec<Range<usize>> {
    let groups = (0..members).map(|rank| share(batch.div_ceil(group), members, rank));
    groups.map(|groups| groups.start * group..batch.min(groups.end * group)).collect()
}

/// The scored cases that a member predicts.
pub fn predictions(cases: usize, members: usize, rank: usize) -> impl Iterator<Item = usize> {
    (rank..cases).step_by(members)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_fill_the_workers_before_gangs_widen() {
        assert_eq!(gang_sizes(&[24], 3), [3]);
        assert_eq!(gang_sizes(&[24; 4], 2), [1; 4]);
        assert_eq!(gang_sizes(&[24; 5], 4), [1, 1, 1, 1, 4]);
        assert_eq!(gang_sizes(&[24; 3], 8), [3, 3, 2]);
    }

    #[test]
    fn no_member_is_without_a_slot() {
        assert_eq!(gang_sizes(&[2], 3), [2]);
        assert_eq!(slots(5, 1, 3), [0..2, 2..4, 4..5]);
    }

    #[test]
    fn a_norm_group_is_never_divided() {
        assert_eq!(slots(10, 4, 2), [0..8, 8..10]);
        assert_eq!(slots(24, 4, 4), [0..8, 8..16, 16..20, 20..24]);
    }

    #[test]
    fn every_case_is_predicted_once() {
        for (cases, members) in [(5, 1), (5, 2), (5, 3), (1, 4)] {
            let mut all: Vec<_> =
                (0..members).flat_map(|rank| predictions(cases, members, rank)).collect();
            all.sort_unstable();
            assert!(all.into_iter().eq(0..cases));
        }
    }
}
