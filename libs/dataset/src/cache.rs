//! A worker's copies of prepared cases, on its local disk.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use memmap2::Mmap;
use tokio::sync::OnceCell;
use willis_store::{Error, Folder, Object};

use crate::{CaseVoxels, compute};

/// Fetches each case once, when it is first needed, and maps it into memory so that the system
/// keeps only what is in use. The files have no names, so nothing is left behind however the
/// process ends.
pub struct CaseCache {
    store: Folder,
    most_bytes: u64,
    cases: Mutex<HashMap<Object, Cached>>,
}

struct Cached {
    voxels: Arc<OnceCell<CaseVoxels>>,
    bytes: u64,
    used: Instant,
}

impl CaseCache {
    /// An empty cache in the system's folder for temporary files. Beyond `most_bytes`, it drops the
    /// cases that were used longest ago.
    pub fn new(store: Folder, most_bytes: u64) -> Self {
        Self { store, most_bytes, cases: Mutex::default() }
    }

    /// The voxels of a prepared case.
    pub async fn get(&self, object: &Object) -> anyhow::Result<CaseVoxels> {
        let cell = {
            let (mut cases, used) = (self.cases(), Instant::now());
            let cached = cases.entry(object.clone()).or_insert(Cached {
                voxels: Arc::default(),
                bytes: 0,
                used,
            });
            cached.used = used;
            cached.voxels.clone()
        };
        let fetch = || async {
            let bytes = self.store.get_object(object).await.map_err(|error| match error {
                Error::Damaged { .. } | Error::NotFound(_) => anyhow!(
                    "{error}; delete it and the .json beside it, to have the case prepared again"
                ),
                error => error.into(),
            })?;
            self.make_room(object, bytes.len() as u64);
            let file = compute(move || spill(&bytes)).await.with_context(|| {
                let folder = std::env::temp_dir();
                format!("cannot cache a case in {}; set TMPDIR to a larger disk", folder.display())
            })?;
            CaseVoxels::parse(&file).with_context(|| self.store.address(&object.name))
        };
        cell.get_or_try_init(fetch).await.cloned()
    }

    /// Frees the disk space of every case but these.
    pub fn keep_only<'a>(&self, objects: impl IntoIterator<Item = &'a Object>) {
        let kept: HashSet<_> = objects.into_iter().collect();
        self.cases().retain(|object, _| kept.contains(object));
    }

    fn make_room(&self, object: &Object, bytes: u64) {
        let mut cases = self.cases();
        cases.entry(object.clone()).and_modify(|cached| cached.bytes = bytes);
        while cases.values().map(|cached| cached.bytes).sum::<u64>() > self.most_bytes
            && let Some((oldest, _)) = cases.iter().min_by_key(|(_, cached)| cached.used)
        {
            let oldest = oldest.clone();
            cases.remove(&oldest);
        }
    }

    fn cases(&self) -> std::sync::MutexGuard<'_, HashMap<Object, Cached>> {
        self.cases.lock().expect("no holder of the lock panics")
    }
}

#[expect(unsafe_code, reason = "mapping a file has no safe form")]
fn spill(bytes: &[u8]) -> std::io::Result<Bytes> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    // SAFETY: the file has no name and its only handle closes here, so nothing can change it.
    Ok(Bytes::from_owner(unsafe { Mmap::map(&file) }?))
}
