//! Work on single cases: surveying, preparing and predicting.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures::FutureExt;
use tokio::sync::Mutex;
use tracing::Instrument;
use willis_dataset::{CaseFiles, Outcome, Prepared, Survey, compute};
use willis_engine::{Predictor, Trained};
use willis_imaging::Geometry;
use willis_proto::{DoJob, JobDone};
use willis_store::{Folder, Roots};
use willis_study::Job;

use crate::Workplace;

/// What the last job needed, since the next one mostly needs the same.
#[derive(Default)]
pub struct Desk {
    data: Latest<(String, Vec<u8>), Folder>,
    predictor: Latest<String, Arc<Predictor>>,
}

impl Desk {
    /// Frees the device, unless a job is at the model.
    pub fn put_model_away(&self) {
        if let Ok(mut latest) = self.predictor.0.try_lock() {
            *latest = None;
        }
    }
}

/// Something that is slow to open, with its address.
struct Latest<K, T>(Mutex<Option<(K, T)>>);

impl<K, T> Default for Latest<K, T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<K: PartialEq, T: Clone> Latest<K, T> {
    async fn get(
        &self,
        address: K,
        open: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let mut latest = self.0.lock().await;
        let kept = latest.take().filter(|(own, _)| *own == address);
        let opened = match kept {
            Some((_, opened)) => opened,
            None => open.await?,
        };
        Ok(latest.insert((address, opened)).1.clone())
    }
}

/// Also after an error or a panic, so that the coordinator is never left waiting.
pub async fn answer(workplace: &Arc<Workplace>, worker: u64, order: DoJob) -> JobDone {
    let work =
        carry_out(workplace, &order).instrument(tracing::error_span!("job", study = order.study));
    let outcome =
        AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| Err(anyhow!("it panicked")));
    let done = JobDone { worker, ticket: order.ticket, ..JobDone::default() };
    match outcome {
        Ok((outcome_json, file)) => JobDone { outcome_json, file, ..done },
        Err(error) => JobDone { failure: Some(format!("{error:#}")), ..done },
    }
}

/// The outcome in JSON, and the job's file if it makes one.
async fn carry_out(
    workplace: &Arc<Workplace>,
    order: &DoJob,
) -> anyhow::Result<(Vec<u8>, Vec<u8>)> {
    let open = async {
        let data = serde_json::from_slice::<Roots>(&order.roots_json)?.here()?.open(&order.data)?;
        // Otherwise the cases would be blamed for a mount that this worker lacks.
        let is_there = order.data.contains("://")
            || std::fs::read_dir(&order.data).is_ok_and(|mut files| files.next().is_some());
        anyhow::ensure!(
            is_there,
            "it cannot read {}; a worker needs the data at the coordinator's path",
            order.data
        );
        Ok(data)
    };
    let data =
        workplace.desk.data.get((order.data.clone(), order.roots_json.clone()), open).await?;
    let (store, mut file) = (&workplace.store, Vec::new());
    let outcome_json = match serde_json::from_slice(&order.job_json)? {
        Job::Survey(files) => serde_json::to_vec(&Survey::through(store, &data, files).await?),
        Job::Prepare(preparation) => serde_json::to_vec(&preparation.run(&data, store).await?),
        Job::Predict { files, bundle, prepared } => {
            let open = async {
                let (trained, workplace) =
                    (Trained::open(&store.address(&bundle), &[]).await?, workplace.clone());
                compute(move || {
                    workplace.fitness.require(
                        &workplace.options.compute,
                        trained.bundle.pipeline.network.architecture,
                        willis_study::Precision::F32,
                    )?;
                    Ok(Arc::new(trained.into_predictor(&workplace.options.compute)))
                })
                .await
            };
            let predictor = workplace.desk.predictor.get(bundle.clone(), open).await?;
            let address = data.address(&files.images[0].file);
            let mask = match prepared {
                Some(prepared) => {
                    predict_prepared(workplace, predictor, &data, files, prepared).await
                }
                None => predict(predictor, &data, files).await,
            };
            file = mask.with_context(|| format!("cannot predict {address}"))?;
            serde_json::to_vec(&Outcome::Now(()))
        }
    }?;
    Ok((outcome_json, file))
}

async fn predict_prepared(
    workplace: &Workplace,
    predictor: Arc<Predictor>,
    data: &Folder,
    files: CaseFiles,
    Prepared { voxels, placement }: Prepared,
) -> anyhow::Result<Vec<u8>> {
    let (voxels, scan) =
        (workplace.cache.get(&voxels).await?, data.read(&files.images[0].file).await?);
    compute(move || {
        let (geometry, classes) =
            (Geometry::decode(&scan)?, predictor.classes(&voxels, Some(&placement))?);
        let is_unchanged = classes.len() == geometry.grid().shape().iter().product::<usize>();
        anyhow::ensure!(is_unchanged, "it has changed since the study began");
        Ok(geometry.encode_labels(&files.labelling.to_values(&classes))?)
    })
    .await
}

async fn predict(
    predictor: Arc<Predictor>,
    data: &Folder,
    files: CaseFiles,
) -> anyhow::Result<Vec<u8>> {
    let address = data.address(&files.images[0].file);
    let images = files.images(data).await.map_err(|problems| anyhow!("{problems}"))?;
    let (warnings, file) = compute(move || {
        let segmented = predictor.segment(images, false)?;
        anyhow::Ok((segmented.warnings, segmented.geometry.encode_labels(&segmented.mask)?))
    })
    .await?;
    warnings.iter().for_each(|warning| tracing::warn!("{address}: {warning}"));
    Ok(file)
}
