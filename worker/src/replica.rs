//! One worker's copy of a run.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, RwLock};
use std::time::Instant;

use tokio::task::JoinHandle;
use willis_engine::{Compute, DeviceError, Network, Role, State, Trainer};
use willis_proto::RunKey;
use willis_report::History;
use willis_study::RunSpec;

/// It outlasts the generations of its gang.
pub struct Replica {
    pub key: RunKey,
    pub run: RunSpec,
    pub network: Arc<Network>,
    /// The most slots that fit in memory at once.
    pub piece: OnceLock<usize>,
    pub born: Instant,
    saving: Mutex<Saving>,
    /// A step only reads it until its update, so it can be saved meanwhile.
    progress: RwLock<Option<Progress>>,
}

/// The last checkpoint that was saved on schedule.
pub struct Saving {
    pub upload: Option<JoinHandle<anyhow::Result<()>>>,
    pub began: Instant,
}

/// A state, and how it came about.
pub struct Progress {
    pub trainer: Trainer,
    pub history: History,
    /// Of the validation cases that these weights have predicted here, so that a new generation need not again.
    pub scores: HashMap<String, f32>,
}

impl Replica {
    /// Without a state yet.
    pub fn new(key: RunKey, run: RunSpec) -> Self {
        let network = Arc::new(Network::new(run.pipeline.network.clone()));
        Self {
            key,
            run,
            network,
            piece: OnceLock::new(),
            born: Instant::now(),
            saving: Mutex::new(Saving { upload: None, began: Instant::now() }),
            progress: RwLock::default(),
        }
    }

    pub fn adopt(&self, compute: &Compute, state: State, history: History) {
        let RunSpec { id, settings, pipeline, steps, .. } = &self.run;
        let role = Role {
            settings: settings.clone(),
            labelling: pipeline.labelling.clone(),
            steps: *steps,
            key: id.key(),
        };
        let trainer = Trainer::new(compute.clone(), self.network.clone(), role, state);
        self.progress.clear_poison();
        *self.progress.write().expect("the poison is cleared") =
            Some(Progress { trainer, history, scores: HashMap::new() });
    }

    /// `None` without a state, or after a panic in the middle of an update.
    pub fn try_read<T>(&self, read: impl FnOnce(&Progress) -> T) -> Option<T> {
        self.progress.read().ok()?.as_ref().map(read)
    }

    pub fn read<T>(&self, read: impl FnOnce(&Progress) -> T) -> T {
        self.try_read(read).expect("it has a state")
    }

    pub fn write<T>(&self, write: impl FnOnce(&mut Progress) -> T) -> T {
        write(self.progress.write().expect("it has a state").as_mut().expect("it has a state"))
    }

    pub fn saving(&self) -> MutexGuard<'_, Saving> {
        self.saving.lock().expect("no holder of the lock panics")
    }

    pub fn step(&self) -> Option<u64> {
        self.try_read(|own| own.trainer.steps_taken())
    }

    pub fn snapshot(&self) -> Result<(State, History), DeviceError> {
        self.read(|own| Ok((own.trainer.state()?, own.history.clone())))
    }
}
