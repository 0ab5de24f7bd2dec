//! A member's part in one generation of a gang: catch up, train, and store the weights.

mod pace;
mod quick_validation;
mod steps;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use willis_collective::{Alone, Broken, Collective, Membership, Ring};
use willis_engine::{DeviceError, State};
use willis_proto::Assign;
use willis_report::History;
use willis_study::{RunSpec, Samples, Settings};

use crate::agreement::Gang;
use crate::board::Task;
use crate::replica::Replica;
use crate::{Workplace, checkpoint, events};

/// For a transfer from or to the store.
const STORE_ALLOWANCE: Duration = Duration::from_secs(600);
/// For work of which no earlier time is known. On a GPU that includes compiling.
const FIRST_ALLOWANCE: Duration = Duration::from_secs(3600);
/// For moving a state to or from the device.
const SETUP_ALLOWANCE: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_millis(300);

/// Why a member leaves its generation early.
pub enum Exit {
    /// All have stopped after the same step, because one has a new order.
    Yielded,
    /// It has a new order, and could not wait for that.
    Stopped,
    Broken(Broken),
    Diverged {
        step: u64,
        suspect: Option<usize>,
    },
    /// Another worker may do better.
    Unfit(anyhow::Error),
    OutOfMemory(String),
    /// Any worker would fail in the same way.
    Failed(String),
}

impl From<anyhow::Error> for Exit {
    fn from(error: anyhow::Error) -> Self {
        Self::Unfit(error)
    }
}

impl From<DeviceError> for Exit {
    fn from(error: DeviceError) -> Self {
        Self::Unfit(error.into())
    }
}

impl From<Broken> for Exit {
    fn from(error: Broken) -> Self {
        Self::Broken(error)
    }
}

struct Member<'a> {
    workplace: &'a Workplace,
    order: &'a Assign,
    stop: &'a CancellationToken,
    replica: &'a Arc<Replica>,
    run: &'a RunSpec,
    samples: Samples<'a>,
}

/// Blocks until the run is trained. The leader returns what the coordinator commits.
pub fn take_part(
    workplace: &Workplace,
    order: &Assign,
    stop: &CancellationToken,
) -> Result<Option<Vec<u8>>, Exit> {
    let replica = &replica_for(workplace, order, stop)?;
    let member = Member {
        workplace,
        order,
        stop,
        replica,
        run: &replica.run,
        samples: Samples::new(&replica.run)?,
    };
    let mut gang = member.form_gang()?;
    workplace.board.begin(Task::Computing(SETUP_ALLOWANCE));
    member.catch_up(&mut gang)?;
    member.train(&mut gang)?;
    workplace.board.begin(Task::Computing(SETUP_ALLOWANCE));
    (order.rank == 0).then(|| member.store_weights()).transpose()
}

fn replica_for(
    workplace: &Workplace,
    order: &Assign,
    stop: &CancellationToken,
) -> Result<Arc<Replica>, Exit> {
    let (board, key) = (&workplace.board, order.run.clone().context("an order without a run")?);
    if let Some(replica) = board.replica().filter(|held| held.key == key) {
        return Ok(replica);
    }
    board.set_replica(None);
    workplace.desk.put_model_away();
    let describe = async {
        loop {
            match workplace.options.client().describe(key.clone()).await {
                Ok(description) => return description.into_inner().run_json,
                // Whatever has become of the coordinator or the run, a new order follows.
                Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
    };
    let json =
        Handle::current().block_on(stop.run_until_cancelled(describe)).ok_or(Exit::Stopped)?;
    let run: RunSpec = serde_json::from_slice(&json).context("its build cannot read the run")?;
    let cases = run.training.iter().chain(&run.selection).chain(&run.watched);
    workplace.cache.keep_only(cases.map(|(_, case)| &case.voxels));
    board.begin(Task::Computing(FIRST_ALLOWANCE));
    let Settings { architecture, precision, .. } = run.settings;
    workplace.fitness.require(&workplace.options.compute, architecture, precision)?;
    board.begin(Task::Waiting);
    let replica = Arc::new(Replica::new(key, run));
    board.set_replica(Some(replica.clone()));
    Ok(replica)
}

impl<'a> Member<'a> {
    fn form_gang(&self) -> Result<Gang<'a>, Exit> {
        let Self { workplace, order, stop, .. } = *self;
        let membership = Membership {
            rank: order.rank as usize,
            peers: order.members.iter().map(|member| member.ring_address.clone()).collect(),
            secret: order.ring_secret.clone(),
        };
        let collective: Box<dyn Collective> = match membership.peers.len() {
            1 => Box::new(Alone),
            _ => {
                let ring = Ring::form(&workplace.ring_listener, &membership, stop.clone())?;
                workplace.board.begin(Task::Computing(SETUP_ALLOWANCE));
                let linked = workplace.options.compute.link(ring);
                workplace.board.begin(Task::Waiting);
                linked?
            }
        };
        Ok(Gang { collective, rank: membership.rank, board: &workplace.board })
    }

    /// Gives every member the state of the one that is furthest.
    fn catch_up(&self, gang: &mut Gang) -> Result<(), Exit> {
        let Self { workplace, order, replica, run, .. } = *self;
        let (compute, (mut standings, mut root)) =
            (&workplace.options.compute, gang.standings(replica)?);
        if order.consult_store || standings[root].step.is_none() {
            if gang.rank == root
                && let Some((state, history)) =
                    self.storing(checkpoint::restore(&workplace.store, replica))?
            {
                replica.adopt(compute, state, history);
            }
            (standings, root) = gang.standings(replica)?;
        }
        if standings.iter().any(|standing| *standing != standings[root]) {
            let (state, history) =
                (gang.rank == root).then(|| replica.snapshot()).transpose()?.unzip();
            let history =
                gang.bytes_of_member(serde_json::to_vec(&history).expect("it serialises"), root)?;
            let state =
                State::from_member(state, root, (&replica.network, run.settings.optimiser), gang)?;
            if standings[gang.rank] != standings[root] {
                let history: History =
                    serde_json::from_slice(&history).context("a member's history")?;
                replica.adopt(compute, state, history);
            }
        }
        replica.read(|own| {
            workplace.board.report(|holding| {
                holding.step = Some(own.trainer.steps_taken());
                (holding.resumed_from, holding.device_seconds) =
                    (own.history.resumed_from, own.history.device_seconds);
            });
        });
        Ok(())
    }

    fn store_weights(&self) -> Result<Vec<u8>, Exit> {
        let Self { workplace, order, replica, run, .. } = *self;
        let (outcome, mut history) =
            replica.read(|own| (own.trainer.outcome(), own.history.clone()));
        let (weights_step, values) = outcome?;
        history.observe_memory(workplace.options.compute.peak_memory_mib()?);
        let file = replica.network.parameters().encode(&[("", &values)], None);
        let name = format!("{}/bundle-{}/weights.safetensors", run.home.folder, order.gang);
        let weights = self.storing(async {
            anyhow::ensure!(run.home.exists(&workplace.store).await?, "its study was deleted");
            events::extend(&workplace.store, run, &history).await;
            workplace.store.put_object(&name, file.into()).await.context("cannot save the weights")
        })?;
        let trained = serde_json::json!({ "weights_step": weights_step, "weights": weights, "history": history });
        Ok(trained.to_string().into())
    }

    /// Waits for the store, or for a new order.
    fn storing<T>(&self, work: impl Future<Output = anyhow::Result<T>>) -> Result<T, Exit> {
        let task = self.workplace.board.begin(Task::Storing(STORE_ALLOWANCE));
        let outcome = Handle::current().block_on(self.stop.run_until_cancelled(work));
        self.workplace.board.begin(task);
        Ok(outcome.ok_or(Exit::Stopped)??)
    }
}
