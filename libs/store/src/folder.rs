//! Reading, creating and listing files.

use std::fmt;
use std::io::ErrorKind;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

use crate::address::connect;
use crate::{Error, Result};

/// A local folder, or a prefix in a bucket. Names within it are separated by `/`.
#[derive(Clone)]
pub struct Folder {
    client: Arc<dyn ObjectStore>,
    origin: String,
    prefix: Path,
}

/// The outcome of a create-only write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Created {
    /// This call wrote the file.
    Now,
    /// The name was taken, and the file is unchanged.
    Earlier,
}

impl Folder {
    /// Opens a path or an `s3://`, `gs://` or `az://` URL, with credentials from the environment.
    /// The folder need not exist.
    pub fn open(address: &str) -> Result<Self> {
        let invalid = |reason| Error::Address { address: address.into(), reason };
        let connection = connect(address).map_err(|error| invalid(error.to_string()))?;
        Ok(Self {
            client: connection.client,
            origin: connection.origin,
            prefix: Path::parse(connection.key).map_err(|error| invalid(error.to_string()))?,
        })
    }

    /// The absolute path or URL of a name in this folder.
    pub fn address(&self, name: &str) -> String {
        format!("{self}/{name}")
    }

    /// A whole file.
    pub async fn read(&self, name: &str) -> Result<Bytes> {
        let path = self.path(name)?;
        let bytes = async { self.client.get(&path).await?.bytes().await };
        bytes.await.map_err(|error| match error {
            object_store::Error::NotFound { .. } => Error::NotFound(self.address(name)),
            error => self.failure("read", name, &error),
        })
    }

    /// Writes a file atomically and durably, unless the name is taken.
    pub async fn create(&self, name: &str, bytes: Bytes) -> Result<Created> {
        let path = self.path(name)?;
        match self.client.put_opts(&path, bytes.into(), PutMode::Create.into()).await {
            Ok(_) => Ok(Created::Now),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(Created::Earlier),
            Err(error) => Err(self.failure("write", name, &error)),
        }
    }

    /// The names of all files at any depth below `subfolder` (`""` for all), sorted, and relative
    /// to this folder.
    pub async fn list(&self, subfolder: &str) -> Result<Vec<String>> {
        let (start, own_length) = (self.path(subfolder)?, self.prefix.as_ref().len());
        let mut names: Vec<String> = if self.origin.is_empty() {
            let root = format!("/{}", self.prefix);
            let walking = tokio::task::spawn_blocking(move || walk(&root, &format!("/{start}")));
            walking
                .await
                .expect("walking does not panic")
                .map_err(|error| self.failure("list", subfolder, &error))?
        } else {
            let name = |file: ObjectMeta| {
                file.location.as_ref()[own_length..].trim_start_matches('/').into()
            };
            let listing = self.client.list(Some(&start)).map_ok(name).try_collect().await;
            listing.map_err(|error| self.failure("list", subfolder, &error))?
        };
        names.sort_unstable();
        Ok(names)
    }

    /// Removes a file, if it is there.
    pub async fn delete(&self, name: &str) -> Result<()> {
        match self.client.delete(&self.path(name)?).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.failure("delete", name, &error)),
        }
    }

    /// Parsing keeps names as they are, and refuses `..`.
    fn path(&self, name: &str) -> Result<Path> {
        Path::parse(format!("{}/{name}", self.prefix)).map_err(|error| Error::Address {
            address: self.address(name),
            reason: error.to_string(),
        })
    }

    fn failure(&self, action: &'static str, name: &str, error: &dyn std::error::Error) -> Error {
        // The client's message leaves out the deepest cause, such as "connection refused".
        let mut reason = error.to_string();
        let causes = std::iter::successors(Some(error), |e| e.source());
        if let Some(cause) = causes.last().map(ToString::to_string)
            && !reason.contains(&cause)
        {
            reason = format!("{reason}: {cause}");
        }
        if reason.contains("URL scheme is not allowed") {
            reason += "; for a server without TLS, set AWS_ALLOW_HTTP=true";
        }
        Error::Access { action, address: self.address(name), reason }
    }
}

/// A whole file, by its own path or URL.
pub async fn read_file(address: &str) -> Result<Bytes> {
    let (folder, name) = folder_and_name(address)?;
    folder.read(name).await
}

/// The folder of a file's path or URL, and its name there.
pub fn folder_and_name(address: &str) -> Result<(Folder, &str)> {
    let (folder, name) = address.rsplit_once('/').unwrap_or((".", address));
    Ok((Folder::open(&format!("{folder}/"))?, name))
}

/// The files below a local folder. `object_store`'s own listing hides broken links, as a partly
/// fetched git-annex dataset has them, so that cases would vanish; and one name that it cannot
/// address, such as macOS's `Icon\r`, fails all of it.
fn walk(root: &str, start: &str) -> std::result::Result<Vec<String>, walkdir::Error> {
    let mut names = Vec::new();
    for entry in walkdir::WalkDir::new(start).min_depth(1).follow_links(true) {
        let path = match entry {
            Ok(entry) if entry.file_type().is_dir() => continue,
            Ok(entry) => entry.into_path(),
            Err(error) => match (error.io_error().map(std::io::Error::kind), error.path()) {
                (Some(ErrorKind::NotFound), Some(path)) if path.is_symlink() => path.into(),
                (Some(ErrorKind::NotFound), _) => continue,
                _ => return Err(error),
            },
        };
        // `object_store` stages a write as `NAME#1`.
        let is_staged =
            |name: &str| name.rsplit_once('#').is_some_and(|(_, end)| end.parse::<u64>().is_ok());
        let name = path.strip_prefix(root).ok().and_then(std::path::Path::to_str);
        names.extend(
            name.filter(|name| Path::parse(name).is_ok() && !is_staged(name)).map(String::from),
        );
    }
    Ok(names)
}

impl fmt::Display for Folder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.prefix.as_ref() {
            "" => write!(formatter, "{}", self.origin),
            prefix => write!(formatter, "{}/{prefix}", self.origin),
        }
    }
}
