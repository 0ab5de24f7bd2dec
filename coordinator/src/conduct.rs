//! A study from start to end: prepare, record, train, report.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::anyhow;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use willis_proto::{Welcome, order};
use willis_store::Folder;
use willis_study::{Model, PlannedRun, RunSpec, Study};

use crate::gang::Attempt;
use crate::halt::Halt;
use crate::preparation::PreparedData;
use crate::records::{self, RunResult, Term};
use crate::server::Worker;
use crate::{Interrupted, Observer, Report, schedule};

/// If gangs need longer than this to save and stop, a failure is told without waiting for them.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) async fn conduct(
    mut study: Study,
    store: &Folder,
    mut workers: Vec<Worker>,
    observer: &Observer,
    halt: &Halt,
) -> anyhow::Result<Report> {
    let welcome = Welcome { data: study.dataset.folder.to_string(), store: store.to_string() };
    workers.iter().for_each(|worker| worker.send(order::Body::Welcome(welcome.clone())));
    let data = tokio::select! {
        biased;
        () = halt.halted() => return Err(Interrupted.into()),
        data = PreparedData::gather(&study, &mut workers, observer) => data?,
    };
    tracing::info!("prepared {} cases; {} were in the store already", data.fresh, data.reused);

    // A study that is refused must not displace a coordinator that is at work.
    let planned = study.settle(|settings| data.summaries(settings))?;
    data.check_for_copies(&study)?;
    records::check_or_record(store, &study, &data).await?;
    let term = Term::claim(store, &study.name).await?;

    let conductor = Conductor { study: &study, planned: &planned, data: &data, observer, halt };
    let results = tokio::select! {
        results = conductor.run_all(&term, workers) => results?,
        never = conductor.watch(&term) => match never {},
    };
    let report = Report::new(&study, store, &term.report_name(), &data, results);
    store.put_object(&term.report_name(), serde_json::to_vec_pretty(&report)?.into()).await?;
    Ok(report)
}

struct Conductor<'a> {
    study: &'a Study,
    /// In the order of the study's runs.
    planned: &'a [PlannedRun],
    data: &'a PreparedData,
    observer: &'a Observer,
    halt: &'a Halt,
}

impl Conductor<'_> {
    /// The result of every run, in the study's order.
    async fn run_all(&self, term: &Term, mut idle: Vec<Worker>) -> anyhow::Result<Vec<RunResult>> {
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

        let mut gangs = FuturesUnordered::new();
        loop {
            while !self.halt.is_halted()
                && let Some(run) = waiting.pop_front_if(|run| gang_sizes[*run] <= idle.len())
            {
                let mut members = idle.split_off(idle.len() - gang_sizes[run]);
                let attempt = self.attempt(term, &self.planned[run], runs[run].1);
                gangs.push(async move { (run, attempt.carry_out(&mut members).await, members) });
            }
            let Some((run, result, members)) = gangs.next().await else { break };
            results[run] = result;
            idle.extend(members);
        }
        self.halt.outcome()?;
        Ok(results
            .into_iter()
            .map(|result| result.expect("a run finishes or halts the study"))
            .collect())
    }

    fn attempt(
        &self,
        term: &Term,
        PlannedRun { id, budget, .. }: &PlannedRun,
        model: &Model,
    ) -> Attempt<'_> {
        let Self { study, data, observer, halt, .. } = *self;
        let (cases, fold) = (data.cases(&model.settings), &study.folds[id.fold]);
        let select =
            |ids: &[String]| ids.iter().map(|id| (id.clone(), cases[id].clone())).collect();
        let run = RunSpec {
            id: id.clone(),
            settings: model.settings.clone(),
            network: model.settings.network(study.dataset.labels.len()),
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
        Attempt {
            run,
            checkpoint_every: model.checkpoint_every,
            study,
            records: term.run(id),
            observer,
            halt,
        }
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
