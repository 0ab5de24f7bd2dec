//! Dividing cases into folds, with no subject on both sides.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail, ensure};
use serde::{Deserialize, Serialize};

use willis_random::Key;

use crate::Case;
use crate::text::Keys;

/// nnU-Net's, so that a dataset with one case per subject gets the folds that nnU-Net gives it.
const SHUFFLE_SEED: u32 = 12345;

/// The case ids on each side of a fold, sorted. The names are those of `splits_final.json`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fold {
    /// Trained on.
    pub train: Vec<String>,
    /// Scored, unless there is a test set.
    pub val: Vec<String>,
    /// Scored, if there are any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub test: Vec<String>,
}

impl Fold {
    /// The cases that the run is judged on.
    pub fn scored(&self) -> &[String] {
        if self.test.is_empty() { &self.val } else { &self.test }
    }

    /// The cases that weights may be chosen on: never those that are scored.
    pub fn for_selection(&self) -> &[String] {
        if self.test.is_empty() { &[] } else { &self.val }
    }
}

/// The labelled millilitres of each subject, for groups that get an equal share of small and large.
pub type Volumes<'a> = BTreeMap<&'a str, f64>;

/// Divides the subjects into `count` groups, each of which validates one fold.
pub fn by_subject(
    cases: &[Case],
    count: usize,
    volumes: Option<&Volumes>,
) -> anyhow::Result<Vec<Fold>> {
    let subjects = shuffled_subjects(cases);
    ensure!(count >= 2, "folds = {count}, but at least 2 are needed; `run = [0]` trains only one");
    ensure!(
        count <= subjects.len(),
        "folds = {count}, but each fold needs a subject and the dataset has {}",
        subjects.len()
    );
    let sizes: Vec<_> = (0..count).map(|fold| (subjects.len() - fold).div_ceil(count)).collect();
    Ok(groups(subjects, &sizes, volumes).iter().map(|group| holding_out(cases, group)).collect())
}

/// The fold that validates on these subjects, and trains on all others.
pub fn holding_out(cases: &[Case], subjects: &[&str]) -> Fold {
    let (mut fold, val) = (all(cases), cases_of(cases, subjects));
    fold.train.retain(|id| val.binary_search(id).is_err());
    Fold { val, ..fold }
}

/// Of these sizes: consecutive, or dealt in the order of the volumes.
fn groups<'a>(
    mut subjects: Vec<&'a str>,
    sizes: &[usize],
    volumes: Option<&Volumes>,
) -> Vec<Vec<&'a str>> {
    let Some(volumes) = volumes else {
        return sizes.iter().map(|&size| subjects.drain(..size).collect()).collect();
    };
    subjects.sort_by(|a, b| volumes[a].total_cmp(&volumes[b]));
    let mut groups = vec![Vec::new(); sizes.len()];
    for (dealt, subject) in (1..).zip(&subjects) {
        // To the group that is furthest behind its share. Ties go at random, so that no group
        // always gets the largest of a round.
        let behind = |group: usize| {
            (sizes[group] * dealt) as i64 - (groups[group].len() * subjects.len()) as i64
        };
        let open = (0..sizes.len()).filter(|&group| groups[group].len() < sizes[group]);
        let group = open.max_by_key(|&group| {
            (behind(group), Key::new(dealt as u64).permute(group, sizes.len()))
        });
        groups[group.expect("the sizes add up to the subjects")].push(*subject);
    }
    groups
}

/// One fold that trains on every case and scores none.
pub fn all(cases: &[Case]) -> Fold {
    Fold {
        train: cases.iter().map(|case| case.id.clone()).collect(),
        val: Vec::new(),
        test: Vec::new(),
    }
}

/// One fold with these numbers of training, validation and test subjects.
pub fn by_counts(
    cases: &[Case],
    counts: [usize; 3],
    volumes: Option<&Volumes>,
) -> anyhow::Result<Fold> {
    let subjects = shuffled_subjects(cases);
    ensure!(
        !counts.contains(&0) && counts.into_iter().fold(0, usize::saturating_add) == subjects.len(),
        "counts = {counts:?}, but they must be above 0 and add up to the dataset's {} subjects",
        subjects.len()
    );
    let groups = groups(subjects, &counts, volumes);
    let [train, val, test] = [0, 1, 2].map(|part| cases_of(cases, &groups[part]));
    Ok(Fold { train, val, test })
}

fn shuffled_subjects(cases: &[Case]) -> Vec<&str> {
    let subjects: BTreeSet<&str> = cases.iter().map(|case| case.subject.as_str()).collect();
    let mut subjects: Vec<_> = subjects.into_iter().collect();
    shuffle_as_numpy(&mut subjects);
    subjects
}

fn cases_of(cases: &[Case], subjects: &[&str]) -> Vec<String> {
    let subjects: BTreeSet<_> = subjects.iter().copied().collect();
    cases
        .iter()
        .filter(|case| subjects.contains(&*case.subject))
        .map(|case| case.id.clone())
        .collect()
}

/// The shuffle of NumPy's `RandomState`, which scikit-learn's `KFold` uses.
fn shuffle_as_numpy<T>(items: &mut [T]) {
    let mut generator = rand_mt::Mt::new(SHUFFLE_SEED);
    for last in (1..items.len()).rev() {
        let mask = (last + 1).next_power_of_two() - 1;
        let mut draws = std::iter::repeat_with(|| generator.next_u32() as usize & mask);
        items.swap(last, draws.find(|&draw| draw <= last).expect("the draws never end"));
    }
}

/// Reads nnU-Net's `splits_final.json`. The `excluded` cases are dropped from it.
pub fn from_json(
    json: &[u8],
    cases: &[Case],
    excluded: &BTreeSet<String>,
) -> anyhow::Result<Vec<Fold>> {
    let json = Keys { top: &[], entries: &["train", "val", "test"] }.respell(json)?;
    let mut folds: Vec<Fold> =
        serde_json::from_str(&json).context("not a list of {\"train\": [...], \"val\": [...]}")?;
    ensure!(!folds.is_empty(), "it lists no folds");
    let subjects: BTreeMap<_, _> = cases.iter().map(|case| (&*case.id, &*case.subject)).collect();
    for (index, fold) in folds.iter_mut().enumerate() {
        for side in [&mut fold.train, &mut fold.val, &mut fold.test] {
            side.retain(|id| !excluded.contains(id));
            side.sort();
        }
        check(fold, &subjects).with_context(|| format!("fold {index}"))?;
    }
    Ok(folds)
}

fn check(fold: &Fold, subjects: &BTreeMap<&str, &str>) -> anyhow::Result<()> {
    let subjects_of = |side: &str, ids: &[String]| {
        ensure!(!ids.is_empty() || side == "test", "\"{side}\" has no cases");
        if let Some(pair) = ids.windows(2).find(|pair| pair[0] == pair[1]) {
            bail!("\"{side}\" lists {} twice", pair[0]);
        }
        let subject = |id: &String| {
            subjects.get(id.as_str()).copied().with_context(|| {
                let example = subjects.keys().next().unwrap_or(&"");
                format!("the dataset has no case {id:?}; its cases are named like {example:?}")
            })
        };
        ids.iter().map(subject).collect::<anyhow::Result<BTreeSet<_>>>()
    };
    let mut sides: BTreeMap<&str, &str> = BTreeMap::new();
    for (side, ids) in [("train", &fold.train), ("val", &fold.val), ("test", &fold.test)] {
        for subject in subjects_of(side, ids)? {
            if let Some(other) = sides.insert(subject, side) {
                bail!("subject {subject} is in both {other:?} and {side:?}");
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cases(subjects: usize, visits: impl Fn(usize) -> usize) -> Vec<Case> {
        let case = |subject, visit| Case {
            id: format!("{subject:02}-{visit}"),
            subject: format!("{subject:02}"),
            images: BTreeMap::new(),
            mask: String::new(),
        };
        (0..subjects).flat_map(|s| (0..visits(s)).map(move |visit| case(s, visit))).collect()
    }

    #[test]
    fn folds_are_those_of_nnunet() {
        let folds = by_subject(&cases(12, |_| 1), 5, None).unwrap();
        let val: Vec<_> = folds.iter().map(|fold| fold.val.join(" ").replace("-0", "")).collect();
        assert_eq!(val, ["00 03 08", "07 10 11", "06 09", "01 04", "02 05"]);
    }

    #[test]
    fn every_case_validates_once_and_no_subject_leaks() {
        for (subjects, count) in (2..30).flat_map(|n| (2..=n.min(6)).map(move |k| (n, k))) {
            let cases = cases(subjects, |subject| 1 + subject % 3);
            let folds = by_subject(&cases, count, None).unwrap();
            let json = serde_json::to_vec(&folds).unwrap();
            assert_eq!(from_json(&json, &cases, &BTreeSet::new()).unwrap(), folds);
            assert!(folds.iter().all(|fold| fold.train.len() + fold.val.len() == cases.len()));
            let mut validated: Vec<_> = folds.iter().flat_map(|fold| &fold.val).collect();
            validated.sort();
            assert!(validated.into_iter().eq(cases.iter().map(|case| &case.id)));
        }
    }

    #[test]
    fn stratified_groups_each_get_their_share_of_every_size() {
        let cases = cases(40, |_| 1);
        // Ids are in the order of the volumes.
        let volumes = cases
            .iter()
            .map(|case| (&*case.subject, case.subject.parse::<f64>().unwrap().exp()))
            .collect();
        let ranks =
            |ids: &[String]| Vec::from_iter(ids.iter().map(|id| id[..2].parse::<usize>().unwrap()));
        for fold in by_subject(&cases, 5, Some(&volumes)).unwrap() {
            assert!(ranks(&fold.val).into_iter().map(|rank| rank / 5).eq(0..8), "{fold:?}");
        }
        let fold = by_counts(&cases, [20, 10, 10], Some(&volumes)).unwrap();
        assert!(
            [fold.val, fold.test]
                .iter()
                .all(|ids| ranks(ids).into_iter().map(|rank| rank / 4).eq(0..10))
        );
    }

    #[test]
    fn a_supplied_split_is_checked() {
        for (train, val, cause) in [
            (vec!["00-0"], vec!["00-1"], "both"),
            (vec!["00-0"], vec!["01-0", "01-0"], "twice"),
            (vec!["00-0"], vec!["07-0"], "07-0"),
            (vec![], vec!["01-0"], "no cases"),
        ] {
            let json = serde_json::json!([{ "train": train, "val": val }]).to_string();
            let error = from_json(json.as_bytes(), &cases(2, |_| 2), &BTreeSet::new()).unwrap_err();
            assert!(format!("{error:#}").contains(cause), "{error:#}");
        }
        // Passing over this key would change which cases are scored.
        let json = br#"[{"Train": ["00-0"], "val": ["01-0"], "tset": ["02-0"]}]"#;
        let error = from_json(json, &cases(3, |_| 1), &BTreeSet::new()).unwrap_err();
        assert!(error.to_string().contains("the nearest valid key is \"test\""), "{error}");
    }
}
