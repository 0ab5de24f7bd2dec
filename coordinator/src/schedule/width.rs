//! How wide a gang is, and how it divides its batch.

use willis_collective::share;

/// The groups of slots for members of these speeds, such that the last is done soonest. Each gets
/// one or more, and of equals the earlier get more.
pub fn deal(groups: usize, speeds: &[f64]) -> Vec<usize> {
    let (spare, total) = (groups.saturating_sub(speeds.len()) as f64, speeds.iter().sum::<f64>());
    let mut counts: Vec<_> =
        speeds.iter().map(|speed| ((spare * speed / total) as usize).max(1)).collect();
    for _ in counts.iter().sum()..groups {
        let end = |member: usize| (counts[member] + 1) as f64 / speeds[member];
        let soonest = (0..speeds.len()).min_by(|&a, &b| end(a).total_cmp(&end(b)));
        counts[soonest.expect("a gang has a member")] += 1;
    }
    counts
}

/// The same in slots. Each `group` of consecutive slots stays together, and only the last is short.
pub fn slots(batch: usize, group: usize, speeds: &[f64]) -> Vec<usize> {
    let mut slots: Vec<_> =
        deal(batch.div_ceil(group), speeds).iter().map(|count| count * group).collect();
    *slots.last_mut().expect("a gang has a member") -= batch.next_multiple_of(group) - batch;
    slots
}

/// A step's time, where a group takes a member of speed 1 one unit, and a gang needs `exchange`
/// besides.
pub fn step_time(groups: usize, speeds: &[f64], exchange: f64) -> f64 {
    let ends =
        deal(groups, speeds).into_iter().zip(speeds).map(|(count, speed)| count as f64 / speed);
    ends.fold(0.0, f64::max) + if speeds.len() > 1 { exchange } else { 0.0 }
}

/// The number of workers for each run of `willis train`, given the least and the most for each.
///
/// Whole runs side by side need no communication, so runs get one worker each for as long as they
/// fill all workers, and the last few share them out. Finished runs are counted too: a resumed run
/// then divides its batch as before, and so ends with the same bits.
pub fn gang_sizes(limits: &[[usize; 2]], workers: usize) -> Vec<usize> {
    let left_over = limits.len() % workers;
    let alone = limits.len() - left_over;
    let size = |(run, &[least, most]): (usize, &[usize; 2])| match run.checked_sub(alone) {
        None => least,
        Some(index) => share(workers, left_over, index).len().clamp(least, most),
    };
    limits.iter().enumerate().map(size).collect()
}

#[cfg(test)]
mod tests {
    use willis_random::Key;

    use super::*;

    #[test]
    fn runs_fill_the_workers_before_gangs_widen() {
        assert_eq!(gang_sizes(&[[1, 24]], 3), [3]);
        assert_eq!(gang_sizes(&[[1, 24]; 4], 2), [1; 4]);
        assert_eq!(gang_sizes(&[[1, 24]; 5], 4), [1, 1, 1, 1, 4]);
        assert_eq!(gang_sizes(&[[1, 24]; 3], 8), [3, 3, 2]);
        assert_eq!(gang_sizes(&[[1, 2]], 3), [2]);
        assert_eq!(gang_sizes(&[[2, 24]; 2], 2), [2, 2]);
    }

    #[test]
    fn a_norm_group_is_never_divided() {
        assert_eq!(slots(5, 1, &[1.0; 3]), [2, 2, 1]);
        assert_eq!(slots(10, 4, &[1.0; 2]), [8, 2]);
        assert_eq!(slots(24, 4, &[1.0; 4]), [8, 8, 4, 4]);
    }

    #[test]
    fn no_division_among_three_is_faster() {
        let mut stream = Key::new(0).stream();
        for _ in 0..500 {
            let (groups, speeds) =
                (3 + stream.below(22), [(); 3].map(|()| 0.1 * (1 + stream.below(40)) as f64));
            let counts = deal(groups, &speeds);
            assert!(counts.iter().sum::<usize>() == groups && !counts.contains(&0));
            let divisions =
                (1..groups).flat_map(|a| (1..groups - a).map(move |b| [a, b, groups - a - b]));
            let time = |counts: [usize; 3]| {
                (0..3).map(|i| counts[i] as f64 / speeds[i]).fold(0.0, f64::max)
            };
            assert!(
                step_time(groups, &speeds, 0.0)
                    <= divisions.map(time).fold(f64::MAX, f64::min) + 1e-9
            );
        }
    }
}
