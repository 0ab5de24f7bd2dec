//! Scoring any tool's masks against the truth.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{anyhow, bail, ensure};
use futures::StreamExt;
use serde::Serialize;
use willis_dataset::{
    Dataset, Mask, Problem, Problems, available_threads, cases_at_once, compute, is_hidden,
    read_volume,
};
use willis_imaging::{Connectivity, Label, Labelling, nifti_stem};
use willis_scoring::{Overlap, Pair, Rules, Scores};
use willis_store::{Folder, Roots};

/// How to score.
#[derive(Clone, Debug)]
pub struct Scoring {
    /// Whether a true mask without a prediction is left out, as when the predictions are those of
    /// one fold. Otherwise it is an error: leaving out the cases that a tool failed on flatters it.
    pub only_predicted: bool,
    /// What makes one lesion.
    pub connectivity: Connectivity,
    /// The only values that masks may hold, unless the truth is a dataset.
    pub labels: Option<Vec<u16>>,
}

/// The scores of one folder against another.
#[derive(Clone, Debug, Serialize)]
pub struct FolderScores {
    /// Those that the dataset declares, or else every value but 0 in any mask.
    pub labels: Vec<u16>,
    /// What counted as one lesion.
    pub connectivity: Connectivity,
    /// For each of those labels.
    #[serde(flatten)]
    pub scores: Scores,
    /// True masks that were left out for want of a prediction.
    pub unpredicted: usize,
    /// Masks that were read in a way that their user should know of.
    pub notes: Vec<Problem>,
}

/// Pairs masks by name and scores them. `truth` may also be a dataset, whose masks go by the ids
/// of their cases.
pub async fn score_folders(
    truth: &str,
    prediction: &str,
    scoring: Scoring,
) -> anyhow::Result<FolderScores> {
    let (truth, prediction) = tokio::try_join!(Masks::list(truth), Masks::list(prediction))?;
    let mut problems = Problems::default();
    for name in prediction.lacking_in(&truth) {
        problems.0.push(Problem::new(name, format!("{} has no case of that name", truth.folder)));
    }
    let missing: Vec<_> = truth.lacking_in(&prediction).collect();
    let refused = !scoring.only_predicted && !missing.is_empty();
    if refused {
        problems.0.extend(missing.iter().map(|name| Problem::new(name, "it has no prediction")));
    }

    ensure!(
        truth.declared.is_none() || scoring.labels.is_none(),
        "{} is a dataset, which declares its own labels; leave out --labels",
        truth.folder
    );
    let (asked, connectivity) = (scoring.labels.as_deref().map(plain_labels), scoring.connectivity);
    let declared = truth.declared.as_ref().or(asked.as_ref());
    let compare = async |id: &String| {
        let masks = tokio::join!(truth.read(id, declared), prediction.read(id, declared));
        let mut problems = Problems::default();
        match (problems.check(masks.0), problems.check(masks.1)) {
            (Some(truth), Some(prediction)) => {
                let declared = declared.cloned();
                Ok((
                    id.clone(),
                    compute(move || Compared::new(truth, prediction, declared, connectivity))
                        .await?,
                ))
            }
            _ => Err(problems),
        }
    };
    let paired = truth.files.keys().filter(|id| prediction.files.contains_key(*id));
    let outcomes: Vec<_> = futures::stream::iter(paired)
        .map(compare)
        .buffered(cases_at_once(available_threads()))
        .collect()
        .await;
    let pairs: BTreeMap<_, _> =
        outcomes.into_iter().filter_map(|outcome| problems.check(outcome)).collect();
    let notes: Vec<_> = pairs.values().flat_map(|pair| pair.notes.clone()).collect();
    let labels = match declared {
        Some(own) => Ok(own.labels.iter().map(|label| label.value).collect()),
        None => found_labels(&pairs, &notes)
            .map_err(|error| Problem::new(prediction.folder.to_string(), error)),
    };
    let labels: Vec<_> = problems.check(labels).unwrap_or_default();
    problems.into_result().map_err(|problems| {
        let hint =
            if refused { "\nTo score only the predicted cases, add --only-predicted." } else { "" };
        anyhow!("these masks cannot be scored:{problems}{hint}")
    })?;
    let overlaps = pairs.into_iter().map(|(id, pair)| (id, pair.overlap)).collect();
    Ok(FolderScores {
        scores: Scores::new(&labels, &overlaps),
        labels,
        connectivity,
        unpredicted: missing.len(),
        notes,
    })
}

/// Ascending, and each once.
fn plain_labels(values: &[u16]) -> Labelling {
    let labels = BTreeSet::from_iter(values).into_iter().map(|&value| Label::new(value, ""));
    Labelling { labels: labels.collect(), ignore: None }
}

/// The labels of all masks, provided that they mean the same in each.
fn found_labels(pairs: &BTreeMap<String, Compared>, notes: &[Problem]) -> anyhow::Result<Vec<u16>> {
    let [truth, predicted] = [0, 1].map(|side| -> BTreeSet<u16> {
        pairs.values().flat_map(|pair| &pair.labels[side]).copied().collect()
    });
    ensure!(
        truth.is_empty() || predicted.is_empty() || !truth.is_disjoint(&predicted),
        "the true masks have the labels {truth:?}, but the predictions {predicted:?}; renumber one side"
    );
    let mut labels: Vec<_> = truth.union(&predicted).copied().collect();
    if labels.is_empty() {
        labels.push(1);
    }
    if let Some(note) = notes.first().filter(|_| labels != [1]) {
        bail!(
            "{note}, but other masks make the labels {labels:?}; give it the label that is meant"
        );
    }
    Ok(labels)
}

/// A folder's masks, by case id.
struct Masks {
    folder: Folder,
    files: BTreeMap<String, String>,
    /// The labels, if the folder is a dataset.
    declared: Option<Labelling>,
}

impl Masks {
    async fn list(address: &str) -> anyhow::Result<Self> {
        if Dataset::is_list(address) {
            return Self::of_dataset(Dataset::open(address, &Roots::default()).await?);
        }
        let folder = Folder::open(address)?;
        let (names, mut files) = (folder.list("").await?, BTreeMap::new());
        // nnU-Net leaves a dataset.json beside its predictions, which is no dataset's description.
        let is_flat = names
            .iter()
            .all(|name| !name.contains('/') || is_hidden(name) || nifti_stem(name).is_none());
        if !is_flat && let Some(dataset) = Dataset::recognise(&folder, &names).await? {
            return Self::of_dataset(dataset);
        }
        for name in names.iter().filter(|name| !name.contains('/') && !is_hidden(name)) {
            if let Some(id) = nifti_stem(name)
                && let Some(other) = files.insert(id.to_owned(), name.clone())
            {
                bail!("{folder} holds both {other} and {name}; keep one of them");
            }
        }
        ensure!(!files.is_empty(), "{folder} does not exist or holds no NIfTI files");
        Ok(Self { folder, files, declared: None })
    }

    fn of_dataset(dataset: Dataset) -> anyhow::Result<Self> {
        let problems = dataset.layout_problems().into_result();
        let Dataset { folder, cases, labelling, .. } = dataset;
        problems.map_err(|problems| anyhow!("{folder} is incomplete:{problems}"))?;
        ensure!(!cases.is_empty(), "{folder} has no labelled cases");
        let files = cases.into_iter().map(|case| (case.id, case.mask)).collect();
        Ok(Self { folder, files, declared: Some(labelling) })
    }

    /// The addresses of the masks that `other` has no counterpart of.
    fn lacking_in(&self, other: &Self) -> impl Iterator<Item = String> {
        let unmatched = self.files.iter().filter(|(id, _)| !other.files.contains_key(*id));
        unmatched.map(|(_, name)| self.folder.address(name))
    }

    async fn read(
        &self,
        id: &str,
        declared: Option<&Labelling>,
    ) -> Result<(String, Mask), Problem> {
        let address = self.folder.address(&self.files[id]);
        let bytes = read_volume(&self.folder, &self.files[id]).await?;
        let declared = declared.map(Labelling::declared);
        compute(move || {
            if let Some(declared) = declared {
                return Mask::decode_declared(&address, &bytes, &declared)
                    .map(|mask| (address, mask));
            }
            let mut mask = Mask::decode(&address, &bytes)?;
            // What image tools save for "true".
            if mask.labels.present == [255] {
                mask.labels.make_binary(1);
            }
            Ok((address, mask))
        })
        .await
    }
}

/// What is kept of a compared case.
struct Compared {
    overlap: Overlap,
    /// Of the truth and of the prediction.
    labels: [Vec<u16>; 2],
    notes: Vec<Problem>,
}

impl Compared {
    fn new(
        truth: (String, Mask),
        prediction: (String, Mask),
        declared: Option<Labelling>,
        connectivity: Connectivity,
    ) -> Result<Self, Problem> {
        // In the prediction's order, as a study scores it, so that even the sums' rounding agrees.
        let grid = prediction.1.geometry.grid();
        let aligned = truth.1.sparse().aligned_to(grid).map_err(|error| {
            Problem::new(&prediction.0, format!("it is not on the grid of {}: {error}", truth.0))
        })?;
        let note = |(address, mask): &(String, Mask)| {
            Some(Problem::read_as_one(address, mask.labels.read_as_one?))
        };
        let present =
            || plain_labels(&[&truth.1.labels.present[..], &prediction.1.labels.present].concat());
        let Labelling { labels, ignore } = declared.unwrap_or_else(present);
        let pair = Pair { truth: aligned, prediction: prediction.1.sparse() };
        Ok(Self {
            overlap: Overlap::count(&pair, &Rules { labels, ignore, connectivity }),
            notes: [&truth, &prediction].into_iter().filter_map(note).collect(),
            labels: [truth.1.labels.present, prediction.1.labels.present],
        })
    }
}
