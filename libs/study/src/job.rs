//! Work on single cases, which the coordinator deals to whichever worker is free.

use serde::{Deserialize, Serialize};
use willis_dataset::{CaseFiles, Preparation};

/// The answer to each is a [`willis_dataset::Outcome`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Job {
    /// Yields a [`willis_dataset::Survey`].
    Survey(CaseFiles),
    /// Yields a [`willis_dataset::Prepared`].
    Prepare(Preparation),
    /// Stores a scan's mask without post-processing, and yields the [`willis_store::Object`].
    Predict {
        /// What to read. The mask is not.
        files: CaseFiles,
        /// The path or URL of the bundle's manifest.
        bundle: String,
        /// The mask's name in the store.
        name: String,
    },
}
