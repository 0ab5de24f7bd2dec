//! A study's folder in the store. `docs/store.md` describes the layout.

mod definition;
mod run;
mod saved;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context;
use serde::Serialize;
use serde::de::DeserializeOwned;
use willis_dataset::{compute, is_hidden};
use willis_report::{Comparison, Findings};
use willis_store::{Created, Digest, Folder};
use willis_study::{RunHome, RunId};

pub(crate) use self::definition::{check_or_record, mask_digest, settings, settle_precisions};
pub(crate) use self::run::{RESULT, RunRecords, RunResult, Trained};
pub(crate) use self::saved::Saved;
use crate::Report;

/// How often a coordinator looks for a successor.
const SUCCESSION_POLL: Duration = Duration::from_secs(1);

pub(crate) const STUDIES: &str = "studies";
pub(crate) const DATA: &str = "data.json";
pub(crate) const DEVICE: &str = "device.json";
pub(crate) const IDENTITY: &str = "identity.json";
pub(crate) const OUTCOME: &str = "train.json";
pub(crate) const USES: &str = "uses";
pub(crate) const FINDINGS: &str = "findings.json";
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

/// Every manifest in a folder.
pub(crate) async fn read_all<T: DeserializeOwned>(
    store: &Folder,
    folder: &str,
) -> willis_store::Result<Vec<T>> {
    let mut all = Vec::new();
    for name in store.list(folder).await?.iter().filter(|name| !is_hidden(name)) {
        all.extend(store.manifest(name).await?);
    }
    Ok(all)
}

pub(crate) fn study_folder(name: &str) -> String {
    format!("{STUDIES}/{name}")
}

fn seed_folder(study_folder: &str, model: &str, seed: u64) -> String {
    format!("{study_folder}/runs/{model}/seed-{seed}")
}

fn run_folder(study_folder: &str, model: &str, seed: u64, fold: usize) -> String {
    format!("{}/fold-{fold}", seed_folder(study_folder, model, seed))
}

/// Of the study that has this name now, once its data is ready.
pub(crate) async fn identity(store: &Folder, study: &str) -> willis_store::Result<Option<String>> {
    store.manifest(&format!("{}/{IDENTITY}", study_folder(study))).await
}

/// Where the service keeps the outcomes of a study's jobs while it runs.
pub(crate) fn dealt_folder(study: &str) -> String {
    format!("{}/dealt", study_folder(study))
}

/// Keeps shared files from being collected as garbage. `stems` are their names without extension.
pub(crate) async fn record_uses(
    store: &Folder,
    study: &str,
    stems: &BTreeSet<String>,
) -> willis_store::Result<()> {
    let name = format!("{}/{USES}/{}.json", study_folder(study), Digest::of_value(stems));
    store.commit(&name, stems).await.map(drop)
}

/// One coordinator's turn at a study, or at the cluster. Whatever it stores carries the term's number, so that no
/// two coordinators ever write one name.
pub(crate) struct Term {
    pub store: Folder,
    folder: String,
    number: u64,
}

/// A term's end by another's claim, in the words of whoever has lost it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Superseded(pub String);

impl Term {
    /// Takes a folder over from any coordinator that is still at work on it.
    pub async fn claim(store: &Folder, folder: String) -> anyhow::Result<Self> {
        let earlier = store.list(&format!("{folder}/terms")).await?.len() as u64;
        let mut term = Self { store: store.clone(), folder, number: earlier + 1 };
        let claim = serde_json::json!({ "version": env!("CARGO_PKG_VERSION") });
        while store.commit(&term.claim_name(term.number), &claim).await? == Created::Earlier {
            term.number += 1;
        }
        Ok(term)
    }

    /// Whether another coordinator has claimed the folder since.
    pub async fn is_superseded(&self) -> bool {
        // An error shows in the writes that matter.
        self.store.read(&self.claim_name(self.number + 1)).await.is_ok()
    }

    /// Returns once that is so.
    pub async fn superseded(&self) {
        while !self.is_superseded().await {
            tokio::time::sleep(SUCCESSION_POLL).await;
        }
    }

    fn claim_name(&self, number: u64) -> String {
        format!("{}/terms/{number}.json", self.folder)
    }

    pub fn is_first(&self) -> bool {
        self.number == 1
    }

    /// A file that is there for as long as the store is.
    pub fn landmark(&self) -> String {
        self.claim_name(self.number)
    }

    pub async fn identity(&self) -> anyhow::Result<String> {
        first_recorded(&self.store, &self.identity_name(), async {
            Ok(willis_proto::random_name())
        })
        .await
    }

    fn identity_name(&self) -> String {
        format!("{}/{IDENTITY}", self.folder)
    }

    pub fn run(&self, RunId { model, fold, seed }: &RunId, identity: &str) -> RunRecords {
        let folder = run_folder(&self.folder, model, *seed, *fold);
        let home =
            RunHome { folder, identity_name: self.identity_name(), identity: identity.into() };
        RunRecords { store: self.store.clone(), home, term: self.number }
    }

    /// The names of the manifests of all runs.
    pub async fn run_manifests(&self) -> willis_store::Result<BTreeSet<String>> {
        let names = self.store.list(&format!("{}/runs", self.folder)).await?;
        Ok(names.into_iter().filter(|name| name.ends_with(".json")).collect())
    }

    pub fn seed_folder(&self, model: &str, seed: u64) -> String {
        seed_folder(&self.folder, model, seed)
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
        files.push((OUTCOME, serde_json::to_vec_pretty(outcome)?));
        for (name, contents) in files {
            self.store.put_object(&self.report_name(name), contents.into()).await?;
        }
        // The name is this term's own.
        let _ = self.store.commit(&self.report_name(FINDINGS), &findings).await?;
        Ok(findings)
    }
}

/// The folder of a study's last complete report.
pub(crate) async fn latest_report(
    store: &Folder,
    study: &str,
) -> willis_store::Result<Option<String>> {
    let start = format!("{}/reports/term-", study_folder(study));
    let term = |name: &String| {
        name.strip_prefix(&start)?.strip_suffix(FINDINGS)?.strip_suffix('/')?.parse::<u64>().ok()
    };
    let names = store.list(&format!("{}/reports", study_folder(study))).await?;
    Ok(names.iter().filter_map(term).max().map(|term| format!("{start}{term}")))
}

/// Of the last time that a study ran to its end.
pub async fn latest_findings(store: &Folder, study: &str) -> anyhow::Result<Findings> {
    let folder = latest_report(store, study).await?;
    let folder = folder.with_context(|| {
        format!("{store} holds no finished study {study:?}; `willis train` runs or resumes one")
    })?;
    store.manifest(&format!("{folder}/{FINDINGS}")).await?.context("its findings have vanished")
}
