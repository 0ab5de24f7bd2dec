//! Timing the training step on random data.

use std::sync::Arc;
use std::time::Instant;

use willis_collective::Alone;
use willis_dataset::Sample;
use willis_imaging::Labelling;
use willis_models::Network;
use willis_random::Key;
use willis_study::Settings;

use crate::{Compute, Role, Share, State, Trainer};

/// Untimed, as in the PyTorch baseline.
const WARMUP_STEPS: u64 = 3;

/// What [`time_step`] measured.
#[derive(Clone, Debug)]
pub struct StepTiming {
    /// Forward, loss, backward and update.
    pub median_step_ms: f64,
    /// At that median.
    pub samples_per_s: f64,
    /// See [`Compute::peak_memory_mib`].
    pub peak_memory_mib: u64,
    /// The network's weights.
    pub parameters: usize,
    /// Whether the steps were replays of graphs.
    pub is_replayed: bool,
}

/// A trainer for so many steps, and a random batch with two classes.
pub(crate) fn on_noise(
    compute: Compute,
    network: Arc<Network>,
    settings: &Settings,
    steps: u64,
    state: State,
) -> (Trainer, Vec<Sample>) {
    let (mut stream, pixels) = (Key::new(0).stream(), settings.size.iter().product::<usize>());
    let random_sample = |_| Sample {
        image: (0..pixels * settings.channels.len()).map(|_| stream.normal()).collect(),
        classes: (0..pixels).map(|_| stream.below(2) as u8).collect(),
    };

    let role = Role {
        settings: settings.clone(),
        labelling: Labelling::numbered(&["noise"]),
        steps,
        key: Key::new(0),
    };
    (Trainer::new(compute, network, role, state), (0..settings.batch).map(random_sample).collect())
}

/// Times `steps` steps of the real trainer, with two classes.
pub fn time_step(compute: Compute, settings: &Settings, steps: u64) -> anyhow::Result<StepTiming> {
    let network = Arc::new(Network::new(settings.network(2)));
    let (parameters, all_steps) = (network.parameters().learned_count(), WARMUP_STEPS + steps);
    let state = State::initial(&network, settings.optimiser, 0);
    let (mut trainer, samples) = on_noise(compute.clone(), network, settings, all_steps, state);

    // As in the baseline, the batch is on the device already.
    let (batch, mut seconds) = (trainer.upload(&samples), Vec::new());
    for _ in 0..all_steps {
        let start = Instant::now();
        trainer.step(Share::new(&batch, 0), &mut Alone)?;
        compute.device.sync()?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    let timed = &mut seconds[WARMUP_STEPS as usize..];
    timed.sort_by(f64::total_cmp);
    let median = (timed[(timed.len() - 1) / 2] + timed[timed.len() / 2]) / 2.0;

    Ok(StepTiming {
        median_step_ms: 1e3 * median,
        samples_per_s: settings.batch as f64 / median,
        peak_memory_mib: compute.peak_memory_mib()?,
        parameters,
        is_replayed: trainer.is_replaying(),
    })
}
