//! A study's folder in the store. `docs/store.md` describes the layout.

mod definition;
mod run;

use std::time::Duration;

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;
use willis_dataset::compute;
use willis_report::{Comparison, Findings};
use willis_store::{Created, Folder};
use willis_study::RunId;

pub(crate) use self::definition::check_or_record;
pub(crate) use self::run::{RunRecords, RunResult, SavedCheckpoint};
use crate::Report;

/// How often a coordinator looks for a successor.
const SUCCESSION_POLL: Duration = Duration::from_secs(2);

const FINDINGS: &str = "findings.json";
const SPLIT: &str = "splits_final.json";

/// The manifest of this name. If there is none yet, `work` makes it.
pub(crate) async fn first_recorded<T: DeserializeOwned>(
    store: &Folder,
    name: &str,
    work: impl Future<Output = anyhow::Result<impl Serialize>>,
) -> anyhow::Result<T> {
    if let Some(recorded) = store.manifest(name).await? {
        return Ok(recorded);
    }
    // Another coordinator may get there first.
    let _ = store.commit(name, &work.await?).await?;
    store.manifest(name).await?.with_context(|| format!("{} has vanished", store.address(name)))
}

fn study_folder(name: &str) -> String {
    format!("studies/{name}")
}

/// One coordinator's turn at a study. Whatever it stores carries the term's number, so that no
/// two coordinators ever write one name.
pub(crate) struct Term {
    pub store: Folder,
    folder: String,
    number: u64,
}

impl Term {
    /// Takes the study over from any coordinator that is still at work on it.
    pub async fn claim(store: &Folder, study: &str) -> anyhow::Result<Self> {
        let folder = study_folder(study);
        let earlier = store.list(&format!("{folder}/terms")).await?.len() as u64;
        let mut term = Self { store: store.clone(), folder, number: earlier + 1 };
        let claim = serde_json::json!({ "version": env!("CARGO_PKG_VERSION") });
        while store.commit(&term.claim_name(term.number), &claim).await? == Created::Earlier {
            term.number += 1;
        }
        Ok(term)
    }

    /// Returns once another coordinator has claimed the study.
    pub async fn superseded(&self) {
        // An outage shows in the writes that matter.
        while self.store.read(&self.claim_name(self.number + 1)).await.is_err() {
            tokio::time::sleep(SUCCESSION_POLL).await;
        }
    }

    fn claim_name(&self, number: u64) -> String {
        format!("{}/terms/{number}.json", self.folder)
    }

    pub fn run(&self, RunId { model, fold, seed }: &RunId) -> RunRecords {
        let folder = format!("{}/fold-{fold}", self.seed_folder(model, *seed));
        RunRecords::new(self.store.clone(), folder, self.number)
    }

    pub fn seed_folder(&self, model: &str, seed: u64) -> String {
        format!("{}/runs/{model}/seed-{seed}", self.folder)
    }

    /// A folder below `parent` that no other term writes to.
    pub fn own_folder(&self, parent: &str, name: &str) -> String {
        format!("{parent}/term-{}/{name}", self.number)
    }

    pub fn split_name(&self) -> String {
        format!("{}/{SPLIT}", self.folder)
    }

    pub fn report_name(&self, file: &str) -> String {
        format!("{}/reports/term-{}/{file}", self.folder, self.number)
    }

    /// Stores the report in every format, and what `train` prints as JSON.
    pub async fn publish(&self, findings: Findings, outcome: &Report) -> anyhow::Result<Findings> {
        let (findings, mut files) = compute(move || {
            let files = Comparison::of(&findings).files();
            (findings, files)
        })
        .await;
        files.push(("train.json", serde_json::to_vec_pretty(outcome)?));
        for (name, contents) in files {
            self.store.put_object(&self.report_name(name), contents.into()).await?;
        }
        // The name is this term's own.
        let _ = self.store.commit(&self.report_name(FINDINGS), &findings).await?;
        Ok(findings)
    }
}

/// Of the last `train` that ran a study to its end.
pub async fn latest_findings(store: &Folder, study: &str) -> anyhow::Result<Findings> {
    let folder = format!("{}/reports", study_folder(study));
    let term = |name: &String| {
        name.strip_prefix(&folder)?
            .strip_prefix("/term-")?
            .strip_suffix(FINDINGS)?
            .strip_suffix('/')?
            .parse::<u64>()
            .ok()
    };
    let latest = store.list(&folder).await?.iter().filter_map(term).max();
    let latest = latest.with_context(|| {
        format!("{store} holds no finished study {study:?}; `willis train` runs or resumes one")
    })?;
    store
        .manifest(&format!("{folder}/term-{latest}/{FINDINGS}"))
        .await?
        .context("its findings have vanished")
}
