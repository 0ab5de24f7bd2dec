//! The folder that `predict` writes to. A hidden record says what each mask was made from, so that
//! no file is overwritten, and none is taken for finished that another model or scan left there.

use std::collections::{BTreeMap, HashSet};

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt};
use willis_dataset::Problems;
use willis_store::{Digest, Folder};

use super::{Predicted, table};

const MODEL: &str = ".willis/model.json";
const RECORDS: &str = ".willis/cases/";
const TABLE: &str = "lesions.csv";
const READS_AT_ONCE: usize = 16;

/// A case's NIfTI files.
pub struct Files {
    pub mask: Vec<u8>,
    pub probabilities: Option<Vec<u8>>,
}

pub struct Output {
    pub folder: Folder,
    /// What it held at the start.
    names: HashSet<String>,
}

/// The names of a case's record, mask and probabilities.
fn names_of(case: &str) -> [String; 3] {
    [
        format!("{RECORDS}{case}.json"),
        format!("{case}.nii.gz"),
        format!("probabilities/{case}.nii.gz"),
    ]
}

impl Output {
    /// Reserves the folder for the model with this digest.
    pub async fn claim(folder: Folder, model: Digest) -> anyhow::Result<Self> {
        let names: HashSet<_> = folder.list("").await?.into_iter().collect();
        ensure!(
            names.contains(MODEL) || !names.contains(TABLE),
            "{folder} already holds a {TABLE}; choose another folder"
        );
        // An earlier claim stands.
        let _ = folder.commit(MODEL, &model).await?;
        ensure!(
            folder.manifest(MODEL).await? == Some(model),
            "{folder} holds the masks of another model, or of other folds or post-processing; choose another folder"
        );
        Ok(Self { folder, names })
    }

    /// A case's result if it is finished; or why its name cannot be used.
    pub async fn earlier(
        &self,
        case: &str,
        digest: &Digest,
        needs_probabilities: bool,
    ) -> anyhow::Result<Result<Option<Predicted>, String>> {
        let [record, mask, probabilities] = names_of(case);
        let Some(taken) =
            [&mask, &probabilities].into_iter().find(|name| self.names.contains(*name))
        else {
            return Ok(Ok(None));
        };
        let is_finished = self.names.contains(&mask)
            && (!needs_probabilities || self.names.contains(&probabilities));
        Ok(match self.folder.manifest::<Predicted>(&record).await? {
            Some(earlier) if earlier.digest == *digest => Ok(is_finished.then_some(earlier)),
            _ => Err(format!(
                "{} exists, and was not predicted from this scan; move it away",
                self.folder.address(taken)
            )),
        })
    }

    /// The record comes first, so that a file is never there without it.
    pub async fn write(&self, predicted: &Predicted, files: Files) -> anyhow::Result<()> {
        let [record, mask, probabilities] = names_of(&predicted.case);
        if ![&mask, &probabilities].iter().any(|name| self.names.contains(*name)) {
            self.folder.delete(&record).await?;
            let _ = self.folder.commit(&record, predicted).await?;
        }
        for (name, file) in files
            .probabilities
            .map(|file| (probabilities, file))
            .into_iter()
            .chain([(mask, files.mask)])
        {
            // What is there already came from the same scan and model.
            let _ = self.folder.create(&name, file.into()).await?;
        }
        Ok(())
    }

    /// Lists every mask in the folder, also those of earlier commands. Returns the table's address.
    pub async fn write_table(
        &self,
        cases: &[Predicted],
        problems: &Problems,
    ) -> anyhow::Result<String> {
        let mut all: BTreeMap<_, _> =
            cases.iter().map(|own| (own.case.clone(), own.clone())).collect();
        let recorded =
            self.names.iter().filter_map(|name| name.strip_prefix(RECORDS)?.strip_suffix(".json"));
        let others = recorded
            .filter(|case| !all.contains_key(*case))
            .map(names_of)
            .filter(|own| self.names.contains(&own[1]));
        let read =
            async |[record, ..]: [String; 3]| self.folder.manifest::<Predicted>(&record).await;
        let others: Vec<_> =
            futures::stream::iter(others).map(read).buffered(READS_AT_ONCE).try_collect().await?;
        all.extend(others.into_iter().flatten().map(|own| (own.case.clone(), own)));

        let text = table::csv(all.values(), problems)?;
        self.folder.delete(TABLE).await?;
        self.folder.put_object(TABLE, text.into()).await?;
        Ok(self.folder.address(TABLE))
    }
}
