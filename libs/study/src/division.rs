//! `[split]`: from its keys to folds.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use willis_dataset::split::{self, Fold, Volumes};
use willis_dataset::{Dataset, Sites};
use willis_store::Roots;

use crate::Surveys;
use crate::file::{Folds, Split};

const DEFAULT_FOLDS: usize = 5;

/// How a study divides its cases.
#[derive(Clone, Debug)]
pub(crate) struct Division {
    method: Method,
    is_stratified: bool,
    /// The cases that are trained on in other folds, but never scored.
    unscored: BTreeSet<String>,
    /// For a report.
    pub words: String,
}

#[derive(Clone, Debug)]
enum Method {
    Folds(usize),
    Counts([usize; 3]),
    Given(Vec<Fold>),
}

impl Division {
    /// `excluded` are the cases that the dataset has lost.
    pub async fn read(
        keys: &Split,
        dataset: &Dataset,
        sites: &Sites,
        excluded: &BTreeSet<String>,
        unscored: BTreeSet<String>,
        roots: &Roots,
    ) -> anyhow::Result<Self> {
        let is_stratified = keys.stratify.is_some();
        let is_silent = keys.folds.is_none()
            && keys.counts.is_none()
            && keys.hold_out.is_none()
            && !is_stratified;
        let file = keys.file.as_ref().or(dataset.split_file.as_ref().filter(|_| is_silent));
        let by_subject = |count| (Method::Folds(count), format!("in {count} folds by subject"));
        let (method, mut words) = match (keys.folds, keys.counts, file, &keys.hold_out) {
            (None, None, None, None) => by_subject(DEFAULT_FOLDS),
            (Some(Folds::Count(count)), None, None, None) => by_subject(count),
            (Some(Folds::All), None, None, None) => {
                (Method::Given(vec![split::all(&dataset.cases)]), "training on all of them".into())
            }
            (Some(Folds::Sites), None, None, None) => {
                let names = site_names(dataset, sites)?;
                let folds = names
                    .iter()
                    .map(|&name| without_sites(dataset, sites, std::slice::from_ref(name)));
                (
                    Method::Given(folds.collect::<anyhow::Result<_>>()?),
                    format!("holding out each of {} sites in turn", names.len()),
                )
            }
            (None, None, None, Some(names)) => (
                Method::Given(vec![without_sites(dataset, sites, names)?]),
                format!("holding out the site {}", names.join(" and ")),
            ),
            (None, Some(counts @ [train, val, test]), None, None) => (
                Method::Counts(counts),
                format!(
                    "with {train} subjects for training, {val} for validation and {test} for testing"
                ),
            ),
            (None, None, Some(address), None) => {
                let json = roots.read_file(address).await?;
                let folds = split::from_json(&json, &dataset.cases, excluded)
                    .with_context(|| address.clone())?;
                (Method::Given(folds), "under a given split".into())
            }
            _ => bail!("give only one of folds, counts, hold_out and file"),
        };
        if is_stratified {
            ensure!(
                !matches!(method, Method::Given(_)),
                "stratify needs a number of folds, or counts"
            );
            words += ", stratified by labelled volume";
        }
        Ok(Self { method, is_stratified, unscored, words })
    }

    /// Without surveys, a stratified split has only the sizes of its folds right.
    pub fn folds(&self, dataset: &Dataset, surveys: Option<&Surveys>) -> anyhow::Result<Vec<Fold>> {
        let volumes = surveys.filter(|_| self.is_stratified).map(|surveys| {
            let mut volumes = Volumes::new();
            for case in &dataset.cases {
                *volumes.entry(&case.subject).or_default() +=
                    surveys[&case.id].summary.labelled_ml();
            }
            volumes
        });
        let mut folds = match &self.method {
            Method::Folds(count) => {
                split::by_subject(&dataset.cases, *count, volumes.as_ref()).context("[split]")?
            }
            Method::Counts(counts) => vec![
                split::by_counts(&dataset.cases, *counts, volumes.as_ref()).context("[split]")?,
            ],
            Method::Given(folds) => folds.clone(),
        };
        for (index, fold) in folds.iter_mut().enumerate().filter(|_| surveys.is_some()) {
            for side in [&mut fold.val, &mut fold.test].into_iter().filter(|side| !side.is_empty())
            {
                side.retain(|id| !self.unscored.contains(id));
                ensure!(!side.is_empty(), "[score] exclude leaves fold {index} nothing to score");
            }
        }
        Ok(folds)
    }
}

fn site_names<'a>(dataset: &Dataset, sites: &'a Sites) -> anyhow::Result<BTreeSet<&'a String>> {
    ensure!(
        !sites.is_empty(),
        "the dataset names no sites; give its participants.tsv or its list a column `site`, or set [data] site"
    );
    // Such a subject may be from the site that is held out.
    if let Some(case) = dataset.cases.iter().find(|case| !sites.contains_key(&case.subject)) {
        bail!(
            "the site of {} is unknown; add it to the dataset's participants.tsv or list, or to [data] exclude",
            case.subject
        );
    }
    Ok(sites.values().collect())
}

fn without_sites(dataset: &Dataset, sites: &Sites, names: &[String]) -> anyhow::Result<Fold> {
    let known = site_names(dataset, sites)?;
    ensure!(
        !names.is_empty() && names.iter().all(|name| known.contains(name)),
        "hold_out = {names:?}, but the sites are {known:?}"
    );
    let subjects: Vec<_> =
        sites.iter().filter(|own| names.contains(own.1)).map(|own| &**own.0).collect();
    let fold = split::holding_out(&dataset.cases, &subjects);
    ensure!(!fold.train.is_empty(), "holding out {names:?} leaves nothing to train on");
    Ok(fold)
}
