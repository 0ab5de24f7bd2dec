//! How a run went. It travels with the weights: to new members of a gang, and into checkpoints.

use serde::{Deserialize, Serialize};

/// The points of a loss curve.
const CURVE_POINTS: u64 = 200;

/// The steps that made a run's weights, and what they cost.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// For equal shares of its steps: the sum of the losses, and their number.
    losses: Vec<(f64, u64)>,
    /// What else is known of each of those shares. Early builds kept only the losses.
    #[serde(default)]
    details: Vec<Option<Details>>,
    /// In order, without gap or overlap.
    pub stretches: Vec<Stretch>,
    /// The step of the checkpoint that it last started from.
    pub resumed_from: Option<u64>,
    /// The time that the steps took, times their workers.
    pub device_seconds: f64,
    /// The most that one worker held.
    pub peak_memory_mib: u64,
}

/// The steps of one share of a run, as far as they were measured.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Details {
    steps: u64,
    samples: u64,
    /// As in [`TakenStep`], and added up.
    seconds: [f64; 3],
    /// These two are of the last step.
    rate: f64,
    time: f64,
    dice: Option<f64>,
}

/// What a worker knows of a step.
pub struct TakenStep {
    /// Of the whole batch.
    pub loss: f64,
    /// The batch's size.
    pub samples: usize,
    /// The learning rate.
    pub rate: f64,
    /// Spent waiting for data, computing, and in the all-reduce.
    pub seconds: [f64; 3],
    /// When it ended, in seconds since 1970.
    pub time: f64,
}

/// A place on a run's curves. Loss and speed are means over the steps since the point before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Point {
    /// The steps taken.
    pub step: u64,
    /// In seconds since 1970.
    pub time: Option<f64>,
    pub loss: f64,
    pub validation_dice: Option<f64>,
    pub learning_rate: Option<f64>,
    pub samples_per_s: Option<f64>,
    pub data_seconds: Option<f64>,
    pub compute_seconds: Option<f64>,
    pub all_reduce_seconds: Option<f64>,
}

impl Point {
    /// The values that it has, under the names that TensorBoard and MLflow show.
    pub fn values(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        let all = [
            ("loss", Some(self.loss)),
            ("validation_dice", self.validation_dice),
            ("learning_rate", self.learning_rate),
            ("samples_per_s", self.samples_per_s),
            ("data_seconds", self.data_seconds),
            ("compute_seconds", self.compute_seconds),
            ("all_reduce_seconds", self.all_reduce_seconds),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }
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
    /// Takes the next step of a run of `steps`. `gang` says who took it.
    pub fn record(&mut self, gang: &Stretch, steps: u64, taken: &TakenStep) {
        let (step, points, time) = (self.steps(), CURVE_POINTS.min(steps) as usize, taken.time);
        self.losses.resize(points, (0.0, 0));
        self.details.resize(points, None);
        let share = share_of(step, steps);
        let (sum, count) = &mut self.losses[share];
        (*sum, *count) = (*sum + taken.loss, *count + 1);
        let own = self.details[share].get_or_insert_default();
        (own.steps, own.samples) = (own.steps + 1, own.samples + taken.samples as u64);
        own.seconds = [0, 1, 2].map(|part| own.seconds[part] + taken.seconds[part]);
        (own.rate, own.time) = (taken.rate, time);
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

    /// Whether a point of the curves is complete once `taken` of a run's `steps` are.
    pub fn completes_point(taken: u64, steps: u64) -> bool {
        taken > 0 && share_of(taken, steps) > share_of(taken - 1, steps)
    }

    /// Takes the validation Dice of the weights after the last step.
    pub fn record_dice(&mut self, dice: f64) {
        if let Some(last) = self.details.iter_mut().flatten().next_back() {
            last.dice = Some(dice);
        }
    }

    /// Its curves so far. The last point may still take more steps.
    pub fn points(&self) -> Vec<Point> {
        let (mut step, mut points) = (0, Vec::new());
        for (share, &(sum, count)) in self.losses.iter().enumerate().filter(|own| own.1.1 > 0) {
            step += count;
            let own = self.details.get(share).copied().flatten();
            let mean = |part: usize| own.map(|own| own.seconds[part] / own.steps as f64);
            points.push(Point {
                step,
                time: own.map(|own| own.time),
                loss: sum / count as f64,
                validation_dice: own.and_then(|own| own.dice),
                learning_rate: own.map(|own| own.rate),
                samples_per_s: own.map(|own| own.samples as f64 / own.seconds.iter().sum::<f64>()),
                data_seconds: mean(0),
                compute_seconds: mean(1),
                all_reduce_seconds: mean(2),
            });
        }
        points
    }

    /// The points that no longer change, in a run of `steps`.
    pub fn complete_points(&self, steps: u64) -> Vec<Point> {
        let mut points = self.points();
        points.pop_if(|last| !Self::completes_point(last.step, steps));
        points
    }
}

/// Which of a run's equal shares holds a step, counted from 0.
fn share_of(step: u64, steps: u64) -> usize {
    (step * CURVE_POINTS.min(steps) / steps) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step's loss is its number.
    fn take(history: &mut History, count: u64, steps: u64) {
        for _ in 0..count {
            let number = history.steps() as f64 + 1.0;
            let seconds = [0.125, 0.25, 0.125];
            let taken = TakenStep { loss: number, samples: 4, rate: 0.5, seconds, time: number };
            history.record(&Stretch::default(), steps, &taken);
        }
    }

    #[test]
    fn a_long_run_has_few_points_which_are_means() {
        let mut history = History::default();
        take(&mut history, 1250, 250_000);
        history.record_dice(0.75);
        take(&mut history, 10, 250_000);
        let first = Point {
            step: 1250,
            time: Some(1250.0),
            loss: 625.5,
            validation_dice: Some(0.75),
            learning_rate: Some(0.5),
            samples_per_s: Some(8.0),
            data_seconds: Some(0.125),
            compute_seconds: Some(0.25),
            all_reduce_seconds: Some(0.125),
        };
        assert_eq!(history.complete_points(250_000), [first]);
        assert_eq!((history.points()[1].step, history.points()[1].validation_dice), (1260, None));
        take(&mut history, 250_000 - 1260, 250_000);
        assert_eq!(history.complete_points(250_000).len(), 200);
    }

    #[test]
    fn a_history_of_losses_alone_goes_on() {
        let mut history = History::default();
        take(&mut history, 3, 400);
        let mut stored = serde_json::to_value(&history).unwrap();
        stored.as_object_mut().unwrap().remove("details");
        history = serde_json::from_value(stored).unwrap();
        take(&mut history, 1, 400);
        let found = history.points().into_iter().map(|own| (own.step, own.loss, own.samples_per_s));
        assert_eq!(Vec::from_iter(found), [(2, 1.5, None), (4, 3.5, Some(8.0))]);
    }
}
