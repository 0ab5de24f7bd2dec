//! Each study's log, from the coordinator and its workers.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, MutexGuard};

use futures::StreamExt;
use willis_proto::LogLine;
use willis_store::Folder;

const FOLDER: &str = "cluster/logs";
/// Of one study, while the store is out of reach. Later ones are dropped.
const MAX_UNWRITTEN_LINES: usize = 10_000;
const MAX_LINE_BYTES: usize = 8000;
/// A long study has a thousand small files, and a bucket takes its time over each.
const READS_AT_ONCE: usize = 32;

pub(crate) struct Logbook {
    store: Folder,
    pages: Mutex<Pages>,
}

#[derive(Default)]
struct Pages {
    /// By study.
    unwritten: HashMap<String, Vec<LogLine>>,
    last_time: u64,
}

impl Logbook {
    pub fn new(store: Folder) -> Self {
        Self { store, pages: Mutex::default() }
    }

    /// By the coordinator's clock, since those of workers differ.
    pub fn write(&self, mut line: LogLine) {
        let mut pages = self.pages();
        pages.last_time = (pages.last_time + 1).max(willis_proto::now().as_micros() as u64);
        line.time = pages.last_time;
        line.message.truncate(line.message.floor_char_boundary(MAX_LINE_BYTES));
        let lines = pages.unwritten.entry(line.study.clone()).or_default();
        lines.extend((lines.len() < MAX_UNWRITTEN_LINES).then_some(line));
    }

    /// A file is named by the time of its last line.
    pub async fn flush(&self) {
        let unwritten = self.pages().unwritten.clone();
        for (study, lines) in unwritten {
            let last = lines.last().map_or(0, |line| line.time);
            if self.store.commit(&format!("{FOLDER}/{study}/{last}.json"), &lines).await.is_ok() {
                self.pages().unwritten.retain(|own, lines| {
                    lines.retain(|line| *own != study || line.time > last);
                    !lines.is_empty()
                });
            }
        }
    }

    pub async fn read(&self, study: &str, after: u64) -> willis_store::Result<Vec<LogLine>> {
        // Before the files, so that lines which are being written show twice and not never.
        let mut lines = self.pages().unwritten.get(study).cloned().unwrap_or_default();
        let last = |name: &str| name.rsplit('/').next()?.strip_suffix(".json")?.parse::<u64>().ok();
        let names = self.store.list(&format!("{FOLDER}/{study}")).await?;
        let read = |name: String| async move { self.store.manifest::<Vec<LogLine>>(&name).await };
        let reads =
            Vec::from_iter(names.into_iter().filter(|name| last(name) > Some(after)).map(read));
        let mut pages = futures::stream::iter(reads).buffer_unordered(READS_AT_ONCE);
        while let Some(page) = pages.next().await {
            match page {
                Err(error @ willis_store::Error::Damaged { .. }) => tracing::warn!("{error}"),
                page => lines.extend(page?.into_iter().flatten()),
            }
        }
        let wanted = lines.into_iter().filter(|line| line.time > after);
        Ok(BTreeMap::from_iter(wanted.map(|line| (line.time, line))).into_values().collect())
    }

    pub async fn delete(&self, study: &str) -> willis_store::Result<()> {
        self.pages().unwritten.remove(study);
        self.store.delete_all(&format!("{FOLDER}/{study}")).await
    }

    fn pages(&self) -> MutexGuard<'_, Pages> {
        self.pages.lock().expect("no holder of the lock panics")
    }
}
