//! Timing a network on random data.

use std::sync::Arc;
use std::time::Instant;

use willis_collective::Alone;
use willis_dataset::Sample;
use willis_imaging::Labelling;
use willis_models::{Network, Pass};
use willis_random::Key;
use willis_study::Settings;

use crate::device::read;
use crate::{Compute, Role, Share, State, Trainer};

/// Untimed, as in the PyTorch baseline.
const WARMUP_STEPS: u64 = 3;

/// What a timed step does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// Forward, loss, backward and update, by the real trainer.
    Training,
    /// The forward pass, as in prediction.
    Prediction,
}

/// What [`time_step`] measured.
#[derive(Clone, Debug)]
pub struct StepTiming {
    /// Of the timed steps.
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

/// A random batch with two classes.
fn noise(settings: &Settings) -> Vec<Sample> {
    let (mut stream, pixels) = (Key::new(0).stream(), settings.size.iter().product::<usize>());
    let random_sample = |_| Sample {
        image: (0..pixels * settings.channels.len()).map(|_| stream.normal()).collect(),
        classes: (0..pixels).map(|_| stream.below(2) as u8).collect(),
    };
    (0..settings.batch).map(random_sample).collect()
}

/// The seconds that each step takes.
fn time(
    compute: &Compute,
    steps: u64,
    mut step: impl FnMut() -> anyhow::Result<()>,
) -> anyhow::Result<Vec<f64>> {
    let timed = |_| {
        let start = Instant::now();
        step()?;
        compute.device.sync()?;
        Ok(start.elapsed().as_secs_f64())
    };
    (0..steps).map(timed).collect()
}

/// A trainer for so many steps, and a random batch for it.
pub(crate) fn on_noise(
    compute: Compute,
    network: Arc<Network>,
    settings: &Settings,
    steps: u64,
    state: State,
) -> (Trainer, Vec<Sample>) {
    let role = Role {
        settings: settings.clone(),
        labelling: Labelling::numbered(&["noise"]),
        steps,
        key: Key::new(0),
    };
    (Trainer::new(compute, network, role, state), noise(settings))
}

/// Times `steps` steps, with two classes.
pub fn time_step(
    compute: Compute,
    settings: &Settings,
    work: Work,
    steps: u64,
) -> anyhow::Result<StepTiming> {
    let network = Arc::new(Network::new(settings.network(2)));
    let (parameters, all_steps) = (network.parameters().learned_count(), WARMUP_STEPS + steps);
    let state = State::initial(&network, settings.optimiser, 0);
    // As in the baseline, the batch is on the device already.
    let (mut seconds, is_replayed) = match work {
        Work::Training => {
            let (mut trainer, samples) =
                on_noise(compute.clone(), network, settings, all_steps, state);
            let batch = trainer.upload(&samples);
            let step = || Ok(trainer.step(Share::new(&batch, 0), &mut Alone).map(drop)?);
            (time(&compute, all_steps, step)?, trainer.is_replaying())
        }
        Work::Prediction => {
            let (images, values) =
                (compute.images(&noise(settings), network.spec()), compute.flat(state.values));
            let forward = || {
                let pass = Pass::evaluation(network.parameters(), &values, compute.kernels);
                network.forward(&pass, images.clone()).swap_remove(0)
            };
            let step = || Ok(read(compute.run(forward)).map(drop)?);
            (time(&compute, all_steps, step)?, false)
        }
    };
    let timed = &mut seconds[WARMUP_STEPS as usize..];
    timed.sort_by(f64::total_cmp);
    let median = (timed[(timed.len() - 1) / 2] + timed[timed.len() / 2]) / 2.0;

    Ok(StepTiming {
        median_step_ms: 1e3 * median,
        samples_per_s: settings.batch as f64 / median,
        peak_memory_mib: compute.peak_memory_mib()?,
        parameters,
        is_replayed,
    })
}
