//! The Dice on a few validation cases, now and then. It is drawn as a curve, and decides nothing.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use tokio::runtime::Handle;
use willis_collective::{Collective, Wire};
use willis_engine::Predictor;
use willis_report::History;
use willis_scoring::mean_foreground_dice;
use willis_study::{Inference, Pipeline, PreparedCase};

use super::{Exit, FIRST_ALLOWANCE, Member};
use crate::agreement::Gang;
use crate::board::Task;

const MOST_IN_A_RUN: u64 = 50;
const LEAST_STEPS_BETWEEN: u64 = 50;
/// After one, training has so many times as long, which keeps their cost near 2%.
const REST_FACTOR: u32 = 50;
/// For a case that is not cached yet. Training must go on through an outage of the store.
const FETCH_PATIENCE: Duration = Duration::from_secs(30);

/// Says when the next one is due.
pub struct Timetable {
    steps: u64,
    last_step: Option<u64>,
    rested: Option<Instant>,
}

impl Timetable {
    /// For a run of `steps`.
    pub fn new(history: &History, steps: u64) -> Self {
        let last = history.points().into_iter().rfind(|own| own.validation_dice.is_some());
        Self { steps, last_step: last.map(|own| own.step), rested: None }
    }

    pub fn is_due(&self, taken: u64, now: Instant) -> bool {
        let between = (self.steps / MOST_IN_A_RUN).max(LEAST_STEPS_BETWEEN);
        let is_time = taken >= self.last_step.unwrap_or(0) + between
            && self.rested.is_none_or(|end| now >= end);
        let ends_curve = taken == self.steps && self.last_step.is_some();
        History::completes_point(taken, self.steps) && (is_time || ends_curve)
    }

    pub fn record(&mut self, taken: u64, during: Range<Instant>) {
        self.last_step = Some(taken);
        self.rested = Some(during.end + (during.end - during.start) * REST_FACTOR);
    }
}

impl Member<'_> {
    /// The members divide the cases. If one cannot be predicted, the curve lacks this point.
    pub(super) fn validate_quickly(&self, gang: &mut Gang) -> Result<(), Exit> {
        let Self { workplace, replica, run, stop, .. } = *self;
        let values = vec![replica.read(|own| own.trainer.values())?];
        let (compute, network) = (&workplace.options.compute, replica.network.clone());
        let predictor = Predictor::new(compute, network, with_one_view(&run.pipeline), values);
        let [mut sum, mut scored, mut failed] = [0.0; 3];
        for (id, case) in run.watched.iter().skip(gang.rank).step_by(gang.size()) {
            if stop.is_cancelled() {
                return Err(Exit::Stopped);
            }
            workplace.board.begin(Task::Computing(FIRST_ALLOWANCE));
            let dice = catch_unwind(AssertUnwindSafe(|| self.dice(&predictor, case)));
            match dice.unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
                Ok(Some(dice)) => (sum, scored) = (sum + dice as f32, scored + 1.0),
                Ok(None) => {}
                Err(_) if stop.is_cancelled() => return Err(Exit::Stopped),
                Err(error) => {
                    tracing::warn!("no quick validation this time, because of {id}: {error:#}");
                    failed = 1.0;
                    break;
                }
            }
        }
        let mut totals = [sum, scored, failed];
        gang.all_reduce(&mut totals, Wire::F32)?;
        let [sum, scored, failed] = totals.map(f64::from);
        if scored > 0.0 && failed == 0.0 {
            replica.write(|own| own.history.record_dice(sum / scored));
        }
        Ok(())
    }

    fn dice(&self, predictor: &Predictor, case: &PreparedCase) -> anyhow::Result<Option<f64>> {
        let fetch = async {
            let fetch = self.stop.run_until_cancelled(self.workplace.cache.get(&case.voxels));
            tokio::time::timeout(FETCH_PATIENCE, fetch).await.ok().flatten()
        };
        let voxels = Handle::current().block_on(fetch).context("the store has not answered")??;
        Ok(mean_foreground_dice(voxels.classes(), &predictor.classes(&voxels, None)?))
    }
}

/// Without mirroring, overlap or further planes, each of which multiplies the time.
fn with_one_view(pipeline: &Pipeline) -> Pipeline {
    let inference = match pipeline.inference {
        Inference::Slices(ref planes) => Inference::Slices(planes[..1].into()),
        Inference::Windows { style, .. } => {
            Inference::Windows { style, overlap: 0.0, mirrored: [false; 3] }
        }
    };
    Pipeline { inference, ..pipeline.clone() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps after which a run validates, if a step takes a second.
    fn validations(steps: u64, cost: Duration) -> Vec<u64> {
        let (mut timetable, mut now) = (Timetable::new(&History::default(), steps), Instant::now());
        let validates = |&taken: &u64| {
            now += Duration::from_secs(1);
            let is_due = timetable.is_due(taken, now);
            if is_due {
                timetable.record(taken, now..now + cost);
                now += cost;
            }
            is_due
        };
        (1..=steps).filter(validates).collect()
    }

    #[test]
    fn costly_validations_are_rarer_and_the_last_step_ends_the_curve() {
        assert!(validations(40, Duration::ZERO).is_empty());
        assert_eq!(validations(120, Duration::ZERO), [50, 100, 120]);
        assert_eq!(validations(250_000, Duration::from_secs(10)).len(), 50);
        assert_eq!(validations(1000, Duration::from_secs(8)), [50, 450, 850, 1000]);
    }
}
