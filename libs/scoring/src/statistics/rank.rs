//! Wilcoxon's signed-rank test, and Holm's correction.

use statrs::function::erf::erfc;

/// SciPy's limits for counting sign patterns: without ties or zeros, and with them.
const MOST_FOR_EXACT: [usize; 2] = [50, 13];

/// The outcome of a signed-rank test.
#[derive(Clone, Copy, Debug)]
pub struct SignedRank {
    /// Two-sided; 1 if every difference is 0.
    pub p: f64,
    /// The ranks of the positive differences less those of the negative ones.
    pub balance: f64,
}

/// As `scipy.stats.wilcoxon` with its defaults: zeros are dropped, and ties share their ranks.
pub fn signed_rank(differences: &[f64]) -> SignedRank {
    let mut sorted: Vec<_> = differences.iter().copied().filter(|&own| own != 0.0).collect();
    sorted.sort_by(|a, b| a.abs().total_cmp(&b.abs()));
    // Doubled, so that shared ranks are whole.
    let mut ranks: Vec<usize> = Vec::new();
    for ties in sorted.chunk_by(|a, b| a.abs() == b.abs()) {
        ranks.extend(vec![2 * ranks.len() + ties.len() + 1; ties.len()]);
    }
    let total: usize = ranks.iter().sum();
    let positive: usize =
        ranks.iter().zip(&sorted).filter(|own| *own.1 > 0.0).map(|own| own.0).sum();
    let balance = positive as f64 - total as f64 / 2.0;

    let has_ties =
        sorted.len() < differences.len() || ranks.windows(2).any(|pair| pair[0] == pair[1]);
    let p = if ranks.is_empty() || differences.len() <= MOST_FOR_EXACT[usize::from(has_ties)] {
        // The chance of each sum of ranks, up to the one in the nearer tail.
        let mut chances = vec![0.0; positive.min(total - positive) + 1];
        chances[0] = 1.0;
        for &rank in &ranks {
            for sum in (0..chances.len()).rev() {
                chances[sum] =
                    (chances[sum] + sum.checked_sub(rank).map_or(0.0, |rest| chances[rest])) / 2.0;
            }
        }
        2.0 * chances.iter().sum::<f64>()
    } else {
        let variance = ranks.iter().map(|&rank| (rank as f64 / 2.0).powi(2)).sum::<f64>();
        erfc(balance.abs() / (2.0 * variance).sqrt())
    };
    SignedRank { p: p.min(1.0), balance }
}

/// The p-values of a family of tests, corrected so that the chance of any false finding is theirs.
pub fn holm(p_values: &[f64]) -> Vec<f64> {
    let mut order: Vec<_> = (0..p_values.len()).collect();
    order.sort_by(|&a, &b| p_values[a].total_cmp(&p_values[b]));
    let (mut corrected, mut highest) = (vec![0.0; order.len()], 0.0f64);
    for (rank, &test) in order.iter().enumerate() {
        highest = highest.max((order.len() - rank) as f64 * p_values[test]);
        corrected[test] = highest.min(1.0);
    }
    corrected
}
