//! Ctrl-C and SIGTERM.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// A token that the first signal cancels. A second ends the process at once, which the store
/// survives like any other crash.
pub fn interrupt() -> anyhow::Result<CancellationToken> {
    let (mut ctrl_c, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let token = CancellationToken::new();
    let interrupt = token.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = ctrl_c.recv() => {}
                _ = terminate.recv() => {}
            }
            if interrupt.is_cancelled() {
                std::process::exit(crate::EXIT_INTERRUPTED.into());
            }
            interrupt.cancel();
        }
    });
    Ok(token)
}
