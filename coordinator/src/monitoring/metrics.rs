//! `/metrics`, in Prometheus's text format. It needs no token, so it names nothing unless it is told to.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use willis_proto::{Claims, Role, RunStatus, StudyStatus};
use willis_report::{History, Point};

use super::{Mlflow, Studies};
use crate::server::apart;

/// Shown also at 0, because an alert cannot compare a series that is absent.
const STUDY_STATES: [&str; 6] =
    ["preparing", "running", "reporting", "finished", "failed", "cancelled"];
const WORKER_STATES: [&str; 5] = ["idle", "preparing", "training", "predicting", "stalled"];
const OPEN_RUN_STATES: [&str; 3] = ["waiting", "training", "predicting"];
/// Longer than the usual time between scrapes, so that no outage falls between two.
const OUTAGE_MEMORY: Duration = Duration::from_secs(60);

/// A gauge's name, its help, and its value for a run.
type RunGauge = (&'static str, &'static str, fn(&RunStatus, &Point) -> Option<f64>);

const RUN_GAUGES: [RunGauge; 10] = [
    ("step", "The step of the latest point of a run's curves.", |_, at| Some(at.step as f64)),
    ("steps", "The steps that it takes in all.", |run, _| Some(run.steps as f64)),
    ("generation", "Rises whenever its gang changes.", |run, _| Some(run.generation as f64)),
    ("loss", "The mean loss since the point before.", |_, at| Some(at.loss)),
    ("validation_dice", "That of the latest quick validation.", |_, at| at.validation_dice),
    ("learning_rate", "The learning rate.", |_, at| at.learning_rate),
    ("samples_per_second", "Of its whole gang.", |_, at| at.samples_per_s),
    ("data_seconds", "A step's wait for data.", |_, at| at.data_seconds),
    ("compute_seconds", "A step's computation.", |_, at| at.compute_seconds),
    ("all_reduce_seconds", "A step's time in the all-reduce.", |_, at| at.all_reduce_seconds),
];

#[derive(Clone)]
pub(super) struct Metrics {
    pub studies: Studies,
    pub by_run: bool,
    pub mlflow: Option<Mlflow>,
}

impl Metrics {
    pub async fn answer(self) -> impl IntoResponse {
        let text = apart(async move || self.exposition().await).await;
        ([(CONTENT_TYPE, "text/plain; version=0.0.4")], text)
    }

    async fn exposition(&self) -> String {
        let admin = Claims::new("", Role::Admin);
        let (studies, under_way) =
            (self.studies.summaries(&admin), self.studies.under_way(&admin).await);
        let workers = self.studies.cluster().look().workers(Instant::now());
        let all_runs = under_way.iter().flat_map(|study| &study.runs);
        let open: Vec<_> = all_runs.filter(|run| OPEN_RUN_STATES.contains(&&*run.state)).collect();
        let speed = open.iter().filter_map(|run| run.samples_per_s).fold(0.0, |sum, own| sum + own);
        let only = |value: f64| Some((String::new(), value));
        let mut text = [
            gauge(
                "studies",
                "Studies, by state.",
                by_state(&STUDY_STATES, studies.iter().map(|own| &*own.state)),
            ),
            gauge(
                "workers",
                "Workers, by state.",
                by_state(&WORKER_STATES, workers.iter().map(|own| &*own.state)),
            ),
            gauge("open_runs", "Runs that wait or are under way.", only(open.len() as f64)),
            gauge(
                "runs",
                "Those, by state.",
                by_state(&OPEN_RUN_STATES, open.iter().map(|own| &*own.state)),
            ),
            gauge("samples_per_second", "Of all runs together.", only(speed)),
            gauge(
                "store_outage",
                "1 if the coordinator has had to wait for the store in the last minute.",
                only(willis_store::had_outage_within(OUTAGE_MEMORY).into()),
            ),
            gauge(
                "mlflow_behind",
                "1 if the last attempt to bring MLflow up to date has failed.",
                self.mlflow.as_ref().and_then(|own| only(own.is_behind().into())),
            ),
        ]
        .concat();
        if self.by_run {
            let runs: Vec<_> =
                under_way.iter().flat_map(|study| self.latest_points(study)).collect();
            for (name, help, of) in RUN_GAUGES {
                let series = runs
                    .iter()
                    .filter_map(|(labels, run, at)| Some((labels.clone(), of(run, at)?)));
                text += &gauge(&format!("run_{name}"), help, series);
            }
        }
        text
    }

    /// Of the runs in training, with their labels.
    fn latest_points<'a>(&self, study: &'a StudyStatus) -> Vec<(String, &'a RunStatus, Point)> {
        let courses = self.studies.cluster().look().courses(&study.study);
        let latest = |run: &'a RunStatus| {
            let history: History = serde_json::from_slice(courses.get(&run.name())?).ok()?;
            let points = history.complete_points(run.steps);
            let validation_dice = points.iter().rev().find_map(|own| own.validation_dice);
            // No name of a study or a model holds a character that a label must escape.
            let (study, RunStatus { model, fold, seed, .. }) = (&study.study, run);
            let labels =
                format!(r#"{{study={study:?},model={model:?},fold="{fold}",seed="{seed}"}}"#);
            Some((labels, run, Point { validation_dice, ..*points.last()? }))
        };
        study.runs.iter().filter(|run| run.state == "training").filter_map(latest).collect()
    }
}

fn by_state<'a>(known: &[&'a str], states: impl Iterator<Item = &'a str>) -> Vec<(String, f64)> {
    let mut counts = BTreeMap::from_iter(known.iter().map(|&state| (state, 0.0)));
    states.for_each(|state| *counts.entry(state).or_default() += 1.0);
    counts.into_iter().map(|(state, count)| (format!("{{state={state:?}}}"), count)).collect()
}

fn gauge(name: &str, help: &str, series: impl IntoIterator<Item = (String, f64)>) -> String {
    let lines =
        series.into_iter().map(|(labels, value)| format!("willis_{name}{labels} {value}\n"));
    format!("# HELP willis_{name} {help}\n# TYPE willis_{name} gauge\n{}", String::from_iter(lines))
}
