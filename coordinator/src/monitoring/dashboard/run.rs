//! A run: its curves, its gangs and its log.

use maud::{Html, Output, ToHtml, html};
use serde::Serialize;
use tonic::Status;
use willis_proto::{LogLine, RunStatus};
use willis_report::{Point, Stretch};

use super::Visit;
use super::widgets::{Head, badge, curve, duration, legend, moment, plot, table};

const MOST_LINES: usize = 300;
const STEP_PARTS: [&str; 3] = ["data", "compute", "all-reduce"];

#[derive(Serialize)]
pub struct RunView {
    study: Head,
    run: RunStatus,
    points: Vec<Point>,
    generations: Vec<Stretch>,
    log: Vec<LogLine>,
}

pub async fn view(
    visit: &Visit,
    (study, model, fold, seed): (String, String, u64, u64),
) -> Result<RunView, Status> {
    let (opened, name) =
        (visit.open(&study).await?, RunStatus { model, fold, seed, ..Default::default() }.name());
    let run = opened.status.runs.iter().find(|own| own.name() == name);
    let run = run.ok_or_else(|| Status::not_found(format!("{study} has no run {name}")))?;
    let history = opened.histories(std::slice::from_ref(run)).await?.remove(0);
    Ok(RunView {
        study: Head::new(visit, &opened),
        run: run.clone(),
        points: history.points(),
        generations: history.stretches,
        log: opened.log(&name, MOST_LINES).await?,
    })
}

impl RunView {
    fn plots(&self) -> Html {
        let points = &self.points;
        let single = |caption: &str, of: fn(&Point) -> Option<f64>| {
            plot(caption, vec![curve(caption.into(), 0, points, of)])
        };
        let part = |index: usize| {
            let seconds = |own: &Point| {
                [own.data_seconds, own.compute_seconds, own.all_reduce_seconds][index]
            };
            curve(STEP_PARTS[index].into(), index, points, |own| Some(1000.0 * seconds(own)?))
        };
        html! {
            .plots {
                (single("Training loss", |own| Some(own.loss)))
                (single("Quick validation Dice, on a few cases", |own| own.validation_dice))
                (single("Learning rate", |own| own.learning_rate))
                (single("Samples per second", |own| own.samples_per_s))
                div { (plot("Milliseconds of a step", [0, 1, 2].map(part).into())) (legend(&STEP_PARTS)) }
            }
        }
    }

    fn gangs(&self) -> Html {
        let rows = html! {
            @for own in &self.generations {
                tr {
                    td.text { (own.generation) }
                    td.text.prose {
                        @for ((name, device), slots) in own.workers.iter().zip(&own.devices).zip(&own.slots) {
                            div { (name) " (" (device) "): " (slots) }
                        }
                    }
                    td.text { (moment(own.times[0])) }
                    td { (own.from_step + 1) " to " (own.to_step) }
                    td { (duration(own.times[1] - own.times[0])) }
                }
            }
        };
        table(
            "Gangs",
            &["Generation", "Workers, and their samples of a batch", "Began", "Steps", "Lasted"],
            3,
            rows,
        )
    }
}

impl ToHtml for RunView {
    fn append_html_to(&self, output: &mut Output) {
        let run = &self.run;
        output.push(html! {
            (self.study.draw(Some(&run.name())))
            dl.facts {
                div { dt { "This run" } dd #run-state { (badge(&run.state)) } }
                div { dt { "Step" } dd { (run.step) " of " (run.steps) } }
                @if let Some(loss) = run.loss { div { dt { "Loss" } dd { (format!("{loss:.4}")) } } }
                @if let Some(speed) = run.samples_per_s { div { dt { "Samples per second" } dd { (format!("{speed:.1}")) } } }
                @if let Some(left) = run.seconds_left { div { dt { "Time left" } dd { (duration(left)) } } }
                @if let Some(step) = run.resumed_from { div { dt { "Resumed from step" } dd { (step) } } }
            }
            @if !run.reason.is_empty() { p.reason.failed[run.state == "failed"] { (run.reason) } }
            (self.plots())
            h2 { "Its gangs" }
            @if self.generations.is_empty() { p.empty { "No step of it has been kept." } } @else { (self.gangs()) }
            h2 { "Log" }
            @if self.log.is_empty() { p.empty { "Nothing has been logged." } } @else {
                .log tabindex="0" role="region" aria-label="Log" {
                    div {
                        @for line in &self.log {
                            p data-level=(line.level) {
                                (moment(line.time as f64 / 1e6)) " "
                                @if line.level != "INFO" { b { (line.level) } " " }
                                @if let Some(worker) = &line.worker { (worker) ": " }
                                (line.message)
                            }
                        }
                    }
                }
            }
        });
    }
}
