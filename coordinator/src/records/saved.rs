//! How far the store has a run.

use std::sync::Arc;

use serde::Deserialize;
use willis_proto::RunStatus;
use willis_report::History;
use willis_scoring::Scores;
use willis_store::{Error, Folder, Object};
use willis_study::RunHome;

use super::{RESULT, run_folder, study_folder};

/// What a run's result, its `trained.json` and its checkpoints have in common, and what the first adds.
#[derive(Default, Deserialize)]
pub struct Saved {
    /// Of the manifest.
    #[serde(skip)]
    name: String,
    pub history: History,
    pub scores: Option<Scores>,
    /// In the order of the scores' cases.
    #[serde(default)]
    pub masks: Vec<Object>,
}

impl Saved {
    /// The furthest that is intact, or an empty one. `known` is an earlier answer, which spares reading it again.
    pub async fn read(
        store: &Folder,
        study: &str,
        run: &RunStatus,
        known: Option<Arc<Self>>,
    ) -> willis_store::Result<Arc<Self>> {
        let folder = run_folder(&study_folder(study), &run.model, run.seed, run.fold as usize);
        let home = RunHome { folder, ..RunHome::default() };
        let mut names = Vec::new();
        if run.state != "finished" {
            names = store.list(&home.checkpoints()).await?;
            names.retain(|name| name.ends_with(".json"));
            names.sort_by_key(|name| RunHome::checkpoint_step(name));
            names.push(home.trained_name());
        }
        names.push(format!("{}/{RESULT}", home.folder));
        for name in names.into_iter().rev() {
            if let Some(known) = known.as_ref().filter(|own| own.name == name) {
                return Ok(known.clone());
            }
            match store.manifest::<Self>(&name).await {
                Ok(Some(saved)) => return Ok(Self { name, ..saved }.into()),
                // A run passes over a damaged checkpoint too.
                Err(Error::Damaged { .. }) if name.starts_with(&home.checkpoints()) => {}
                other => drop(other?),
            }
        }
        Ok(Arc::default())
    }
}
