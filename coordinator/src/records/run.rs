//! A run's checkpoints, bundle and result.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use willis_report::History;
use willis_scoring::Scores;
use willis_store::{Created, Error, Folder, Object};
use willis_study::Bundle;

const WEIGHTS_FILE: &str = "weights.safetensors";

/// The manifest of a checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedCheckpoint {
    pub step: u64,
    pub object: Object,
    pub history: History,
}

/// The manifest that makes a run finished. Names are relative to the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunResult {
    pub steps: u64,
    pub resumed_from: Option<u64>,
    pub weights_step: u64,
    pub slots_per_worker: Vec<usize>,
    pub bundle: String,
    pub weights: Object,
    pub predictions: String,
    /// In the order of the scores' cases.
    pub masks: Vec<Object>,
    pub scores: Scores,
    pub history: History,
}

/// One run's folder, as one term writes to it.
pub struct RunRecords {
    pub store: Folder,
    folder: String,
    term: u64,
}

impl RunRecords {
    pub(super) fn new(store: Folder, folder: String, term: u64) -> Self {
        Self { store, folder, term }
    }

    pub fn checkpoint_prefix(&self) -> String {
        format!("{}/checkpoints/term-{}-step-", self.folder, self.term)
    }

    pub fn bundle_folder(&self) -> String {
        format!("{}/term-{}/bundle", self.folder, self.term)
    }

    pub fn weights_name(&self) -> String {
        format!("{}/{WEIGHTS_FILE}", self.bundle_folder())
    }

    pub fn predictions_folder(&self) -> String {
        format!("{}/term-{}/predictions", self.folder, self.term)
    }

    fn result_name(&self) -> String {
        format!("{}/result.json", self.folder)
    }

    pub async fn result(&self) -> willis_store::Result<Option<RunResult>> {
        self.store.manifest(&self.result_name()).await
    }

    /// The committed checkpoints, newest first.
    pub async fn checkpoints(&self) -> willis_store::Result<Vec<SavedCheckpoint>> {
        let mut checkpoints: Vec<SavedCheckpoint> = Vec::new();
        for name in self.checkpoint_files().await?.iter().filter(|name| name.ends_with(".json")) {
            match self.store.manifest(name).await {
                Ok(checkpoint) => checkpoints.extend(checkpoint),
                Err(error @ Error::Damaged { .. }) => {
                    tracing::warn!("passing over a checkpoint: {error}")
                }
                Err(error) => return Err(error),
            }
        }
        checkpoints.sort_by_key(|checkpoint| Reverse(checkpoint.step));
        Ok(checkpoints)
    }

    /// Commits a checkpoint, and deletes those older than the one at step `previous`, which stays
    /// as the fallback.
    pub async fn commit_checkpoint(
        &self,
        checkpoint: &SavedCheckpoint,
        previous: u64,
    ) -> willis_store::Result<()> {
        let name = format!("{}{}.json", self.checkpoint_prefix(), checkpoint.step);
        // The name is this term's own, so only a retried request finds it taken.
        let _ = self.store.commit(&name, checkpoint).await?;
        self.delete_checkpoints_before(previous).await
    }

    pub async fn commit_bundle(&self, bundle: &Bundle) -> willis_store::Result<()> {
        let _ = self
            .store
            .commit(&format!("{}/{}", self.bundle_folder(), Bundle::MANIFEST), bundle)
            .await?;
        Ok(())
    }

    /// Finishes the run. Returns the result that counts, which is another's if that came first.
    pub async fn commit_result(&self, result: RunResult) -> willis_store::Result<RunResult> {
        let earlier = match self.store.commit(&self.result_name(), &result).await? {
            Created::Now => None,
            Created::Earlier => self.result().await?,
        };
        self.delete_checkpoints_before(u64::MAX).await?;
        Ok(earlier.unwrap_or(result))
    }

    async fn checkpoint_files(&self) -> willis_store::Result<Vec<String>> {
        self.store.list(&format!("{}/checkpoints", self.folder)).await
    }

    /// Goes by names, so that uploads which were never committed go too. A manifest sorts before
    /// its object, and so never outlasts it.
    async fn delete_checkpoints_before(&self, step: u64) -> willis_store::Result<()> {
        let step_of =
            |name: &str| name.rsplit_once("-step-")?.1.split('.').next()?.parse::<u64>().ok();
        for name in self.checkpoint_files().await? {
            if step_of(&name).is_some_and(|own| own < step) {
                self.store.delete(&name).await?;
            }
        }
        Ok(())
    }
}
