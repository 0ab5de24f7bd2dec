//! The variance of a mean, and the interval that follows from it.

use statrs::distribution::{Continuous, ContinuousCDF, StudentsT};

use crate::figure::{mean, ratio};

const MOST_NEWTON_STEPS: usize = 100;

/// The estimated variance of a mean that one source causes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Variance {
    value: f64,
    degrees_of_freedom: f64,
}

/// Unbiased; undefined for fewer than two values.
pub(super) fn sample_variance(values: &[f64]) -> Option<f64> {
    let centre = mean(values.iter().copied())?;
    ratio(values.iter().map(|value| (value - centre).powi(2)).sum(), values.len() as u64 - 1)
}

impl Variance {
    /// From drawing these subjects.
    pub fn of_subjects(values: &[f64]) -> Option<Self> {
        let count = values.len() as f64;
        Some(Self { value: sample_variance(values)? / count, degrees_of_freedom: count - 1.0 })
    }

    /// From the luck of each run, which shifts all the subjects of its fold alike. Each fold is a
    /// table by subject and seed. What differs from subject to subject within a run is already part
    /// of [`Self::of_subjects`], and is taken out. With one seed there is no estimate.
    pub fn of_runs(folds: &[Vec<&[f64]>]) -> Option<Self> {
        let (subjects, mut parts) = (folds.iter().map(Vec::len).sum::<usize>() as f64, Vec::new());
        let mut value = 0.0;
        for table in folds {
            let (count, seeds) = (table.len() as f64, table[0].len());
            let runs: Vec<_> = (0..seeds)
                .map(|seed| table.iter().map(|row| row[seed]).sum::<f64>() / count)
                .collect();
            let scatter = |row: &&[f64]| {
                sample_variance(&Vec::from_iter(row.iter().zip(&runs).map(|(own, run)| own - run)))
            };
            let noise = table.iter().map(scatter).sum::<Option<f64>>()? / (count - 1.0).max(1.0);
            let (weight, between) =
                ((count / subjects).powi(2) / seeds as f64, sample_variance(&runs)?);
            value += weight * (between - noise / count);
            parts.push((weight, seeds as f64 - 1.0));
        }
        // The folds estimate one variance, so their degrees of freedom go by their weights alone.
        let degrees_of_freedom = satterthwaite(parts.into_iter());
        (value > 0.0).then_some(Self { value, degrees_of_freedom })
    }

    /// Of independent sources together; `None` if there is no variance.
    pub fn sum(sources: impl IntoIterator<Item = Self>) -> Option<Self> {
        let parts: Vec<_> =
            sources.into_iter().map(|own| (own.value, own.degrees_of_freedom)).collect();
        let value = parts.iter().map(|part| part.0).sum();
        (value > 0.0).then(|| Self { value, degrees_of_freedom: satterthwaite(parts.into_iter()) })
    }

    /// How far the mean strays either way, but for a chance of `alpha`.
    pub fn reach(self, alpha: f64) -> f64 {
        let student = StudentsT::new(0.0, 1.0, self.degrees_of_freedom)
            .expect("there is at least one degree");
        // The library's own inverse never returns for some degrees of freedom. The tail is convex,
        // so Newton's method climbs straight to the quantile.
        let mut quantile = 1.0;
        for _ in 0..MOST_NEWTON_STEPS {
            let step = (student.sf(quantile) - alpha / 2.0) / student.pdf(quantile);
            quantile += step;
            if step < 1e-9 * quantile {
                break;
            }
        }
        quantile * self.value.sqrt()
    }
}

/// The degrees of freedom of a sum of variances, each given with its own.
fn satterthwaite(parts: impl Iterator<Item = (f64, f64)>) -> f64 {
    let (sum, squares) = parts.fold((0.0, 0.0), |(sum, squares), (value, freedom)| {
        (sum + value, squares + value * value / freedom)
    });
    sum * sum / squares
}
