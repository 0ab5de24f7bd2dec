//! The learning rate as a function of the step alone, so that resuming cannot change it.

use crate::{Schedule, Settings};

const POLYNOMIAL_POWER: f64 = 0.9;

impl Settings {
    /// The rate of `step`, counted from 0, in a run of `steps`.
    pub fn rate_at(&self, step: u64, steps: u64) -> f64 {
        let done = step as f64 / steps as f64;
        let decay = match self.schedule {
            Schedule::MultiStep => {
                let passed = self.decay_at.iter().filter(|&&share| done >= share).count();
                self.decay_factor.powi(passed as i32)
            }
            Schedule::Polynomial => (1.0 - done).powf(POLYNOMIAL_POWER),
            Schedule::Constant => 1.0,
        };
        let warmup = ((step + 1) as f64 / self.warmup_steps.max(1) as f64).min(1.0);
        self.learning_rate * decay * warmup
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Architecture, Recipe};

    #[test]
    fn schedules_stretch_to_the_run() {
        let base = Recipe::Slices.defaults(Architecture::Unet2d, vec![], vec![]);
        let with = |schedule, warmup_steps| Settings { schedule, warmup_steps, ..base.clone() };
        for (settings, step, steps, expected) in [
            (&base, 59, 100, 0.05),
            (&base, 60, 100, 0.005),
            (&base, 849, 1000, 0.005),
            (&base, 850, 1000, 0.0005),
            (&with(Schedule::Polynomial, 0), 50, 100, 0.026_794_336_563),
            (&with(Schedule::Constant, 10), 0, 100, 0.005),
            (&with(Schedule::Constant, 10), 99, 100, 0.05),
        ] {
            let rate = settings.rate_at(step, steps);
            assert!((rate - expected).abs() < 1e-12, "{rate} at step {step} of {steps}");
        }
    }
}
