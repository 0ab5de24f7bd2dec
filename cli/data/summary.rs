//! The range of a dataset's shapes, spacings and lesion sizes.

use std::collections::BTreeMap;

use serde::Serialize;
use willis_dataset::{Dataset, Look};
use willis_imaging::{Label, percentile};

use super::Checked;
use crate::output::table;

const AXES: [&str; 3] = ["left to right", "back to front", "bottom to top"];

/// Field names are the keys of the JSON output.
#[derive(Serialize)]
pub struct Summary {
    /// Along each of [`AXES`], however the files store them.
    shape: [Option<Range>; 3],
    /// Likewise, in millimetres.
    spacing: [Option<Range>; 3],
    /// By value.
    labels: BTreeMap<u16, Sizes>,
}

#[derive(Serialize)]
struct Sizes {
    name: String,
    /// Of the cases that have the label.
    case_ml: Option<Range>,
    /// Of its separate pieces.
    lesion_ml: Option<Range>,
}

#[derive(Clone, Copy, Serialize)]
struct Range {
    count: usize,
    min: f64,
    median: f64,
    max: f64,
}

impl Range {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let values = Some(Vec::from_iter(values)).filter(|values| !values.is_empty())?;
        let [min, median, max] =
            [0.0, 50.0, 100.0].map(|own| percentile(values.iter().copied(), own));
        Some(Self { count: values.len(), min, median, max })
    }
}

impl Summary {
    pub fn of(dataset: &Dataset, cases: &[Checked]) -> Self {
        // A look's triples start with the axis that runs upwards.
        let per_axis = |measure: fn(&Look, usize) -> f64| {
            [2, 1, 0].map(|axis| Range::of(cases.iter().map(|(_, own)| measure(&own.0.look, axis))))
        };
        let sizes = |(index, label): (usize, &Label)| {
            let lesions =
                cases.iter().map(|(_, own)| &own.1.lesions[index]).filter(|own| !own.is_empty());
            let case_ml = Range::of(lesions.clone().map(|own| own.iter().sum()));
            let lesion_ml = Range::of(lesions.flatten().copied());
            (label.value, Sizes { name: label.name.clone(), case_ml, lesion_ml })
        };
        Self {
            shape: per_axis(|look, axis| look.extent[axis] as f64),
            spacing: per_axis(|look, axis| look.spacing[axis]),
            labels: dataset.labelling.labels.iter().enumerate().map(sizes).collect(),
        }
    }

    pub fn table(&self) -> String {
        let mut ranges = Vec::new();
        for (measure, own) in [("voxels", self.shape), ("spacing (mm)", self.spacing)] {
            ranges.extend(AXES.map(|axis| format!("{measure}, {axis}")).into_iter().zip(own));
        }
        for Sizes { name, case_ml, lesion_ml } in self.labels.values() {
            ranges.push((format!("{name} in a case (mL)"), *case_ml));
            ranges.push((format!("{name} in one piece (mL)"), *lesion_ml));
        }
        let row = |(title, range): (String, Option<Range>)| {
            let figures = range.iter().flat_map(|own| [own.min, own.median, own.max]);
            let figures = figures.map(|own| ((own * 1000.0).round() / 1000.0).to_string());
            [title, range.map_or(0, |own| own.count).to_string()]
                .into_iter()
                .chain(figures)
                .collect()
        };
        table(&["", "count", "least", "median", "most"], 1, ranges.into_iter().map(row))
    }
}
