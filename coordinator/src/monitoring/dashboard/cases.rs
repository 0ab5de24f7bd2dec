//! The cases that a study has scored so far, the worst first.

use std::collections::BTreeMap;

use maud::{Output, ToHtml, html};
use serde::Serialize;
use tonic::Status;
use willis_store::Object;

use super::Visit;
use super::archive::Opened;
use super::widgets::{Head, distinct, link, table};

#[derive(Serialize)]
pub struct CasesView {
    study: Head,
    cases: Vec<Scored>,
}

/// A case in one fold.
#[derive(Serialize)]
pub struct Scored {
    pub case: String,
    pub fold: u64,
    volume_truth_ml: f64,
    pub predictions: Vec<Prediction>,
}

/// Under the first of a model's seeds that is finished.
#[derive(Serialize)]
pub struct Prediction {
    pub model: String,
    seed: u64,
    /// The mean over the labels.
    pub dice: f64,
    #[serde(skip)]
    pub mask: Object,
}

impl Scored {
    fn worst(&self) -> f64 {
        self.predictions.iter().map(|own| own.dice).fold(1.0, f64::min)
    }
}

/// Those whose fold and id pass a test.
pub async fn scored(
    opened: &Opened,
    is_wanted: impl Fn(u64, &str) -> bool,
) -> Result<Vec<Scored>, Status> {
    let (mut results, mut cases) = (opened.results().await?, BTreeMap::new());
    results.dedup_by(|a, b| (&a.0.model, a.0.fold) == (&b.0.model, b.0.fold));
    for (run, saved) in &results {
        let all = saved.scores.iter().flat_map(|own| &own.cases).zip(&saved.masks);
        for ((id, scores), mask) in all.filter(|((id, _), _)| is_wanted(run.fold, id)) {
            let case = cases.entry((id, run.fold)).or_insert_with(|| Scored {
                case: id.clone(),
                fold: run.fold,
                volume_truth_ml: scores.labels.values().map(|own| own.volume_truth_ml).sum(),
                predictions: Vec::new(),
            });
            let (model, dice) = (run.model.clone(), scores.mean_dice());
            case.predictions.push(Prediction { model, seed: run.seed, dice, mask: mask.clone() });
        }
    }
    Ok(cases.into_values().collect())
}

pub async fn view(visit: &Visit, study: String) -> Result<CasesView, Status> {
    let opened = visit.open(&study).await?;
    let mut cases = scored(&opened, |_, _| true).await?;
    cases.sort_by(|a, b| a.worst().total_cmp(&b.worst()));
    Ok(CasesView { study: Head::new(visit, &opened), cases })
}

impl ToHtml for CasesView {
    fn append_html_to(&self, output: &mut Output) {
        let study = &self.study.status.study;
        let models =
            distinct(self.cases.iter().flat_map(|case| &case.predictions).map(|own| &*own.model));
        let rows = html! {
            @for own in &self.cases {
                tr {
                    td.text { a href=(link(&["studies", study, "cases", &own.fold.to_string(), &own.case])) { (own.case) } }
                    td { (own.fold) }
                    td { (format!("{:.2}", own.volume_truth_ml)) }
                    @for &model in &models {
                        @let dice = own.predictions.iter().find(|own| own.model == model).map(|own| own.dice);
                        td { @if let Some(dice) = dice { (format!("{dice:.3}")) } @else { "–" } }
                    }
                }
            }
        };
        output.push(html! {
            (self.study.draw(Some("cases")))
            @if self.cases.is_empty() {
                p.empty { "No case has been scored. They appear as runs finish." }
            } @else {
                p.quiet { "Each model's Dice under its first finished seed, before post-processing. The case with the worst comes first." }
                (table("Cases", &[&["Case", "Fold", "True volume, mL"][..], &models].concat(), 1, rows))
            }
        });
    }
}
