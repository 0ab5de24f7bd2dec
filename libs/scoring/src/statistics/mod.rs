//! What the scores of models on the same subjects show. `docs/report.md` gives the method in words.
//! Field names are the keys of the JSON output.

mod rank;
mod uncertainty;

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

pub use self::rank::{SignedRank, holm, signed_rank};
use self::uncertainty::{Variance, sample_variance};
use crate::figure::mean;
use crate::{Metric, Spread};

/// The chance of any false verdict that a family of comparisons may have.
const ALPHA: f64 = 0.05;

/// One metric of one model.
#[derive(Clone, Debug)]
pub struct Observations {
    /// Which.
    pub metric: Metric,
    /// In the same order for every model.
    pub subjects: Vec<Subject>,
}

/// One person's values.
#[derive(Clone, Debug)]
pub struct Subject {
    /// The fold that scored them. Its subjects share their runs.
    pub fold: usize,
    /// NaN where the metric is undefined.
    pub by_seed: Vec<f64>,
}

/// A model's mean over subjects, each of whom is averaged over the seeds first.
#[derive(Clone, Debug, Serialize)]
pub struct Estimate {
    /// Of the finite values, like all figures below.
    pub mean: Option<f64>,
    /// Over subjects, dividing by one less than their number.
    pub sd: Option<f64>,
    /// Over subjects.
    pub median: Option<f64>,
    /// 95%, allowing for the subjects and, with several seeds, for the runs.
    pub interval: Option<[f64; 2]>,
    /// Of the seeds' means.
    pub seed_sd: Option<f64>,
    /// The subjects with a finite value.
    pub finite: usize,
    /// Those with an infinite one under any seed.
    pub infinite: usize,
    /// Those whose value is undefined under every seed.
    pub undefined: usize,
}

/// How a first model does beside a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs)]
pub enum Verdict {
    #[serde(rename = "better")]
    Better,
    #[serde(rename = "worse")]
    Worse,
    #[serde(rename = "cannot tell")]
    CannotTell,
}

/// A first model less a second, subject by subject.
#[derive(Clone, Debug, Serialize)]
pub struct Difference {
    /// Over the subjects that are finite in both.
    pub difference: Option<f64>,
    /// 95%, likewise.
    pub interval: Option<[f64; 2]>,
    /// The number of those subjects.
    pub finite: usize,
    /// The others. The test includes them.
    pub not_finite: usize,
    /// Of Wilcoxon's test.
    pub p: f64,
    /// After Holm's correction.
    pub p_holm: f64,
    /// The conclusion.
    pub verdict: Verdict,
    /// Why one cannot tell.
    pub reason: Option<&'static str>,
    /// Whether a model has one seed, so that the verdict is about its weights and not its method.
    pub these_weights_only: bool,
}

/// The mean of those values that are defined; infinite if any is.
pub fn average(values: impl IntoIterator<Item = f64>) -> f64 {
    mean(values.into_iter().filter(|value| !value.is_nan())).unwrap_or(f64::NAN)
}

impl Observations {
    /// By subject.
    fn averages(&self) -> Vec<f64> {
        self.subjects.iter().map(|own| average(own.by_seed.iter().copied())).collect()
    }

    /// The subjects who are finite under every seed.
    fn complete(&self) -> impl Iterator<Item = &Subject> {
        self.subjects.iter().filter(|own| own.by_seed.iter().all(|value| value.is_finite()))
    }

    fn seeds(&self) -> usize {
        self.subjects.first().map_or(0, |own| own.by_seed.len())
    }

    fn seed_sd(&self) -> Option<f64> {
        let means: Option<Vec<_>> = (0..self.seeds())
            .map(|seed| mean(self.complete().map(|own| own.by_seed[seed])))
            .collect();
        sample_variance(&means?).map(f64::sqrt)
    }

    fn run_variance(&self) -> Option<Variance> {
        let mut folds: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.complete().for_each(|own| folds.entry(own.fold).or_default().push(&own.by_seed[..]));
        Variance::of_runs(&Vec::from_iter(folds.into_values()))
    }

    /// The model on its own.
    pub fn estimate(&self) -> Estimate {
        let mut values = self.averages();
        let Spread { mean, median, finite, infinite, undefined, .. } = Spread::of(&values);
        values.retain(|value| value.is_finite());
        let highest = if self.metric.is_share() { 1.0 } else { f64::INFINITY };
        let interval =
            interval(&values, &[self]).map(|ends| ends.map(|end| end.clamp(0.0, highest)));
        let sd = sample_variance(&values).map(f64::sqrt);
        Estimate {
            mean,
            sd,
            median,
            interval,
            seed_sd: self.seed_sd(),
            finite,
            infinite,
            undefined,
        }
    }

    /// With a number in place of each infinite value. An undefined one means that there was nothing
    /// to find and nothing was found, which is perfect.
    fn filled(&self, infinite: f64) -> Self {
        let (mut filled, perfect) = (self.clone(), f64::from(self.metric.is_share()));
        for value in filled
            .subjects
            .iter_mut()
            .flat_map(|own| &mut own.by_seed)
            .filter(|value| !value.is_finite())
        {
            *value = if value.is_nan() { perfect } else { infinite };
        }
        filled
    }

    fn minus(&self, other: &Self) -> Vec<f64> {
        // The mean of three equal values can be an ulp off, which would be ranked as a difference.
        let difference = |(own, other): (f64, f64)| {
            if (own - other).abs() < 1e-12 * own.min(other) { 0.0 } else { own - other }
        };
        self.averages().into_iter().zip(other.averages()).map(difference).collect()
    }
}

/// Around the mean of finite values that these models' runs gave.
fn interval(values: &[f64], models: &[&Observations]) -> Option<[f64; 2]> {
    let runs = models.iter().filter_map(|model| model.run_variance());
    let reach = Variance::sum(runs.chain([Variance::of_subjects(values)?]))
        .map_or(0.0, |own| own.reach(ALPHA));
    mean(values.iter().copied()).map(|centre| [centre - reach, centre + reach])
}

/// What the mean difference of equal models exceeds with a chance of at most `alpha`. Each source
/// keeps its own degrees of freedom (Banerjee's rule): with few runs, pooling them errs too often.
fn margin(differences: &[f64], models: [&Observations; 2], alpha: f64) -> f64 {
    let runs = Variance::sum(models.into_iter().filter_map(Observations::run_variance));
    [Variance::of_subjects(differences), runs]
        .into_iter()
        .flatten()
        .map(|own| own.reach(alpha))
        .fold(0.0, f64::hypot)
}

/// Compares each pair of a family, all in one metric.
pub fn compare(pairs: &[[&Observations; 2]]) -> Vec<Difference> {
    let test = |&[first, second]: &[&Observations; 2]| {
        // Large enough to outrank every finite difference, also once it is averaged over seeds.
        let infinite =
            2.0 * (largest([first, second]) + 1.0) * (first.seeds() * second.seeds()) as f64;
        signed_rank(&first.filled(infinite).minus(&second.filled(infinite)))
    };
    let tests: Vec<_> = pairs.iter().map(test).collect();
    let corrected = holm(&Vec::from_iter(tests.iter().map(|test| test.p)));
    pairs
        .iter()
        .zip(tests)
        .zip(corrected)
        .map(|((&pair, test), p_holm)| judge(pair, test, p_holm, pairs.len()))
        .collect()
}

fn largest(models: [&Observations; 2]) -> f64 {
    let values = models.into_iter().flat_map(|model| &model.subjects).flat_map(|own| &own.by_seed);
    values.copied().filter(|value| value.is_finite()).fold(0.0, f64::max)
}

fn judge(
    pair @ [first, second]: [&Observations; 2],
    test: SignedRank,
    p_holm: f64,
    family: usize,
) -> Difference {
    // A miss must not leave the mean, or missing the hard cases would pay. It counts as well
    // beyond the worst distance that either model has.
    let [a, b] = pair.map(|model| model.filled(2.0 * largest(pair) + 1.0));
    let (filled, direction) = (a.minus(&b), test.balance.signum());
    let seed_sd = [&a, &b].into_iter().filter_map(Observations::seed_sd).fold(0.0, f64::max);
    let lead = direction * average(filled.iter().copied());
    let reason = if p_holm >= ALPHA {
        Some("the test finds no consistent difference")
    } else if lead > 0.0 && lead <= seed_sd {
        Some("the difference is within the variation between seeds")
    } else if lead <= margin(&filled, [&a, &b], ALPHA / family as f64) {
        Some(
            "with these subjects and seeds, one of so many comparisons could differ as much by chance",
        )
    } else {
        None
    };
    let finite: Vec<_> =
        first.minus(second).into_iter().filter(|value| value.is_finite()).collect();
    Difference {
        difference: mean(finite.iter().copied()),
        interval: interval(&finite, &pair),
        finite: finite.len(),
        not_finite: first.subjects.len() - finite.len(),
        p: test.p,
        p_holm,
        verdict: match reason {
            Some(_) => Verdict::CannotTell,
            None if (direction > 0.0) == first.metric.is_share() => Verdict::Better,
            None => Verdict::Worse,
        },
        reason,
        these_weights_only: first.seeds().min(second.seeds()) == 1,
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
