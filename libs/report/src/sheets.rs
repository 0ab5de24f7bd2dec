//! CSV files. Numbers keep all their digits; an undefined one is empty, and infinity is `inf`.

use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::comparison::DICE_VARIANTS;
use crate::{Comparison, Findings};

/// A CSV file in which no text is a formula to a spreadsheet.
pub struct Sheet(csv::Writer<Vec<u8>>);

impl Sheet {
    /// With this first row.
    pub fn new(header: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let mut sheet = Self(csv::Writer::from_writer(Vec::new()));
        sheet.push(header);
        sheet
    }

    /// Adds a row as long as the first. A cell that starts like a formula gets a leading `'`.
    pub fn push(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        let guarded = |cell: &str| {
            let is_formula = cell.starts_with(['=', '+', '-', '@', '\t', '\r'])
                && !cell.parse().is_ok_and(f64::is_finite);
            format!("{}{cell}", if is_formula { "'" } else { "" })
        };
        self.0
            .write_record(cells.into_iter().map(|cell| guarded(cell.as_ref())))
            .expect("rows are equally long");
    }

    /// The file.
    pub fn finish(self) -> Vec<u8> {
        self.0.into_inner().expect("memory takes any write")
    }
}

type Record = Map<String, Value>;

/// Some keys, and then the fields of a value. An interval becomes its two ends.
fn record(keys: Value, figures: impl Serialize) -> Record {
    let (Value::Object(mut record), Value::Object(figures)) = (keys, json!(figures)) else {
        unreachable!("both are objects")
    };
    for (key, value) in figures {
        match &*key {
            "interval" => record.extend([
                ("interval_low".into(), value[0].clone()),
                ("interval_high".into(), value[1].clone()),
            ]),
            _ => record.extend([(key, value)]),
        }
    }
    record
}

/// The first record's keys are the columns. Without records, the two that every sheet has remain.
fn sheet(records: impl Iterator<Item = Record>) -> Vec<u8> {
    let mut records = records.peekable();
    let columns = records
        .peek()
        .map(|first| Vec::from_iter(first.keys().cloned()))
        .unwrap_or(["cases", "label"].map(String::from).into());
    let mut sheet = Sheet::new(&columns);
    for mut record in records {
        sheet.push(columns.iter().map(|key| match record.remove(key) {
            None | Some(Value::Null) => String::new(),
            Some(Value::String(text)) => text,
            Some(value) => value.to_string(),
        }));
    }
    sheet.finish()
}

pub(crate) fn summary(comparison: &Comparison) -> Vec<u8> {
    let mut records = Vec::new();
    for results in &comparison.evaluations {
        for (label, row) in
            results.labels.iter().flat_map(|label| label.models.iter().map(move |row| (label, row)))
        {
            let keys = |metric| json!({ "cases": results.title, "label": label.label, "name": label.name, "model": row.model, "metric": metric });
            records.extend(
                row.metrics
                    .iter()
                    .map(|(metric, estimate)| record(keys(metric.to_string()), estimate)),
            );
            records.extend(
                DICE_VARIANTS
                    .map(|[key, _]| record(keys(key.into()), json!({ "mean": row.dice[key] }))),
            );
        }
    }
    sheet(records.into_iter())
}

pub(crate) fn comparisons(comparison: &Comparison) -> Vec<u8> {
    sheet(comparison.evaluations.iter().flat_map(|results| {
        results.labels.iter().flat_map(|label| {
            let keys = json!({ "cases": results.title, "label": label.label, "name": label.name });
            label.comparisons.iter().map(move |pair| record(keys.clone(), pair))
        })
    }))
}

pub(crate) fn cases(findings: &Findings) -> Vec<u8> {
    sheet(findings.evaluations.iter().flat_map(|evaluation| {
        let trials = evaluation.rows.iter().flat_map(|row| row.trials.iter().map(move |trial| (row, trial)));
        trials.flat_map(move |(row, trial)| {
            evaluation.cases.iter().zip(&trial.cases).flat_map(move |(case, scores)| {
                scores.labels.iter().map(move |(label, figures)| {
                    let keys = json!({
                        "cases": evaluation.title, "model": row.name, "seed": trial.seed, "fold": case.fold,
                        "case": case.id, "subject": case.subject, "site": case.site, "label": label,
                    });
                    record(keys, figures)
                })
            })
        })
    }))
}
