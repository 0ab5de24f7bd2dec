//! A finished study in words.

use willis_coordinator::{MasksReport, Report};
use willis_scoring::Scores;

use crate::output::dice_table;

/// A row of the table for each label.
struct Scored<'a> {
    model: &'a str,
    fold: String,
    seed: u64,
    is_post_processed: bool,
    scores: &'a Scores,
}

pub fn describe<'a>(report: &'a Report) -> String {
    let (mut scored, mut notes) = (Vec::new(), String::new());
    let mut add = |model, fold: String, seed, plain, cleaned: Option<&'a MasksReport>| {
        let own = |is_post_processed, scores| Scored {
            model,
            fold: fold.clone(),
            seed,
            is_post_processed,
            scores,
        };
        scored.push(own(false, plain));
        if let Some(MasksReport { post_processing, scores, .. }) = cleaned {
            scored.push(own(true, scores));
            for step in post_processing {
                notes += &format!("Post-processing of {model} fold {fold} seed {seed}: {step}\n");
            }
        }
    };
    for run in &report.runs {
        add(
            &run.id.model,
            run.id.fold.to_string(),
            run.id.seed,
            &run.scores,
            run.post_processed.as_ref(),
        );
    }
    for (ensemble, test) in
        report.ensembles.iter().filter_map(|own| Some((own, own.test.as_ref()?)))
    {
        add(
            &ensemble.model,
            "test set".into(),
            ensemble.seed,
            &test.scores,
            ensemble.test_post_processed.as_ref(),
        );
    }
    for ensemble in &report.ensembles {
        notes += &format!(
            "{} seed {}, for predict and export: {}\n",
            ensemble.model, ensemble.seed, ensemble.bundle
        );
    }
    format!(
        "{}{notes}The report, with each run's weights and masks: {}",
        score_table(report, &scored),
        report.report
    )
}

fn score_table(report: &Report, scored: &[Scored]) -> String {
    let mut rows = Vec::new();
    for own in scored {
        let is_pretrained =
            report.models.iter().any(|model| model.name == own.model && model.pretrained.is_some());
        let remarks =
            [(is_pretrained, " (pretrained)"), (own.is_post_processed, " (post-processed)")];
        let name: String = remarks
            .iter()
            .filter(|remark| remark.0)
            .fold(own.model.into(), |name, remark| name + remark.1);
        for label in &report.labels {
            let cells =
                vec![name.clone(), own.fold.clone(), own.seed.to_string(), label.name.clone()];
            rows.extend(own.scores.dataset.get(&label.value).map(|dice| (cells, dice)));
        }
    }
    match rows.is_empty() {
        true => "Every case was trained on, so none is scored.\n".into(),
        false => dice_table(&["model", "fold", "seed", "label"], rows) + "\n",
    }
}
