//! The messages between coordinator and workers, and what both ends must agree on.

use std::time::Duration;

use willis_store::Object;

#[allow(missing_docs, clippy::all)]
mod generated {
    tonic::include_proto!("willis.v1");
}

pub use self::generated::*;

/// The environment variable that holds a worker's token.
pub const TOKEN_VARIABLE: &str = "WILLIS_TOKEN";
/// The metadata key under which it is sent.
pub const TOKEN_KEY: &str = "authorization";
/// How often each end pings the other.
pub const PING_INTERVAL: Duration = Duration::from_secs(5);
/// How long an end may stay silent before it counts as lost.
pub const PING_TIMEOUT: Duration = Duration::from_secs(30);
/// The largest order. A run lists its cases, at less than 1 KB each.
pub const MAX_ORDER_BYTES: usize = 256 << 20;
/// The voxels in a [`MaskChunk`], well below gRPC's usual limit of 4 MiB a message.
pub const MASK_CHUNK_VOXELS: usize = 1 << 20;

/// The value of [`TOKEN_KEY`].
pub fn bearer(token: &str) -> String {
    format!("Bearer {token}")
}

impl From<Object> for StoredObject {
    fn from(object: Object) -> Self {
        Self { name: object.name, digest: object.digest.to_string() }
    }
}

impl From<StoredObject> for Object {
    fn from(object: StoredObject) -> Self {
        Self { name: object.name, digest: object.digest.into() }
    }
}
