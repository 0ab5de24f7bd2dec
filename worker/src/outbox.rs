//! Messages on their way to the coordinator.

use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use willis_proto::worker_message::Body;
use willis_proto::{Failure, WorkerMessage};

/// Sending cannot fail: if the coordinator is gone, the stream of orders ends the worker.
#[derive(Clone)]
pub struct Outbox(mpsc::Sender<WorkerMessage>);

impl Outbox {
    pub fn new(sender: mpsc::Sender<WorkerMessage>) -> Self {
        Self(sender)
    }

    pub async fn send(&self, body: Body) {
        let _ = self.0.send(WorkerMessage { body: Some(body) }).await;
    }

    /// For threads outside the runtime.
    pub fn send_blocking(&self, body: Body) {
        let _ = self.0.blocking_send(WorkerMessage { body: Some(body) });
    }

    /// Sends a task's answer when it ends; or its error, or its panic, so that the coordinator is
    /// never left waiting.
    pub fn report(&self, task: JoinHandle<anyhow::Result<Body>>) {
        let outbox = self.clone();
        tokio::spawn(async move {
            let outcome = task.await.unwrap_or_else(|panic| Err(panic.into()));
            let failure = |error| Body::Failure(Failure { message: format!("{error:#}") });
            outbox.send(outcome.unwrap_or_else(failure)).await;
        });
    }
}
