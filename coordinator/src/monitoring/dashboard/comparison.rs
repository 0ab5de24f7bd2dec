//! A study's comparison: the report's at its end, and until then that of its finished runs.

use std::sync::Arc;

use maud::{Output, ToHtml, html};
use serde::Serialize;
use tonic::Status;
use willis_proto::RunStatus;
use willis_report::{Evaluation, Role, Row, ScoredCase, Standings, Trial};
use willis_study::Study;

use super::Visit;
use super::archive::Opened;
use super::widgets::distinct;
use crate::latest_findings;
use crate::records::Saved;
use crate::service::refusal;

#[derive(Serialize)]
pub struct ComparisonView {
    is_final: bool,
    standings: Vec<Standings>,
}

pub async fn view(visit: &Visit, study: String) -> Result<ComparisonView, Status> {
    let opened = visit.open(&study).await?;
    let key = (opened.status.state.clone(), opened.status.finished_runs);
    let (is_final, mut kept) = (key.0 == "finished", opened.shelf.standings.lock().await);
    let standings = match kept.take_if(|(own, _)| *own == key) {
        Some((_, standings)) => standings,
        None if is_final => {
            Standings::at_end(&latest_findings(opened.store(), &study).await.map_err(refusal)?)
        }
        None => so_far(&opened).await?,
    };
    *kept = Some((key, standings.clone()));
    Ok(ComparisonView { is_final, standings })
}

async fn so_far(opened: &Opened) -> Result<Vec<Standings>, Status> {
    let results = opened.results().await?;
    if results.is_empty() {
        return Ok(Vec::new());
    }
    let study = opened.study().await?;
    let of_model = |runs| evaluation(study, runs);
    let models = results.chunk_by(|a, b| a.0.model == b.0.model).filter_map(of_model);
    Ok(Standings::so_far(&Vec::from_iter(models), &study.scored_labels))
}

/// Of one model's finished runs. Each case needs every seed, so it takes the seeds of the fold that
/// is furthest, and the folds that have them all.
fn evaluation(study: &Study, runs: &[(&RunStatus, Arc<Saved>)]) -> Option<Evaluation> {
    let scores = |fold, seed| {
        let (_, saved) = runs.iter().find(|(run, _)| (run.fold, run.seed) == (fold, seed))?;
        Some(&saved.scores.as_ref()?.cases)
    };
    let furthest = runs.chunk_by(|a, b| a.0.fold == b.0.fold).max_by_key(|own| own.len())?;
    let seeds: Vec<_> = furthest.iter().map(|(run, _)| run.seed).collect();
    let mut trials =
        Vec::from_iter(seeds.iter().map(|&seed| Trial { seed: Some(seed), cases: Vec::new() }));
    let mut cases = Vec::new();
    for fold in distinct(runs.iter().map(|(run, _)| run.fold)) {
        let Some(all) = Option::<Vec<_>>::from_iter(seeds.iter().map(|&seed| scores(fold, seed)))
        else {
            continue;
        };
        cases.extend(all[0].keys().map(|id| ScoredCase {
            id: id.clone(),
            subject: study.dataset.case(id).map_or(id, |case| &case.subject).clone(),
            site: None,
            fold: Some(fold as usize),
        }));
        trials
            .iter_mut()
            .zip(all)
            .for_each(|(trial, own)| trial.cases.extend(own.values().cloned()));
    }
    let rows = vec![Row { name: runs[0].0.model.clone(), role: Role::Trained, trials }];
    (!cases.is_empty()).then(|| Evaluation {
        title: String::new(),
        cases,
        rows,
        pictures: Vec::new(),
    })
}

impl ToHtml for ComparisonView {
    fn append_html_to(&self, output: &mut Output) {
        output.push(html! {
            @for own in &self.standings { (own) }
            @if self.standings.is_empty() {
                p.empty { @if self.is_final { "Every case was trained on, so none is scored." } @else { "It fills in as runs finish." } }
            }
        });
    }
}
