//! Gathering what a finished study measured, for its report.

use std::collections::{BTreeMap, BTreeSet};

use willis_dataset::CaseSummary;
use willis_dataset::slices::Plane;
use willis_report::{Evaluation, Findings, Role, Row, Run, ScoredCase, TrainedModel, Trial};
use willis_scoring::Scores;
use willis_store::Digest;
use willis_study::{Model, Study};

use crate::cohort::{Cohort, Entrant};
use crate::pictures::pictures;
use crate::preparation::PreparedData;
use crate::{MasksReport, Report};

pub(crate) async fn gather(
    study: &Study,
    data: &PreparedData,
    cohorts: Vec<Cohort<'_>>,
    report: &Report,
) -> anyhow::Result<Findings> {
    let mut evaluations = Vec::new();
    for mut cohort in cohorts {
        let mut entrants: Vec<_> =
            study.models.iter().flat_map(|model| entrants(&cohort, model, report)).collect();
        entrants.append(&mut cohort.untrained);
        let has_test_cases =
            study.folds_to_run.iter().all(|&fold| !study.folds[fold].test.is_empty());
        let title = match (cohort.is_test_set, has_test_cases) {
            (true, _) => "Test set",
            (false, true) => "Test cases of the split",
            (false, false) => "Validation cases",
        };
        evaluations.push(Evaluation {
            title: title.into(),
            pictures: pictures(&cohort, &entrants).await?,
            rows: entrants.into_iter().map(|entrant| entrant.row).collect(),
            cases: cohort.cases,
        });
    }
    let (dataset, all) = (&study.dataset, data.surveys.values().chain(data.test_surveys.values()));
    let contents: Vec<BTreeMap<_, _>> = all
        .map(|cases| {
            cases.iter().map(|(id, own)| (id, [&own.scan_digest, &own.mask_digest])).collect()
        })
        .collect();
    let subjects: BTreeSet<_> = dataset.cases.iter().map(|case| &case.subject).collect();
    let surveys = data.surveys.values().next().expect("a study has channels");
    let test = study
        .test
        .as_ref()
        .map_or(String::new(), |test| format!(" and a test set of {}", test.cases.len()));
    let excluded = if study.excluded > 0 {
        format!(" (after excluding {})", study.excluded)
    } else {
        String::new()
    };
    Ok(Findings {
        study: study.name.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        data: format!(
            "{} cases of {} subjects in the {} layout{excluded}{test}",
            dataset.cases.len(),
            subjects.len(),
            dataset.layout
        ),
        data_digest: Digest::of_value(&contents).to_string(),
        split: study.describe_split(),
        labels: study.scored_labels.clone(),
        connectivity: report.connectivity,
        slice_components: CaseSummary::histogram(
            Plane::Axial,
            surveys.values().map(|own| &own.summary),
        ),
        models: study.models.iter().map(|model| trained(model, report)).collect(),
        evaluations,
    })
}

/// A model as it predicts in the end; and if post-processing changes that, also without it.
fn entrants(cohort: &Cohort, model: &Model, report: &Report) -> Vec<Entrant> {
    let runs = report.runs.iter().filter(|run| run.id.model == model.name);
    let ensembles = report.ensembles.iter().filter(|own| own.model == model.name);
    // By seed and fold: the folder and the scores without post-processing, and what that gives.
    let sources: BTreeMap<_, ((&String, &Scores), &Option<MasksReport>)> = match cohort.is_test_set
    {
        false => runs
            .map(|run| {
                (
                    (run.id.seed, Some(run.id.fold)),
                    ((&run.predictions, &run.scores), &run.post_processed),
                )
            })
            .collect(),
        true => ensembles
            .filter_map(|own| Some((own, own.test.as_ref()?)))
            .map(|(own, test)| {
                ((own.seed, None), ((&test.predictions, &test.scores), &own.test_post_processed))
            })
            .collect(),
    };
    let source = |seed, case: &ScoredCase, role| match sources[&(seed, case.fold)] {
        (_, Some(cleaned)) if role == Role::Trained => (&cleaned.predictions, &cleaned.scores),
        (plain, _) => plain,
    };
    let row = |name, role| {
        let trial = |&seed| {
            let cases =
                cohort.cases.iter().map(|case| source(seed, case, role).1.cases[&case.id].clone());
            Trial { seed: Some(seed), cases: cases.collect() }
        };
        Row { name, role, trials: model.seeds.iter().map(trial).collect() }
    };
    let mask = |case: &ScoredCase| {
        format!("{}/{}.nii.gz", source(model.seeds[0], case, Role::Trained).0, case.id)
    };
    let name =
        format!("{}{}", model.name, if model.pretrained.is_some() { " (pretrained)" } else { "" });
    let mut entrants = vec![Entrant {
        row: row(name.clone(), Role::Trained),
        masks: cohort.cases.iter().map(mask).collect(),
    }];
    if sources.values().flat_map(|own| own.1).any(|cleaned| !cleaned.post_processing.is_empty()) {
        entrants.push(Entrant {
            row: row(format!("{name}, not post-processed"), Role::Reference),
            masks: Vec::new(),
        });
    }
    entrants
}

fn trained(model: &Model, report: &Report) -> TrainedModel {
    let (settings, runs) =
        (&model.settings, report.runs.iter().filter(|run| run.id.model == model.name));
    TrainedModel {
        name: model.name.clone(),
        architecture: settings.architecture.to_string(),
        recipe: settings.recipe.to_string(),
        channels: settings.channels.clone(),
        size: settings.size.clone(),
        batch: settings.batch,
        seeds: model.seeds.clone(),
        is_pretrained: model.pretrained.is_some(),
        is_post_processed: report
            .runs
            .iter()
            .any(|run| run.id.model == model.name && run.post_processed.is_some()),
        test_folds: report
            .ensembles
            .iter()
            .filter(|own| own.model == model.name && own.test.is_some())
            .map(|own| own.folds.clone())
            .collect(),
        departures: model
            .departures
            .iter()
            .map(|own| (own.key.clone(), own.value.clone()))
            .collect(),
        runs: runs
            .map(|run| Run {
                fold: run.id.fold,
                seed: run.id.seed,
                steps: run.steps,
                history: run.history.clone(),
            })
            .collect(),
    }
}
