//! What can only be decided once the scans have been read.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, bail, ensure};
use serde::Serialize;
use willis_dataset::{Dataset, Problems, Survey, inspect};

use crate::samples::Budget;
use crate::{Model, Pipeline, RunId, Study};

/// By case id.
pub type Surveys = BTreeMap<String, Survey>;
/// A dataset's surveys for each of [`Study::channel_lists`].
pub type SurveysByChannels = BTreeMap<Vec<String>, Surveys>;

/// A study with nothing left to decide.
#[derive(Clone, Debug)]
pub struct Settled {
    /// By model name.
    pub pipelines: BTreeMap<String, Pipeline>,
    /// In the order of [`Study::runs`].
    pub runs: Vec<PlannedRun>,
}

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

/// A mask that was lost on its way must not shrink a study unnoticed.
fn report_unlabelled(dataset: &Dataset) {
    if let [first, ..] = &dataset.unlabelled[..] {
        tracing::warn!(
            "cases of {} that have no mask and are left out: {}, such as {}; `willis inspect` lists them",
            dataset.folder,
            dataset.unlabelled.len(),
            first.id
        );
    }
}

impl Study {
    /// Refuses a dataset that holds one scan under two names, as `inspect` does.
    pub fn refuse_copies(dataset: &Dataset, surveys: &SurveysByChannels) -> anyhow::Result<()> {
        let mut problems = Problems::default();
        for (channels, cases) in surveys {
            let surveyed = dataset.cases.iter().zip(cases.values());
            problems
                .0
                .extend(dataset.copies(&dataset.find_channels(channels)?, surveyed).into_values());
        }
        problems.into_result().map_err(Self::unusable)
    }

    /// The distinct inputs of the models; without any to train, the dataset's own.
    pub fn channel_lists(&self) -> BTreeSet<Vec<String>> {
        let fallback = self.models.is_empty().then_some(&self.dataset.default_channels);
        self.models.iter().map(|model| &model.settings.channels).chain(fallback).cloned().collect()
    }

    /// Fills in the defaults that depend on the data, and plans each run. `test` are the surveys of
    /// the test set, if there is one.
    pub fn settle(
        &mut self,
        data: &SurveysByChannels,
        test: &SurveysByChannels,
    ) -> anyhow::Result<Settled> {
        [&self.dataset].into_iter().chain(&self.test).for_each(report_unlabelled);
        self.folds = self.division.folds(&self.dataset, data.values().next())?;
        // As in nnU-Net, one plan serves all folds. No test case has a say in it.
        let known: BTreeSet<_> =
            self.folds.iter().flat_map(|fold| fold.train.iter().chain(&fold.val)).collect();
        let mut pipelines = BTreeMap::new();
        for model in &mut self.models {
            let cases = &data[&model.settings.channels];
            let known: Vec<_> = known.iter().map(|&id| &cases[id]).collect();
            let pipeline =
                model.fit(&self.dataset, &known, cases).with_context(|| model.name.clone())?;
            let (wanted, groups) = (model.needs.min_workers, model.settings.slot_groups());
            ensure!(
                wanted <= groups,
                "{}: min_workers = {wanted}, but its batch can be divided among no more than {groups}",
                model.name
            );
            pipelines.insert(model.name.clone(), pipeline);
        }
        for (channels, cases) in data {
            self.check_for_copies(cases, test.get(channels).unwrap_or(&Surveys::new()))?;
        }
        let plan = |(id, model): (RunId, &Model)| {
            let (cases, fold) = (&data[&model.settings.channels], &self.folds[id.fold]);
            let training: Vec<_> = fold.train.iter().map(|case| &cases[case].summary).collect();
            let budget = model.settings.budget(&training).with_context(|| id.to_string())?;
            Ok(PlannedRun {
                id,
                training_cases: training.len(),
                scored_cases: fold.scored().len(),
                budget,
            })
        };
        Ok(Settled { pipelines, runs: self.runs().map(plan).collect::<anyhow::Result<_>>()? })
    }

    /// Refuses a scan that is scored and, under any name, also learnt from.
    fn check_for_copies(&self, cases: &Surveys, test: &Surveys) -> anyhow::Result<()> {
        // An ensemble may hold folds that earlier commands trained, so the test set is held against all.
        for (index, fold) in self.folds.iter().enumerate() {
            let learnt = fold.train.iter().chain(fold.for_selection());
            let seen: HashMap<_, _> = learnt.map(|id| (&cases[id].scan_digest, id)).collect();
            let copy_of = |(id, case): (_, &Survey)| Some((id, seen.get(&case.scan_digest)?));
            if let Some((id, copy)) = fold
                .scored()
                .iter()
                .map(|id| (id, &cases[id]))
                .find_map(copy_of)
                .filter(|_| self.folds_to_run.contains(&index))
            {
                bail!(
                    "{id} and {copy} are the same scan, on both sides of fold {index}; name one in [data] exclude"
                );
            }
            if let Some((id, copy)) = test.iter().find_map(copy_of) {
                bail!(
                    "{id} of [data] test and {copy} of [data] path are the same scan; name one in [data] exclude"
                );
            }
        }
        Ok(())
    }

    /// Reads and checks every case and settles the study, without writing anything.
    pub async fn preview(&mut self) -> anyhow::Result<Settled> {
        let survey = async |dataset: Option<&Dataset>| {
            let mut surveys = SurveysByChannels::new();
            for (dataset, channels) in dataset.into_iter().cycle().zip(self.channel_lists()) {
                let inspection = inspect(dataset, &dataset.find_channels(&channels)?).await;
                inspection.problems.into_result().map_err(Self::unusable)?;
                surveys.insert(
                    channels,
                    inspection.cases.into_iter().map(|(case, own)| (case.id, own)).collect(),
                );
            }
            anyhow::Ok(surveys)
        };
        let (data, test) = (survey(Some(&self.dataset)).await?, survey(self.test.as_ref()).await?);
        self.settle(&data, &test)
    }
}
