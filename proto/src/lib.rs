//! The coordinator's gRPC services, and what their two ends must agree on.

mod connection;
mod secret;
mod token;

use std::time::{Duration, SystemTime};

#[allow(missing_docs, clippy::all)]
mod generated {
    tonic::include_proto!("willis.v1");
}

pub use self::connection::{Address, Connection, explain};
pub use self::generated::*;
pub use self::secret::{Secret, random_name, random_number};
pub use self::token::{Claims, Role, Token};

/// The definitions, for reflection.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
/// Raise it when a worker and a coordinator of different builds would misread each other.
pub const PROTOCOL: u32 = 1;
/// The environment variable that holds a client's or a worker's token.
pub const TOKEN_VARIABLE: &str = "WILLIS_TOKEN";
/// The one that holds the cluster's secret.
pub const SECRET_VARIABLE: &str = "WILLIS_SECRET";
/// The metadata key under which a token is sent.
pub const TOKEN_KEY: &str = "authorization";
/// Between a worker's heartbeats.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);
/// How often each end of a connection pings the other.
pub const PING_INTERVAL: Duration = Duration::from_secs(2);
/// How long an end may leave a ping unanswered. A worker's silence is noticed sooner, by its heartbeats.
pub const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// The largest request of a client.
pub const MAX_REQUEST_BYTES: usize = 2 << 20;
/// The largest other message. A run lists its cases, at a few KB each.
pub const MAX_MESSAGE_BYTES: usize = 512 << 20;

/// The time since 1970.
pub fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl StudyStatus {
    /// Whether nothing more happens unless a user asks.
    pub fn has_ended(&self) -> bool {
        !matches!(&*self.state, "preparing" | "running" | "reporting")
    }
}

impl RunStatus {
    /// As in messages.
    pub fn name(&self) -> String {
        format!("{} fold {} seed {}", self.model, self.fold, self.seed)
    }

    /// Whether the store may have something of it. A failed run does not always tell its step.
    pub fn has_begun(&self) -> bool {
        self.step > 0 || self.state == "failed"
    }
}
