//! From scans to prepared cases: survey, plan, record, prepare.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Instant;

use futures::{StreamExt, TryStreamExt};
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use willis_dataset::{
    CaseFiles, Dataset, Outcome, Preparation, Prepared, Problems, Survey, available_threads,
    cases_at_once,
};
use willis_store::{Digest, Folder};
use willis_study::{Job, Pipeline, PreparedCase, Settled, Study, SurveysByChannels};

use crate::conduct::{Mode, Venue, order_for};
use crate::pool::Cluster;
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
    pub async fn gather(study: &mut Study, venue: &Venue) -> anyhow::Result<Self> {
        let order = order_for(study);
        let on_workers = async |data: &Folder, files: Vec<_>| {
            deal(venue, &order, data, files.into_iter().map(Job::Survey).collect(), "surveying")
                .await
        };
        let mut data = Self::settle(study, &venue.store, &venue.cluster, on_workers).await?;

        let (dataset, mut work) = (&study.dataset, BTreeMap::new());
        for pipeline in data.settled.pipelines.values() {
            let (surveys, preprocessing) =
                (&data.surveys[&pipeline.channels], &pipeline.preprocessing);
            let preparation = |(case, survey): (_, &Survey)| {
                let (files, content) =
                    (dataset.files(case, &pipeline.channels)?, survey.content.clone());
                anyhow::Ok(Preparation { files, content, preprocessing: preprocessing.clone() })
            };
            let all: anyhow::Result<Vec<_>> =
                dataset.cases.iter().zip(surveys.values()).map(preparation).collect();
            work.insert(input(pipeline), (surveys, all?));
        }
        let surveyed = data
            .surveys
            .values()
            .chain(data.test_surveys.values())
            .flat_map(|cases| cases.values());
        let uses = surveyed
            .map(|own| Survey::stem(&own.content))
            .chain(work.values().flat_map(|own| &own.1).map(Preparation::stem));
        let collecting = venue.collecting.read().await;
        records::record_uses(&venue.store, &study.name, &uses.collect()).await?;
        drop(collecting);

        for (input, (surveys, preparations)) in work {
            let jobs = preparations.into_iter().map(Job::Prepare).collect();
            let outcomes = deal(venue, &order, &dataset.folder, jobs, "preparing").await?;
            let fresh = outcomes.iter().filter(|own| matches!(own, Outcome::Now(_))).count();
            (data.fresh, data.reused) = (data.fresh + fresh, data.reused + outcomes.len() - fresh);
            let case = |((id, survey), Prepared { voxels, placement }): ((&String, &Survey), _)| {
                let (summary, mask_digest) = (survey.summary.clone(), survey.mask_digest.clone());
                (id.clone(), PreparedCase { voxels, placement, summary, mask_digest })
            };
            data.inputs.insert(
                input,
                surveys.iter().zip(usable(outcomes, Problems::default())?).map(case).collect(),
            );
        }
        Ok(data)
    }

    /// Refuses a study whose name stands for other data or settings, without waiting for a worker.
    pub async fn check(mut study: Study, store: &Folder, cluster: &Cluster) -> anyhow::Result<()> {
        let here = async |data: &Folder, files: Vec<_>| {
            let surveys =
                futures::stream::iter(files).map(|files| Survey::through(store, data, files));
            Ok(surveys.buffered(cases_at_once(available_threads())).try_collect().await?)
        };
        Self::settle(&mut study, store, cluster, here).await.map(drop)
    }

    /// Without any prepared case yet.
    async fn settle(
        study: &mut Study,
        store: &Folder,
        cluster: &Cluster,
        surveyor: impl Surveyor,
    ) -> anyhow::Result<Self> {
        let surveys = survey(&study.dataset, study.channel_lists(), &surveyor).await?;
        let test_surveys = match &study.test {
            Some(test) => survey(test, study.channel_lists(), &surveyor).await?,
            None => SurveysByChannels::new(),
        };
        // A study that has begun can no longer exclude a case, so only copies that leak stop it.
        let record = format!("{}/{}", records::study_folder(&study.name), records::DATA);
        if store.manifest::<IgnoredAny>(&record).await?.is_none() {
            Study::refuse_copies(&study.dataset, &surveys)?;
            study.test.iter().try_for_each(|test| Study::refuse_copies(test, &test_surveys))?;
        }
        // Only now, when the workers of a new cluster have joined.
        let best = |needs| cluster.look().best_precision(needs, Instant::now());
        records::settle_precisions(store, study, best).await?;
        let settled = study.settle(&surveys, &test_surveys)?;
        records::check_or_record(store, study, &surveys).await?;
        Ok(Self { surveys, test_surveys, settled, inputs: HashMap::new(), fresh: 0, reused: 0 })
    }

    /// The cases of the model with this name.
    pub fn cases(&self, model: &str) -> &Cases {
        &self.inputs[&input(&self.settled.pipelines[model])]
    }
}

trait Surveyor: AsyncFn(&Folder, Vec<CaseFiles>) -> anyhow::Result<Vec<Outcome<Survey>>> {}

impl<F: AsyncFn(&Folder, Vec<CaseFiles>) -> anyhow::Result<Vec<Outcome<Survey>>>> Surveyor for F {}

async fn survey(
    dataset: &Dataset,
    channel_lists: BTreeSet<Vec<String>>,
    surveyor: &impl Surveyor,
) -> anyhow::Result<SurveysByChannels> {
    let (mut files, mut problems) = (Vec::new(), Problems::default());
    for channels in &channel_lists {
        let own = dataset.find_channels(channels)?;
        files.extend(
            dataset.cases.iter().filter_map(|case| problems.check(dataset.files(case, &own))),
        );
    }
    let surveys = usable(surveyor(&dataset.folder, files).await?, problems)?;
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

/// The results, or the problems of all unusable cases after those that are known already.
fn usable<T>(outcomes: Vec<Outcome<T>>, mut problems: Problems) -> anyhow::Result<Vec<T>> {
    let mut results = Vec::new();
    for outcome in outcomes {
        match outcome {
            Outcome::Now(result) | Outcome::Earlier(result) => results.push(result),
            Outcome::Unusable(own) => problems.0.extend(own.0),
        }
    }
    problems.into_result().map_err(Study::unusable)?;
    Ok(results)
}

/// The outcomes of jobs, in their order. The service keeps them, so that after a restart it need
/// not have every scan read again.
async fn deal<T: Serialize + DeserializeOwned>(
    venue: &Venue,
    order: &willis_proto::DoJob,
    data: &Folder,
    jobs: Vec<Job>,
    stage: &str,
) -> anyhow::Result<Vec<Outcome<T>>> {
    let (digest, total) = (Digest::of_value(&(data.to_string(), &jobs)), jobs.len());
    let work = async {
        let (ticket, mut outcomes) = (venue.cluster.ticket(None), BTreeMap::new());
        let mut answers = ticket.deal(
            None,
            willis_proto::DoJob { data: data.address(""), ..order.clone() },
            jobs,
        );
        while outcomes.len() < total {
            venue
                .tracker
                .set_stage("preparing", format!("{stage} cases: {} of {total}", outcomes.len()));
            let (index, answer) = answers.recv().await.expect("the ticket keeps its deck")?;
            outcomes.insert(index, serde_json::from_slice::<Outcome<T>>(&answer.outcome_json)?);
        }
        Ok(outcomes.into_values().collect())
    };
    match venue.mode {
        Mode::Local { .. } => work.await,
        Mode::Service { revision, .. } => {
            let name = format!("{}/{revision}-{digest}.json", records::dealt_folder(&order.study));
            records::first_recorded::<Vec<Outcome<T>>>(&venue.store, &name, work).await
        }
    }
}
