//! A worker: it joins a coordinator and does as it is told, and goes on with that while the
//! coordinator is away. [`predict`] applies a model without any coordinator.

mod agreement;
mod board;
mod checkpoint;
mod duty;
mod events;
mod fitness;
mod generation;
mod jobs;
mod loader;
pub mod predict;
mod replica;
mod session;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::{OnceCell, mpsc};
use tokio_util::sync::CancellationToken;
use willis_dataset::CaseCache;
use willis_engine::Compute;
use willis_proto::workers_client::WorkersClient;
use willis_proto::{Address, Connection, LogLine, MAX_MESSAGE_BYTES};
use willis_store::Folder;

use self::board::Board;

/// How long a worker that was told to leave waits for its step to end.
const STEP_PATIENCE: Duration = Duration::from_secs(8);
/// How long it then tries to save. Schedulers commonly kill 30 s after they have asked.
const SAVE_PATIENCE: Duration = Duration::from_secs(11);

/// Who a worker is, and whom it works for.
pub struct Options {
    /// Its coordinator.
    pub coordinator: Address,
    /// Shown in messages.
    pub name: String,
    /// Of this program. The members of a gang have the same.
    pub build: String,
    /// The open device.
    pub compute: Compute,
    /// The threads that it has.
    pub threads: usize,
    /// The most that it may hold on its device. By default, what is free there.
    pub memory_bytes: Option<u64>,
    /// The most that its copies of cases may take on the local disk.
    pub cache_bytes: u64,
    /// Where it listens for other workers. By default, on the interface that leads to the coordinator.
    pub listen: Option<SocketAddr>,
    /// The `HOST:PORT` at which they reach that, if it is another.
    pub advertise: Option<String>,
    /// Makes the allocator hand back what this thread has freed, so that one run's peak is not charged to the next.
    pub release_memory: fn(),
}

/// What all of a worker's tasks share.
struct Workplace {
    options: Arc<Options>,
    board: Arc<Board>,
    desk: jobs::Desk,
    fitness: fitness::Fitness,
    store: Folder,
    cache: CaseCache,
    ring_listener: TcpListener,
}

impl Options {
    /// On a new connection.
    fn client(&self) -> WorkersClient<Connection> {
        WorkersClient::new(self.coordinator.connection())
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

/// Works until `leave` is cancelled, or the coordinator refuses it. It then saves what would be
/// lost. `logs` are passed on to the coordinator.
pub async fn work(
    options: Options,
    logs: mpsc::Receiver<LogLine>,
    leave: CancellationToken,
) -> anyhow::Result<()> {
    willis_store::wait_out_outages();
    let (board, workplace) = (Arc::<Board>::default(), OnceCell::new());
    let attending = session::attend(Arc::new(options), board.clone(), &workplace, logs);
    tokio::pin!(attending);
    let refusal = tokio::select! {
        refusal = &mut attending => Some(refusal),
        () = leave.cancelled() => None,
    };
    let leaving = async {
        match workplace.get() {
            Some(workplace) => hand_over(workplace).await,
            None => Ok(()),
        }
    };
    tokio::pin!(leaving);
    if let Some(refusal) = refusal {
        return leaving.await.and(Err(refusal));
    }
    // The coordinator keeps hearing from it, and so waits for its checkpoint.
    tokio::select! {
        outcome = &mut leaving => outcome,
        _ = attending => leaving.await,
    }
}

async fn hand_over(workplace: &Workplace) -> anyhow::Result<()> {
    let board = &workplace.board;
    board.leave();
    let saving = async {
        // A step cannot be cut short, but until it ends it changes nothing.
        if tokio::time::timeout(STEP_PATIENCE, board.left.cancelled()).await.is_err() {
            match board.led_replica() {
                Some(replica) => {
                    checkpoint::save_unless_saved(&workplace.store, replica, Duration::ZERO).await?
                }
                None if board.is_saving() => board.left.cancelled().await,
                // The leader has the same state.
                None => {}
            }
        }
        Ok(())
    };
    let outcome = tokio::time::timeout(STEP_PATIENCE + SAVE_PATIENCE, saving).await;
    outcome.context("no time was left to save; the run goes on from its last checkpoint")?
}
