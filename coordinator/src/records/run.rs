//! The manifests that end a run's training, and the run.

use serde::{Deserialize, Serialize};
use willis_report::History;
use willis_scoring::Scores;
use willis_store::{Folder, Object};
use willis_study::RunHome;

use super::first_recorded;

pub const RESULT: &str = "result.json";

/// Says which gang's weights count. Every prediction is made with those.
#[derive(Serialize, Deserialize)]
pub struct Trained {
    pub weights_step: u64,
    pub weights: Object,
    pub history: History,
}

/// Makes a run finished. Names are relative to the store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunResult {
    pub weights_step: u64,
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
    pub home: RunHome,
    pub(super) term: u64,
}

impl RunRecords {
    pub fn predictions_folder(&self) -> String {
        format!("{}/term-{}/predictions", self.home.folder, self.term)
    }

    pub fn result_name(&self) -> String {
        format!("{}/{RESULT}", self.home.folder)
    }

    pub async fn result(&self) -> willis_store::Result<Option<RunResult>> {
        self.store.manifest(&self.result_name()).await
    }

    /// The weights that count, which are those of `offer` unless others came first.
    pub async fn trained(
        &self,
        offer: impl Future<Output = anyhow::Result<Trained>>,
    ) -> anyhow::Result<Trained> {
        first_recorded(&self.store, &self.home.trained_name(), offer).await
    }

    /// Finishes the run. Returns the result that counts, which is another's if that came first.
    pub async fn commit_result(&self, result: RunResult) -> anyhow::Result<RunResult> {
        let result = first_recorded(&self.store, &self.result_name(), async { Ok(result) }).await?;
        self.store.delete_all(&self.home.checkpoints()).await?;
        Ok(result)
    }
}
