//! Stopping a whole study, and remembering what stopped it first.

use std::sync::Mutex;

use tokio_util::sync::CancellationToken;

/// The study was stopped from outside, and can be resumed.
#[derive(Debug, thiserror::Error)]
#[error("interrupted; run the same command again to resume")]
pub struct Interrupted;

/// One failure makes others follow. Only the first is the cause.
pub(crate) struct Halt {
    interrupt: CancellationToken,
    halted: CancellationToken,
    cause: Mutex<Option<anyhow::Error>>,
}

impl Halt {
    /// Cancelling `interrupt` halts the study too.
    pub fn new(interrupt: CancellationToken) -> Self {
        Self { halted: interrupt.child_token(), interrupt, cause: Mutex::default() }
    }

    pub fn fail(&self, error: anyhow::Error) {
        self.cause().get_or_insert(error);
        self.halted.cancel();
    }

    pub fn is_halted(&self) -> bool {
        self.halted.is_cancelled()
    }

    pub async fn halted(&self) {
        self.halted.cancelled().await;
    }

    pub fn describe_cause(&self) -> Option<String> {
        self.cause().as_ref().map(|error| format!("{error:#}"))
    }

    /// An error if the study was halted.
    pub fn outcome(&self) -> anyhow::Result<()> {
        match self.cause().take() {
            Some(cause) => Err(cause),
            None if self.interrupt.is_cancelled() => Err(Interrupted.into()),
            None => Ok(()),
        }
    }

    fn cause(&self) -> std::sync::MutexGuard<'_, Option<anyhow::Error>> {
        self.cause.lock().expect("no holder of the lock panics")
    }
}
