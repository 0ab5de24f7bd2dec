//! The report's tables, apart from any format.

use serde::Serialize;
use willis_scoring::Metric;
use willis_scoring::statistics::Estimate;

use crate::comparison::{DICE_VARIANTS, LabelResults, Results, RowResults};
use crate::{Findings, Role, TrainedModel};

const UNDEFINED: &str = "undefined";

/// Cells of plain text.
#[derive(Clone, Debug, Serialize)]
pub struct Table {
    /// What it shows.
    pub caption: String,
    /// Of each column.
    pub header: Vec<String>,
    /// The first columns, which hold no numbers.
    pub text_columns: usize,
    /// By row and column.
    pub rows: Vec<Vec<String>>,
    /// The row and column of each best value.
    pub(crate) best: Vec<[usize; 2]>,
}

/// With three digits that count, but no more than three decimals.
pub(crate) fn number(value: f64) -> String {
    let decimals = [1.0, 10.0, 100.0].iter().filter(|&&limit| value.abs() < limit).count();
    format!("{value:.decimals$}")
}

fn maybe(value: Option<f64>) -> String {
    value.map_or(UNDEFINED.into(), number)
}

pub(crate) fn signed(value: Option<f64>) -> String {
    format!("{}{}", if value >= Some(0.0) { "+" } else { "" }, maybe(value))
}

pub(crate) fn interval(ends: Option<[f64; 2]>) -> String {
    ends.map_or(UNDEFINED.into(), |[low, high]| format!("{} to {}", number(low), number(high)))
}

pub(crate) fn p_value(p: f64) -> String {
    if p < 0.001 { "< 0.001".into() } else { format!("{p:.3}") }
}

/// Like `0.812 (0.104)`, followed by the subjects that the mean leaves out.
fn mean_and_sd(own: &Estimate) -> String {
    let mean = own.mean.map(|mean| {
        number(mean) + &own.sd.map_or(String::new(), |sd| format!(" ({})", number(sd)))
    });
    let others = [(own.infinite, "infinite"), (own.undefined, UNDEFINED)]
        .into_iter()
        .filter(|own| own.0 > 0);
    mean.into_iter()
        .chain(others.map(|(count, kind)| format!("{count} {kind}")))
        .collect::<Vec<_>>()
        .join("; ")
}

/// Its title, and for each row its cell and a merit by which to find the best.
struct Column(String, Vec<(String, Option<[f64; 2]>)>);

impl Table {
    fn new(caption: String, header: &[&str], text_columns: usize, rows: Vec<Vec<String>>) -> Self {
        Self {
            caption,
            header: header.iter().map(|&title| title.into()).collect(),
            text_columns,
            rows,
            best: Vec::new(),
        }
    }

    fn of_models(
        caption: String,
        models: &[RowResults],
        columns: impl IntoIterator<Item = Column>,
    ) -> Self {
        let mut table = Self::new(
            caption,
            &["Model"],
            1,
            models.iter().map(|own| vec![own.model.into()]).collect(),
        );
        let rivals: Vec<_> =
            (0..models.len()).filter(|&row| models[row].role != Role::Reference).collect();
        for Column(title, cells) in columns {
            let merit = |row: usize| cells[row].1;
            let is_best = |&&row: &&usize| {
                rivals.len() > 1
                    && merit(row).is_some()
                    && rivals.iter().all(|&other| merit(row) >= merit(other))
            };
            table.best.extend(rivals.iter().filter(is_best).map(|&row| [row, table.header.len()]));
            table.header.push(title);
            table.rows.iter_mut().zip(cells).for_each(|(row, cell)| row.push(cell.0));
        }
        table
    }
}

fn dice_cell(dice: Option<f64>) -> (String, Option<[f64; 2]>) {
    (dice.map_or(UNDEFINED.into(), |dice| format!("{dice:.4}")), dice.map(|dice| [dice, 0.0]))
}

impl LabelResults<'_> {
    fn caption(&self, results: &Results, subject: &str) -> String {
        format!("{}, {}, {} subjects: {subject}", results.title, self.name, results.subjects)
    }

    fn variant(&self, [key, title]: [&str; 2]) -> Column {
        Column(title.into(), self.models.iter().map(|own| dice_cell(own.dice[key])).collect())
    }

    fn metric(&self, metric: Metric) -> Column {
        let cell = |own: &Estimate| {
            let merit = own
                .mean
                .map(|mean| [-(own.infinite as f64), if metric.is_share() { mean } else { -mean }]);
            (mean_and_sd(own), merit)
        };
        Column(
            metric.title().into(),
            self.models.iter().map(|own| cell(&own.metrics[&metric])).collect(),
        )
    }

    pub(crate) fn main_table(&self, results: &Results) -> Table {
        let of_dice = |title: &str, cell: fn(&Estimate) -> String| {
            Column(
                title.into(),
                self.models.iter().map(|own| (cell(&own.metrics[&Metric::Dice]), None)).collect(),
            )
        };
        let mut columns: Vec<_> = DICE_VARIANTS[..3].iter().map(|&own| self.variant(own)).collect();
        columns.extend([
            self.metric(Metric::Dice),
            of_dice("95% interval", |own| interval(own.interval)),
            of_dice("SD of seeds", |own| own.seed_sd.map_or("-".into(), number)),
        ]);
        columns.extend([Metric::Hd95, Metric::LesionF1].map(|metric| self.metric(metric)));
        Table::of_models(
            self.caption(
                results,
                "Dice pooled over voxels and axial slices, then mean (SD) over subjects",
            ),
            &self.models,
            columns,
        )
    }

    /// The layouts of the stroke paper and of CATS v2's, the lesion scores, and the breakdowns.
    pub(crate) fn score_tables(&self, results: &Results) -> Vec<Table> {
        use Metric::*;
        let table = |subject: &str, columns: Vec<Column>| {
            Table::of_models(self.caption(results, subject), &self.models, columns)
        };
        let metrics =
            |metrics: &[Metric]| metrics.iter().map(|&metric| self.metric(metric)).collect();
        let mut tables = vec![
            table(
                "Dice, by way of averaging; a null slice is empty in both masks",
                DICE_VARIANTS.map(|own| self.variant(own)).into(),
            ),
            table(
                "overlap and surface distances, mean (SD)",
                metrics(&[Dice, Asd, Assd, Hd95, Nsd1mm, Nsd2mm]),
            ),
            table(
                "lesions, mean (SD)",
                metrics(&[LesionF1, LesionCountDifference, AbsVolumeDifferenceMl]),
            ),
        ];
        for breakdown in self.breakdowns.iter().filter(|own| own.groups.len() > 1) {
            let columns = breakdown.groups.iter().map(|group| {
                let cells = group
                    .dice
                    .iter()
                    .map(|own| (mean_and_sd(own), own.mean.map(|mean| [mean, 0.0])));
                Column(format!("{} (n = {})", group.name, group.subjects), cells.collect())
            });
            tables.push(table(
                &format!("volume Dice by {}, mean (SD)", breakdown.by),
                columns.collect(),
            ));
        }
        tables
    }

    /// Every metric's interval, and every verdict.
    pub(crate) fn statistics_tables(&self, results: &Results) -> Vec<Table> {
        let estimate = |metric: Metric, row: &RowResults| {
            let own = &row.metrics[&metric];
            let seeds = own.seed_sd.map_or("-".into(), number);
            vec![
                metric.title().into(),
                row.model.into(),
                mean_and_sd(own),
                maybe(own.median),
                interval(own.interval),
                seeds,
            ]
        };
        let estimates = Metric::ALL
            .iter()
            .flat_map(|&metric| self.models.iter().map(move |row| estimate(metric, row)));
        let verdicts = self.comparisons.iter().map(|pair| {
            let own = &pair.difference;
            let verdict = format!(
                "{}{}",
                own.verdict,
                if own.these_weights_only { " (these weights)" } else { "" }
            );
            let figures = [
                signed(own.difference),
                interval(own.interval),
                own.not_finite.to_string(),
                p_value(own.p_holm),
            ];
            [pair.metric.title(), pair.first, pair.second, &verdict]
                .map(String::from)
                .into_iter()
                .chain(figures)
                .collect()
        });
        let tables = [
            Table::new(
                self.caption(results, "every metric with its interval"),
                &["Metric", "Model", "Mean (SD)", "Median", "95% interval", "SD of seeds"],
                2,
                estimates.collect(),
            ),
            Table::new(
                self.caption(results, "paired differences, first less second"),
                &[
                    "Metric",
                    "First",
                    "Second",
                    "The first is",
                    "Difference",
                    "95% interval",
                    "Not finite",
                    "Corrected p",
                ],
                4,
                verdicts.collect(),
            ),
        ];
        tables.into_iter().filter(|table| !table.rows.is_empty()).collect()
    }
}

impl Results<'_> {
    /// Volume Dice label by label, if there are several.
    pub(crate) fn labels_table(&self) -> Option<Table> {
        let models = &self.labels[0].models;
        let dice = |label: &LabelResults, row: usize| label.models[row].dice["volume_dice"];
        let each = self.labels.iter().map(|label| {
            Column(
                label.name.into(),
                (0..models.len()).map(|row| dice_cell(dice(label, row))).collect(),
            )
        });
        let mean = |row| {
            self.labels
                .iter()
                .map(|label| dice(label, row))
                .sum::<Option<f64>>()
                .map(|sum| sum / self.labels.len() as f64)
        };
        let columns = each.chain([Column(
            "Mean".into(),
            (0..models.len()).map(|row| dice_cell(mean(row))).collect(),
        )]);
        (self.labels.len() > 1).then(|| {
            Table::of_models(
                format!("{}: volume Dice by label, over cases", self.title),
                models,
                columns,
            )
        })
    }
}

impl Findings {
    /// What each model's training took, if any was trained.
    pub(crate) fn cost_table(&self) -> Option<Table> {
        let row = |model: &TrainedModel| {
            let histories = || model.runs.iter().map(|run| &run.history);
            let devices: std::collections::BTreeSet<_> =
                model.stretches().flat_map(|own| &own.devices).map(String::as_str).collect();
            let hours = histories().map(|own| own.device_seconds).sum::<f64>() / 3600.0;
            let peak = histories().map(|own| own.peak_memory_mib).max().unwrap_or(0);
            let words = [
                model.name.clone(),
                model.architecture.clone(),
                model.recipe.clone(),
                Vec::from_iter(devices).join(", "),
            ];
            let counts = [model.runs.len() as u64, model.steps(), model.samples_seen()]
                .map(|count| count.to_string());
            words.into_iter().chain(counts).chain([number(hours), peak.to_string()]).collect()
        };
        let header = [
            "Model",
            "Network",
            "Recipe",
            "Device",
            "Runs",
            "Steps a run",
            "Samples a run",
            "Device-hours",
            "Peak MiB a worker",
        ];
        (!self.models.is_empty()).then(|| {
            Table::new(
                "Training and its cost".into(),
                &header,
                4,
                self.models.iter().map(row).collect(),
            )
        })
    }
}
