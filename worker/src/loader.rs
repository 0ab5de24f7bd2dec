//! Making a member's samples ahead of the step that needs them.

use std::ops::Range;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread::Scope;

use futures::future::try_join_all;
use tokio::runtime::Handle;
use willis_dataset::CaseCache;
use willis_dataset::slices::{Sample, sample};
use willis_study::{RunSpec, Samples};

const STEPS_AHEAD: usize = 2;

/// The samples in some slots of a run.
pub struct Loader<'a> {
    pub run: &'a RunSpec,
    pub samples: &'a Samples,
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
            let (draw, warp) = self.samples.at(step, slot);
            let case = self.cache.get(&self.run.training[draw.case].1.voxels).await?;
            Ok(sample(
                &case,
                draw.plane.slice(case.shape(), draw.index),
                &warp,
                self.run.settings.size,
            ))
        };
        try_join_all(self.slots.clone().map(load_slot)).await
    }
}
