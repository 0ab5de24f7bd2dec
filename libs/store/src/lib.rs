//! Folders and buckets, through `object_store`.
//!
//! Nothing is ever overwritten. Large objects get unique names and count only once a create-only
//! manifest lists them with their checksum, so any process can be killed at any moment.

mod address;
mod credentials;
mod folder;
mod manifest;
mod outage;
mod roots;

pub use self::address::resolve_address;
pub use self::folder::{Created, Folder, Listed, folder_and_name, read_file};
pub use self::manifest::{Digest, Object, encode_manifest};
pub use self::outage::{had_outage_within, wait_out_outages};
pub use self::roots::Roots;

/// A failure to reach or trust stored data.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The text names no folder or bucket.
    #[error("cannot use {address:?}: {reason}")]
    Address {
        /// As given.
        address: String,
        /// What is wrong with it.
        reason: String,
    },
    /// There is no such file.
    #[error("{0} does not exist")]
    NotFound(String),
    /// The file system or the service failed.
    #[error("cannot {action} {address}: {reason}")]
    Access {
        /// "read", "write", "list" or "delete".
        action: &'static str,
        /// The file or folder.
        address: String,
        /// The service's own words.
        reason: String,
        /// Whether it looks like an outage.
        may_pass: bool,
    },
    /// The content is not what was written.
    #[error("{address} is damaged: {reason}")]
    Damaged {
        /// The file.
        address: String,
        /// How it shows.
        reason: String,
    },
    /// A later release wrote the file.
    #[error("{address} has format version {version}; upgrade Willis to read it")]
    Newer {
        /// The file.
        address: String,
        /// Its version.
        version: u32,
    },
}

/// The result of a store operation.
pub type Result<T> = std::result::Result<T, Error>;
