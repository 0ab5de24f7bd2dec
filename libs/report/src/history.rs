//! How a run went. It travels with the weights: to new members of a gang, and into checkpoints.

use serde::{Deserialize, Serialize};

/// The points of a loss curve.
const CURVE_POINTS: u64 = 200;

/// The steps that made a run's weights, and what they cost.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// For equal shares of its steps: the sum of the losses, and their number.
    losses: Vec<(f64, u64)>,
    /// In order, without gap or overlap.
    pub stretches: Vec<Stretch>,
    /// The step of the checkpoint that it last started from.
    pub resumed_from: Option<u64>,
    /// The time that the steps took, times their workers.
    pub device_seconds: f64,
    /// The most that one worker held.
    pub peak_memory_mib: u64,
}

/// Consecutive steps that one generation of a gang took.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stretch {
    /// Tells the generation from all others.
    pub gang: String,
    /// Its number.
    pub generation: u64,
    /// The steps taken before.
    pub from_step: u64,
    /// The steps taken after.
    pub to_step: u64,
    /// When the first and the last of them ended, in seconds since 1970.
    pub times: [f64; 2],
    /// The members' names, by rank.
    pub workers: Vec<String>,
    /// What each computed on.
    pub devices: Vec<String>,
    /// Their numbers of slots.
    pub slots: Vec<usize>,
    /// Of Willis.
    pub build: String,
    /// Whether gradients were rounded to bf16 on their way.
    pub is_rounded: bool,
}

impl History {
    /// Takes the next step of a run of `steps`, which ended at `time`. `gang` says who took it.
    pub fn record(&mut self, gang: &Stretch, steps: u64, loss: f64, time: f64) {
        let (step, points) = (self.steps(), CURVE_POINTS.min(steps));
        self.losses.resize(points as usize, (0.0, 0));
        let (sum, count) = &mut self.losses[(step * points / steps) as usize];
        (*sum, *count) = (*sum + loss, *count + 1);
        match self.stretches.last_mut().filter(|last| last.gang == gang.gang) {
            Some(last) => (last.to_step, last.times[1]) = (step + 1, time),
            None => self.stretches.push(Stretch {
                from_step: step,
                to_step: step + 1,
                times: [time; 2],
                ..gang.clone()
            }),
        }
    }

    /// The steps taken.
    pub fn steps(&self) -> u64 {
        self.stretches.last().map_or(0, |last| last.to_step)
    }

    /// Whether each of so many steps was taken once, in order.
    pub fn is_whole(&self, steps: u64) -> bool {
        let follow = |taken, own: &Stretch| (own.from_step == taken).then_some(own.to_step);
        self.stretches.iter().try_fold(0, follow) == Some(steps)
    }

    /// Takes a worker's peak.
    pub fn observe_memory(&mut self, peak_mib: u64) {
        self.peak_memory_mib = self.peak_memory_mib.max(peak_mib);
    }

    /// The share of the run that was done, and the mean loss there.
    pub(crate) fn curve(&self) -> impl Iterator<Item = [f64; 2]> {
        let recorded = (1..).zip(&self.losses).filter(|(_, (_, count))| *count > 0);
        recorded.map(|(end, (sum, count))| {
            [f64::from(end) / self.losses.len() as f64, sum / *count as f64]
        })
    }
}
