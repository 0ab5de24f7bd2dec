//! Checking every case of a dataset without storing anything.

use std::collections::HashMap;

use futures::StreamExt;

use crate::case::FetchedCase;
use crate::{
    Case, Dataset, LoadedCase, Problem, Problems, Survey, available_threads, cases_at_once, compute,
};

/// The outcome of reading a whole dataset.
#[derive(Debug)]
pub struct Inspection<T = Survey> {
    /// The usable cases.
    pub cases: Vec<(Case, T)>,
    /// Why the others are not.
    pub problems: Problems,
}

/// Reads these channels and the mask of every case, a few cases at a time.
pub async fn inspect(dataset: &Dataset, channels: &[String]) -> Inspection {
    let Inspection { cases, problems } = inspect_with(dataset, channels, |_, _| ()).await;
    Inspection { cases: cases.into_iter().map(|(case, (own, ()))| (case, own)).collect(), problems }
}

/// As [`inspect`], and keeps what `examine` makes of each case's voxels.
pub async fn inspect_with<T: Send + 'static>(
    dataset: &Dataset,
    channels: &[String],
    examine: impl Fn(&Case, &LoadedCase) -> T + Clone + Send + 'static,
) -> Inspection<(Survey, T)> {
    let summarise = async |case: &Case| {
        let fetched = FetchedCase::fetch(&dataset.folder, dataset.files(case, channels)?).await?;
        let (case, examine) = (case.clone(), examine.clone());
        compute(move || {
            let loaded = fetched.load()?;
            let examined = examine(&case, &loaded);
            Ok::<_, Problems>((case, (Survey::of(&fetched, loaded), examined)))
        })
        .await
    };
    let outcomes: Vec<_> = futures::stream::iter(&dataset.cases)
        .map(summarise)
        .buffered(cases_at_once(available_threads()))
        .collect()
        .await;
    let mut problems = dataset.layout_problems();
    let mut cases: Vec<_> =
        outcomes.into_iter().filter_map(|outcome| problems.check(outcome)).collect();
    let mut copies = dataset.copies(channels, cases.iter().map(|(case, own)| (case, &own.0)));
    cases.retain(|(case, _)| problems.check(copies.remove(&case.id).map_or(Ok(()), Err)).is_some());
    Inspection { cases, problems: problems.into_result().err().unwrap_or_default() }
}

impl Dataset {
    /// By id, the problem of each case whose scan is that of an earlier one.
    pub fn copies<'a>(
        &self,
        channels: &[String],
        surveyed: impl IntoIterator<Item = (&'a Case, &'a Survey)>,
    ) -> HashMap<String, Problem> {
        let address = |case: &Case| self.folder.address(&case.images[&channels[0]].file);
        let (mut originals, mut copies) = (HashMap::new(), HashMap::new());
        for (case, survey) in surveyed {
            let original = *originals.entry(&survey.scan_digest).or_insert(case);
            if original.id != case.id {
                let message = format!(
                    "case {} is the same scan as case {}, {}; keep one of them",
                    case.id,
                    original.id,
                    address(original)
                );
                copies.insert(case.id.clone(), Problem::new(address(case), message));
            }
        }
        copies
    }
}
