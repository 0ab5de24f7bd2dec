//! The folder that `predict` writes to. A hidden record says what each mask was made from, so that
//! no file is overwritten, and none is taken for finished that another model or scan left there.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::ensure;
use futures::{StreamExt, TryStreamExt};
use willis_dataset::Problems;
use willis_dataset::inputs::OUTPUT_MARK;
use willis_store::{Digest, Folder};

use super::{Predicted, table};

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
    /// Likewise, by case.
    records: BTreeMap<String, Predicted>,
    /// Their cases by input, so that a scan keeps its name when others join it.
    cases: HashMap<String, String>,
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
            names.contains(OUTPUT_MARK) || !names.contains(TABLE),
            "{folder} already holds a {TABLE}; choose another folder"
        );
        // An earlier claim stands.
        let _ = folder.commit(OUTPUT_MARK, &model).await?;
        ensure!(
            folder.manifest(OUTPUT_MARK).await? == Some(model),
            "{folder} holds the masks of another model, or of other folds or post-processing; choose another folder"
        );
        let read = async |name: &String| folder.manifest::<Predicted>(name).await;
        let recorded = futures::stream::iter(names.iter().filter(|name| name.starts_with(RECORDS)));
        let records: Vec<_> = recorded.map(read).buffered(READS_AT_ONCE).try_collect().await?;
        let records: BTreeMap<_, _> =
            records.into_iter().flatten().map(|own| (own.case.clone(), own)).collect();
        let cases = records.values().map(|own| (own.input.clone(), own.case.clone())).collect();
        Ok(Self { folder, names, records, cases })
    }

    /// The name that an earlier command gave this input.
    pub fn name_of(&self, input: &str) -> Option<String> {
        self.cases.get(input).cloned()
    }

    /// A case's result if it is finished; or why its name cannot be used.
    pub fn earlier(
        &self,
        case: &str,
        digest: &Digest,
        needs_probabilities: bool,
    ) -> Result<Option<Predicted>, String> {
        let [_, mask, probabilities] = names_of(case);
        let Some(taken) =
            [&mask, &probabilities].into_iter().find(|name| self.names.contains(*name))
        else {
            return Ok(None);
        };
        let is_finished = self.names.contains(&mask)
            && (!needs_probabilities || self.names.contains(&probabilities));
        match self.records.get(case) {
            Some(earlier) if earlier.digest == *digest => Ok(is_finished.then(|| earlier.clone())),
            _ => Err(format!(
                "{} exists, and was not predicted from this scan; move it away",
                self.folder.address(taken)
            )),
        }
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
        let finished =
            self.records.values().filter(|own| self.names.contains(&names_of(&own.case)[1]));
        let all: BTreeMap<_, _> = finished.chain(cases).map(|own| (&own.case, own)).collect();
        let text = table::csv(all.into_values(), problems);
        self.folder.delete(TABLE).await?;
        self.folder.put_object(TABLE, text.into()).await?;
        Ok(self.folder.address(TABLE))
    }
}
