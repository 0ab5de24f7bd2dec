//! Ctrl-C, SIGTERM, and the hang-up of a closed terminal.

use std::io::IsTerminal;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// A token that the first signal cancels. A second ends the process at once, which the store
/// survives like any other crash.
pub fn interrupt() -> anyhow::Result<CancellationToken> {
    let (mut ctrl_c, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // `nohup` leaves no terminal on stderr, and asks for hang-ups to stay ignored.
    let mut hang_up =
        std::io::stderr().is_terminal().then(|| signal(SignalKind::hangup())).transpose()?;
    let token = CancellationToken::new();
    let interrupt = token.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                _ = ctrl_c.recv() => {}
                _ = terminate.recv() => {}
                // A closing terminal sends several, and none of them asks for haste.
                Some(()) = async { hang_up.as_mut()?.recv().await } => {
                    interrupt.cancel();
                    continue;
                }
            }
            if interrupt.is_cancelled() {
                std::process::exit(crate::EXIT_INTERRUPTED.into());
            }
            interrupt.cancel();
        }
    });
    Ok(token)
}
