//! What can only be decided once the scans have been read.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use serde::Serialize;
use willis_dataset::{CaseSummary, inspect};

use crate::samples::Budget;
use crate::{RunId, Sampling, Settings, Study};

/// Prediction keeps a value for each class of each voxel of a resampled case: at most 8 GiB.
const MAX_RESAMPLED_VALUES: f64 = (1u64 << 31) as f64;

/// By case id.
pub type Summaries<'a> = BTreeMap<&'a str, &'a CaseSummary>;

/// One run of a study, before it starts.
#[derive(Clone, Debug, Serialize)]
pub struct PlannedRun {
    /// Which run.
    #[serde(flatten)]
    pub id: RunId,
    /// The number of cases that it trains on.
    pub training_cases: usize,
    /// The number that it is scored on.
    pub scored_cases: usize,
    /// How much training it gets.
    #[serde(flatten)]
    pub budget: Budget,
}

impl Study {
    /// Fills in the defaults that depend on the data, and plans each of [`Self::runs`].
    pub fn settle<'a>(
        &mut self,
        summaries: impl Fn(&Settings) -> Summaries<'a>,
    ) -> anyhow::Result<Vec<PlannedRun>> {
        for model in &mut self.models {
            let cases = summaries(&model.settings);
            settle_spacing(&mut model.settings, &cases, self.dataset.labels.len() + 1)
                .with_context(|| model.name.clone())?;
        }
        let plan = |(id, model): (RunId, &crate::Model)| {
            let (cases, fold) = (summaries(&model.settings), &self.folds[id.fold]);
            let training: Vec<_> = fold.train.iter().map(|case| cases[case.as_str()]).collect();
            let budget = model.settings.budget(&training).with_context(|| id.to_string())?;
            Ok(PlannedRun {
                id,
                training_cases: training.len(),
                scored_cases: fold.scored().len(),
                budget,
            })
        };
        self.runs().map(plan).collect()
    }

    /// Reads and checks every case and settles the study, without writing anything.
    pub async fn preview(&mut self) -> anyhow::Result<Vec<PlannedRun>> {
        let mut by_channels = BTreeMap::new();
        for channels in self.models.iter().map(|model| &model.settings.channels) {
            if !by_channels.contains_key(channels) {
                let inspection = inspect(&self.dataset, channels).await;
                inspection.problems.into_result().map_err(Self::unusable)?;
                by_channels.insert(channels.clone(), inspection.cases);
            }
        }
        self.settle(|settings| {
            by_channels[&settings.channels]
                .iter()
                .map(|(case, summary)| (&*case.id, summary))
                .collect()
        })
    }
}

fn settle_spacing(
    settings: &mut Settings,
    cases: &Summaries,
    classes: usize,
) -> anyhow::Result<()> {
    let Sampling::Cats(patches) = &mut settings.sampling else { return Ok(()) };
    if patches.spacing.is_empty() {
        let median = |axis: usize| {
            let mut sides: Vec<_> =
                cases.values().map(|case| case.canonical_spacing[axis]).collect();
            sides.sort_by(f32::total_cmp);
            // To a tenth of a micrometre, which hides the header's rounding.
            (f64::from(sides[sides.len() / 2]) * 1e4).round().max(1.0) / 1e4
        };
        patches.spacing = (0..3).map(median).collect();
    }
    let spacing = patches.spacing.clone();
    for (id, case) in cases {
        let shape = settings.patches(case).expect("the recipe has patches").shape;
        ensure!(
            shape.iter().map(|&side| side as f64).product::<f64>() * classes as f64
                <= MAX_RESAMPLED_VALUES,
            "spacing = {spacing:?} mm makes {id} {shape:?} voxels of {classes} classes; the limit is {MAX_RESAMPLED_VALUES} values"
        );
    }
    Ok(())
}
