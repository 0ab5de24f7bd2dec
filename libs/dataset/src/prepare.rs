//! Preparing a case into the store, unless it is there already.

use serde::{Deserialize, Serialize};
use willis_store::{Digest, Folder, Object};

use crate::case::FetchedCase;
use crate::{CaseFiles, Placement, Preprocessing, Problem, Problems, compute};

/// Part of every prepared case's name. Raise it when the same files would be prepared differently.
const METHOD: &str = "prepare-1";

/// What came of some work on a case.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome<T> {
    /// It was done and stored.
    Now(T),
    /// The store already held it.
    Earlier(T),
    /// The case's files have problems.
    Unusable(Problems),
}

/// The work of preparing one case.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preparation {
    /// What to read.
    pub files: CaseFiles,
    /// What their survey found them to hold.
    pub content: Digest,
    /// What to do with them.
    pub preprocessing: Preprocessing,
}

/// The manifest of a prepared case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prepared {
    /// The channels and the classes.
    pub voxels: Object,
    /// Where they lie in the scan.
    pub placement: Placement,
}

impl Preparation {
    /// The name of its files in the store, without their extensions.
    pub fn stem(&self) -> String {
        format!("prepared/{}", Digest::of_value(&(METHOD, &self.content, &self.preprocessing)))
    }

    /// Prepares the case. An error is the store's; problems of the data are an outcome.
    pub async fn run(
        self,
        data: &Folder,
        store: &Folder,
    ) -> willis_store::Result<Outcome<Prepared>> {
        let stem = self.stem();
        let manifest = format!("{stem}.json");
        if let Some(case) = store.manifest(&manifest).await? {
            return Ok(Outcome::Earlier(case));
        }
        let (file, placement) = match self.encode(data).await {
            Ok(encoded) => encoded,
            Err(problems) => return Ok(Outcome::Unusable(problems)),
        };
        let voxels = store.put_object(&format!("{stem}.safetensors"), file.into()).await?;
        let case = Prepared { voxels, placement };
        // Whoever wins a race commits the same manifest.
        let _ = store.commit(&manifest, &case).await?;
        Ok(Outcome::Now(case))
    }

    async fn encode(self, data: &Folder) -> Result<(Vec<u8>, Placement), Problems> {
        let Self { files, content, preprocessing } = self;
        let address = data.address(&files.images[0].file);
        let fetched = FetchedCase::fetch(data, files).await?;
        compute(move || {
            if fetched.content_digest() != content {
                return Err(
                    Problem::new(address, "its case has changed since the study began").into()
                );
            }
            let case = fetched.load()?;
            let (voxels, placement) = preprocessing
                .apply(case.images, Some(&case.classes))
                .map_err(|why| Problem::new(address, why))?;
            // Without a spacing the case is cut into whole slices, which need no locations.
            let voxels = match preprocessing.spacing.is_empty() {
                true => voxels,
                false => voxels.with_locations(&fetched.files.labelling),
            };
            Ok((voxels.encode(), placement))
        })
        .await
    }
}
