//! Making a member's samples ahead of the step that needs them.

use std::ops::Range;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::Scope;

use futures::future::try_join_all;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use willis_dataset::{CaseCache, Sample};
use willis_engine::{Batch, Compute};
use willis_study::{RunSpec, Samples};

const STEPS_AHEAD: usize = 2;

/// The samples in some slots of a run.
pub struct Loader<'a> {
    pub run: &'a RunSpec,
    pub samples: &'a Samples<'a>,
    pub slots: Range<usize>,
    pub cache: &'a CaseCache,
}

impl<'a> Loader<'a> {
    /// Yields the samples of each of `steps` on the device, from a thread that ends when the receiver is dropped
    /// or `stop` is cancelled.
    pub fn spawn(
        self,
        scope: &'a Scope<'a, '_>,
        compute: &'a Compute,
        steps: Range<u64>,
        stop: CancellationToken,
    ) -> Receiver<anyhow::Result<Batch>> {
        let (sender, receiver) = sync_channel(STEPS_AHEAD);
        let runtime = Handle::current();
        scope.spawn(move || {
            let load = |step| runtime.block_on(stop.run_until_cancelled(self.load(step)));
            let upload = |samples: Vec<_>| compute.upload(&samples, &self.run.pipeline.network);
            steps.map_while(load).try_for_each(|samples| sender.send(samples.map(upload)).ok())
        });
        receiver
    }

    async fn load(&self, step: u64) -> anyhow::Result<Vec<Sample>> {
        let load_slot = async |slot| {
            let (_, case) = &self.run.training[self.samples.case(step, slot)];
            Ok(self.samples.cut(step, slot, &self.cache.get(&case.voxels).await?))
        };
        try_join_all(self.slots.clone().map(load_slot)).await
    }
}

#[cfg(test)]
mod tests {
    use willis_collective::share;
    use willis_dataset::phantom::{Lesions, Phantoms};
    use willis_dataset::{Layout, Outcome, Preparation, Prepared, Survey};
    use willis_store::Folder;
    use willis_study::{Origin, PreparedCase, RunHome, Study, StudyFile};

    use super::*;

    /// A run of a U-Net with these keys on ten phantoms, all of which are prepared into `store`.
    async fn run(root: &std::path::Path, store: &Folder, keys: &str) -> RunSpec {
        let data = Folder::open(root.join("data").to_str().unwrap()).unwrap();
        let phantoms = Phantoms {
            layout: Layout::Isles,
            cases: 10,
            shape: [16, 18, 20],
            lesions: Lesions::Mixed,
            seed: 0,
        };
        phantoms.write(&data).await.unwrap();
        let text = format!(
            "name = 'a'\ndata.path = 'data'\nsplit.folds = 'all'\n[[model]]\narchitecture = 'unet-2d'\n{keys}"
        );
        let mut study = Study::resolve(
            &StudyFile::parse(&Origin { text, base: root.into(), home: None }).unwrap(),
            &Default::default(),
        )
        .await
        .unwrap();
        let mut settled = study.preview().await.unwrap();
        let (pipeline, mut training) = (settled.pipelines.pop_first().unwrap().1, Vec::new());
        for case in &study.dataset.cases {
            let files = study.dataset.files(case, &pipeline.channels).unwrap();
            let Ok(Outcome::Now(survey)) = Survey::through(store, &data, files.clone()).await
            else {
                panic!()
            };
            let Survey { content, summary, mask_digest, .. } = survey;
            let preparation =
                Preparation { files, content, preprocessing: pipeline.preprocessing.clone() };
            let Ok(Outcome::Now(Prepared { voxels, placement })) =
                preparation.run(&data, store).await
            else {
                panic!()
            };
            training
                .push((case.id.clone(), PreparedCase { voxels, placement, summary, mask_digest }));
        }
        let (id, settings) = (settled.runs.remove(0).id, study.models.remove(0).settings);
        RunSpec {
            id,
            pipeline,
            settings,
            steps: 250,
            training,
            pretrained: None,
            selection: vec![],
            watched: vec![],
            home: RunHome::default(),
            roots: study.roots,
        }
    }

    #[tokio::test]
    async fn every_case_is_drawn_and_forced_to_foreground_equally_often() {
        for batch in [2, 3, 12, 25] {
            let root = tempfile::tempdir().unwrap();
            let store = Folder::open(root.path().join("store").to_str().unwrap()).unwrap();
            let run = run(root.path(), &store, &format!("batch = {batch}")).await;
            let (samples, mut counts) = (Samples::new(&run).unwrap(), [[0.0; 2]; 10]);
            for (step, slot) in (0..300_000 / batch as u64)
                .flat_map(|step| (0..batch).map(move |slot| (step, slot)))
            {
                let [drawn, forced] = &mut counts[samples.case(step, slot)];
                (*drawn, *forced) =
                    (*drawn + 1.0, *forced + f64::from(samples.is_forced(step, slot)));
            }
            let share = (0.33 * batch as f64).round() / batch as f64;
            for [drawn, forced] in counts {
                assert!((drawn / 30_000.0 - 1.0f64).abs() < 0.01, "batch {batch}: {counts:?}");
                assert!((forced / drawn - share).abs() < 0.01, "batch {batch}: {counts:?}");
            }
        }
    }

    #[tokio::test]
    async fn any_division_of_the_batch_gives_the_same_samples_from_its_own_shards() {
        check_divisions("recipe = 'slices'\nsize = [8, 8]\nbatch = 5").await;
        check_divisions("batch = 5").await;
    }

    async fn check_divisions(keys: &str) {
        let root = tempfile::tempdir().unwrap();
        let store = Folder::open(root.path().join("store").to_str().unwrap()).unwrap();
        let run = run(root.path(), &store, keys).await;
        let samples = Samples::new(&run).unwrap();
        let load_all = async |slots: Range<usize>| {
            let loader = Loader {
                run: &run,
                samples: &samples,
                slots,
                cache: &CaseCache::new(store.clone(), u64::MAX),
            };
            try_join_all((0..run.steps).map(|step| loader.load(step))).await.unwrap()
        };
        let whole = load_all(0..5).await;
        for slots in [2, 3]
            .into_iter()
            .flat_map(|members| (0..members).map(move |rank| share(5, members, rank)))
        {
            let own = load_all(slots.clone()).await;
            assert!(own.iter().zip(&whole).all(|(own, whole)| *own == whole[slots.clone()]));
        }

        // One slot of five needs two of the ten cases, and loads without the others.
        let needed: Vec<_> = (0..run.steps).map(|step| samples.case(step, 4)).collect();
        let others: Vec<_> = (0..10).filter(|case| !needed.contains(case)).collect();
        assert_eq!(others.len(), 8);
        for case in others {
            store.delete(&run.training[case].1.voxels.name).await.unwrap();
        }
        assert!(load_all(4..5).await.iter().zip(&whole).all(|(own, whole)| *own == whole[4..]));
    }

    #[tokio::test]
    async fn a_full_cache_drops_the_case_that_was_used_longest_ago() {
        let root = tempfile::tempdir().unwrap();
        let store = Folder::open(root.path().join("store").to_str().unwrap()).unwrap();
        let run = run(root.path(), &store, "recipe = 'slices'").await;
        let cases = [0, 1, 2].map(|index| &run.training[index].1.voxels);
        let cache = CaseCache::new(
            store.clone(),
            5 * store.read(&cases[0].name).await.unwrap().len() as u64 / 2,
        );
        for index in [0, 1, 0, 2] {
            cache.get(cases[index]).await.unwrap();
        }
        store.delete_all("prepared").await.unwrap();
        for (case, is_kept) in cases.into_iter().zip([true, false, true]) {
            assert_eq!(cache.get(case).await.is_ok(), is_kept);
        }
    }
}
