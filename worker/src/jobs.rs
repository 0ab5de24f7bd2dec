//! Work on single cases: surveying, preparing, and predicting a test set.

use std::sync::Arc;

use anyhow::Context;
use tokio::sync::Mutex;
use willis_dataset::{CaseFiles, Outcome, Survey, compute};
use willis_engine::{Predictor, Trained};
use willis_proto::worker_message::Body;
use willis_proto::{DoJob, JobDone};
use willis_store::{Folder, Object};
use willis_study::Job;

use crate::Workplace;

/// What the last job needed, since the next one mostly needs the same.
#[derive(Default)]
pub struct Desk {
    data: Latest<Folder>,
    predictor: Latest<Arc<Predictor>>,
}

/// Something that is slow to open, with its address.
struct Latest<T>(Mutex<Option<(String, T)>>);

impl<T> Default for Latest<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> Latest<T> {
    async fn get(
        &self,
        address: &str,
        open: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let mut latest = self.0.lock().await;
        let kept = latest.take().filter(|(own, _)| own == address);
        let opened = match kept {
            Some((_, opened)) => opened,
            None => open.await?,
        };
        Ok(latest.insert((address.into(), opened)).1.clone())
    }
}

pub async fn carry_out(workplace: Arc<Workplace>, order: DoJob) -> anyhow::Result<Body> {
    let data =
        workplace.desk.data.get(&order.data, async { Ok(Folder::open(&order.data)?) }).await?;
    let store = &workplace.store;
    let outcome_json = match serde_json::from_slice(&order.job_json)? {
        Job::Survey(files) => serde_json::to_vec(&Survey::through(store, &data, files).await?),
        Job::Prepare(preparation) => serde_json::to_vec(&preparation.run(&data, store).await?),
        Job::Predict { files, bundle, name } => {
            serde_json::to_vec(&predict(&workplace, &data, files, &bundle, &name).await?)
        }
    }?;
    Ok(Body::JobDone(JobDone { ticket: order.ticket, outcome_json }))
}

async fn predict(
    workplace: &Workplace,
    data: &Folder,
    files: CaseFiles,
    bundle: &str,
    name: &str,
) -> anyhow::Result<Outcome<Object>> {
    let open = async {
        Ok(Arc::new(Trained::open(bundle, &[]).await?.into_predictor(&workplace.compute)))
    };
    let (predictor, address) =
        (workplace.desk.predictor.get(bundle, open).await?, data.address(&files.images[0].file));
    let images = match files.images(data).await {
        Ok(images) => images,
        Err(problems) => return Ok(Outcome::Unusable(problems)),
    };
    let file = compute(move || {
        let segmented = predictor
            .segment(images, false)
            .with_context(|| format!("cannot predict {address}"))?;
        segmented.warnings.iter().for_each(|warning| tracing::warn!("{address}: {warning}"));
        anyhow::Ok(segmented.geometry.encode_labels(&segmented.mask)?)
    });
    Ok(Outcome::Now(workplace.store.put_object(name, file.await?.into()).await?))
}
