//! `report`, and a finished study in words.

use std::path::Path;

use anyhow::{Context, ensure};
use willis_coordinator::latest_findings;
use willis_report::{Comparison, Findings, PAGE, Table};
use willis_store::Folder;
use willis_study::{Origin, StudyFile};

use crate::arguments::Report;
use crate::output::{Output, table};

/// A folder that has this file holds a report, which the next may replace.
const MARK: &str = ".willis/report";

/// A study is named by its name or by its file.
pub fn study_name(study: &str) -> anyhow::Result<String> {
    if !study.ends_with(".toml") {
        return Ok(study.into());
    }
    let file = Origin::read(Path::new(study)).and_then(|origin| StudyFile::parse(&origin));
    Ok(file.with_context(|| study.to_owned())?.name().into())
}

pub async fn report(arguments: Report, output: Output) -> anyhow::Result<()> {
    let Report { study, store, out, no_images } = arguments;
    let name = study_name(&study)?;
    let (store, out) =
        (Folder::open(&store).context("--store")?, Folder::open(&out).context("--out")?);
    let mut findings = latest_findings(&store, &name).await?;
    if no_images {
        findings.evaluations.iter_mut().for_each(|evaluation| evaluation.pictures.clear());
    }
    let comparison = Comparison::of(&findings);
    let (files, present) = (comparison.files(), out.list("").await?);
    let is_there = |name: &str| present.iter().any(|own| own == name);
    let taken: Vec<_> = files.iter().map(|file| file.0).filter(|name| is_there(name)).collect();
    ensure!(
        taken.is_empty() || is_there(MARK),
        "{out} already holds {taken:?}; choose another folder"
    );
    for (name, contents) in [(MARK, Vec::new())].into_iter().chain(files) {
        out.delete(name).await?;
        out.put_object(name, contents.into()).await?;
    }
    output
        .print(&comparison, || format!("{}The report: {}", summary(&comparison), out.address(PAGE)))
}

fn summary(comparison: &Comparison) -> String {
    comparison.summary(|Table { header, text_columns, rows, .. }| {
        // On two lines, so that the table fits a terminal.
        let header: Vec<_> = header.iter().map(|title| title.replacen(' ', "\n", 1)).collect();
        table(&Vec::from_iter(header.iter().map(String::as_str)), *text_columns, rows.clone())
    })
}

/// What `train` prints.
pub fn describe(outcome: &willis_coordinator::Report, findings: &Findings) -> String {
    let mut text = summary(&Comparison::of(findings));
    for ensemble in &outcome.ensembles {
        text += &format!(
            "{} seed {}, for predict and export: {}\n",
            ensemble.model, ensemble.seed, ensemble.bundle
        );
        text.extend(
            ensemble.post_processing.iter().map(|step| format!("  post-processing: {step}\n")),
        );
    }
    format!("{text}The report: {}", outcome.report)
}
