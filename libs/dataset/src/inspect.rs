//! Checking every case of a dataset without storing anything.

use futures::StreamExt;

use crate::case::FetchedCase;
use crate::{Case, Dataset, Problems, Survey, available_threads, cases_at_once, compute};

/// The outcome of reading a whole dataset.
#[derive(Debug)]
pub struct Inspection {
    /// The usable cases.
    pub cases: Vec<(Case, Survey)>,
    /// Why the others are not.
    pub problems: Problems,
}

/// Reads these channels and the mask of every case, a few cases at a time.
pub async fn inspect(dataset: &Dataset, channels: &[String]) -> Inspection {
    let summarise = async |case: &Case| {
        let fetched = FetchedCase::fetch(&dataset.folder, dataset.files(case, channels)?).await?;
        let survey = compute(move || Survey::of(&fetched)).await?;
        Ok::<_, Problems>((case.clone(), survey))
    };
    let outcomes: Vec<_> = futures::stream::iter(&dataset.cases)
        .map(summarise)
        .buffered(cases_at_once(available_threads()))
        .collect()
        .await;
    let mut problems = dataset.layout_problems();
    let cases = outcomes.into_iter().filter_map(|outcome| problems.check(outcome)).collect();
    Inspection { cases, problems: problems.into_result().err().unwrap_or_default() }
}
