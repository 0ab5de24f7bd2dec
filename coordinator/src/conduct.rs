//! A study from start to end: prepare, train, combine the folds, report.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Context, anyhow, bail, ensure};
use futures::future::join_all;
use tokio::sync::{RwLock, Semaphore};
use willis_proto::DoJob;
use willis_report::Findings;
use willis_store::Folder;
use willis_study::{DeviceKind, Model, Needs, Study};

use crate::cohort::Cohort;
use crate::ensemble::{Combined, Ensemble};
use crate::pool::{Cluster, Starting};
use crate::preparation::PreparedData;
use crate::records::{self, RunResult, Superseded, Term};
use crate::run::Run;
use crate::schedule::{self, Wants};
use crate::tracker::Tracker;
use crate::{Report, findings};

/// Runs and ensembles whose masks are read and scored at once.
const SCORED_AT_ONCE: usize = 4;
const MOST_FAILURES_TOLD: usize = 5;

/// Where a study takes place.
pub(crate) struct Venue {
    pub cluster: Cluster,
    pub store: Folder,
    pub owner: Arc<str>,
    pub tracker: Arc<Tracker>,
    pub mode: Mode,
    /// Written while garbage is collected.
    pub collecting: Arc<RwLock<()>>,
}

pub(crate) enum Mode {
    /// With so many equal workers, and gangs of fixed sizes.
    Local { workers: usize },
    Service {
        /// Rises with each `submit` and `resume`, but not with a restart.
        revision: u64,
        has_had_gpu: Arc<AtomicBool>,
    },
}

/// A study whose data is ready.
pub(crate) struct Conductor {
    pub venue: Venue,
    pub study: Study,
    pub data: PreparedData,
    pub term: Term,
    pub identity: String,
    /// By model.
    pub wants: BTreeMap<String, Wants>,
    pub scoring: Semaphore,
}

/// What the orders for a study's jobs have in common.
pub(crate) fn order_for(study: &Study) -> DoJob {
    let roots_json = serde_json::to_vec(&study.roots).expect("text serialises");
    DoJob { study: study.name.clone(), roots_json, ..DoJob::default() }
}

/// Dropping it stops the study, whose workers then save.
pub(crate) async fn conduct(
    mut study: Study,
    venue: Venue,
    starting: Starting,
) -> anyhow::Result<(Report, Findings)> {
    venue.tracker.list_runs(&study);
    let data = PreparedData::gather(&mut study, &venue).await?;
    tracing::info!("prepared {} cases; {} were in the store already", data.fresh, data.reused);
    let wants = wants_by_model(&study, &venue).await?;
    let (surveys, test_surveys) = (data.surveys.clone(), data.test_surveys.clone());
    let cohorts = Cohort::all(&study, &venue.store, [&surveys, &test_surveys]).await?;

    // Only now, because a study that is refused must not displace a coordinator that is at work.
    let term = Term::claim(&venue.store, records::study_folder(&study.name)).await?;
    venue.tracker.claim();
    let (identity, scoring) = (term.identity().await?, Semaphore::new(SCORED_AT_ONCE));
    let conductor =
        Arc::new(Conductor { venue, study: study.clone(), data, term, identity, wants, scoring });
    let Conductor { venue, data, term, .. } = &*conductor;
    let work = async {
        let (results, combined) = run_all(&conductor, starting).await?;
        venue.tracker.set_stage("reporting", String::new());
        let report = Report::new(&study, term, data, results, combined);
        let findings = findings::gather(&study, data, cohorts, &report)
            .await
            .context("cannot make the report")?;
        let findings = term.publish(findings, &report).await?;
        Ok((report, findings))
    };
    tokio::select! {
        outcome = work => outcome,
        () = term.superseded(), if matches!(venue.mode, Mode::Local { .. }) => {
            bail!(Superseded(format!("another coordinator has taken over study {:?}", study.name)))
        }
    }
}

async fn wants_by_model(study: &Study, venue: &Venue) -> anyhow::Result<BTreeMap<String, Wants>> {
    let device = match &venue.mode {
        Mode::Local { .. } => None,
        Mode::Service { has_had_gpu, .. } => {
            let best = if has_had_gpu.load(Ordering::Relaxed) {
                DeviceKind::Cuda
            } else {
                DeviceKind::Cpu
            };
            let name = format!("{}/{}", records::study_folder(&study.name), records::DEVICE);
            Some(records::first_recorded(&venue.store, &name, async { Ok(best) }).await?)
        }
    };
    let of_model = |Model { name, needs, settings, .. }: &Model| {
        let on_device = Needs { device: needs.device.or(device), ..needs.clone() };
        let wants = Wants::new(venue.owner.clone(), on_device, settings.precision);
        if wants.needs.device == Some(DeviceKind::Cuda) {
            tracing::info!("{name} trains in {}", settings.precision.name());
        }
        // No other worker is going to join.
        if let Mode::Local { workers } = venue.mode {
            let least = needs.min_workers;
            ensure!(
                least <= workers,
                "{name} has min_workers = {least}, but --workers is {workers}"
            );
            if let Some(refusal) = venue.cluster.look().refusal(&wants, Instant::now()) {
                bail!("{name} cannot be trained here: {refusal}");
            }
        }
        Ok((name.clone(), wants))
    };
    study.models.iter().map(of_model).collect()
}

/// The result of every run, in the study's order, and of each model's folds together. A run that
/// fails holds up no other.
async fn run_all(
    conductor: &Arc<Conductor>,
    starting: Starting,
) -> anyhow::Result<(Vec<RunResult>, Vec<Combined>)> {
    let Conductor { venue, study, term, .. } = &**conductor;
    let limits = |(_, model): (_, &Model)| {
        [model.needs.min_workers, model.needs.max_workers.min(model.settings.slot_groups())]
    };
    let sizes = match venue.mode {
        Mode::Local { workers } => {
            Some(schedule::gang_sizes(&Vec::from_iter(study.runs().map(limits)), workers))
        }
        Mode::Service { .. } => None,
    };
    let stored = term.run_manifests().await?;
    let (mut siblings, mut keys) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for (index, (id, model)) in study.runs().enumerate() {
        let run =
            Run::queue(conductor, index, model, sizes.as_ref().map(|sizes| sizes[index]), &stored);
        keys.push(run.key());
        siblings.entry((id.model, id.seed)).or_default().push((index, run));
    }
    venue.tracker.set_keys(keys);
    venue.tracker.set_stage("running", String::new());
    drop(starting);

    // A model can be used as soon as its folds are done, however long the others take.
    let ensembles =
        study.models.iter().flat_map(|model| model.seeds.iter().map(move |&seed| (model, seed)));
    let ensembles = ensembles.map(|(model, seed)| {
        let runs = siblings.remove(&(model.name.clone(), seed)).unwrap_or_default();
        async move {
            let results = join_all(
                runs.into_iter().map(async |(index, run)| (index, run.see_through().await)),
            )
            .await;
            let mut combined = None;
            if results.iter().all(|(_, result)| result.is_ok()) {
                let outcome = Box::pin(Ensemble { conductor, model, seed }.combine()).await;
                combined = Some(outcome.with_context(|| format!("{} seed {seed}", model.name)));
            }
            (results, combined)
        }
    });
    let (results, combined): (Vec<_>, Vec<_>) = join_all(ensembles).await.into_iter().unzip();
    let (results, mut failures) = (BTreeMap::from_iter(results.into_iter().flatten()), Vec::new());
    let results = results
        .into_values()
        .filter_map(|own| own.map_err(|error| failures.push(error)).ok())
        .collect();
    let combined = combined
        .into_iter()
        .flatten()
        .filter_map(|own| own.map_err(|error| failures.push(error)).ok())
        .collect();
    match failures.len() {
        0 => Ok((results, combined)),
        1 => Err(failures.remove(0)),
        count => {
            let first: String = failures
                .iter()
                .take(MOST_FAILURES_TOLD)
                .map(|error| format!("\n{error:#}"))
                .collect();
            Err(anyhow!("{count} runs have failed, among them:{first}"))
        }
    }
}
