//! Saving and restoring a run's state.
//!
//! Any replica after so many steps is as good as another, so whoever has one may save it, under a
//! name of its own and without asking the coordinator.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use willis_dataset::compute;
use willis_engine::{State, load_pretrained};
use willis_proto::random_name;
use willis_report::History;
use willis_store::{Error, Folder, Object};
use willis_study::RunHome;

use crate::events;
use crate::replica::Replica;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
struct Manifest {
    /// Of the study.
    identity: String,
    step: u64,
    object: Object,
    history: History,
}

/// The files of a run's checkpoints by step, with uploads that were never committed. A manifest
/// comes before its object.
async fn files(store: &Folder, home: &RunHome) -> willis_store::Result<Vec<(u64, String)>> {
    let with_step = |name: String| Some((RunHome::checkpoint_step(&name)?, name));
    let mut files: Vec<_> =
        store.list(&home.checkpoints()).await?.into_iter().filter_map(with_step).collect();
    files.sort();
    Ok(files)
}

fn committed(files: &[(u64, String)]) -> impl DoubleEndedIterator<Item = &(u64, String)> {
    files.iter().filter(|(_, name)| name.ends_with(".json"))
}

/// The newest intact checkpoint, or else the start of the run; unless the replica is as far.
pub async fn restore(
    store: &Folder,
    replica: &Replica,
) -> anyhow::Result<Option<(State, History)>> {
    let (Replica { run, network, .. }, held) = (replica, replica.step());
    // Listed anew each time, because a gang that was cut off may still be saving and pruning.
    while let Some((step, name)) = committed(&files(store, &run.home).await?).next_back()
        && Some(*step) > held
    {
        let read = async {
            let manifest = store
                .manifest::<Manifest>(name)
                .await?
                .filter(|own| own.identity == run.home.identity);
            let Some(manifest) = manifest else { return Ok(None) };
            Ok(Some((store.get_object(&manifest.object).await?, manifest)))
        };
        match read.await {
            Ok(Some((file, Manifest { step, mut history, .. }))) => {
                let state = State::decode(network, run.settings.optimiser, step, &file);
                tracing::info!("resuming after step {step} of {}", run.steps);
                history.resumed_from = Some(step);
                return Ok(Some((state.with_context(|| store.address(name))?, history)));
            }
            Ok(None) => {}
            Err(error @ (Error::Damaged { .. } | Error::NotFound(_))) => {
                tracing::warn!("passing over a checkpoint: {error}")
            }
            // Other errors must not cost the progress that the checkpoint holds.
            Err(error) => return Err(error.into()),
        }
        store.delete(name).await?;
    }
    if held.is_some() {
        return Ok(None);
    }
    let mut state = State::initial(network, run.settings.optimiser, run.id.seed);
    if let Some(pretrained) = &run.pretrained {
        load_pretrained(network, pretrained, &run.roots.here()?, &mut state.values).await?;
    }
    Ok(Some((state, History::default())))
}

/// Commits a checkpoint, and deletes all but the one before it, which stays as the fallback.
/// Returns false if the run has no more use for it.
pub async fn save(
    store: &Folder,
    replica: Arc<Replica>,
    state: State,
    history: History,
) -> anyhow::Result<bool> {
    let (home, step, network) = (&replica.run.home, state.step, replica.network.clone());
    if !home.is_open(store).await? {
        return Ok(false);
    }
    let stem = format!("{}/{}-step-{step}", home.checkpoints(), &random_name()[..12]);
    let file = compute(move || state.encode(&network)).await;
    let object = store.put_object(&format!("{stem}.safetensors"), file.into()).await?;
    let manifest = Manifest { identity: home.identity.clone(), step, object, history };
    // The name is random, so only a repeated request finds it taken.
    let _ = store.commit(&format!("{stem}.json"), &manifest).await?;
    events::extend(store, &replica.run, &manifest.history).await;

    let files = files(store, home).await?;
    let fallback = committed(&files).rfind(|(own, _)| *own < step).map_or(step, |(own, _)| *own);
    for (_, name) in files.iter().filter(|(own, _)| *own < step && *own != fallback) {
        store.delete(name).await?;
    }
    Ok(true)
}

/// Saves a replica, unless the store has as much or gets that from another within `patience`.
pub async fn save_unless_saved(
    store: &Folder,
    replica: Arc<Replica>,
    patience: Duration,
) -> anyhow::Result<()> {
    let Some(step) = replica.step().filter(|&step| step > 0) else { return Ok(()) };
    let upload = replica.saving().upload.take();
    if let Some(upload) = upload {
        // If that has failed, so will this.
        let _ = upload.await;
    }
    let (home, deadline) = (&replica.run.home, Instant::now() + patience);
    while committed(&files(store, home).await?).all(|(saved, _)| *saved < step) {
        if Instant::now() >= deadline {
            let own = replica.clone();
            let (state, history) = compute(move || own.snapshot()).await?;
            if !save(store, replica.clone(), state, history).await? {
                return Ok(());
            }
            break;
        }
        if !home.is_open(store).await? {
            return Ok(());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    // Also if a regular checkpoint fell on this step: whoever stops a run looks for this line.
    tracing::info!("saved at step {step}");
    Ok(())
}
