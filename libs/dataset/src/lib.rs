//! From a folder of scans to training samples.
//!
//! [`Dataset::open`] finds the cases, [`Preparation`] checks and normalises each one into the
//! store, [`split`] divides them, a [`Line`] deals them to the slots of each step, and
//! [`slices`] or [`patches`] cuts samples from them.

mod cache;
mod case;
mod inspect;
mod layout;
mod line;
mod normalise;
pub mod patches;
pub mod phantom;
mod prepare;
mod prepared;
mod problem;
mod sample;
pub mod slices;
pub mod split;

pub use self::cache::CaseCache;
pub use self::case::{CaseFiles, CaseSummary, Mask, Source};
pub use self::inspect::{Inspection, inspect};
pub use self::layout::{Case, Dataset, Label, Layout, is_hidden};
pub use self::line::Line;
pub use self::normalise::Normalisation;
pub use self::prepare::{Preparation, Prepared, PreparedCase};
pub use self::prepared::CaseVoxels;
pub use self::problem::{Problem, Problems};
pub use self::sample::Sample;

/// Runs heavy work off the threads that serve connections, which would otherwise stall.
pub async fn compute<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) => match error.try_into_panic() {
            Ok(panic) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and is about to drop this task too.
            Err(_) => std::future::pending().await,
        },
    }
}

/// How many cases a process with this many threads works on at once. One more than the threads
/// hides the wait for storage; the cap bounds memory.
pub fn cases_at_once(threads: usize) -> usize {
    threads.min(7) + 1
}

/// The threads that this process may use.
pub fn available_threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Windows editors put a byte order mark before JSON, which the parser refuses.
fn parse_json<T: serde::de::DeserializeOwned>(json: &[u8]) -> serde_json::Result<T> {
    serde_json::from_slice(json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json))
}
