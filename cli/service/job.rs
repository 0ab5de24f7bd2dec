//! `job`.

use anyhow::Context;
use tokio::sync::mpsc::Receiver;
use willis_coordinator::{BatchJob, Monitoring};
use willis_proto::LogLine;
use willis_store::{Folder, Roots};
use willis_study::{Origin, Study, StudyFile};

use super::arguments::Job;
use super::secret;
use crate::output::Output;
use crate::progress::Display;

pub async fn run(
    arguments: Job,
    output: Output,
    display: Display,
    logs: Receiver<LogLine>,
) -> anyhow::Result<()> {
    let interrupt = crate::signals::interrupt()?;
    let store = Folder::open(&arguments.store).context("--store")?;
    let secret = secret::read_or_make(&arguments.secret, Some(&store))?;
    let resolved = async {
        let mut origin = Origin::read(&arguments.study)?;
        origin.base = arguments.base.unwrap_or(origin.base);
        let mut study = Study::resolve(&StudyFile::parse(&origin)?, &Roots::default()).await?;
        willis_engine::match_pretrained(&mut study).await?;
        anyhow::Ok(study)
    };
    let study = resolved.await.with_context(|| arguments.study.display().to_string())?;
    let observer = display.observer();
    let job = BatchJob {
        listen: arguments.listen,
        secret,
        patience: arguments.patience,
        observer: &observer,
        interrupt,
    };
    let monitoring = Monitoring { http: None, mlflow: arguments.tracking.server()?, logs };
    let (report, findings) = job.run(study, &store, monitoring).await?;
    drop(observer);
    output.print(&report, || crate::report::describe(&report, &findings))
}
