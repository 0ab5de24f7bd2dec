//! Learning from a gang's steps how fast its members are, and what it costs them to be a gang.

use std::time::{Duration, Instant};

use super::Workers;
use super::gang::Gang;
use crate::schedule::{self, Claim};

/// Between two looks at a gang.
const INTERVAL: Duration = Duration::from_secs(5);
/// What was measured is forgotten after this, as links and loads change. A narrowed gang then tries
/// a wider one again.
pub const MEMORY: Duration = Duration::from_secs(600);
/// Speeds that are off by less than this factor count as noise.
const NOISE: f64 = 1.15;
/// Slots are dealt again if that takes the slowest member below this share of its time.
const WORTHWHILE: f64 = 0.9;

impl Gang {
    pub fn review_pace(&mut self, claim: &mut Claim, workers: &mut Workers, now: Instant) {
        let Some(generation) = self.generation.as_mut().filter(|_| !self.training.is_even) else {
            return;
        };
        let since =
            now.duration_since(self.paced.unwrap_or(generation.began).max(generation.began));
        if generation.members.len() == 1 && since > MEMORY {
            claim.exchange = 0.0;
        }
        if generation.members.len() == 1 || since < INTERVAL || generation.retry_at.is_some() {
            return;
        }
        let pace = |id| workers.get(id)?.holding().filter(|held| held.gang == generation.id)?.pace;
        let Some(paces) = generation.members.iter().map(pace).collect::<Option<Vec<_>>>() else {
            return;
        };
        self.paced = Some(now);

        // In groups per second, and then on the scale of the speeds so far.
        let group = self.training.slot_group;
        let rate = |(pace, &slots): (&willis_proto::Pace, &usize)| {
            slots as f64 / group as f64 / (pace.step_seconds - pace.waiting_seconds).max(1e-6)
        };
        let rates: Vec<_> = paces.iter().zip(&generation.slots).map(rate).collect();
        let believed: Vec<_> = generation.members.iter().map(|id| workers[id].speed).collect();
        let scale = believed.iter().sum::<f64>() / rates.iter().sum::<f64>();
        // The slowest member waits for nothing but the exchange.
        claim.exchange =
            paces.iter().map(|pace| pace.waiting_seconds).fold(f64::MAX, f64::min) / scale;

        let speeds: Vec<_> = rates.iter().map(|rate| rate * scale).collect();
        for id in &generation.members {
            workers.entry(*id).and_modify(|worker| worker.measured = Some(now));
        }
        let errors = speeds.iter().zip(&believed).map(|(speed, believed)| speed / believed);
        if errors.clone().fold(0.0, f64::max) < NOISE * errors.fold(f64::MAX, f64::min) {
            return;
        }
        for (id, &speed) in generation.members.iter().zip(&speeds) {
            workers.get_mut(id).expect("it has a pace").speed = speed;
        }
        let slowest = |slots: &[usize]| {
            slots.iter().zip(&speeds).map(|(&own, speed)| own as f64 / speed).fold(0.0, f64::max)
        };
        if slowest(&schedule::slots(self.training.batch, group, &speeds))
            < WORTHWHILE * slowest(&generation.slots)
        {
            generation.retry_at = Some(now);
        }
    }
}
