//! Reading a study for the views. What the store has given once is kept, for the last few studies.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use futures::{StreamExt, TryStreamExt};
use tokio::sync::OnceCell;
use tonic::Status;
use willis_proto::{LogLine, RunStatus, StudyStatus};
use willis_report::{History, Standings};
use willis_store::Folder;
use willis_study::Study;

use super::Visit;
use crate::monitoring::Studies;
use crate::monitoring::studies::Revision;
use crate::records::Saved;
use crate::server::apart;
use crate::service::refusal;

const MOST_STUDIES: usize = 8;
const READS_AT_ONCE: usize = 16;

/// By the keys of their revisions; the one used last comes first.
#[derive(Default)]
pub struct Archive(Mutex<VecDeque<Arc<Shelf>>>);

/// A study's state, and the number of its finished runs.
type Stage = (String, u64);

/// What is kept of one revision.
pub struct Shelf {
    pub key: (String, Instant),
    pub standings: tokio::sync::Mutex<Option<(Stage, Vec<Standings>)>>,
    ended: OnceCell<StudyStatus>,
    study: OnceCell<Arc<Study>>,
    /// By the runs' names.
    saved: Mutex<HashMap<String, Arc<Saved>>>,
    log: tokio::sync::Mutex<Vec<LogLine>>,
}

/// A study as of now.
pub struct Opened {
    pub status: StudyStatus,
    pub revision: Revision,
    pub shelf: Arc<Shelf>,
    studies: Studies,
}

impl Archive {
    fn shelf(&self, key: (String, Instant)) -> Arc<Shelf> {
        let mut shelves = self.0.lock().expect("no holder of the lock panics");
        let kept = shelves.iter().find(|own| own.key == key).cloned();
        shelves.retain(|own| own.key.0 != key.0);
        let (standings, ended, study, saved, log) = Default::default();
        let shelf =
            kept.unwrap_or_else(|| Shelf { key, standings, ended, study, saved, log }.into());
        shelves.push_front(shelf.clone());
        shelves.truncate(MOST_STUDIES);
        shelf
    }
}

impl Visit {
    pub(super) async fn open(&self, study: &str) -> Result<Opened, Status> {
        let (studies, archive) = (self.dashboard.studies.clone(), &self.dashboard.archive);
        let revision = studies.to_read(&self.caller, study)?;
        let shelf = archive.shelf(revision.key());
        let status = match shelf.ended.get() {
            Some(status) => status.clone(),
            None => revision.status().await,
        };
        if status.state == "finished" && !status.runs.is_empty() {
            shelf.ended.get_or_init(async || status.clone()).await;
        }
        Ok(Opened { status, revision, shelf, studies })
    }
}

impl Opened {
    pub fn store(&self) -> &Folder {
        self.studies.store()
    }

    pub async fn study(&self) -> Result<&Arc<Study>, Status> {
        let study = self.shelf.study.get_or_try_init(|| self.revision.study()).await;
        study.map_err(|error| refusal(error.context("cannot read the study's data")))
    }

    /// From its gang if it has one, and otherwise from the store.
    pub async fn histories(&self, runs: &[RunStatus]) -> Result<Vec<History>, Status> {
        let courses = self.studies.cluster().look().courses(&self.status.study);
        let history = async |run: &RunStatus| match courses.get(&run.name()) {
            Some(json) => serde_json::from_slice(json).map_err(refusal),
            None if run.has_begun() => Ok(self.saved(run).await?.history.clone()),
            None => Ok(History::default()),
        };
        futures::stream::iter(runs).map(history).buffered(READS_AT_ONCE).try_collect().await
    }

    /// The finished runs, in the study's order.
    pub async fn results(&self) -> Result<Vec<(&RunStatus, Arc<Saved>)>, Status> {
        let finished = self.status.runs.iter().filter(|run| run.state == "finished");
        let result = async |run| Ok((run, self.saved(run).await?));
        futures::stream::iter(finished).map(result).buffered(READS_AT_ONCE).try_collect().await
    }

    async fn saved(&self, run: &RunStatus) -> Result<Arc<Saved>, Status> {
        let kept = || self.shelf.saved.lock().expect("no holder of the lock panics");
        let known = kept().get(&run.name()).cloned();
        if let Some(result) = known.as_ref().filter(|own| own.scores.is_some()) {
            return Ok(result.clone());
        }
        // Apart, so that many are parsed at once.
        let (store, study, own) = (self.store().clone(), self.status.study.clone(), run.clone());
        let saved = apart(async move || Saved::read(&store, &study, &own, known).await);
        let saved = saved.await.map_err(refusal)?;
        kept().insert(run.name(), saved.clone());
        Ok(saved)
    }

    /// The last lines that concern a run, or the whole study.
    pub async fn log(&self, run: &str, most: usize) -> Result<Vec<LogLine>, Status> {
        let mut lines = self.shelf.log.lock().await;
        let later = self.revision.log_after(lines.last().map_or(0, |last| last.time)).await?;
        lines.extend(later);
        let concerns = |line: &&LogLine| line.run.as_ref().is_none_or(|own| own == run);
        let mut last: Vec<_> = lines.iter().rev().filter(concerns).take(most).cloned().collect();
        last.reverse();
        Ok(last)
    }
}
