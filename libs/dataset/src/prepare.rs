//! Preparing a case into the store, unless its content is there already.

use serde::{Deserialize, Serialize};
use willis_store::{Digest, Folder, Object};

use crate::case::FetchedCase;
use crate::{CaseFiles, CaseSummary, Normalisation, Problems, compute, prepared};

/// Part of every prepared case's name. Raise it when the same files would be prepared differently.
const METHOD: &str = "slices-1";

/// The work of preparing one case.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Preparation {
    /// What to read.
    pub files: CaseFiles,
    /// How to scale it.
    pub normalisation: Normalisation,
}

/// The manifest of a prepared case.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PreparedCase {
    /// The normalised channels and the classes.
    pub voxels: Object,
    /// Of the mask's file, so that scoring can tell if it has changed.
    pub mask_digest: Digest,
    /// Shape and contents.
    pub summary: CaseSummary,
}

/// What came of a [`Preparation`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Prepared {
    /// The case was prepared and stored.
    Now(PreparedCase),
    /// The store already held it.
    Earlier(PreparedCase),
    /// Its files have problems.
    Unusable(Problems),
}

impl Preparation {
    /// Prepares the case. An error is the store's; problems of the data are an outcome.
    pub async fn run(self, data: &Folder, store: &Folder) -> willis_store::Result<Prepared> {
        let Self { files, normalisation } = self;
        let fetched = match FetchedCase::fetch(data, files).await {
            Ok(fetched) => fetched,
            Err(problems) => return Ok(Prepared::Unusable(problems)),
        };
        let (content, fetched) = compute(move || (fetched.content_digest(), fetched)).await;
        let key = Digest::of_value(&(METHOD, content, normalisation));
        let manifest = format!("prepared/{key}.json");
        if let Some(case) = store.manifest(&manifest).await? {
            return Ok(Prepared::Earlier(case));
        }

        let encoded = compute(move || {
            let mut case = fetched.load()?;
            case.channels.iter_mut().for_each(|channel| normalisation.apply(channel));
            Ok((prepared::encode(&case), fetched.mask_digest(), case.summary))
        });
        let (bytes, mask_digest, summary) = match encoded.await {
            Ok(encoded) => encoded,
            Err(problems) => return Ok(Prepared::Unusable(problems)),
        };
        let voxels = store.put_object(&format!("prepared/{key}.safetensors"), bytes.into()).await?;
        let case = PreparedCase { voxels, mask_digest, summary };
        // Whoever wins a race commits the same manifest.
        let _ = store.commit(&manifest, &case).await?;
        Ok(Prepared::Now(case))
    }
}
