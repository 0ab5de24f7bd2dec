//! A study from start to end: prepare, record, train, report.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, anyhow};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use willis_proto::{Welcome, order};
use willis_store::Folder;
use willis_study::{Model, RunId, RunSpec, Study};

use crate::gang::Attempt;
use crate::halt::Halt;
use crate::preparation::PreparedData;
use crate::records::{self, RunResult, Term};
use crate::server::Worker;
use crate::{Interrupted, Observer, Report, schedule};

/// If gangs need longer than this to save and stop, a failure is told without waiting for them.
const PATIENCE: Duration = Duration::from_secs(1);

pub(crate) async fn conduct(
    study: &Study,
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
        data = PreparedData::gather(study, &mut workers, observer) => data?,
    };
    tracing::info!("prepared {} cases; {} were in the store already", data.fresh, data.reused);

    // A study that is refused must not displace a coordinator that is at work.
    let conductor = Conductor { study, data: &data, observer, halt };
    study.runs().try_for_each(|(id, model)| conductor.steps(&id, model).map(drop))?;
    records::check_or_record(store, study, &data).await?;
    let term = Term::claim(store, &study.name).await?;

    let results = tokio::select! {
        results = conductor.run_all(&term, workers) => results?,
        never = conductor.watch(&term) => match never {},
    };
    let report = Report::new(study, store, &term.report_name(), &data, results);
    store.put_object(&term.report_name(), serde_json::to_vec_pretty(&report)?.into()).await?;
    Ok(report)
}

struct Conductor<'a> {
    study: &'a Study,
    data: &'a PreparedData,
    observer: &'a Observer,
    halt: &'a Halt,
}

impl Conductor<'_> {
    /// The result of every run, in the study's order.
    async fn run_all(&self, term: &Term, mut idle: Vec<Worker>) -> anyhow::Result<Vec<RunResult>> {
        let runs: Vec<_> = self.study.runs().collect();
        let batches: Vec<_> = runs.iter().map(|(_, model)| model.settings.batch).collect();
        let gang_sizes = schedule::gang_sizes(&batches, idle.len());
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
                let attempt = self.attempt(term, &runs[run].0, runs[run].1)?;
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

    fn steps(&self, id: &RunId, model: &Model) -> anyhow::Result<u64> {
        let (cases, fold) = (self.data.cases(&model.settings), &self.study.folds[id.fold]);
        let training: Vec<_> = fold.train.iter().map(|case| &cases[case].summary).collect();
        Ok(model.settings.budget(&training).with_context(|| id.to_string())?.steps)
    }

    fn attempt(&self, term: &Term, id: &RunId, model: &Model) -> anyhow::Result<Attempt<'_>> {
        let Self { study, data, observer, halt } = *self;
        let (cases, fold) = (data.cases(&model.settings), &study.folds[id.fold]);
        let select =
            |ids: &[String]| ids.iter().map(|id| (id.clone(), cases[id].clone())).collect();
        let run = RunSpec {
            id: id.clone(),
            settings: model.settings.clone(),
            network: model.settings.network(study.dataset.labels.len()),
            steps: self.steps(id, model)?,
            training: select(&fold.train),
            validation: select(&fold.val),
        };
        let (checkpoint_every, dataset) = (model.checkpoint_every, &study.dataset);
        Ok(Attempt { run, checkpoint_every, dataset, records: term.run(id), observer, halt })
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
