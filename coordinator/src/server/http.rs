//! `/healthz` and `/metrics`. They need no token, so they name no study, user or worker.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tokio::net::TcpListener;
use willis_dataset::compute;
use willis_proto::{Claims, Role, StudyStatus, WorkerStatus};

use crate::service::Service;

/// Shown also at 0, because an alert cannot compare a series that is absent.
const STUDY_STATES: [&str; 6] =
    ["preparing", "running", "reporting", "finished", "failed", "cancelled"];
const WORKER_STATES: [&str; 5] = ["idle", "preparing", "training", "predicting", "stalled"];

/// Returns why it cannot go on.
pub(crate) async fn answer_http(
    listener: Option<TcpListener>,
    service: Arc<Service>,
) -> anyhow::Error {
    let Some(listener) = listener else { return std::future::pending().await };
    let metrics = move || async move {
        // Apart, so that it keeps no heartbeat waiting.
        let text = compute(move || {
            let studies = service.summaries(&Claims::new("", Role::Admin));
            let workers = service.cluster.look().workers(Instant::now());
            exposition(&studies, &workers)
        });
        ([(CONTENT_TYPE, "text/plain; version=0.0.4")], text.await)
    };
    let routes =
        axum::Router::new().route("/healthz", get(async || "ok\n")).route("/metrics", get(metrics));
    axum::serve(listener, routes)
        .await
        .map_or_else(Into::into, |()| anyhow::anyhow!("the HTTP server has stopped"))
}

/// In Prometheus's text format.
fn exposition(studies: &[StudyStatus], workers: &[WorkerStatus]) -> String {
    let open =
        |own: &StudyStatus| own.total_runs.saturating_sub(own.finished_runs + own.failed_runs);
    let open: u64 = studies.iter().filter(|own| !own.has_ended()).map(open).sum();
    let (studies, workers) =
        (studies.iter().map(|own| &*own.state), workers.iter().map(|own| &*own.state));
    gauge("willis_studies", "Studies, by state.", by_state(&STUDY_STATES, studies))
        + &gauge("willis_workers", "Workers, by state.", by_state(&WORKER_STATES, workers))
        + &gauge("willis_open_runs", "Runs that wait or are under way.", [(String::new(), open)])
}

fn by_state<'a>(known: &[&'a str], states: impl Iterator<Item = &'a str>) -> Vec<(String, u64)> {
    let mut counts = BTreeMap::from_iter(known.iter().map(|&state| (state, 0)));
    states.for_each(|state| *counts.entry(state).or_default() += 1);
    counts.into_iter().map(|(state, count)| (format!("{{state={state:?}}}"), count)).collect()
}

fn gauge(name: &str, help: &str, series: impl IntoIterator<Item = (String, u64)>) -> String {
    let lines = series.into_iter().map(|(labels, value)| format!("{name}{labels} {value}\n"));
    format!("# HELP {name} {help}\n# TYPE {name} gauge\n{}", String::from_iter(lines))
}
