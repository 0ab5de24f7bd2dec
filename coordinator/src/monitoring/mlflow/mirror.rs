//! One study in MLflow: a parent run, and a child for each of its runs that has begun.

use serde_json::{Value, json};
use willis_proto::{RunStatus, StudyStatus};
use willis_report::Point;
use willis_scoring::Scores;
use willis_store::Folder;

use super::client::{Client, Measure, Tracked};
use crate::records::{self, Saved};

/// Every point has it. It is sent after the point's other values, and so tells how far MLflow is.
const CURSOR: &str = "loss";
/// Likewise among the parameters.
const LAST_PARAMETER: &str = "total_steps";

pub struct Mirror<'a> {
    pub client: &'a Client,
    pub store: &'a Folder,
    pub experiment: &'a str,
    pub identity: String,
}

/// MLflow's word for the state of a study or a run.
fn status_for(state: &str) -> &'static str {
    match state {
        "waiting" => "SCHEDULED",
        "finished" => "FINISHED",
        "failed" => "FAILED",
        "cancelled" | "deleting" => "KILLED",
        _ => "RUNNING",
    }
}

fn now() -> f64 {
    willis_proto::now().as_secs_f64()
}

impl Mirror<'_> {
    pub async fn update(&self, study: &StudyStatus) -> anyhow::Result<()> {
        let mut tracked = self.client.search(self.experiment, &self.identity).await?;
        // The name of a run has spaces, and that of a study has none.
        let parent = match tracked.remove(&study.study) {
            Some(parent) if parent.is_deleted() => return Ok(()),
            Some(parent) => parent,
            None => self.create(&study.study, study.submitted as f64, study, None).await?,
        };
        let mut ends = Vec::new();
        for run in &study.runs {
            ends.extend(self.update_run(study, run, tracked.remove(&run.name()), &parent).await?);
        }
        // A later submission has left these out.
        if !study.runs.is_empty() {
            self.kill(tracked.values(), "the study no longer has this run").await?;
        }
        let reason = if study.has_ended() { &*study.reason } else { "" };
        // It may be mirrored long after its end.
        let end = ends.into_iter().reduce(f64::max).filter(|_| study.state == "finished");
        self.client
            .set_status(&parent, status_for(&study.state), reason, end.unwrap_or_else(now))
            .await
    }

    /// Ends all of its runs.
    pub async fn abandon(&self, reason: &str) -> anyhow::Result<()> {
        self.kill(self.client.search(self.experiment, &self.identity).await?.values(), reason).await
    }

    async fn kill(&self, runs: impl Iterator<Item = &Tracked>, reason: &str) -> anyhow::Result<()> {
        for run in runs.filter(|run| !run.has_ended() && !run.is_deleted()) {
            self.client.set_status(run, "KILLED", reason, now()).await?;
        }
        Ok(())
    }

    /// Returns when it has ended, if that is known.
    async fn update_run(
        &self,
        study: &StudyStatus,
        run: &RunStatus,
        tracked: Option<Tracked>,
        parent: &Tracked,
    ) -> anyhow::Result<Option<f64>> {
        let is_of_interest = match &tracked {
            Some(own) => !own.is_deleted() && own.status() != "FINISHED",
            None => run.has_begun(),
        };
        if !is_of_interest {
            return Ok(tracked.and_then(|own| own.end()));
        }
        // MLflow cannot take a value back, so it gets no step that a resumed run would take again.
        let saved = Saved::read(self.store, &study.study, run, None).await?;
        let Saved { history, scores, .. } = &*saved;
        let child = match tracked {
            Some(child) => child,
            None => {
                let start = history.stretches.first().map_or_else(now, |first| first.times[0]);
                self.create(&run.name(), start, study, Some(parent)).await?
            }
        };
        // A run's length is known once the study's data is ready.
        if run.steps > 0 {
            if !child.has_parameter(LAST_PARAMETER) {
                let settings = records::settings(self.store, &study.study, &run.model).await?;
                let own = [
                    ("model", json!(run.model)),
                    ("fold", json!(run.fold)),
                    ("seed", json!(run.seed)),
                    (LAST_PARAMETER, json!(run.steps)),
                ];
                let all = settings
                    .by_key()
                    .into_iter()
                    .chain(own.map(|(key, value)| (key.into(), value)));
                self.client.log_parameters(&child, &Vec::from_iter(all)).await?;
            }
            let (sent, points) = (child.last_step(CURSOR), history.complete_points(run.steps));
            let curves = points.iter().filter(|point| Some(point.step) > sent).flat_map(measures);
            self.client.log_measures(&child, &Vec::from_iter(curves)).await?;
        }
        let mut end = now();
        if let Some(scores) = scores.as_ref().filter(|_| run.state == "finished") {
            end = history.stretches.last().map_or(end, |last| last.times[1]);
            self.client.log_measures(&child, &final_scores(scores, run.steps, end)).await?;
        }
        let reason = match &*run.state {
            "waiting" | "failed" => &*run.reason,
            "cancelled" => &*study.reason,
            _ => "",
        };
        self.client.set_status(&child, status_for(&run.state), reason, end).await?;
        Ok(Some(end))
    }

    async fn create(
        &self,
        name: &str,
        start: f64,
        study: &StudyStatus,
        parent: Option<&Tracked>,
    ) -> anyhow::Result<Tracked> {
        let mut tags = vec![("willis.study", &*study.study), ("mlflow.user", &*study.owner)];
        tags.extend(parent.map(|parent| ("mlflow.parentRunId", parent.id())));
        self.client.create([self.experiment, &self.identity, name], start, &tags).await
    }
}

fn measures(point: &Point) -> Vec<Measure> {
    let (step, time) = (point.step, point.time.unwrap_or_else(now));
    let measure = |(key, value): (&str, f64)| Measure { key: key.into(), value, step, time };
    let mut all: Vec<_> = point.values().map(measure).collect();
    all.sort_by_key(|own| own.key == CURSOR);
    all
}

/// Of each label: every kind of Dice, and each other metric's mean over the cases.
fn final_scores(scores: &Scores, step: u64, time: f64) -> Vec<Measure> {
    let mut all = Vec::new();
    for (label, figures) in &scores.dataset {
        let figures = json!(figures);
        let entries = |of: &Value| of.as_object().cloned().unwrap_or_default().into_iter();
        let dice = entries(&figures).filter(|(key, _)| key.contains("dice"));
        let means = entries(&figures["over_cases"])
            .map(|(key, mut own)| (format!("mean_{key}"), own["mean"].take()));
        all.extend(dice.chain(means).filter_map(|(key, value)| {
            Some(Measure {
                key: format!("final/{label}/{key}"),
                value: value.as_f64()?,
                step,
                time,
            })
        }));
    }
    all
}
