//! Making a member's samples ahead of the step that needs them.

use std::ops::Range;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::Scope;

use futures::future::try_join_all;
use tokio::runtime::Handle;
use willis_dataset::{CaseCache, Sample};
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
    /// Yields the samples of each of `steps`, from a thread that ends when the receiver is dropped.
    pub fn spawn(
        self,
        scope: &'a Scope<'a, '_>,
        steps: Range<u64>,
    ) -> Receiver<anyhow::Result<Vec<Sample>>> {
        let (sender, receiver) = sync_channel(STEPS_AHEAD);
        let runtime = Handle::current();
        scope.spawn(move || {
            steps.into_iter().try_for_each(|step| sender.send(runtime.block_on(self.load(step))))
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
    use willis_dataset::phantom::Phantoms;
    use willis_dataset::{Dataset, Layout, Preparation, Prepared};
    use willis_store::Folder;
    use willis_study::{Architecture, Recipe, RunId, Settings};

    use super::*;

    /// A run on ten phantoms, all of which are prepared into `store`.
    async fn run(root: &std::path::Path, store: &Folder) -> RunSpec {
        let data = Folder::open(root.join("data").to_str().unwrap()).unwrap();
        Phantoms { layout: Layout::Isles, cases: 10, shape: [16, 18, 20], seed: 0 }
            .write(&data)
            .await
            .unwrap();
        let dataset = Dataset::open(&data.to_string()).await.unwrap();
        let defaults = Recipe::Slices.defaults(
            Architecture::Unet2d,
            vec!["dwi".into()],
            dataset.layout.default_planes(),
        );
        let settings = Settings { size: vec![8, 8], batch: 5, ..defaults };
        let mut training = Vec::new();
        for case in &dataset.cases {
            let files = dataset.files(case, &settings.channels).unwrap();
            let outcome = Preparation { files, normalisation: settings.normalisation }
                .run(&data, store)
                .await;
            let Ok(Prepared::Now(prepared)) = outcome else { panic!("{outcome:?}") };
            training.push((case.id.clone(), prepared));
        }
        let id = RunId { model: "model".into(), fold: 0, seed: 1 };
        RunSpec {
            id,
            network: settings.network(1),
            settings,
            steps: 250,
            training,
            pretrained: None,
            selection: vec![],
            scored: vec![],
        }
    }

    #[tokio::test]
    async fn any_division_of_the_batch_gives_the_same_samples_from_its_own_shards() {
        let root = tempfile::tempdir().unwrap();
        let store = Folder::open(root.path().join("store").to_str().unwrap()).unwrap();
        let run = run(root.path(), &store).await;
        let samples = Samples::new(&run).unwrap();
        let load_all = async |slots: Range<usize>| {
            let loader = Loader {
                run: &run,
                samples: &samples,
                slots,
                cache: &CaseCache::new(store.clone()),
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
}
