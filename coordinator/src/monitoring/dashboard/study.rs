//! A study: its runs as a grid, and their curves on top of each other.

use maud::{Html, Output, ToHtml, html};
use serde::Serialize;
use tonic::Status;
use willis_proto::RunStatus;
use willis_report::Point;

use super::Visit;
use super::widgets::{Head, curve, distinct, duration, legend, link, path, plot, run_link, table};

#[derive(Serialize)]
pub struct StudyView {
    study: Head,
    runs: Vec<RunCurves>,
}

#[derive(Serialize)]
struct RunCurves {
    #[serde(flatten)]
    status: RunStatus,
    points: Vec<Point>,
}

pub async fn view(visit: &Visit, study: String) -> Result<StudyView, Status> {
    let opened = visit.open(&study).await?;
    let (study, histories) =
        (Head::new(visit, &opened), opened.histories(&opened.status.runs).await?);
    let runs = opened.status.runs.into_iter().zip(histories);
    let runs = runs.map(|(status, history)| RunCurves { status, points: history.points() });
    Ok(StudyView { study, runs: runs.collect() })
}

impl StudyView {
    fn grid(&self, models: &[&str]) -> Html {
        let (study, runs) = (&self.study.status.study, || self.runs.iter().map(|own| &own.status));
        let folds = distinct(runs().map(|run| run.fold));
        let titles: Vec<_> = folds.iter().map(|fold| format!("Fold {fold}")).collect();
        let header: Vec<_> =
            ["Model"].into_iter().chain(titles.iter().map(String::as_str)).collect();
        let rows = html! {
            @for &model in models {
                tr {
                    th.text scope="row" { (model) }
                    @for &fold in &folds {
                        td.text { @for run in runs().filter(|run| run.model == model && run.fold == fold) { (cell(study, run)) } }
                    }
                }
            }
        };
        html! { .runs { (table("Runs", &header, header.len(), rows)) } }
    }

    fn overlay(&self, caption: &str, models: &[&str], of: fn(&Point) -> Option<f64>) -> Html {
        let curves = self.runs.iter().map(|RunCurves { status, points }| {
            let series = models.iter().position(|&own| own == status.model).unwrap_or(0);
            curve(status.name(), series, points, of)
        });
        plot(caption, curves.collect())
    }
}

fn cell(study: &str, run: &RunStatus) -> Html {
    let words = match (&*run.state, run.seconds_left) {
        ("training", Some(left)) => {
            format!("{}%, {} left", 100 * run.step / run.steps.max(1), duration(left))
        }
        ("waiting", Some(left)) => format!("waiting, ends in {}", duration(left)),
        (state, _) => state.into(),
    };
    html! {
        a.run href=(run_link(study, run)) data-state=(run.state) title=(run.reason) aria-label={ (run.name()) ": " (words) } {
            small { "seed " (run.seed) } " " small { (words) }
            progress value=(run.step) max=(run.steps.max(1)) {}
        }
    }
}

impl ToHtml for StudyView {
    fn append_html_to(&self, output: &mut Output) {
        let study = &self.study.status.study;
        let models = distinct(self.runs.iter().map(|run| &*run.status.model));
        output.push(html! {
            (self.study.draw(None))
            @if self.runs.is_empty() {
                p.empty { "It has no runs to show." }
            } @else {
                (self.grid(&models))
                .plots {
                    (self.overlay("Training loss", &models, |point| Some(point.loss)))
                    (self.overlay("Quick validation Dice, on a few cases", &models, |point| point.validation_dice))
                }
                (legend(&models))
                .heading { h2 { "Comparison" } a href=(link(&["studies", study, "cases"])) { "Cases, worst first" } }
                // Its statistics take longer than all the rest.
                section #comparison data-source=(path(&["studies", study, "comparison"])) { p.empty { "Loading…" } }
            }
        });
    }
}
