//! A study's status while it runs.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use willis_proto::{RunKey, RunStatus, StudyStatus};
use willis_study::Study;

use crate::pool::Cluster;

/// What the study itself knows. The pool knows the rest.
#[derive(Default)]
pub(crate) struct Tracker(Mutex<Tracked>);

#[derive(Default)]
struct Tracked {
    status: StudyStatus,
    /// Of each run, once they are queued.
    keys: Vec<RunKey>,
    is_claimed: bool,
}

impl Tracker {
    pub fn new(study: &str, owner: &str, submitted: u64) -> Self {
        let (study, owner, state) = (study.into(), owner.into(), "preparing".into());
        let status = StudyStatus { study, owner, state, submitted, ..StudyStatus::default() };
        Self(Mutex::new(Tracked { status, keys: Vec::new(), is_claimed: false }))
    }

    pub fn list_runs(&self, study: &Study) {
        let waiting = |(id, _): (willis_study::RunId, _)| RunStatus {
            model: id.model,
            fold: id.fold as u64,
            seed: id.seed,
            state: "waiting".into(),
            reason: "its cases are not prepared yet".into(),
            ..RunStatus::default()
        };
        self.tracked().status.runs = study.runs().map(waiting).collect();
    }

    pub fn set_stage(&self, state: &str, reason: String) {
        let status = &mut self.tracked().status;
        (status.state, status.reason) = (state.into(), reason);
    }

    /// From now on, the study in the store is this coordinator's.
    pub fn claim(&self) {
        self.tracked().is_claimed = true;
    }

    pub fn is_claimed(&self) -> bool {
        self.tracked().is_claimed
    }

    pub fn set_keys(&self, keys: Vec<RunKey>) {
        self.tracked().keys = keys;
    }

    /// `run` is an index into [`Study::runs`].
    pub fn update(&self, run: usize, change: impl FnOnce(&mut RunStatus)) {
        change(&mut self.tracked().status.runs[run]);
    }

    pub fn status(&self, cluster: &Cluster) -> StudyStatus {
        let tracked = self.tracked();
        let (mut status, pool) = (tracked.status.clone(), cluster.look());
        for (key, run) in tracked.keys.iter().zip(&mut status.runs) {
            pool.describe(key, run);
        }
        if status.state == "preparing"
            && !status.runs.is_empty()
            && !pool.has_workers(Instant::now())
        {
            status.reason = "no worker is available".into();
        }
        drop((pool, tracked));

        let runs = &mut status.runs;
        let count = |state: &str| runs.iter().filter(|run| run.state == state).count() as u64;
        (status.total_runs, status.finished_runs, status.failed_runs) =
            (runs.len() as u64, count("finished"), count("failed"));
        status.device_hours =
            runs.iter().map(|run| run.device_hours).fold(0.0, |sum, own| sum + own);
        status.workers = runs.iter().map(|run| run.workers.len() as u64).sum();
        status.seconds_left = forecast(runs);
        if let Some(first) = runs
            .iter()
            .find(|run| run.state == "waiting")
            .filter(|_| status.state == "running" && status.workers == 0)
        {
            status.reason.clone_from(&first.reason);
        }
        status
    }

    fn tracked(&self) -> MutexGuard<'_, Tracked> {
        self.0.lock().expect("no holder of the lock panics")
    }
}

/// The status of a study that has ended, whose open runs are cancelled with it.
pub(crate) fn stop_runs(mut status: StudyStatus) -> StudyStatus {
    for run in status.runs.iter_mut().filter(|run| !matches!(&*run.state, "finished" | "failed")) {
        (run.state, run.reason, run.seconds_left, run.samples_per_s) =
            ("cancelled".into(), String::new(), None, None);
        run.workers.clear();
    }
    StudyStatus { workers: 0, seconds_left: None, ..status }
}

/// Says when each waiting run should end, and returns when the last does: if the study keeps its
/// workers, and a step takes as long as in the model's other runs, or else in the study's.
fn forecast(runs: &mut [RunStatus]) -> Option<f64> {
    // Device-seconds and steps, of each model and of all.
    let mut costs: HashMap<Option<String>, [f64; 2]> = HashMap::new();
    for run in runs.iter().filter(|run| run.step > 0 && run.device_hours > 0.0) {
        for cost in [None, Some(run.model.clone())] {
            let [seconds, steps] = costs.entry(cost).or_default();
            (*seconds, *steps) = (*seconds + 3600.0 * run.device_hours, *steps + run.step as f64);
        }
    }
    // When each worker comes free.
    let mut workers = BinaryHeap::new();
    for run in runs.iter_mut().filter(|run| !run.workers.is_empty()) {
        let left = if run.state == "training" { run.seconds_left } else { Some(0.0) };
        let left = left.or_else(|| {
            costs.get(&None).map(|[seconds, steps]| (run.steps - run.step) as f64 * seconds / steps)
        })?;
        run.seconds_left = (run.state == "training").then_some(left);
        workers.extend(
            run.workers
                .iter()
                .map(|_| Reverse(Duration::try_from_secs_f64(left).unwrap_or(Duration::MAX))),
        );
    }
    for run in runs.iter_mut().filter(|run| run.state == "waiting") {
        let [seconds, steps] = costs.get(&Some(run.model.clone())).or(costs.get(&None))?;
        let own =
            Duration::try_from_secs_f64((run.steps - run.step) as f64 * seconds / steps).ok()?;
        let end = workers.pop()?.0.saturating_add(own);
        run.seconds_left = Some(end.as_secs_f64());
        workers.push(Reverse(end));
    }
    workers.into_iter().map(|end| end.0).max().map(|end| end.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_runs_follow_those_that_train() {
        let waiting = RunStatus { state: "waiting".into(), steps: 100, ..RunStatus::default() };
        let training = |step: u64| RunStatus {
            state: "training".into(),
            step,
            device_hours: step as f64 / 3600.0,
            seconds_left: Some(100.0 - step as f64),
            workers: vec!["a".into()],
            ..waiting.clone()
        };
        let mut runs =
            [training(90), training(50), waiting.clone(), waiting.clone(), waiting.clone()];
        assert_eq!(forecast(&mut runs).map(f64::round), Some(210.0));
        assert_eq!(
            runs.map(|run| run.seconds_left.unwrap().round()),
            [10.0, 50.0, 110.0, 150.0, 210.0]
        );
        assert_eq!(forecast(&mut [waiting]), None);
    }
}
