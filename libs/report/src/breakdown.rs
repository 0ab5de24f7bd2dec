//! Dice within groups of cases.

use std::collections::BTreeSet;

use serde::Serialize;
use willis_imaging::percentile;
use willis_scoring::Metric;
use willis_scoring::statistics::Estimate;

use crate::Evaluation;
use crate::tables::number;

/// The names of the groups by lesion count, each with its least count.
const COUNTS: [(&str, usize); 4] = [("0", 0), ("1", 1), ("2 to 5", 2), ("6 or more", 6)];

#[derive(Serialize)]
pub(crate) struct Breakdown {
    pub by: &'static str,
    /// Those that have cases.
    pub groups: Vec<Group>,
}

#[derive(Serialize)]
pub(crate) struct Group {
    pub name: String,
    pub subjects: usize,
    /// In the order of the models.
    pub dice: Vec<Estimate>,
}

/// By the truth's volume, in thirds; by its number of lesions; and by site, if any is known.
pub(crate) fn breakdowns(evaluation: &Evaluation, label: u16) -> Vec<Breakdown> {
    let truth: Vec<_> =
        evaluation.rows[0].trials[0].cases.iter().map(|case| &case.labels[&label]).collect();
    let breakdown = |by, names: Vec<String>, group_of: &dyn Fn(usize) -> usize| {
        let group = |(index, name)| {
            let subjects = evaluation.by_subject(|case| group_of(case) == index);
            let dice = evaluation
                .rows
                .iter()
                .map(|row| evaluation.observe(row, label, Metric::Dice, &subjects).estimate());
            Group { name, subjects: subjects.len(), dice: dice.collect() }
        };
        Breakdown {
            by,
            groups: names
                .into_iter()
                .enumerate()
                .map(group)
                .filter(|own| own.subjects > 0)
                .collect(),
        }
    };

    let volumes = || truth.iter().map(|case| case.volume_truth_ml).filter(|&volume| volume > 0.0);
    let thirds = [1.0, 2.0]
        .map(|third| volumes().next().map_or(0.0, |_| percentile(volumes(), third * 100.0 / 3.0)));
    let [low, high] = thirds.map(number);
    let names = vec![
        "none".into(),
        format!("up to {low} mL"),
        format!("{low} to {high} mL"),
        format!("over {high} mL"),
    ];
    let mut all = vec![
        breakdown("true volume", names, &|case| {
            [0.0, thirds[0], thirds[1]]
                .iter()
                .filter(|&&edge| truth[case].volume_truth_ml > edge)
                .count()
        }),
        breakdown(
            "number of true components",
            COUNTS.map(|(name, _)| name.into()).into(),
            &|case| {
                COUNTS.partition_point(|&(_, least)| least <= truth[case].lesions.lesions_truth) - 1
            },
        ),
    ];
    let sites: Vec<_> =
        BTreeSet::from_iter(evaluation.cases.iter().map(|case| &case.site)).into_iter().collect();
    if sites != [&None] {
        let names = sites.iter().map(|site| site.as_deref().unwrap_or("unknown").into()).collect();
        all.push(breakdown("site", names, &|case| {
            sites.partition_point(|&site| *site < evaluation.cases[case].site)
        }));
    }
    all
}
