//! Gathering a run's predictions: each is stored on its scan's own grid, and scored there against
//! the dataset's untouched mask.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use willis_dataset::{Dataset, Mask, compute};
use willis_imaging::{Geometry, SparseMask};
use willis_proto::MaskChunk;
use willis_scoring::{Overlap, Pair, Rules, Scores};
use willis_store::{Digest, Object};
use willis_study::{PreparedCase, RunSpec, Study};

use crate::records::RunRecords;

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
    let (bytes, address) = (dataset.folder.read(name).await?, dataset.folder.address(name));
    let (surveyed, declared) = (surveyed.clone(), dataset.labelling.declared());
    compute(move || {
        ensure!(Digest::of(&bytes) == surveyed, "{address} has changed since the study began");
        Ok(Mask::decode_declared(&address, &bytes, &declared)?.sparse())
    })
    .await
}

/// The scored cases of one run. Each counts exactly once.
pub(crate) struct Evaluation<'a> {
    study: &'a Study,
    records: &'a RunRecords,
    run: &'a RunSpec,
    /// The masks that have only partly arrived, by index among the scored cases.
    arriving: BTreeMap<u32, Vec<u8>>,
    scored: BTreeMap<String, (Overlap, Object)>,
}

impl<'a> Evaluation<'a> {
    pub fn new(study: &'a Study, records: &'a RunRecords, run: &'a RunSpec) -> Self {
        Self { study, records, run, arriving: BTreeMap::new(), scored: BTreeMap::new() }
    }

    pub fn scored_count(&self) -> usize {
        self.scored.len()
    }

    /// Takes a chunk, and scores its case if that completes it.
    pub async fn receive(&mut self, chunk: MaskChunk) -> anyhow::Result<()> {
        let (id, case) = self.run.scored.get(chunk.case as usize).context("a mask for no case")?;
        ensure!(!self.scored.contains_key(id), "{id} was predicted twice");
        let mut classes = self.arriving.remove(&chunk.case).unwrap_or_default();
        classes.extend(chunk.classes);
        let voxels: usize = case.summary.shape.iter().product();
        ensure!(classes.len() <= voxels, "the prediction for {id} has too many voxels");
        if classes.len() < voxels {
            self.arriving.insert(chunk.case, classes);
        } else {
            let scored = self
                .score(id, case, classes)
                .await
                .with_context(|| format!("cannot score {id}"))?;
            self.scored.insert(id.clone(), scored);
        }
        Ok(())
    }

    async fn score(
        &self,
        id: &str,
        case: &PreparedCase,
        classes: Vec<u8>,
    ) -> anyhow::Result<(Overlap, Object)> {
        let dataset = &self.study.dataset;
        let files = dataset.files(
            dataset.case(id).context("it is not in the dataset")?,
            &self.run.settings.channels,
        )?;
        let (truth, scan) = (
            read_truth(dataset, id, &case.mask_digest).await?,
            dataset.folder.read(&files.images[0].file).await?,
        );
        let rules = rules(self.study, dataset);
        let (overlap, file) = compute(move || {
            // A scan's header may state the grid otherwise than its mask's.
            let (geometry, voxels) =
                (Geometry::decode(&scan)?, files.labelling.to_values(&classes));
            geometry
                .grid()
                .check_same(truth.grid())
                .context("its scan has changed since the study began")?;
            let pair = Pair { prediction: SparseMask::new(truth.grid(), &voxels), truth };
            anyhow::Ok((Overlap::count(&pair, &rules), geometry.encode_labels(&voxels)?))
        })
        .await?;
        let name = format!("{}/{id}.nii.gz", self.records.predictions_folder());
        Ok((overlap, self.records.store.put_object(&name, file.into()).await?))
    }

    /// The scores and the stored masks. A missing case is an error, not a smaller sample.
    pub fn finish(self) -> anyhow::Result<(Scores, Vec<Object>)> {
        let ids = self.run.scored.iter().map(|(id, _)| id);
        let missing: Vec<_> = ids.filter(|id| !self.scored.contains_key(*id)).collect();
        ensure!(missing.is_empty(), "no prediction arrived for {missing:?}");
        let (overlaps, masks) =
            self.scored.into_iter().map(|(id, (overlap, mask))| ((id, overlap), mask)).unzip();
        let labels =
            if self.run.scored.is_empty() { Vec::new() } else { self.study.scored_values() };
        Ok((Scores::new(&labels, &overlaps), masks))
    }
}
