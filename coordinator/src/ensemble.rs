//! What a model's folds make together: post-processing, the ensemble, and its scores on a test set.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use willis_dataset::{Case, Dataset, available_threads, cases_at_once, compute};
use willis_imaging::Cleaning;
use willis_scoring::{Overlap, Scores, choose_post_processing};
use willis_store::{Digest, Object};
use willis_study::{Bundle, Job, Member, Model, RunId, Study, Surveys, Training};

use crate::conduct::Conductor;
use crate::evaluation::{Predicted, gather_masks, rules};
use crate::records::{RunResult, first_recorded};

/// One model with one seed.
pub(crate) struct Ensemble<'a> {
    pub conductor: &'a Conductor,
    pub model: &'a Model,
    pub seed: u64,
}

/// What came of it. Names are relative to the store.
pub(crate) struct Combined {
    pub model: String,
    pub seed: u64,
    /// All that are finished, also in earlier terms.
    pub folds: Vec<usize>,
    pub folder: String,
    /// Unless it is off.
    pub post_processing: Option<PostProcessing>,
    pub test: Option<Tested>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PostProcessing {
    /// For new scans, chosen on all folds.
    pub steps: Vec<Cleaning>,
    /// Each fold under the steps that the others chose.
    pub folds: BTreeMap<usize, Masks>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Tested {
    pub plain: Masks,
    pub post_processed: Option<Masks>,
}

/// A folder of predictions, with their scores.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Masks {
    pub steps: Vec<Cleaning>,
    pub folder: String,
    pub scores: Scores,
}

impl Ensemble<'_> {
    /// Commits the ensemble of the folds that are finished, unless the store holds it. The test set
    /// is left for [`Self::combine`].
    async fn assemble(&self) -> anyhow::Result<Combined> {
        let Self { conductor: Conductor { study, data, term, identity, scoring, .. }, model, seed } =
            *self;
        let _permit = scoring.acquire().await;
        let (folder, mut runs) = (term.seed_folder(&model.name, seed), BTreeMap::new());
        for fold in 0..study.folds.len() {
            let id = RunId { model: model.name.clone(), fold, seed };
            runs.extend(term.run(&id, identity).result().await?.map(|result| (fold, result)));
        }
        let mut post_processing: Option<PostProcessing> = None;
        if model.settings.post_processing && runs.len() > 1 {
            let record = post_processing_name(&folder, runs.len());
            post_processing =
                Some(first_recorded(&term.store, &record, self.post_process(&runs)).await?);
        }
        let member = |(&fold, run): (&usize, &RunResult)| Member {
            fold,
            weights: relative(&run.weights, &folder),
        };
        let bundle = Bundle {
            pipeline: data.settled.pipelines[&model.name].clone(),
            members: runs.iter().map(member).collect(),
            post_processing: post_processing
                .iter()
                .flat_map(|chosen| chosen.steps.clone())
                .collect(),
            training: Some(training(study, model, seed)),
        };
        let manifest = format!("{folder}/{}", Bundle::ensemble_name(runs.len()));
        // Whoever came first has made the same of the same folds.
        let _ = term.store.commit(&manifest, &bundle).await?;
        let (model, folds) = (model.name.clone(), runs.into_keys().collect());
        Ok(Combined { model, seed, folds, folder, post_processing, test: None })
    }

    /// The ensemble, with its scores on the test set.
    pub async fn combine(self) -> anyhow::Result<Combined> {
        let combined = self.assemble().await?;
        let Some(dataset) = &self.conductor.study.test else { return Ok(combined) };
        let (folder, size) = (&combined.folder, combined.folds.len());
        let surveys = &self.conductor.data.test_surveys[&self.model.settings.channels];
        let contents: BTreeMap<_, _> = surveys.iter().map(|(id, own)| (id, &own.content)).collect();
        let record = format!("{}{}.json", test_prefix(folder, size), Digest::of_value(&contents));
        let manifest = format!("{folder}/{}", Bundle::ensemble_name(size));
        let steps = combined.post_processing.as_ref().map(|chosen| &chosen.steps[..]);
        let work = self.test(dataset, surveys, &manifest, steps);
        let test = Some(first_recorded(&self.conductor.term.store, &record, work).await?);
        Ok(Combined { test, ..combined })
    }

    async fn post_process(
        &self,
        runs: &BTreeMap<usize, RunResult>,
    ) -> anyhow::Result<PostProcessing> {
        let (dataset, surveys) = (
            &self.conductor.study.dataset,
            &self.conductor.data.surveys[&self.model.settings.channels],
        );
        let mut by_fold = BTreeMap::new();
        for (&fold, run) in runs {
            by_fold.insert(
                fold,
                self.read(dataset, surveys, run.scores.cases.keys().zip(&run.masks)).await?,
            );
        }
        let subject = |case: &Predicted| dataset.case(&case.id).map(|case| &case.subject);
        let mut folds = BTreeMap::new();
        for (fold, own) in &by_fold {
            // A supplied split may score a subject in several folds.
            let subjects: BTreeSet<_> = own.iter().map(|case| subject(case)).collect();
            let steps = self
                .choose(
                    by_fold.values().flatten().filter(|case| !subjects.contains(&subject(case))),
                )
                .await;
            let folder = self.folder(&format!("post-processed/fold-{fold}"));
            folds.insert(
                *fold,
                self.score(dataset, own, &steps, &runs[fold].predictions, folder).await?,
            );
        }
        Ok(PostProcessing { steps: self.choose(by_fold.values().flatten()).await, folds })
    }

    async fn test(
        &self,
        dataset: &Dataset,
        surveys: &Surveys,
        manifest: &str,
        steps: Option<&[Cleaning]>,
    ) -> anyhow::Result<Tested> {
        let (folder, channels) =
            (self.folder("test"), dataset.find_channels(&self.model.settings.channels)?);
        let job = |case: &Case| {
            let job = Job::Predict {
                files: dataset.files(case, &channels)?,
                bundle: manifest.into(),
                prepared: None,
            };
            anyhow::Ok((case.id.clone(), job))
        };
        let (jobs, ticket) = (
            dataset.cases.iter().map(job).collect::<anyhow::Result<_>>()?,
            self.conductor.venue.cluster.ticket(None),
        );
        let masks =
            gather_masks(self.conductor, ticket, self.model, dataset, jobs, &folder, drop).await?;
        let _permit = self.conductor.scoring.acquire().await;
        let cases = self.read(dataset, surveys, masks.iter()).await?;
        let score = async |steps| {
            self.score(dataset, &cases, steps, &folder, self.folder("post-processed/test")).await
        };
        let post_processed = match steps {
            Some(steps) => Some(score(steps).await?),
            None => None,
        };
        Ok(Tested { plain: score(&[]).await?, post_processed })
    }

    fn folder(&self, name: &str) -> String {
        self.conductor
            .term
            .own_folder(&self.conductor.term.seed_folder(&self.model.name, self.seed), name)
    }

    async fn read<'m>(
        &self,
        dataset: &Dataset,
        surveys: &Surveys,
        masks: impl Iterator<Item = (&'m String, &'m Object)>,
    ) -> anyhow::Result<Vec<Arc<Predicted>>> {
        let read = async |(id, mask): (&String, &Object)| {
            Predicted::read(&self.conductor.term.store, dataset, id, &surveys[id].mask_digest, mask)
                .await
                .map(Arc::new)
        };
        futures::stream::iter(masks)
            .map(read)
            .buffered(cases_at_once(available_threads()))
            .try_collect()
            .await
    }

    async fn choose(&self, cases: impl Iterator<Item = &Arc<Predicted>>) -> Vec<Cleaning> {
        let (cases, rules): (Vec<_>, _) =
            (cases.cloned().collect(), rules(&self.conductor.study, &self.conductor.study.dataset));
        compute(move || {
            choose_post_processing(&Vec::from_iter(cases.iter().map(|case| &case.pair)), &rules)
        })
        .await
    }

    /// The scores after some steps. Without any, the masks stay those in `plain_folder`.
    async fn score(
        &self,
        dataset: &Dataset,
        cases: &[Arc<Predicted>],
        steps: &[Cleaning],
        plain_folder: &str,
        folder: String,
    ) -> anyhow::Result<Masks> {
        let score = async |case: &Arc<Predicted>| {
            let (own, steps, rules) =
                (case.clone(), steps.to_vec(), rules(&self.conductor.study, dataset));
            let (overlap, file) = compute(move || {
                let mut pair = own.pair.clone();
                steps.iter().for_each(|step| step.apply(&mut pair.prediction));
                let file = (!steps.is_empty())
                    .then(|| own.geometry.encode_labels(&pair.prediction.voxels()));
                (Overlap::count(&pair, &rules), file)
            })
            .await;
            if let Some(file) = file {
                self.conductor
                    .term
                    .store
                    .put_object(&format!("{folder}/{}.nii.gz", case.id), file?.into())
                    .await?;
            }
            anyhow::Ok((case.id.clone(), overlap))
        };
        let overlaps = futures::stream::iter(cases)
            .map(score)
            .buffered(cases_at_once(available_threads()))
            .try_collect()
            .await?;
        Ok(Masks {
            steps: steps.into(),
            folder: if steps.is_empty() { plain_folder.into() } else { folder },
            scores: Scores::new(&self.conductor.study.scored_values(), &overlaps),
        })
    }
}

/// The manifest of a [`PostProcessing`], in the folder of an ensemble of `size` folds.
pub(crate) fn post_processing_name(folder: &str, size: usize) -> String {
    format!("{folder}/post-processing-{size}.json")
}

/// How those of its [`Tested`] start. They end with the test set's digest.
pub(crate) fn test_prefix(folder: &str, size: usize) -> String {
    format!("{folder}/test-{size}-")
}

/// What a bundle says of its origin.
pub(crate) fn training(study: &Study, model: &Model, seed: u64) -> Training {
    let Model { name, settings, pretrained, .. } = model.clone();
    Training { study: study.name.clone(), model: name, seed, settings, pretrained }
}

/// An object as a manifest in `folder` names it.
pub(crate) fn relative(object: &Object, folder: &str) -> Object {
    Object { name: object.name[folder.len() + 1..].into(), digest: object.digest.clone() }
}
