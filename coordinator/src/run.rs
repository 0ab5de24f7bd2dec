//! One run from the queue to its result: train, predict, score.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use serde_json::json;
use tracing::Instrument;
use willis_dataset::{Prepared, available_threads, cases_at_once, compute};
use willis_proto::{RunKey, RunStatus};
use willis_report::History;
use willis_scoring::{Overlap, Scores};
use willis_study::{Bundle, Job, Member, Model, PlannedRun, RunHome, RunSpec};

use crate::conduct::{Conductor, Mode};
use crate::ensemble::{relative, training};
use crate::evaluation::{Predicted, gather_masks, rules};
use crate::pool::{Ticket, Training};
use crate::records::{RunRecords, RunResult, Trained};
use crate::schedule::{Claim, Wants};

pub(crate) struct Run<'a> {
    conductor: &'a Conductor,
    /// Into the study's runs.
    index: usize,
    model: &'a Model,
    records: RunRecords,
    stage: Stage,
}

/// What the store held of a run when its study was taken up.
enum Stage {
    Finished,
    /// A restart does not try it again, but `resume` does.
    Failed(String),
    Trained(Ticket),
    Queued(Ticket, LocalBoxFuture<'static, anyhow::Result<Vec<u8>>>),
}

impl<'a> Run<'a> {
    /// `stored` are the manifests of the study's runs. `size` fixes its gang's.
    pub fn queue(
        conductor: &'a Arc<Conductor>,
        index: usize,
        model: &'a Model,
        size: Option<usize>,
        stored: &BTreeSet<String>,
    ) -> Self {
        let PlannedRun { id, budget, .. } = &conductor.data.settled.runs[index];
        let records = conductor.term.run(id, &conductor.identity);
        let mut run = Self { conductor, index, model, records, stage: Stage::Finished };
        run.update(|status| (status.steps, status.reason) = (budget.steps, String::new()));
        if stored.contains(&run.records.result_name()) {
            return run;
        }
        if let Some(name) = run.failure_name().filter(|name| stored.contains(name)) {
            return Self { stage: Stage::Failed(name), ..run };
        }
        let ticket = conductor.venue.cluster.ticket(Some(run.key()));
        if stored.contains(&run.records.home.trained_name()) {
            ticket.reserve(Claim::new(
                Wants { is_finishing: true, ..conductor.wants[&model.name].clone() },
                1,
            ));
            return Self { stage: Stage::Trained(ticket), ..run };
        }
        let folder = run.records.home.checkpoints();
        let saved = stored.range(folder.clone()..).take_while(|name| name.starts_with(&folder));
        run.update(|status| {
            status.step = saved.filter_map(|name| RunHome::checkpoint_step(name)).max().unwrap_or(0)
        });
        let (mut wants, settings) = (conductor.wants[&model.name].clone(), &model.settings);
        if let Some(size) = size {
            let needs = Arc::make_mut(&mut wants.needs);
            (needs.min_workers, needs.max_workers) = (size, size);
        }
        let own = conductor.clone();
        let training = Training {
            key: run.key(),
            spec: Arc::new(move || spec(&own, index)),
            steps: budget.steps,
            batch: settings.batch,
            slot_group: settings.slot_group(),
            checkpoint_every: model.checkpoint_every,
            is_even: size.is_some(),
        };
        let outcome =
            ticket.train(Claim::new(wants, settings.slot_groups()), training).boxed_local();
        run.stage = Stage::Queued(ticket, outcome);
        run
    }

    pub fn key(&self) -> RunKey {
        let Conductor { study, identity, .. } = self.conductor;
        RunKey {
            study: study.name.clone(),
            identity: identity.clone(),
            run: self.planned().id.to_string(),
        }
    }

    pub async fn see_through(mut self) -> anyhow::Result<RunResult> {
        // Thousands of these wait at once, so all that comes later is kept out of line.
        let stage = match std::mem::replace(&mut self.stage, Stage::Finished) {
            Stage::Queued(ticket, outcome) => {
                outcome.await.map(|json| (Stage::Trained(ticket), Some(json)))
            }
            stage => Ok((stage, None)),
        };
        let span = tracing::error_span!("run", run = %self.planned().id);
        Box::pin(self.conclude(stage).instrument(span)).await
    }

    async fn conclude(
        &self,
        stage: anyhow::Result<(Stage, Option<Vec<u8>>)>,
    ) -> anyhow::Result<RunResult> {
        let store = &self.records.store;
        let outcome = async {
            match stage? {
                (Stage::Trained(ticket), json) => self.evaluate(ticket, json).await,
                (Stage::Failed(name), _) => {
                    Err(anyhow!(store.manifest::<String>(&name).await?.unwrap_or_default()))
                }
                _ => {
                    let _permit = self.conductor.scoring.acquire().await;
                    self.records.result().await?.context("its result has vanished")
                }
            }
        };
        match outcome.await {
            Ok(result) => {
                let RunResult { bundle, weights, predictions, scores, history, .. } = &result;
                let [bundle, weights, predictions] =
                    [bundle, &weights.name, predictions].map(|name| store.address(name));
                let json = json!({ "bundle": bundle, "weights": weights, "predictions": predictions, "dataset": scores.dataset });
                self.show("finished", String::new(), history);
                self.update(|status| status.result_json = Some(json.to_string()));
                Ok(result)
            }
            Err(error) => {
                let message = format!("{error:#}");
                if self.conductor.data.settled.runs.len() > 1 {
                    tracing::error!("{message}; the other runs go on");
                }
                if let Some(name) = self.failure_name() {
                    // Without it, a restart tries the run once more.
                    let _ = store.commit(&name, &message).await;
                }
                self.update(|status| (status.state, status.reason) = ("failed".into(), message));
                Err(error.context(self.planned().id.to_string()))
            }
        }
    }

    /// `json` is what the leader has stored, unless that is committed.
    async fn evaluate(&self, ticket: Ticket, json: Option<Vec<u8>>) -> anyhow::Result<RunResult> {
        let (Self { conductor, model, records, .. }, PlannedRun { id, budget, .. }) =
            (self, self.planned());
        let Conductor { study, data, .. } = conductor;
        let Trained { weights_step, weights, history } = records
            .trained(async {
                let trained: Trained =
                    serde_json::from_slice(&json.context("its weights have vanished")?)?;
                ensure!(
                    trained.history.is_whole(budget.steps),
                    "its weights have not had every step once"
                );
                Ok(trained)
            })
            .await?;
        let folder =
            weights.name.rsplit_once('/').context("its weights are in no folder")?.0.to_owned();
        let bundle = Bundle {
            pipeline: data.settled.pipelines[&model.name].clone(),
            members: vec![Member { fold: id.fold, weights: relative(&weights, &folder) }],
            post_processing: Vec::new(),
            training: Some(training(study, model, id.seed)),
        };
        let manifest = format!("{folder}/{}", Bundle::MANIFEST);
        // Whoever came first has made the same of the same weights.
        let _ = records.store.commit(&manifest, &bundle).await?;

        let (dataset, cases) = (&study.dataset, data.cases(&model.name));
        let job = |id: &String| {
            let files = dataset.files(
                dataset.case(id).context("it is not in the dataset")?,
                &model.settings.channels,
            )?;
            let prepared = Some(Prepared {
                voxels: cases[id].voxels.clone(),
                placement: cases[id].placement.clone(),
            });
            anyhow::Ok((id.clone(), Job::Predict { files, bundle: manifest.clone(), prepared }))
        };
        let jobs = study.folds[id.fold].scored().iter().map(job).collect::<anyhow::Result<_>>()?;
        let (predictions, total) = (records.predictions_folder(), self.planned().scored_cases);
        let progress = |done| self.show("predicting", format!("{done} of {total} cases"), &history);
        let masks =
            gather_masks(conductor, ticket, model, dataset, jobs, &predictions, progress).await?;

        let _permit = conductor.scoring.acquire().await;
        let score = async |(id, mask): (&String, _)| {
            let (case, rules) = (
                Predicted::read(&records.store, dataset, id, &cases[id].mask_digest, mask).await?,
                rules(study, dataset),
            );
            anyhow::Ok((id.clone(), compute(move || Overlap::count(&case.pair, &rules)).await))
        };
        let overlaps = futures::stream::iter(&masks)
            .map(score)
            .buffered(cases_at_once(available_threads()))
            .try_collect()
            .await?;
        let labels = if masks.is_empty() { Vec::new() } else { study.scored_values() };
        let (scores, masks) = (Scores::new(&labels, &overlaps), masks.into_values().collect());
        let result = RunResult {
            weights_step,
            bundle: folder,
            weights,
            predictions,
            masks,
            scores,
            history,
        };
        let result = records.commit_result(result).await?;
        tracing::info!("finished");
        Ok(result)
    }

    fn planned(&self) -> &'a PlannedRun {
        &self.conductor.data.settled.runs[self.index]
    }

    fn failure_name(&self) -> Option<String> {
        let Mode::Service { revision, .. } = self.conductor.venue.mode else { return None };
        Some(format!("{}/failed-{revision}.json", self.records.home.folder))
    }

    fn show(&self, state: &str, reason: String, history: &History) {
        let last = history.stretches.last().cloned().unwrap_or_default();
        self.update(|status| {
            (status.state, status.reason, status.step, status.generation) =
                (state.into(), reason, last.to_step, last.generation);
            (status.resumed_from, status.device_hours) =
                (history.resumed_from, history.device_seconds / 3600.0);
            status.slots_per_worker = last.slots.iter().map(|&slots| slots as u64).collect();
        });
    }

    fn update(&self, change: impl FnOnce(&mut RunStatus)) {
        self.conductor.venue.tracker.update(self.index, change);
    }
}

fn spec(Conductor { study, data, term, identity, .. }: &Conductor, index: usize) -> RunSpec {
    let PlannedRun { id, budget, .. } = &data.settled.runs[index];
    let model =
        study.models.iter().find(|model| model.name == id.model).expect("a run has a model");
    let (cases, fold) = (data.cases(&model.name), &study.folds[id.fold]);
    let select = |ids: &[String]| ids.iter().map(|id| (id.clone(), cases[id].clone())).collect();
    // An empty mask has a Dice only if the prediction is wrong.
    let labelled: Vec<_> =
        fold.val.iter().filter(|id| cases[*id].summary.labelled_ml() > 0.0).collect();
    // Spread out, because neighbours by name often come from one site.
    let count = model.quick_validation.min(labelled.len());
    let watched: Vec<_> =
        (0..count).map(|index| labelled[index * labelled.len() / count].clone()).collect();
    RunSpec {
        home: term.run(id, identity).home,
        roots: study.roots.clone(),
        id: id.clone(),
        settings: model.settings.clone(),
        pipeline: data.settled.pipelines[&model.name].clone(),
        pretrained: model.pretrained.clone(),
        steps: budget.steps,
        training: select(&fold.train),
        selection: select(if model.settings.validate_every > 0 {
            fold.for_selection()
        } else {
            &[]
        }),
        watched: select(&watched),
    }
}
