//! Reading, creating and listing files.

use std::fmt;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

use crate::address::connect;
use crate::outage::{diagnose, persist};
use crate::{Error, Result, Roots};

const DELETIONS_AT_ONCE: usize = 16;
/// Stands in a listing for each part of a name that `object_store` cannot address.
const ILLEGIBLE: &str = "\u{fffd}";
/// Where macOS keeps a folder's icon.
const ICON: &str = "Icon\r";

/// A local folder, or a prefix in a bucket. Names within it are separated by `/`.
#[derive(Clone)]
pub struct Folder {
    client: Arc<dyn ObjectStore>,
    origin: String,
    prefix: Path,
    roots: Roots,
}

/// A file in a listing.
#[derive(Clone, Debug)]
pub struct Listed {
    /// Relative to the folder.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// When it was written.
    pub modified: SystemTime,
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
            roots: Roots::default(),
        })
    }

    pub(crate) fn confined_to(self, roots: Roots) -> Self {
        Self { roots, ..self }
    }

    /// The absolute path or URL of a name in this folder.
    pub fn address(&self, name: &str) -> String {
        format!("{self}/{name}")
    }

    /// A whole file.
    pub async fn read(&self, name: &str) -> Result<Bytes> {
        let path = self.path(name)?;
        if self.is_local() {
            self.roots.check_path(self.address(name).as_ref())?;
        }
        persist(|| async {
            let bytes = async { self.client.get(&path).await?.bytes().await };
            bytes.await.map_err(|error| match error {
                object_store::Error::NotFound { .. } if name.contains(ILLEGIBLE) => {
                    Error::Address {
                        address: self.address(name),
                        reason: "its name is not UTF-8, or has a control character; rename it"
                            .into(),
                    }
                }
                object_store::Error::NotFound { .. } => Error::NotFound(self.address(name)),
                error => self.failure("read", name, &error),
            })
        })
        .await
    }

    /// Writes a file atomically and durably, unless the name is taken. It may have been taken by
    /// this very call, if an answer was lost and the request repeated.
    pub async fn create(&self, name: &str, bytes: Bytes) -> Result<Created> {
        let path = self.path(name)?;
        persist(|| async {
            match self.client.put_opts(&path, bytes.clone().into(), PutMode::Create.into()).await {
                Ok(_) => Ok(Created::Now),
                Err(object_store::Error::AlreadyExists { .. }) => Ok(Created::Earlier),
                Err(error) => Err(self.failure("write", name, &error)),
            }
        })
        .await
    }

    /// The names of all files at any depth below `subfolder` (`""` for all), sorted, and relative
    /// to this folder.
    pub async fn list(&self, subfolder: &str) -> Result<Vec<String>> {
        Ok(self.list_files(subfolder).await?.into_iter().map(|file| file.name).collect())
    }

    /// The same, with their sizes and ages.
    pub async fn list_files(&self, subfolder: &str) -> Result<Vec<Listed>> {
        let start = self.path(subfolder)?;
        let mut files = persist(|| async {
            if self.is_local() {
                let (folder, subfolder) = (self.clone(), subfolder.to_owned());
                let walking = tokio::task::spawn_blocking(move || folder.walk(&subfolder));
                return walking.await.expect("walking does not panic");
            }
            let listed = |file: ObjectMeta| Listed {
                name: file.location.as_ref()[self.prefix.as_ref().len()..]
                    .trim_start_matches('/')
                    .into(),
                bytes: file.size,
                modified: file.last_modified.into(),
            };
            let listing = self.client.list(Some(&start)).map_ok(listed).try_collect().await;
            listing.map_err(|error| self.failure("list", subfolder, &error))
        })
        .await?;
        files.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(files)
    }

    /// Removes a file, if it is there.
    pub async fn delete(&self, name: &str) -> Result<()> {
        let path = self.path(name)?;
        persist(|| async {
            match self.client.delete(&path).await {
                Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
                Err(error) => Err(self.failure("delete", name, &error)),
            }
        })
        .await
    }

    /// Removes a subfolder, with what killed writers have left in it.
    pub async fn delete_all(&self, subfolder: &str) -> Result<()> {
        if !self.is_local() {
            let names = futures::stream::iter(self.list(subfolder).await?).map(Ok);
            let delete = |name: String| async move { self.delete(&name).await };
            return names.try_for_each_concurrent(DELETIONS_AT_ONCE, delete).await;
        }
        let path = format!("/{}", self.path(subfolder)?);
        let removal = tokio::task::spawn_blocking(move || std::fs::remove_dir_all(path));
        match removal.await.expect("removing does not panic") {
            // The second comes of a writer that is still at work.
            Err(error)
                if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::DirectoryNotEmpty) =>
            {
                Err(self.failure("delete", subfolder, &error))
            }
            _ => Ok(()),
        }
    }

    fn is_local(&self) -> bool {
        self.origin.is_empty()
    }

    /// Parsing keeps names as they are, and refuses `..`.
    fn path(&self, name: &str) -> Result<Path> {
        Path::parse(format!("{}/{name}", self.prefix)).map_err(|error| Error::Address {
            address: self.address(name),
            reason: error.to_string(),
        })
    }

    fn failure(
        &self,
        action: &'static str,
        name: &str,
        error: &(dyn std::error::Error + 'static),
    ) -> Error {
        let (reason, may_pass) = diagnose(error, self.is_local());
        Error::Access { action, address: self.address(name), reason, may_pass }
    }

    /// The files below a local folder. `object_store`'s own listing hides broken links, as a partly
    /// fetched git-annex dataset has them, so that cases would vanish; and one name that it cannot
    /// address fails all of it. Here such a name is listed, and fails only when it is read.
    fn walk(&self, subfolder: &str) -> Result<Vec<Listed>> {
        let (root, mut files) = (format!("/{}", self.prefix), Vec::new());
        let start = format!("/{}", self.path(subfolder)?);
        for entry in walkdir::WalkDir::new(start).min_depth(1).follow_links(true) {
            let path = match entry {
                Ok(entry) if entry.file_type().is_dir() => {
                    if entry.path_is_symlink() {
                        self.roots.check_path(entry.path())?;
                    }
                    continue;
                }
                Ok(entry) => entry.into_path(),
                // All that a link to a folder above it leads to is listed anyway.
                Err(error) if error.loop_ancestor().is_some() => continue,
                Err(error) => match (error.io_error().map(std::io::Error::kind), error.path()) {
                    (Some(ErrorKind::NotFound), Some(path)) if path.is_symlink() => path.into(),
                    (Some(ErrorKind::NotFound), _) => continue,
                    _ => return Err(self.failure("list", subfolder, &error)),
                },
            };
            // `object_store` stages a write as `NAME#1`.
            let is_staged = |name: &str| {
                name.rsplit_once('#').is_some_and(|(_, end)| end.parse::<u64>().is_ok())
            };
            let name = path.strip_prefix(&root).ok().map(std::path::Path::to_string_lossy);
            if let Some(name) = name.filter(|name| !name.ends_with(ICON) && !is_staged(name)) {
                let name = name.replace(|own: char| own.is_ascii_control(), ILLEGIBLE);
                let found =
                    path.symlink_metadata().and_then(|own| Ok((own.len(), own.modified()?)));
                let (bytes, modified) = found.unwrap_or((0, SystemTime::now()));
                files.push(Listed { name, bytes, modified });
            }
        }
        Ok(files)
    }
}

/// A whole file, by its own path or URL.
pub async fn read_file(address: &str) -> Result<Bytes> {
    Roots::default().read_file(address).await
}

/// The folder of a file's path or URL, and its name there.
pub fn folder_and_name(address: &str) -> Result<(Folder, &str)> {
    let (folder, name) = split_address(address);
    Ok((Folder::open(&folder)?, name))
}

pub(crate) fn split_address(address: &str) -> (String, &str) {
    let (folder, name) = address.rsplit_once('/').unwrap_or((".", address));
    (format!("{folder}/"), name)
}

impl fmt::Display for Folder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.prefix.as_ref() {
            "" => write!(formatter, "{}", self.origin),
            prefix => write!(formatter, "{}/{prefix}", self.origin),
        }
    }
}
