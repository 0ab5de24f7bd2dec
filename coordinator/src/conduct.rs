//! A study from start to end: prepare, train, combine the folds, report.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use willis_proto::{Welcome, order};
use willis_report::Findings;
use willis_store::Folder;
use willis_study::{Model, PlannedRun, RunId, RunSpec, Study};

use crate::cohort::Cohort;
use crate::deck::Dealer;
use crate::ensemble::{Combined, Ensemble};
use crate::gang::Attempt;
use crate::halt::Halt;
use crate::preparation::PreparedData;
use crate::records::{RunResult, Term};
use crate::server::Worker;
use crate::{Interrupted, Observer, Report, findings, schedule};

/// If gangs need longer than this to save and stop, a failure is told without waiting for them.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) async fn conduct(
    mut study: Study,
    store: &Folder,
    mut workers: Vec<Worker>,
    observer: &Observer,
    halt: &Halt,
) -> anyhow::Result<(Report, Findings)> {
    let welcome = Welcome { store: store.to_string() };
    workers.iter().for_each(|worker| worker.send(order::Body::Welcome(welcome.clone())));
    let mut dealer = Dealer { workers: &mut workers, observer };
    let data = unless_halted(halt, PreparedData::gather(&mut study, store, &mut dealer)).await?;
    tracing::info!("prepared {} cases; {} were in the store already", data.fresh, data.reused);

    let cohorts = unless_halted(halt, Cohort::all(&study, &data)).await?;
    // Only now, because a study that is refused must not displace a coordinator that is at work.
    let term = Term::claim(store, &study.name).await?;
    let conductor = Conductor { study: &study, data: &data, observer, halt };
    let work = async {
        let results = conductor.run_all(&term, &mut workers).await?;
        let conclusion = async {
            let combined = conductor.combine(&term, &mut workers).await?;
            let report = Report::new(&study, &term, &data, results, combined);
            let findings = findings::gather(&study, &data, cohorts, &report)
                .await
                .context("cannot make the report")?;
            let findings = term.publish(findings, &report).await?;
            Ok((report, findings))
        };
        unless_halted(halt, conclusion).await
    };
    tokio::select! {
        outcome = work => outcome,
        never = conductor.watch(&term) => match never {},
    }
}

/// For work that has nothing to save.
async fn unless_halted<T>(
    halt: &Halt,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    tokio::select! {
        biased;
        () = halt.halted() => halt.outcome().and(Err(Interrupted.into())),
        outcome = work => outcome,
    }
}

struct Conductor<'a> {
    study: &'a Study,
    data: &'a PreparedData,
    observer: &'a Observer,
    halt: &'a Halt,
}

impl Conductor<'_> {
    /// The folds of each model and seed together.
    async fn combine(&self, term: &Term, workers: &mut [Worker]) -> anyhow::Result<Vec<Combined>> {
        let Self { study, data, observer, .. } = *self;
        let (mut dealer, mut combined) = (Dealer { workers, observer }, Vec::new());
        for (model, &seed) in
            study.models.iter().flat_map(|model| model.seeds.iter().map(move |seed| (model, seed)))
        {
            let ensemble = Ensemble { study, data, model, seed, term };
            combined.push(
                ensemble
                    .combine(&mut dealer)
                    .await
                    .with_context(|| format!("{} seed {seed}", model.name))?,
            );
        }
        Ok(combined)
    }

    /// The result of every run, in the study's order.
    async fn run_all(&self, term: &Term, idle: &mut Vec<Worker>) -> anyhow::Result<Vec<RunResult>> {
        let runs: Vec<_> = self.study.runs().collect();
        let limits: Vec<_> =
            runs.iter().map(|(_, model)| schedule::most_members(&model.settings)).collect();
        let gang_sizes = schedule::gang_sizes(&limits, idle.len());
        let mut results = Vec::new();
        for (id, _) in &runs {
            results.push(term.run(id).result().await?);
        }
        let mut waiting: VecDeque<_> =
            (0..runs.len()).filter(|&run| results[run].is_none()).collect();
        if waiting.len() < runs.len() {
            tracing::info!(
                "{} of {} runs are finished already",
                runs.len() - waiting.len(),
                runs.len()
            );
        }

        let (mut gangs, mut ensembles) = (FuturesUnordered::new(), FuturesUnordered::new());
        loop {
            while !self.halt.is_halted()
                && let Some(run) = waiting.pop_front_if(|run| gang_sizes[*run] <= idle.len())
            {
                let mut members = idle.split_off(idle.len() - gang_sizes[run]);
                let attempt = self.attempt(term, &self.data.settled.runs[run], runs[run].1);
                gangs.push(async move { (run, attempt.carry_out(&mut members).await, members) });
            }
            tokio::select! {
                Some((run, result, members)) = gangs.next() => {
                    results[run] = result;
                    idle.extend(members);
                    // A model can be used as soon as its folds are done, however long the others take.
                    let (RunId { seed, .. }, model) = runs[run];
                    let mut siblings = runs.iter().zip(&results).filter(|((id, _), _)| id.model == model.name && id.seed == seed);
                    if siblings.all(|(_, result)| result.is_some()) {
                        let ensemble = Ensemble { study: self.study, data: self.data, model, seed, term };
                        ensembles.push(async move { ensemble.assemble().await });
                    }
                }
                Some(assembled) = ensembles.next() => {
                    if let Err(error) = assembled {
                        self.halt.fail(error);
                    }
                }
                else => break,
            }
        }
        self.halt.outcome()?;
        Ok(results
            .into_iter()
            .map(|result| result.expect("a run finishes or halts the study"))
            .collect())
    }

    fn attempt<'a>(
        &'a self,
        term: &Term,
        PlannedRun { id, budget, .. }: &PlannedRun,
        model: &'a Model,
    ) -> Attempt<'a> {
        let Self { study, data, observer, halt, .. } = *self;
        let (cases, fold) = (data.cases(&model.name), &study.folds[id.fold]);
        let select =
            |ids: &[String]| ids.iter().map(|id| (id.clone(), cases[id].clone())).collect();
        let run = RunSpec {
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
            scored: select(fold.scored()),
        };
        Attempt { run, model, study, records: term.run(id), observer, halt }
    }

    /// Halts the study if another coordinator takes it, and tells of a failure that takes a while
    /// to wind down.
    async fn watch(&self, term: &Term) -> std::convert::Infallible {
        tokio::select! {
            () = self.halt.halted() => {}
            () = term.superseded() => {
                self.halt.fail(anyhow!("another `willis train` has taken over study {:?}", self.study.name));
            }
        }
        tokio::time::sleep(PATIENCE).await;
        if let Some(cause) = self.halt.describe_cause() {
            tracing::error!("{cause}");
            tracing::info!("waiting for the other workers to save");
        }
        std::future::pending().await
    }
}
