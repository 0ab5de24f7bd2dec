//! `export STUDY`.

use anyhow::{Context, ensure};
use indicatif::HumanBytes;
use serde_json::json;
use willis_proto::{FileChunk, StudyRequest};
use willis_store::{Created, Folder};

use crate::arguments::Export;
use crate::output::Output;
use crate::report::study_name;

/// Completes an earlier export that was cut short, and overwrites nothing.
pub async fn export(study: &str, arguments: &Export, output: Output) -> anyhow::Result<()> {
    let (client, request) =
        (arguments.remote.client()?, StudyRequest { study: study_name(study)? });
    let out = Folder::open(&arguments.out).context("--out")?;
    let status = client.call(async |calls| calls.get_study(request.clone()).await).await?;
    let mut chunks = client.call(async |calls| calls.export(request).await).await?;
    let (mut file, mut names, mut bytes) = (Vec::new(), Vec::new(), 0);
    while let Some(FileChunk { name, contents, is_last }) =
        chunks.message().await.map_err(|status| client.failure(&status))?
    {
        bytes += contents.len() as u64;
        file.extend(contents);
        if is_last {
            let whole = bytes::Bytes::from(std::mem::take(&mut file));
            let is_ours = out.create(&name, whole.clone()).await? == Created::Now
                || out.read(&name).await? == whole;
            ensure!(is_ours, "{out} already holds another {name}; choose an empty folder");
            names.push(name);
        }
    }
    if status.state != "finished" {
        tracing::warn!(
            "{} is {}, so runs may be missing, and any report is of an earlier submission",
            status.study,
            status.state
        );
    }
    let ending = |end: &str| {
        Vec::from_iter(
            names.iter().filter(|name| name.ends_with(end)).map(|name| out.address(name)),
        )
    };
    let bundles: Vec<_> = ending("/bundle.json")
        .iter()
        .map(|own| own.trim_end_matches("/bundle.json").to_owned())
        .collect();
    let report = ending(willis_report::PAGE).pop();
    output.print(&json!({ "out": out.to_string(), "files": names.len(), "bundles": bundles, "report": report }), || {
        let mut text = format!("Wrote {} files, {}, to {out}", names.len(), HumanBytes(bytes));
        text.extend(bundles.iter().map(|bundle| format!("\nFor predict: {bundle}")));
        text + &report.as_ref().map_or("\nThe study has no report yet.".into(), |page| format!("\nThe report: {page}"))
    })
}
