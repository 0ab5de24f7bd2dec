//! From a folder of scans to training samples.
//!
//! [`Dataset::open`] finds the cases, a [`Survey`] checks and measures each one, and the surveys
//! add up to a [`Fingerprint`]. [`Preparation`] puts each case into the store, [`split`] divides
//! them, a [`Line`] deals them to the slots of each step, and [`slices`] or [`patches`] cuts samples
//! from them. [`inputs`] finds the scans to predict, which have no masks.

mod appearance;
mod cache;
mod case;
mod fingerprint;
mod images;
pub mod inputs;
mod inspect;
mod layout;
mod line;
mod normalise;
pub mod patches;
pub mod phantom;
mod prepare;
mod prepared;
mod preprocess;
mod problem;
mod sample;
mod sites;
pub mod slices;
pub mod split;
mod survey;
mod table;
mod text;
mod volume_file;

pub use self::appearance::Appearance;
pub use self::cache::CaseCache;
pub use self::case::{CaseFiles, LoadedCase, Mask, Source};
pub use self::fingerprint::{Fingerprint, Intensities};
pub use self::images::{Frames, ImageFile, Images, Look};
pub use self::inspect::{Inspection, inspect, inspect_with};
pub use self::layout::{Case, Dataset, Description, Layout, Reader, Unlabelled, is_hidden};
pub use self::line::Line;
pub use self::normalise::{Normalisation, Scaling};
pub use self::prepare::{Outcome, Preparation, Prepared};
pub use self::prepared::CaseVoxels;
pub use self::preprocess::{Interpolation, Placement, Preprocessing};
pub use self::problem::{Problem, Problems};
pub use self::sample::Sample;
pub use self::sites::Sites;
pub use self::survey::{CaseSummary, Survey};
pub use self::text::{check_legible, decode_text, nearest, parse_json};
pub use self::volume_file::read_volume;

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
