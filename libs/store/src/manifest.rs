//! Checksummed objects, and the versioned manifests that commit them.

use std::fmt;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Created, Error, Folder, Result};

/// The version of everything in a store. Every object is reached through a manifest, so this
/// covers the objects too.
const FORMAT_VERSION: u32 = 1;

/// A BLAKE3 checksum in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Digest(String);

impl Digest {
    /// The checksum of some bytes.
    pub fn of(bytes: &[u8]) -> Self {
        Self(blake3::hash(bytes).to_string())
    }

    /// The checksum of a value's JSON.
    pub fn of_value(value: &impl Serialize) -> Self {
        Self::of(&serde_json::to_vec(value).expect("stored values serialise"))
    }

    /// The checksum of a large buffer, computed off the threads that serve connections.
    async fn of_large(bytes: Bytes) -> Self {
        let hashing = tokio::task::spawn_blocking(move || Self::of(&bytes));
        hashing.await.expect("hashing does not panic")
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// A stored file and the checksum that it must have.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Object {
    /// Relative to the store, so that a store can be moved.
    pub name: String,
    /// Of the whole file.
    pub digest: Digest,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    format: u32,
    digest: Digest,
    body: Value,
}

/// The file that [`Folder::commit`] writes.
pub fn encode_manifest(manifest: &impl Serialize) -> Bytes {
    let body = serde_json::to_value(manifest).expect("manifests serialise");
    let envelope = Envelope { format: FORMAT_VERSION, digest: Digest::of_value(&body), body };
    serde_json::to_vec_pretty(&envelope).expect("JSON values serialise").into()
}

impl Folder {
    /// Writes an object under a name that is free or already holds these bytes. The second
    /// happens when a request is retried after its answer was lost.
    pub async fn put_object(&self, name: &str, bytes: Bytes) -> Result<Object> {
        let object = Object { name: name.into(), digest: Digest::of_large(bytes.clone()).await };
        if self.create(name, bytes.clone()).await? == Created::Earlier
            && self.read(name).await? != bytes
        {
            let reason = "a different file has that name".into();
            return Err(Error::Access {
                action: "write",
                address: self.address(name),
                reason,
                may_pass: false,
            });
        }
        Ok(object)
    }

    /// Reads an object and verifies it.
    pub async fn get_object(&self, object: &Object) -> Result<Bytes> {
        let bytes = self.read(&object.name).await?;
        if Digest::of_large(bytes.clone()).await != object.digest {
            return Err(self.damaged(&object.name, "its checksum is wrong"));
        }
        Ok(bytes)
    }

    /// Writes a manifest, unless the name is taken. Of racing writers exactly one wins.
    pub async fn commit(&self, name: &str, manifest: &impl Serialize) -> Result<Created> {
        self.create(name, encode_manifest(manifest)).await
    }

    /// Reads and verifies a manifest; `None` if it has not been committed.
    pub async fn manifest<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let bytes = match self.read(name).await {
            Err(Error::NotFound(_)) => return Ok(None),
            outcome => outcome?,
        };
        let envelope: Envelope =
            serde_json::from_slice(&bytes).map_err(|error| self.damaged(name, error))?;
        if envelope.format > FORMAT_VERSION {
            return Err(Error::Newer { address: self.address(name), version: envelope.format });
        }
        if Digest::of_value(&envelope.body) != envelope.digest {
            return Err(self.damaged(name, "its checksum is wrong"));
        }
        serde_json::from_value(envelope.body).map(Some).map_err(|error| self.damaged(name, error))
    }

    fn damaged(&self, name: &str, reason: impl ToString) -> Error {
        Error::Damaged { address: self.address(name), reason: reason.to_string() }
    }
}
