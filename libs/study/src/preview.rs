//! What a study would do, without doing it.

use std::collections::BTreeMap;

use anyhow::Context;
use serde::Serialize;
use willis_dataset::{CaseSummary, inspect};

use crate::{Budget, RunId, Study};

/// One run of a study that has not started.
#[derive(Clone, Debug, Serialize)]
pub struct PlannedRun {
    /// Which run.
    #[serde(flatten)]
    pub id: RunId,
    /// The number of cases that it trains on.
    pub training_cases: usize,
    /// The number that it is scored on.
    pub validation_cases: usize,
    /// How much training it gets.
    #[serde(flatten)]
    pub budget: Budget,
}

impl Study {
    /// Reads and checks every case, and writes nothing.
    pub async fn preview(&self) -> anyhow::Result<Vec<PlannedRun>> {
        let mut by_channels: BTreeMap<&[String], BTreeMap<String, CaseSummary>> = BTreeMap::new();
        let mut runs = Vec::new();
        for (id, model) in self.runs() {
            let channels = &model.settings.channels[..];
            if !by_channels.contains_key(channels) {
                let inspection = inspect(&self.dataset, channels).await;
                inspection.problems.into_result().map_err(Self::unusable)?;
                let cases = inspection.cases.into_iter().map(|(case, summary)| (case.id, summary));
                by_channels.insert(channels, cases.collect());
            }
            let fold = &self.folds[id.fold];
            let training: Vec<_> =
                fold.train.iter().map(|case| &by_channels[channels][case]).collect();
            runs.push(PlannedRun {
                budget: model.settings.budget(&training).with_context(|| id.to_string())?,
                id,
                training_cases: fold.train.len(),
                validation_cases: fold.val.len(),
            });
        }
        Ok(runs)
    }
}
