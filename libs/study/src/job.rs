//! Work on single cases, which the coordinator deals to whichever worker is free.

use serde::{Deserialize, Serialize};
use willis_dataset::{CaseFiles, Preparation, Prepared};

/// The answer to each is a [`willis_dataset::Outcome`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// Yields a [`willis_dataset::Survey`].
    Survey(CaseFiles),
    /// Yields a [`willis_dataset::Prepared`].
    Prepare(Preparation),
    /// Yields nothing but a file: the scan's mask, without post-processing.
    Predict {
        /// What to read. The mask is not.
        files: CaseFiles,
        /// The name of the bundle's manifest in the store.
        bundle: String,
        /// Saves preprocessing the scan again.
        prepared: Option<Prepared>,
    },
}

impl Job {
    /// The files of its case.
    pub fn files(&self) -> &CaseFiles {
        match self {
            Self::Survey(files)
            | Self::Predict { files, .. }
            | Self::Prepare(Preparation { files, .. }) => files,
        }
    }
}
