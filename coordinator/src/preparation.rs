//! Dealing cases to workers for preparation.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::bail;
use futures::future::try_join_all;
use willis_dataset::{Preparation, Prepared, PreparedCase, Problems, cases_at_once};
use willis_proto::worker_message::Body;
use willis_proto::{PrepareCase, order};
use willis_study::{Settings, Study, Summaries};

use crate::server::Worker;
use crate::{Observer, Progress};

/// By case id.
pub(crate) type Cases = BTreeMap<String, PreparedCase>;

/// The prepared cases of a study's models.
pub(crate) struct PreparedData {
    /// Models that read the same channels in the same way share their cases.
    inputs: HashMap<Input, Cases>,
    /// How many had to be prepared.
    pub fresh: usize,
    /// How many the store already held.
    pub reused: usize,
}

type Input = (Vec<String>, willis_dataset::Normalisation);

fn input(settings: &Settings) -> Input {
    (settings.channels.clone(), settings.normalisation)
}

impl PreparedData {
    /// Prepares every case for every model, or lists the problems of all that are unusable.
    pub async fn gather(
        study: &Study,
        workers: &mut [Worker],
        observer: &Observer,
    ) -> anyhow::Result<Self> {
        let mut inputs: HashMap<_, _> =
            study.models.iter().map(|model| (input(&model.settings), Cases::new())).collect();
        let (mut tickets, mut preparations, mut problems) =
            (Vec::new(), Vec::new(), Problems::default());
        for input @ (channels, normalisation) in inputs.keys() {
            for case in &study.dataset.cases {
                if let Some(files) = problems.check(study.dataset.files(case, channels)) {
                    tickets.push((input.clone(), case));
                    preparations.push(Preparation { files, normalisation: *normalisation });
                }
            }
        }

        let deck = Deck { preparations, dealt: 0.into(), done: 0.into(), observer };
        let hands = try_join_all(workers.iter_mut().map(|worker| deck.deal_to(worker))).await?;
        let (mut fresh, mut reused) = (0, 0);
        for (ticket, outcome) in hands.into_iter().flatten() {
            let (count, prepared) = match outcome {
                Prepared::Now(prepared) => (&mut fresh, prepared),
                Prepared::Earlier(prepared) => (&mut reused, prepared),
                Prepared::Unusable(own) => {
                    problems.0.extend(own.0);
                    continue;
                }
            };
            *count += 1;
            let (input, case) = &tickets[ticket];
            if let Some(note) = prepared.summary.note(&study.dataset.folder.address(&case.mask)) {
                tracing::info!("{note}");
            }
            inputs.entry(input.clone()).or_default().insert(case.id.clone(), prepared);
        }
        problems.into_result().map_err(Study::unusable)?;
        Ok(Self { inputs, fresh, reused })
    }

    /// Refuses a scan that is scored and, under another name, also learnt from.
    pub fn check_for_copies(&self, study: &Study) -> anyhow::Result<()> {
        for (cases, &index) in self
            .inputs
            .values()
            .flat_map(|cases| study.folds_to_run.iter().map(move |fold| (cases, fold)))
        {
            let fold = &study.folds[index];
            let seen: HashMap<_, _> = fold
                .train
                .iter()
                .chain(fold.for_selection())
                .map(|id| (&cases[id].voxels.digest, id))
                .collect();
            if let Some((id, copy)) =
                fold.scored().iter().find_map(|id| Some((id, seen.get(&cases[id].voxels.digest)?)))
            {
                bail!(
                    "{id} and {copy} are the same scan, on both sides of fold {index}; name one in [data] exclude"
                );
            }
        }
        Ok(())
    }

    pub fn summaries(&self, settings: &Settings) -> Summaries<'_> {
        self.cases(settings).iter().map(|(id, case)| (id.as_str(), &case.summary)).collect()
    }

    /// The cases of a model of the study.
    pub fn cases(&self, settings: &Settings) -> &Cases {
        &self.inputs[&input(settings)]
    }
}

/// Workers draw as they become free, so a faster one prepares more.
struct Deck<'a> {
    preparations: Vec<Preparation>,
    dealt: AtomicUsize,
    done: AtomicUsize,
    observer: &'a Observer,
}

impl Deck<'_> {
    async fn deal_to(&self, worker: &mut Worker) -> anyhow::Result<Vec<(usize, Prepared)>> {
        let (mut outcomes, mut held) = (Vec::new(), 0);
        loop {
            while held < cases_at_once(worker.hello.threads as usize)
                && let ticket = self.dealt.fetch_add(1, Ordering::Relaxed)
                && let Some(preparation) = self.preparations.get(ticket)
            {
                let preparation_json = serde_json::to_vec(preparation)?;
                worker.send(order::Body::PrepareCase(PrepareCase {
                    ticket: ticket as u32,
                    preparation_json,
                }));
                held += 1;
            }
            if held == 0 {
                return Ok(outcomes);
            }
            let Body::CasePrepared(answer) = worker.receive().await? else {
                bail!("{} answered out of turn", worker.hello.name);
            };
            held -= 1;
            outcomes.push((answer.ticket as usize, serde_json::from_slice(&answer.prepared_json)?));
            let done = self.done.fetch_add(1, Ordering::Relaxed) + 1;
            (self.observer)(Progress::Prepared { done, total: self.preparations.len() });
        }
    }
}
