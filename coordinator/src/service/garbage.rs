//! Finding the files that no study needs.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use serde::Deserialize;
use tonic::Status;
use willis_proto::Reclaimed;
use willis_store::{Folder, Listed};
use willis_study::RunHome;

use super::{Service, refusal};
use crate::records::{DATA, RESULT, STUDIES, USES};

/// What studies share.
const SHARED: [&str; 2] = ["prepared", "surveys"];
/// The parts of `studies/STUDY/runs/MODEL/seed-S/fold-F`.
const RUN_DEPTH: usize = 6;

/// The part of a run's result that names its folders.
#[derive(Deserialize)]
struct Kept {
    bundle: String,
    predictions: String,
}

impl Service {
    pub async fn collect_garbage(&self, dry_run: bool) -> Result<Reclaimed, Status> {
        let _collecting = self.collecting.write().await;
        self.check_term().await?;
        let garbage = find(&self.store).await.map_err(refusal)?;
        // In order, so that a manifest goes before its object.
        for file in garbage.iter().filter(|_| !dry_run) {
            self.store.delete(&file.name).await.map_err(refusal)?;
        }
        Ok(Reclaimed {
            files: garbage.len() as u64,
            bytes: garbage.iter().map(|file| file.bytes).sum(),
        })
    }
}

/// The first `depth` parts of a name that has more.
fn ancestor(name: &str, depth: usize) -> Option<&str> {
    Some(&name[..name.match_indices('/').nth(depth - 1)?.0])
}

/// Whether a file is in one of the folders that attempts at a run make, and not a user's own.
fn is_in_an_attempt(name: &str) -> bool {
    let parts: Vec<_> = name.split('/').collect();
    let is_numbered = |folder: &str, start| {
        folder
            .strip_prefix(start)
            .is_some_and(|end: &str| end.bytes().all(|own| own.is_ascii_hexdigit()))
    };
    matches!(parts[..], [_, _, "runs", _, _, _, folder, _, ..] if folder == "checkpoints" || folder == RunHome::EVENTS || is_numbered(folder, "bundle-") || is_numbered(folder, "term-"))
}

async fn find(store: &Folder) -> willis_store::Result<Vec<Listed>> {
    // Before the studies, each of which says what it uses before it writes that.
    let mut garbage = Vec::new();
    for folder in SHARED {
        garbage.extend(store.list_files(folder).await?);
    }
    let (files, mut used) = (store.list_files(STUDIES).await?, HashSet::<String>::new());
    for file in files
        .iter()
        .filter(|file| file.name.split('/').nth(2) == Some(USES) && file.name.ends_with(".json"))
    {
        used.extend(store.manifest::<Vec<String>>(&file.name).await?.into_iter().flatten());
    }
    // Users' own files are not named by a digest.
    let is_ours = |stem: &str| {
        stem.split_once('/').is_some_and(|(_, key)| {
            key.len() == 64 && key.bytes().all(|own| own.is_ascii_hexdigit())
        })
    };
    garbage.retain(|file| {
        file.name.rsplit_once('.').is_some_and(|(stem, _)| is_ours(stem) && !used.contains(stem))
    });

    let (names, mut runs) =
        (BTreeSet::from_iter(files.iter().map(|file| &*file.name)), BTreeMap::<_, Vec<_>>::new());
    for file in files.iter().filter(|file| is_in_an_attempt(&file.name)) {
        runs.entry(ancestor(&file.name, RUN_DEPTH)).or_default().push(file);
    }
    for (run, files) in runs.into_iter().filter_map(|(run, files)| Some((run?, files))) {
        let result = format!("{run}/{RESULT}");
        if !names.contains(&*format!("{}/{DATA}", ancestor(run, 2).unwrap_or_default())) {
            // A worker has saved while its study was being deleted.
            garbage.extend(files.into_iter().cloned());
        } else if names.contains(&*result)
            && let Some(Kept { bundle, predictions }) = store.manifest(&result).await?
        {
            let is_left_over = |folder: &str| {
                folder != bundle
                    && folder != format!("{run}/{}", RunHome::EVENTS)
                    && Some(folder) != ancestor(&predictions, RUN_DEPTH + 1)
            };
            garbage.extend(
                files
                    .into_iter()
                    .filter(|file| ancestor(&file.name, RUN_DEPTH + 1).is_some_and(is_left_over))
                    .cloned(),
            );
        }
    }
    Ok(garbage)
}
