//! The main table of a comparison, also while only some of a study's runs are finished.

use serde::Serialize;
use willis_imaging::Label;

use crate::comparison::{LabelResults, Results};
use crate::{Evaluation, Findings, Table};

/// How the models stand on one label of one set of cases.
#[derive(Clone, Debug, Serialize)]
pub struct Standings {
    pub(crate) table: Table,
    pub(crate) conclusions: Vec<String>,
}

impl Standings {
    pub(crate) fn of(label: &LabelResults, results: &Results) -> Self {
        Self { table: label.main_table(results), conclusions: label.conclusions() }
    }

    /// As in the report.
    pub fn at_end(findings: &Findings) -> Vec<Self> {
        let of_cases = |evaluation| {
            let results = Results::of(evaluation, &findings.labels);
            Vec::from_iter(results.labels.iter().map(|label| Self::of(label, &results)))
        };
        findings.evaluations.iter().flat_map(of_cases).collect()
    }

    /// Of models that each have cases of their own, which is why none is marked or called better.
    pub fn so_far(models: &[Evaluation], labels: &[Label]) -> Vec<Self> {
        let all: Vec<_> = models.iter().map(|own| Results::of(own, labels)).collect();
        let of_label = |(index, label): (usize, &Label)| {
            let of_model = |(results, model): (&Results, &Evaluation)| {
                let mut table = results.labels[index].main_table(results);
                table.header.splice(1..1, ["Subjects".into(), "Seeds".into()]);
                let counts = [results.subjects, model.rows[0].trials.len()];
                table.rows[0].splice(1..1, counts.map(|count| count.to_string()));
                table
            };
            let mut table = all.iter().zip(models).map(of_model).reduce(|mut whole, mut own| {
                whole.rows.append(&mut own.rows);
                whole
            })?;
            table.caption = format!(
                "{}, so far: each model on the cases of its finished runs, before post-processing",
                label.name
            );
            Some(Self { table, conclusions: Vec::new() })
        };
        labels.iter().enumerate().filter_map(of_label).collect()
    }
}
