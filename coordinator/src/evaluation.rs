//! Gathering a run's predictions: each is stored on its scan's own grid, and scored there against
//! the dataset's untouched mask.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use willis_dataset::{Mask, PreparedCase, compute};
use willis_imaging::{Geometry, Orientation};
use willis_proto::MaskChunk;
use willis_scoring::{Overlap, Scores};
use willis_store::{Digest, Object};
use willis_study::{RunSpec, Study};

use crate::records::RunRecords;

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
        let (bytes, scan) = tokio::try_join!(
            dataset.folder.read(&files.mask),
            dataset.folder.read(&files.images[0].file)
        )?;
        let (address, labels, digest) =
            (dataset.folder.address(&files.mask), files.labels, case.mask_digest.clone());
        let (overlap, file) = compute(move || {
            ensure!(Digest::of(&bytes) == digest, "{address} has changed since the study began");
            let truth = Mask::decode_declared(&address, &bytes, &labels)?;
            let (grid, label_of_class) = (truth.geometry.grid(), [&[0], &labels[..]].concat());
            let classes = Orientation::of(grid).to_file(&classes);
            let prediction: Vec<u16> =
                classes.into_iter().map(|class| label_of_class[usize::from(class)]).collect();
            let overlap = Overlap::count(grid, &truth.labels.voxels, &prediction);
            // A scan's header may state the grid otherwise than its mask's.
            let geometry = Geometry::decode(&scan)?;
            geometry
                .grid()
                .check_same(grid)
                .context("its scan has changed since the study began")?;
            Ok((overlap, geometry.encode_labels(&prediction)?))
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
        Ok((Scores::new(&self.study.scored_values(), &overlaps), masks))
    }
}
