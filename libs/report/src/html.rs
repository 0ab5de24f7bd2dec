//! The report as one page, without scripts or outside requests.

use maud::{DOCTYPE, Html, Output, ToHtml, html};
use willis_scoring::Metric;

use crate::comparison::{LabelResults, Results};
use crate::{Comparison, Picture, Role, Standings, Table, plots};

/// The style sheet of all that this crate draws.
pub const STYLE: &str = include_str!("style.css");
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

/// A whole page in the report's style.
pub(crate) fn document(title: &str, body: &Html) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                title { (title) }
                style { (Html::from_already_escaped_const(STYLE)) }
            }
            body { (body) }
        }
    };
    page.into_string()
}

pub(crate) fn page(comparison: &Comparison) -> String {
    let findings = comparison.findings;
    let body = html! {
        h1 { (comparison.study) }
        p.quiet { "On " (findings.data) ", " (findings.split) ". " (comparison.legend()) }
        (list("notes", &comparison.notes))
        @if comparison.evaluations.is_empty() { p { "Every case was trained on, so none is scored." } }
        @for (index, results) in comparison.evaluations.iter().enumerate() { (evaluation(results, index)) }
        h2 { "Training and data" }
        @if let Some(own) = findings.cost_table() { (table(&own)) }
        .plots {
            @for model in &findings.models { (plots::losses(model)) }
            (plots::histogram(&findings.slice_components))
        }
        h2 { "Methods" }
        p { (comparison.methods) }
    };
    document(&findings.study, &body)
}

fn list(class: &str, items: &[String]) -> Html {
    html! { @if !items.is_empty() { ul class=(class) { @for item in items { li { (item) } } } } }
}

fn table(table: &Table) -> Html {
    let is_text = |column| column < table.text_columns;
    html! {
        .scroll {
            table {
                caption { (table.caption) }
                thead { tr { @for (column, title) in table.header.iter().enumerate() { th.text[is_text(column)] scope="col" { (title) } } } }
                tbody {
                    @for (row, cells) in table.rows.iter().enumerate() {
                        tr {
                            @for (column, cell) in cells.iter().enumerate() {
                                td.text[is_text(column)].best[table.best.contains(&[row, column])] { (cell) }
                            }
                        }
                    }
                }
            }
        }
    }
}

impl ToHtml for Standings {
    fn append_html_to(&self, output: &mut Output) {
        output.push(html! { (table(&self.table)) (list("verdicts", &self.conclusions)) });
    }
}

fn evaluation(results: &Results, number: usize) -> Html {
    let pictures = &results.evaluation.pictures;
    html! {
        @for label in &results.labels {
            h2 { (results.title) ": " (label.name) }
            (Standings::of(label, results))
            .plots { (interval_plots(label)) }
            @for own in label.score_tables(results) { (table(&own)) }
            details {
                summary { "Every interval and every verdict" }
                @for own in label.statistics_tables(results) { (table(&own)) }
            }
        }
        @if let Some(own) = results.labels_table() {
            h2 { (results.title) ": all labels" }
            (table(&own))
        }
        @if !pictures.is_empty() {
            h2 { (results.title) ": best, median and worst cases" }
            p.quiet {
                "The axial slice with the most labelled voxels, front upwards, under each model's first seed. "
                (Picture::legend())
            }
            @for (index, picture) in pictures.iter().enumerate() { (picture.draw(&format!("slice-{number}-{index}"))) }
        }
    }
}

fn interval_plots(label: &LabelResults) -> Html {
    let models = label.models.iter().filter(|row| row.role != Role::Reference).filter_map(|row| {
        let dice = &row.metrics[&Metric::Dice];
        Some((row.model.to_owned(), dice.mean?, dice.interval))
    });
    let pairs =
        label.comparisons.iter().filter(|pair| pair.metric == Metric::Dice).filter_map(|pair| {
            Some((
                format!("{} − {}", pair.first, pair.second),
                pair.difference.difference?,
                pair.difference.interval,
            ))
        });
    let (models, pairs): (Vec<_>, Vec<_>) = (models.collect(), pairs.collect());
    html! {
        (plots::intervals("Means with 95% intervals", "volume Dice", &models, None))
        @if !pairs.is_empty() {
            (plots::intervals("Paired differences with 95% intervals", "difference in volume Dice", &pairs, Some(0.0)))
        }
    }
}
