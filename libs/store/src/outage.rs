//! Waiting for storage that is out of reach.

use std::io::ErrorKind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use backon::{ConstantBuilder, Retryable};
use nix::errno::Errno;

use crate::{Error, Result};

const PAUSE: Duration = Duration::from_secs(1);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

static IS_PATIENT: AtomicBool = AtomicBool::new(false);

static LAST_OUTAGE: Mutex<Option<Instant>> = Mutex::new(None);

/// Whether this process has had to wait for storage within that time.
pub fn had_outage_within(time: Duration) -> bool {
    LAST_OUTAGE
        .lock()
        .expect("no holder of the lock panics")
        .is_some_and(|then| then.elapsed() < time)
}

/// From now on, this process repeats requests for as long as their failure may pass.
pub fn wait_out_outages() {
    IS_PATIENT.store(true, Ordering::Relaxed);
}

pub(crate) async fn persist<T, F: Future<Output = Result<T>>>(
    request: impl FnMut() -> F,
) -> Result<T> {
    let mut warned: Option<Instant> = None;
    let pauses = ConstantBuilder::new().with_delay(PAUSE).with_jitter().without_max_times();
    let may_pass = |error: &Error| {
        matches!(error, Error::Access { may_pass: true, .. }) && IS_PATIENT.load(Ordering::Relaxed)
    };
    let warn = |error: &Error, _| {
        *LAST_OUTAGE.lock().expect("no holder of the lock panics") = Some(Instant::now());
        if warned.is_none_or(|then| then.elapsed() >= WARNING_INTERVAL) {
            tracing::warn!("waiting for storage: {error}");
            warned = Some(Instant::now());
        }
    };
    request.retry(pauses).when(may_pass).notify(warn).await
}

/// A failure in words, and whether it may pass by itself.
pub(crate) fn diagnose(
    error: &(dyn std::error::Error + 'static),
    is_local: bool,
) -> (String, bool) {
    let causes = || std::iter::successors(Some(error), |error| error.source());
    // The client's message leaves out the deepest cause, such as "connection refused".
    let mut reason = error.to_string();
    if let Some(cause) = causes().last().map(ToString::to_string)
        && !reason.contains(&cause)
    {
        reason = format!("{reason}: {cause}");
    }
    let system = causes().filter_map(|cause| cause.downcast_ref::<std::io::Error>()).last();
    // The client gives an answer's status in words only.
    let status =
        reason.split_once("status code: ").and_then(|(_, rest)| rest.get(..3)?.parse().ok());
    let kind = system.map(std::io::Error::kind);
    if status == Some(507)
        || matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
    {
        return (format!("its disk is full; free some space and resume ({reason})"), false);
    }
    if reason.contains("URL scheme is not allowed") {
        return (reason + "; for a server without TLS, set AWS_ALLOW_HTTP=true", false);
    }
    let may_pass = if is_local {
        // What a network file system says while its server is away.
        use Errno::{EHOSTDOWN, EHOSTUNREACH, ENETUNREACH, ENOTCONN, ESTALE, ETIMEDOUT};
        let number = system.and_then(std::io::Error::raw_os_error).map(Errno::from_raw);
        matches!(
            number,
            Some(EHOSTDOWN | EHOSTUNREACH | ENETUNREACH | ENOTCONN | ESTALE | ETIMEDOUT)
        )
    } else {
        matches!(error.downcast_ref(), Some(object_store::Error::Generic { .. }))
            && matches!(status, None | Some(408 | 429 | 500 | 502..=504))
    };
    (reason, may_pass)
}
