//! What was asked of each study, and how that ended. The last entry says it all.

use std::collections::BTreeMap;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use willis_proto::StudyStatus;
use willis_store::{Created, Folder, Roots};
use willis_study::Origin;

const FOLDER: &str = "cluster/studies";

/// A study as it was last submitted.
#[derive(Clone, Serialize, Deserialize)]
pub struct Submission {
    pub owner: String,
    pub origin: Origin,
    /// Those that its token had then.
    pub roots: Roots,
    /// The folders of its datasets, pretrained weights and other tools' predictions.
    pub data: Vec<String>,
    /// Of the first submission, in seconds since 1970.
    pub time: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub submission: Submission,
    /// Without it, the study is to run.
    pub ended: Option<StudyStatus>,
}

pub fn folder(study: &str) -> String {
    format!("{FOLDER}/{study}")
}

/// The numbers have one length, so that names sort as they do.
fn name(study: &str, number: u64) -> String {
    format!("{}/{number:06}.json", folder(study))
}

/// The number of each study's last entry.
pub async fn last_entries(store: &Folder) -> willis_store::Result<BTreeMap<String, u64>> {
    let parse = |name: &String| {
        let (study, file) = name.strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('/')?;
        Some((study.to_owned(), file.strip_suffix(".json")?.parse().ok()?))
    };
    Ok(store.list(FOLDER).await?.iter().filter_map(parse).collect())
}

pub async fn read(store: &Folder, study: &str, number: u64) -> anyhow::Result<Entry> {
    store
        .manifest(&name(study, number))
        .await?
        .with_context(|| format!("study {study:?} was deleted"))
}

/// Writes an entry right after the one with this number, unless another is there.
pub async fn follow(
    store: &Folder,
    study: &str,
    after: u64,
    entry: &Entry,
) -> willis_store::Result<Created> {
    store.commit(&name(study, after + 1), entry).await
}

/// Writes an entry after all others, and returns its number.
pub async fn append(
    store: &Folder,
    study: &str,
    mut after: u64,
    entry: &Entry,
) -> willis_store::Result<u64> {
    while follow(store, study, after, entry).await? == Created::Earlier {
        after += 1;
    }
    Ok(after + 1)
}
