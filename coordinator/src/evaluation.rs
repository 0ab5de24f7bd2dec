//! Gathering predictions: each is stored on its scan's own grid, and scored there against the
//! dataset's untouched mask.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use willis_dataset::{Dataset, Mask, compute, read_volume};
use willis_imaging::{Geometry, SparseMask};
use willis_proto::DoJob;
use willis_scoring::{Pair, Rules};
use willis_store::{Digest, Folder, Object};
use willis_study::{Job, Model, Study};

use crate::conduct::{Conductor, order_for};
use crate::pool::Ticket;
use crate::schedule::{Claim, Wants};

/// How a study scores the cases of its dataset or test set.
pub(crate) fn rules(study: &Study, dataset: &Dataset) -> Rules {
    Rules {
        labels: study.scored_labels.clone(),
        ignore: dataset.labelling.ignore,
        connectivity: study.dataset.layout.connectivity(),
    }
}

/// A case's true mask, which must still be the file that was surveyed.
pub(crate) async fn read_truth(
    dataset: &Dataset,
    id: &str,
    surveyed: &Digest,
) -> anyhow::Result<SparseMask> {
    let name = &dataset.case(id).context("it is not in the dataset")?.mask;
    let (bytes, address) =
        (read_volume(&dataset.folder, name).await?, dataset.folder.address(name));
    let (surveyed, declared) = (surveyed.clone(), dataset.labelling.declared());
    compute(move || {
        ensure!(Digest::of(&bytes) == surveyed, "{address} has changed since the study began");
        Ok(Mask::decode_declared(&address, &bytes, &declared)?.sparse())
    })
    .await
}

/// Has each case predicted, and stores its mask in `folder`. Whatever becomes of the workers, every
/// case has exactly one. `progress` is told how many do.
pub(crate) async fn gather_masks(
    Conductor { venue, study, wants, .. }: &Conductor,
    ticket: Ticket,
    model: &Model,
    dataset: &Dataset,
    jobs: BTreeMap<String, Job>,
    folder: &str,
    progress: impl Fn(usize),
) -> anyhow::Result<BTreeMap<String, Object>> {
    let ((ids, jobs), mut masks): ((Vec<_>, Vec<_>), _) =
        (jobs.into_iter().unzip(), BTreeMap::new());
    let claim = Claim::new(Wants { is_finishing: true, ..wants[&model.name].clone() }, ids.len());
    let mut answers = ticket.deal(
        Some(claim),
        DoJob { data: dataset.folder.address(""), ..order_for(study) },
        jobs,
    );
    while masks.len() < ids.len() {
        progress(masks.len());
        let (index, answer) = answers.recv().await.expect("the ticket keeps its deck")?;
        let mask = venue
            .store
            .put_object(&format!("{folder}/{}.nii.gz", ids[index]), answer.file.into())
            .await?;
        masks.insert(ids[index].clone(), mask);
    }
    Ok(masks)
}

/// A stored prediction beside its truth.
pub(crate) struct Predicted {
    pub id: String,
    pub geometry: Geometry,
    pub pair: Pair,
}

impl Predicted {
    pub async fn read(
        store: &Folder,
        dataset: &Dataset,
        id: &str,
        surveyed: &Digest,
        mask: &Object,
    ) -> anyhow::Result<Self> {
        let truth = read_truth(dataset, id, surveyed)
            .await
            .with_context(|| format!("cannot score {id}"))?;
        let (bytes, address, id) =
            (store.get_object(mask).await?, store.address(&mask.name), id.to_owned());
        compute(move || {
            let mask = Mask::decode(&address, &bytes)?;
            let truth = truth
                .aligned_to(mask.geometry.grid())
                .with_context(|| format!("the scan of {id} has changed since the study began"))?;
            Ok(Self {
                id,
                pair: Pair { truth, prediction: mask.sparse() },
                geometry: mask.geometry,
            })
        })
        .await
    }
}
