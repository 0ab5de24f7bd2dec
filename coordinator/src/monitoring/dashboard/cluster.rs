//! The studies, the workers, and what waits for them.

use std::time::Instant;

use maud::{Html, Output, ToHtml, html};
use serde::Serialize;
use tonic::Status;
use willis_proto::{StudyStatus, WorkerStatus};

use super::Visit;
use super::widgets::{badge, distinct, duration, link, moment, runs_done, table};

#[derive(Serialize)]
pub struct ClusterView {
    studies: Vec<StudyStatus>,
    workers: Vec<WorkerStatus>,
    queue: Vec<Waiting>,
}

/// The runs of a study that wait for one reason.
#[derive(Serialize)]
struct Waiting {
    study: String,
    runs: usize,
    first: String,
    reason: String,
}

pub async fn view(visit: &Visit, (): ()) -> Result<ClusterView, Status> {
    let (all, mut queue) = (&visit.dashboard.studies, Vec::new());
    for StudyStatus { study, runs, .. } in all.under_way(&visit.caller).await {
        let waiting = || runs.iter().filter(|run| run.state == "waiting");
        for reason in distinct(waiting().map(|run| &run.reason)) {
            let alike: Vec<_> = waiting().filter(|run| run.reason == *reason).collect();
            let (study, reason) = (study.clone(), reason.clone());
            queue.push(Waiting { study, runs: alike.len(), first: alike[0].name(), reason });
        }
    }
    let mut studies = all.summaries(&visit.caller);
    studies.sort_by_key(|own| (own.has_ended(), std::cmp::Reverse(own.submitted)));
    Ok(ClusterView { studies, workers: all.cluster().look().workers(Instant::now()), queue })
}

fn study_link(study: &str) -> Html {
    html! { a href=(link(&["studies", study])) { (study) } }
}

impl ToHtml for ClusterView {
    fn append_html_to(&self, output: &mut Output) {
        let studies = html! {
            @for own in &self.studies {
                tr {
                    td.text { (study_link(&own.study)) }
                    td.text { (badge(&own.state)) }
                    td.text { (own.owner) }
                    td.text { (moment(own.submitted as f64)) }
                    td.text.prose { (runs_done(own)) @if !own.reason.is_empty() { .quiet.brief { (own.reason) } } }
                    td { (own.workers) }
                    td { (own.seconds_left.map(duration).unwrap_or_default()) }
                }
            }
        };
        let workers = html! {
            @for own in &self.workers {
                tr {
                    td.text { (own.name) }
                    td.text { (badge(&own.state)) }
                    td.text.prose { @if !own.study.is_empty() { (study_link(&own.study)) " " (own.run) } }
                    td.text { (own.device) @if own.model != own.device { ", " (own.model) } }
                    td { (own.threads) }
                    td { (format!("{:.1} GiB", own.memory_mib as f64 / 1024.0)) }
                }
            }
        };
        let queue = html! {
            @for own in &self.queue {
                tr {
                    td.text { (study_link(&own.study)) }
                    td.text { (own.first) @if own.runs > 1 { " and " (own.runs - 1) " more" } }
                    td.text.prose { (own.reason) }
                }
            }
        };
        output.push(html! {
            h1 { "Cluster" }
            h2 { "Studies" }
            @if self.studies.is_empty() {
                p.empty { "There is no study yet. " code { "willis submit STUDY.toml" } " starts one." }
            } @else {
                (table("Studies", &["Study", "State", "Owner", "Submitted", "Progress", "Workers", "Time left"], 5, studies))
            }
            h2 { "Workers" }
            @if self.workers.is_empty() {
                p.empty { "No worker has joined. " code { "willis worker --coordinator URL" } " starts one." }
            } @else {
                (table("Workers", &["Worker", "State", "Work", "Device", "Threads", "Memory for a run"], 4, workers))
            }
            h2 { "Queue" }
            @if self.queue.is_empty() {
                p.empty { "No run is waiting." }
            } @else {
                (table("Queue", &["Study", "Runs", "Why they wait"], 3, queue))
            }
        });
    }
}
