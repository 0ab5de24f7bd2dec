//! How long a generation's steps take.

use std::time::Duration;

use willis_proto::Pace;
use willis_report::History;

use super::FIRST_ALLOWANCE;

/// These fill caches, and say little of later ones.
const WARMUP_STEPS: usize = 2;
const LEAST_STEPS: usize = 5;
/// Short steps are noisy, so they are watched for this long.
const WINDOW: Duration = Duration::from_secs(2);
/// A step counts as stuck after so many times the slowest one, and no sooner than the minimum.
const STUCK_FACTOR: u32 = 20;
const LEAST_ALLOWANCE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Stopwatch {
    steps: usize,
    slowest: Option<Duration>,
    last: Duration,
    /// Since the last pace: each step's time, and the part of it spent waiting for other members.
    recent: Vec<[Duration; 2]>,
    recent_total: Duration,
    pub pace: Option<Pace>,
}

impl Stopwatch {
    /// Before its first step, it goes by those of earlier generations.
    pub fn new(history: &History, members: usize) -> Self {
        let mean = history.device_seconds / (history.steps().max(1) as f64 * members as f64);
        Self { last: Duration::try_from_secs_f64(mean).unwrap_or_default(), ..Self::default() }
    }

    pub fn record(&mut self, step: Duration, waited: Duration) {
        (self.steps, self.slowest, self.last) =
            (self.steps + 1, self.slowest.max(Some(step)), step);
        if self.steps <= WARMUP_STEPS {
            return;
        }
        self.recent.push([step, waited]);
        self.recent_total += step;
        if self.recent.len() >= LEAST_STEPS && self.recent_total >= WINDOW {
            let [step_seconds, waiting_seconds] = [0, 1].map(|part| {
                let mut times: Vec<_> = self.recent.iter().map(|times| times[part]).collect();
                times.sort();
                times[times.len() / 2].as_secs_f64()
            });
            self.pace = Some(Pace { step_seconds, waiting_seconds });
            (self.recent, self.recent_total) = Default::default();
        }
    }

    /// The time after which the next step is late.
    pub fn generous(&self) -> Duration {
        2 * self.last
    }

    /// The time after which it is stuck.
    pub fn allowance(&self) -> Duration {
        self.slowest
            .map_or(FIRST_ALLOWANCE, |slowest| (slowest * STUCK_FACTOR).max(LEAST_ALLOWANCE))
    }
}
