//! What a study's findings show. Field names are the keys of `report.json`.

use std::collections::BTreeMap;

use serde::Serialize;
use willis_imaging::{Connectivity, Label};
use willis_scoring::statistics::{Difference, Estimate, Observations, Subject, average, compare};
use willis_scoring::{DatasetFigures, Metric};

use crate::breakdown::{Breakdown, breakdowns};
use crate::{Evaluation, Findings, Role, Row, Trial, prose};

/// The stroke paper's four ways to average Dice, and then those of slices in all planes: each one's
/// key and title.
pub(crate) const DICE_VARIANTS: [[&str; 2]; 6] = [
    ["aggregated_dice", "Aggregated"],
    ["slice_dice_with_null", "Slices, with null"],
    ["slice_dice_without_null", "Slices, without null"],
    ["volume_dice", "Volume, over cases"],
    ["slice_dice_with_null_all_planes", "All planes, with null"],
    ["slice_dice_without_null_all_planes", "All planes, without null"],
];

/// The statistics of a study.
#[derive(Serialize)]
pub struct Comparison<'a> {
    #[serde(skip)]
    pub(crate) findings: &'a Findings,
    pub(crate) study: &'a str,
    pub(crate) version: &'a str,
    pub(crate) data_digest: &'a str,
    pub(crate) connectivity: Connectivity,
    pub(crate) methods: String,
    /// How the models differed in more than their networks.
    pub(crate) notes: Vec<String>,
    pub(crate) evaluations: Vec<Results<'a>>,
}

#[derive(Serialize)]
pub(crate) struct Results<'a> {
    #[serde(skip)]
    pub evaluation: &'a Evaluation,
    pub title: &'a str,
    pub subjects: usize,
    pub labels: Vec<LabelResults<'a>>,
}

#[derive(Serialize)]
pub(crate) struct LabelResults<'a> {
    pub label: u16,
    pub name: &'a str,
    pub models: Vec<RowResults<'a>>,
    pub comparisons: Vec<Paired<'a>>,
    pub breakdowns: Vec<Breakdown>,
    /// What the choice of a Dice figure hides.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub(crate) struct RowResults<'a> {
    pub model: &'a str,
    pub role: Role,
    /// Of all cases, by the keys of [`DICE_VARIANTS`]; the mean over the seeds.
    pub dice: BTreeMap<&'static str, Option<f64>>,
    pub metrics: BTreeMap<Metric, Estimate>,
}

#[derive(Serialize)]
pub(crate) struct Paired<'a> {
    pub first: &'a str,
    pub second: &'a str,
    pub metric: Metric,
    #[serde(flatten)]
    pub difference: Difference,
}

impl<'a> Comparison<'a> {
    /// Computes every statistic.
    pub fn of(findings: &'a Findings) -> Self {
        Self {
            findings,
            study: &findings.study,
            version: &findings.version,
            data_digest: &findings.data_digest,
            connectivity: findings.connectivity,
            methods: prose::methods(findings),
            notes: prose::unequal_terms(findings),
            evaluations: findings
                .evaluations
                .iter()
                .map(|own| Results::of(own, &findings.labels))
                .collect(),
        }
    }
}

impl Evaluation {
    /// The indices of each subject's cases, among those that pass a test.
    pub(crate) fn by_subject(&self, is_included: impl Fn(usize) -> bool) -> Vec<Vec<usize>> {
        let mut subjects: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (index, case) in self.cases.iter().enumerate().filter(|(index, _)| is_included(*index))
        {
            subjects.entry(&case.subject).or_default().push(index);
        }
        subjects.into_values().collect()
    }

    /// A subject with several cases has their mean.
    pub(crate) fn observe(
        &self,
        row: &Row,
        label: u16,
        metric: Metric,
        subjects: &[Vec<usize>],
    ) -> Observations {
        let subject = |cases: &Vec<usize>| {
            let under = |trial: &Trial| {
                average(cases.iter().map(|&case| metric.of(&trial.cases[case].labels[&label])))
            };
            Subject {
                fold: self.cases[cases[0]].fold.unwrap_or(0),
                by_seed: row.trials.iter().map(under).collect(),
            }
        };
        Observations { metric, subjects: subjects.iter().map(subject).collect() }
    }
}

impl<'a> Results<'a> {
    pub fn of(evaluation: &'a Evaluation, labels: &'a [Label]) -> Self {
        let (rows, subjects) = (&evaluation.rows, evaluation.by_subject(|_| true));
        let compared: Vec<_> =
            (0..rows.len()).filter(|&row| rows[row].role != Role::Reference).collect();
        let pairs: Vec<_> = compared
            .iter()
            .flat_map(|&a| compared.iter().filter(move |&&b| a < b).map(move |&b| [a, b]))
            .collect();
        let mut results: Vec<_> =
            labels.iter().map(|label| LabelResults::new(evaluation, label)).collect();
        for metric in Metric::ALL {
            let observe = |label: &Label| {
                Vec::from_iter(
                    rows.iter().map(|row| evaluation.observe(row, label.value, metric, &subjects)),
                )
            };
            let observed: Vec<_> = labels.iter().map(observe).collect();
            // One family: a false verdict on any label would be reported as one.
            let family: Vec<_> = observed
                .iter()
                .flat_map(|rows| pairs.iter().map(|pair| pair.map(|row| &rows[row])))
                .collect();
            let mut differences = compare(&family).into_iter();
            for (results, observed) in results.iter_mut().zip(&observed) {
                for (row, observed) in results.models.iter_mut().zip(observed) {
                    row.metrics.insert(metric, observed.estimate());
                }
                for (&[a, b], difference) in pairs.iter().zip(&mut differences) {
                    results.comparisons.push(Paired {
                        first: &rows[a].name,
                        second: &rows[b].name,
                        metric,
                        difference,
                    });
                }
            }
        }
        Self { evaluation, title: &evaluation.title, subjects: subjects.len(), labels: results }
    }
}

impl<'a> LabelResults<'a> {
    /// Without the metrics yet.
    fn new(evaluation: &'a Evaluation, label: &'a Label) -> Self {
        let variants = |trial: &Trial| {
            let all = DatasetFigures::of(&Vec::from_iter(
                trial.cases.iter().map(|case| &case.labels[&label.value]),
            ));
            serde_json::to_value(all).expect("it has only text for keys")
        };
        let of_row = |row: &'a Row| {
            let seeds: Vec<_> = row.trials.iter().map(variants).collect();
            let over_seeds = |key| {
                Some(average(seeds.iter().filter_map(|own| own[key].as_f64())))
                    .filter(|mean| !mean.is_nan())
            };
            let dice = DICE_VARIANTS.map(|[key, _]| (key, over_seeds(key))).into();
            RowResults { model: &row.name, role: row.role, dice, metrics: BTreeMap::new() }
        };
        let models: Vec<_> = evaluation.rows.iter().map(of_row).collect();
        Self {
            label: label.value,
            name: &label.name,
            notes: prose::dice_notes(&models),
            models,
            comparisons: Vec::new(),
            breakdowns: breakdowns(evaluation, label.value),
        }
    }
}
