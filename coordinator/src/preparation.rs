//! From scans to prepared cases: survey, plan, record, prepare.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use willis_dataset::{Dataset, Preparation, Prepared, Problems, Survey};
use willis_store::{Digest, Folder};
use willis_study::{Job, Pipeline, PreparedCase, Settled, Study, SurveysByChannels};

use crate::deck::Dealer;
use crate::records;

/// By case id.
type Cases = BTreeMap<String, PreparedCase>;

/// A study's data, ready for its runs.
pub(crate) struct PreparedData {
    pub surveys: SurveysByChannels,
    /// Empty without a test set.
    pub test_surveys: SurveysByChannels,
    pub settled: Settled,
    /// By [`input`].
    inputs: HashMap<Digest, Cases>,
    /// How many cases had to be prepared.
    pub fresh: usize,
    /// How many the store already held.
    pub reused: usize,
}

/// Models that read the same channels in the same way share their cases.
fn input(pipeline: &Pipeline) -> Digest {
    Digest::of_value(&(&pipeline.channels, &pipeline.preprocessing))
}

impl PreparedData {
    /// Settles the study and prepares every case for every model, or lists the problems of all
    /// that are unusable.
    pub async fn gather(
        study: &mut Study,
        store: &Folder,
        dealer: &mut Dealer<'_>,
    ) -> anyhow::Result<Self> {
        let surveys = survey(&study.dataset, study.channel_lists(), dealer).await?;
        let test_surveys = match &study.test {
            Some(test) => survey(test, study.channel_lists(), dealer).await?,
            None => SurveysByChannels::new(),
        };
        let settled = study.settle(&surveys, &test_surveys)?;
        records::check_or_record(store, study, &surveys).await?;

        let (dataset, mut inputs, mut fresh) = (&study.dataset, HashMap::new(), 0);
        for pipeline in settled.pipelines.values() {
            if inputs.contains_key(&input(pipeline)) {
                continue;
            }
            let (surveys, mut jobs) = (&surveys[&pipeline.channels], Vec::new());
            for (case, survey) in dataset.cases.iter().zip(surveys.values()) {
                let (files, preprocessing) =
                    (dataset.files(case, &pipeline.channels)?, pipeline.preprocessing.clone());
                jobs.push(Job::Prepare(Preparation {
                    files,
                    content: survey.content.clone(),
                    preprocessing,
                }));
            }
            let done = dealer.deal(&dataset.folder, &jobs, Problems::default()).await?;
            let case = |((id, survey), Prepared { voxels, placement }): ((&String, &Survey), _)| {
                let (summary, mask_digest) = (survey.summary.clone(), survey.mask_digest.clone());
                (id.clone(), PreparedCase { voxels, placement, summary, mask_digest })
            };
            fresh += done.fresh;
            inputs.insert(input(pipeline), surveys.iter().zip(done.results).map(case).collect());
        }
        let reused = inputs.len() * dataset.cases.len() - fresh;
        Ok(Self { surveys, test_surveys, settled, inputs, fresh, reused })
    }

    /// The cases of the model with this name.
    pub fn cases(&self, model: &str) -> &Cases {
        &self.inputs[&input(&self.settled.pipelines[model])]
    }
}

async fn survey(
    dataset: &Dataset,
    channel_lists: BTreeSet<Vec<String>>,
    dealer: &mut Dealer<'_>,
) -> anyhow::Result<SurveysByChannels> {
    let (mut jobs, mut problems) = (Vec::new(), Problems::default());
    for channels in &channel_lists {
        let own = dataset.find_channels(channels)?;
        jobs.extend(
            dataset
                .cases
                .iter()
                .filter_map(|case| problems.check(dataset.files(case, &own)))
                .map(Job::Survey),
        );
    }
    let surveys: Vec<Survey> = dealer.deal(&dataset.folder, &jobs, problems).await?.results;
    for (case, survey) in dataset.cases.iter().zip(&surveys) {
        if let Some(note) = survey.summary.note(&dataset.folder.address(&case.mask)) {
            tracing::info!("{note}");
        }
    }
    let (ids, mut surveys) =
        (dataset.cases.iter().map(|case| case.id.clone()), surveys.into_iter());
    Ok(channel_lists
        .into_iter()
        .map(|channels| (channels, ids.clone().zip(&mut surveys).collect()))
        .collect())
}
