//! The sets of cases that a study scores, and the rows that need no training: other tools'
//! predictions, and none at all.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail};
use futures::StreamExt;
use willis_dataset::{
    Dataset, Mask, Problem, Problems, available_threads, cases_at_once, compute, is_hidden,
    read_volume,
};
use willis_imaging::{SparseMask, nifti_stem};
use willis_report::{Role, Row, ScoredCase, Trial};
use willis_scoring::{Overlap, Pair, Scores};
use willis_store::Folder;
use willis_study::{Study, Surveys, SurveysByChannels};

use crate::evaluation::{read_truth, rules};

/// Cases that every model is scored on.
pub(crate) struct Cohort<'a> {
    pub study: &'a Study,
    store: Folder,
    pub dataset: &'a Dataset,
    /// Under any of the models' channels.
    pub surveys: &'a Surveys,
    pub cases: Vec<ScoredCase>,
    pub is_test_set: bool,
    /// Other tools' predictions, and last the row that predicts nothing.
    pub untrained: Vec<Entrant>,
}

/// A row of the report, with its masks.
pub(crate) struct Entrant {
    pub row: Row,
    /// The path or URL for each case, under the first seed. Empty if no pictures show it.
    pub masks: Vec<String>,
}

/// A folder, and the name in it of each case's mask.
type Found = (Folder, BTreeMap<String, String>);

impl<'a> Cohort<'a> {
    /// That of the folds and that of the test set, as far as the study has them. Other tools' masks
    /// are scored now, so that their problems show before any training.
    pub async fn all(
        study: &'a Study,
        store: &Folder,
        [surveys, test_surveys]: [&'a SurveysByChannels; 2],
    ) -> anyhow::Result<Vec<Self>> {
        let folds = study
            .folds_to_run
            .iter()
            .flat_map(|&fold| study.folds[fold].scored().iter().map(move |id| (id, Some(fold))));
        let mut sets = vec![(&study.dataset, surveys, &study.sites, Vec::from_iter(folds))];
        if let Some(test) = &study.test {
            let cases = test.cases.iter().map(|case| (&case.id, None)).collect();
            sets.push((test, test_surveys, &study.test_sites, cases));
        }
        let mut cohorts = Vec::new();
        for (index, (dataset, surveys, sites, cases)) in
            sets.into_iter().enumerate().filter(|(_, set)| !set.3.is_empty())
        {
            let scored = |(id, fold): (&String, _)| {
                let subject = dataset.case(id).expect("the split was checked").subject.clone();
                ScoredCase { id: id.clone(), site: sites.get(&subject).cloned(), subject, fold }
            };
            let (surveys, cases) = (
                surveys.values().next().expect("a study has channels"),
                cases.into_iter().map(scored).collect(),
            );
            let mut cohort = Self {
                study,
                store: store.clone(),
                dataset,
                surveys,
                cases,
                is_test_set: index == 1,
                untrained: Vec::new(),
            };
            for external in &study.externals {
                let Some(address) = [&external.predictions, &external.test_predictions][index]
                else {
                    let key = ["predictions", "test_predictions"][index];
                    tracing::warn!(
                        "{} has no {key}, and is left out of those tables",
                        external.name
                    );
                    continue;
                };
                let scoring = async {
                    cohort.score(&external.name, Some(&cohort.find(address).await?)).await
                };
                let entrant = scoring
                    .await
                    .with_context(|| format!("the predictions of {}", external.name))?;
                cohort.untrained.push(entrant);
            }
            cohort.untrained.push(cohort.score("predict nothing", None).await?);
            cohorts.push(cohort);
        }
        Ok(cohorts)
    }

    /// An entrant's mask, which is in the store or else must be below the study's data roots.
    pub async fn read_mask(&self, address: &str) -> anyhow::Result<bytes::Bytes> {
        if let Some(name) = address.strip_prefix(&self.store.address("")) {
            return Ok(read_volume(&self.store, name).await?);
        }
        let (folder, name) = address.rsplit_once('/').expect("a mask is in a folder");
        Ok(read_volume(&self.study.roots.open(folder)?, name).await?)
    }

    /// A mask at the top of the folder, or else the only one of that name below it.
    async fn find(&self, address: &str) -> anyhow::Result<Found> {
        let (folder, mut by_case) = (self.study.roots.open(address)?, BTreeMap::<_, Vec<_>>::new());
        let names = folder.list("").await?;
        for name in names.iter().filter(|name| !is_hidden(name)) {
            by_case.entry(name.rsplit('/').next().and_then(nifti_stem)).or_default().push(name);
        }
        let mut found = BTreeMap::new();
        for ScoredCase { id, .. } in &self.cases {
            let all = by_case.get(&Some(id)).map_or(&[][..], Vec::as_slice);
            let top: Vec<_> = all.iter().copied().filter(|name| !name.contains('/')).collect();
            match if top.is_empty() { all } else { &top } {
                [] => {}
                [name] => drop(found.insert(id.clone(), (*name).clone())),
                several => bail!(
                    "{folder} has several masks of {id}, {several:?}; give the folder of those that count"
                ),
            }
        }
        if found.is_empty() {
            bail!("{folder} does not exist, or has no mask named like {}.nii.gz", self.cases[0].id);
        }
        Ok((folder, found))
    }

    /// Without a folder, every prediction is empty.
    async fn score(&self, name: &str, found: Option<&Found>) -> anyhow::Result<Entrant> {
        let outcomes =
            futures::stream::iter(&self.cases).map(|case| self.score_case(&case.id, found));
        let outcomes: Vec<_> =
            outcomes.buffered(cases_at_once(available_threads())).collect().await;
        let (mut overlaps, mut problems) = (BTreeMap::new(), Problems::default());
        for (case, outcome) in self.cases.iter().zip(outcomes) {
            overlaps.extend(problems.check(outcome?).map(|overlap| (case.id.clone(), overlap)));
        }
        problems
            .into_result()
            .map_err(|problems| anyhow!("these masks cannot be scored:{problems}"))?;
        let scores = Scores::new(&self.study.scored_values(), &overlaps);
        let trial = Trial {
            seed: None,
            cases: self.cases.iter().map(|case| scores.cases[&case.id].clone()).collect(),
        };
        let masks = found.iter().flat_map(|(folder, names)| {
            self.cases.iter().map(|case| folder.address(&names[&case.id]))
        });
        let role = if found.is_some() { Role::External } else { Role::Reference };
        Ok(Entrant {
            row: Row { name: name.into(), role, trials: vec![trial] },
            masks: masks.collect(),
        })
    }

    async fn score_case(
        &self,
        id: &str,
        found: Option<&Found>,
    ) -> anyhow::Result<Result<Overlap, Problem>> {
        let (truth, mut file) =
            (read_truth(self.dataset, id, &self.surveys[id].mask_digest).await?, None);
        if let Some((folder, names)) = found {
            let Some(name) = names.get(id) else {
                return Ok(Err(Problem::new(
                    folder.address(&format!("{id}.nii.gz")),
                    "it is missing",
                )));
            };
            match read_volume(folder, name).await {
                Ok(bytes) => file = Some((folder.address(name), bytes)),
                Err(problem) => return Ok(Err(problem)),
            }
        }
        let (rules, values) = (rules(self.study, self.dataset), self.dataset.labelling.values());
        let scoring = compute(move || {
            let mut prediction = SparseMask::empty(truth.grid());
            if let Some((address, bytes)) = file {
                let mask = Mask::decode_declared(&address, &bytes, &values)?.sparse();
                prediction = mask.aligned_to(truth.grid()).map_err(|error| {
                    Problem::new(
                        address,
                        format!("it is not on the grid of its true mask: {error}"),
                    )
                })?;
            }
            Ok(Overlap::count(&Pair { truth, prediction }, &rules))
        });
        Ok(scoring.await)
    }
}
