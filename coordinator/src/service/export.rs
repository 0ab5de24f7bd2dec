//! A study's results, for a user who cannot reach the store.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use bytes::Bytes;
use tokio::sync::mpsc;
use tonic::Status;
use willis_proto::FileChunk;
use willis_store::{Folder, Object, encode_manifest};
use willis_study::Bundle;

use super::{Service, refusal};
use crate::ensemble::{PostProcessing, Tested, post_processing_name, test_prefix};
use crate::records::{FINDINGS, RESULT, RunResult, latest_report, study_folder};

/// Well below gRPC's usual limit of 4 MiB a message.
const CHUNK_BYTES: usize = 1 << 20;
const CHUNKS_AHEAD: usize = 4;

struct Export {
    store: Folder,
    chunks: mpsc::Sender<Result<FileChunk, Status>>,
}

impl Service {
    pub fn export(&self, study: String) -> mpsc::Receiver<Result<FileChunk, Status>> {
        let (chunks, receiver) = mpsc::channel(CHUNKS_AHEAD);
        let export = Export { store: self.store.clone(), chunks };
        tokio::spawn(async move {
            if let Err(error) = export.send_study(&study).await {
                // The error may be that the caller has hung up.
                let _ = export.chunks.send(Err(refusal(error))).await;
            }
        });
        receiver
    }
}

impl Export {
    async fn send_study(&self, study: &str) -> anyhow::Result<()> {
        let (store, runs) = (&self.store, format!("{}/runs", study_folder(study)));
        let (names, report) = (store.list(&runs).await?, latest_report(store, study).await?);
        let (mut ensembles, mut is_empty) = (BTreeMap::new(), report.is_none());
        if let Some(report) = report {
            for name in store.list(&report).await?.iter().filter(|name| !name.ends_with(FINDINGS)) {
                self.send(format!("report{}", &name[report.len()..]), store.read(name).await?)
                    .await?;
            }
        }
        for (folder, file) in names.iter().filter_map(|name| name.rsplit_once('/')) {
            let own = &folder[runs.len()..];
            if let Some(size) = Bundle::ensemble_size(file) {
                let largest = ensembles.entry(folder).or_default();
                *largest = size.max(*largest);
            } else if file == RESULT {
                let result: RunResult =
                    store.manifest(&format!("{folder}/{file}")).await?.context("it was deleted")?;
                for mask in &result.masks {
                    let name =
                        format!("predictions{own}{}", &mask.name[result.predictions.len()..]);
                    self.send(name, store.get_object(mask).await?).await?;
                }
                is_empty = false;
            }
        }
        ensure!(!is_empty, "no run of {study} is finished");
        for (folder, size) in ensembles {
            self.send_bundle(folder, size, &format!("models{}", &folder[runs.len()..])).await?;
            self.send_combined(folder, size, &format!("predictions{}", &folder[runs.len()..]))
                .await?;
        }
        Ok(())
    }

    /// The masks after post-processing, and those of the latest test set.
    async fn send_combined(&self, folder: &str, size: usize, to: &str) -> anyhow::Result<()> {
        let (store, mut sets) = (&self.store, Vec::new());
        if let Some(chosen) =
            store.manifest::<PostProcessing>(&post_processing_name(folder, size)).await?
        {
            sets.extend(
                chosen
                    .folds
                    .into_iter()
                    .map(|(fold, masks)| (format!("post-processed/fold-{fold}"), masks)),
            );
        }
        let records = store
            .list_files(folder)
            .await?
            .into_iter()
            .filter(|file| file.name.starts_with(&test_prefix(folder, size)));
        if let Some(record) = records.max_by_key(|file| file.modified) {
            let tested: Tested = store.manifest(&record.name).await?.context("it was deleted")?;
            sets.push(("test".into(), tested.plain));
            sets.extend(tested.post_processed.map(|masks| ("post-processed/test".into(), masks)));
        }
        for (set, masks) in
            sets.into_iter().filter(|(set, masks)| set == "test" || !masks.steps.is_empty())
        {
            for name in store.list(&masks.folder).await? {
                self.send(
                    format!("{to}/{set}{}", &name[masks.folder.len()..]),
                    store.read(&name).await?,
                )
                .await?;
            }
        }
        Ok(())
    }

    /// As one that needs no other file.
    async fn send_bundle(&self, folder: &str, size: usize, to: &str) -> anyhow::Result<()> {
        let manifest = format!("{folder}/{}", Bundle::ensemble_name(size));
        let mut bundle: Bundle = self.store.manifest(&manifest).await?.context("it was deleted")?;
        for member in &mut bundle.members {
            let stored = Object {
                name: format!("{folder}/{}", member.weights.name),
                ..member.weights.clone()
            };
            member.weights.name = member.file_name();
            self.send(
                format!("{to}/{}", member.weights.name),
                self.store.get_object(&stored).await?,
            )
            .await?;
        }
        self.send(format!("{to}/{}", Bundle::MANIFEST), encode_manifest(&bundle)).await
    }

    async fn send(&self, name: String, mut rest: Bytes) -> anyhow::Result<()> {
        loop {
            let contents = rest.split_to(rest.len().min(CHUNK_BYTES)).into();
            self.chunks
                .send(Ok(FileChunk { name: name.clone(), contents, is_last: rest.is_empty() }))
                .await?;
            if rest.is_empty() {
                return Ok(());
            }
        }
    }
}
