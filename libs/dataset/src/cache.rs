//! A worker's copies of prepared cases, on its local disk.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::sync::{Arc, Mutex};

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
    cases: Mutex<HashMap<Object, Arc<OnceCell<CaseVoxels>>>>,
}

impl CaseCache {
    /// An empty cache in the system's folder for temporary files.
    pub fn new(store: Folder) -> Self {
        Self { store, cases: Mutex::default() }
    }

    /// The voxels of a prepared case.
    pub async fn get(&self, object: &Object) -> anyhow::Result<CaseVoxels> {
        let cell = self.cases().entry(object.clone()).or_default().clone();
        let fetch = || async {
            let bytes = self.store.get_object(object).await.map_err(|error| match error {
                Error::Damaged { .. } | Error::NotFound(_) => anyhow!(
                    "{error}; delete it and the .json beside it, to have the case prepared again"
                ),
                error => error.into(),
            })?;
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

    fn cases(&self) -> std::sync::MutexGuard<'_, HashMap<Object, Arc<OnceCell<CaseVoxels>>>> {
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
