//! The folders that a study may read.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::folder::split_address;
use crate::{Error, Folder, Result};

/// Folders and bucket prefixes, with their links resolved. The default allows every address.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roots {
    below: Option<Arc<[String]>>,
    /// A root allows none of these, unless it lies within them.
    hidden: Vec<String>,
}

fn holds(folder: &str, address: &str) -> bool {
    address.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

impl Roots {
    /// Allows only what lies below these addresses.
    pub fn new(addresses: &[String]) -> Result<Self> {
        let resolved = addresses.iter().map(|address| Ok(Folder::open(address)?.to_string()));
        Ok(Self { below: Some(resolved.collect::<Result<_>>()?), hidden: Vec::new() })
    }

    /// Without these files and folders, whose links are resolved.
    #[must_use]
    pub fn hiding(self, hidden: Vec<String>) -> Self {
        Self { hidden, ..self }
    }

    /// With the links of this machine resolved, for roots that another has sent.
    pub fn here(&self) -> Result<Self> {
        let resolved =
            |own: &String| Folder::open(own).map_or_else(|_| own.clone(), |own| own.to_string());
        let roots = self.below.as_deref().map_or(Ok(Self::default()), Self::new)?;
        Ok(roots.hiding(self.hidden.iter().map(resolved).collect()))
    }

    /// What both allow.
    pub fn narrowed_to(&self, other: &Self) -> Self {
        let own = self.below.iter().flat_map(|all| all.iter()).filter(|root| other.allow(root));
        let others = other.below.iter().flat_map(|all| all.iter()).filter(|root| self.allow(root));
        let below = self
            .below
            .as_ref()
            .or(other.below.as_ref())
            .map(|_| own.chain(others).cloned().collect());
        Self { below, hidden: [&self.hidden[..], &other.hidden].concat() }
    }

    /// The first root, unless every address is allowed.
    pub fn first(&self) -> Option<&str> {
        self.below.as_ref()?.first().map(String::as_str)
    }

    /// Whether an address without links or `..` lies below a root.
    pub fn allow(&self, resolved: &str) -> bool {
        let allows = |root: &String| {
            holds(root, resolved)
                && self.hidden.iter().all(|hidden| !holds(hidden, resolved) || holds(hidden, root))
        };
        self.below.as_ref().is_none_or(|roots| roots.iter().any(allows))
    }

    /// A folder that refuses to be read where its links lead out of the roots.
    pub fn open(&self, address: &str) -> Result<Folder> {
        match Folder::open(address) {
            Ok(folder) if self.allow(&folder.to_string()) => Ok(folder.confined_to(self.clone())),
            // Other errors would tell what is at that address.
            Err(error) if self.allow(address) && !address.contains("..") => Err(error),
            Err(error) if self.below.is_none() => Err(error),
            _ => Err(self.refusal(address)),
        }
    }

    /// A whole file, by its own path or URL.
    pub async fn read_file(&self, address: &str) -> Result<Bytes> {
        let (folder, name) = split_address(address);
        self.open(&folder)?.read(name).await
    }

    /// Refuses a local path that leads elsewhere. One that leads nowhere fails when it is read.
    pub(crate) fn check_path(&self, path: &Path) -> Result<()> {
        match self.below.as_ref().map(|_| path.canonicalize()) {
            Some(Ok(real)) if !self.allow(&real.to_string_lossy()) => {
                Err(self.refusal(&path.to_string_lossy()))
            }
            _ => Ok(()),
        }
    }

    fn refusal(&self, address: &str) -> Error {
        let roots = self.below.as_deref().unwrap_or_default();
        let mut reason = format!("it is or leads outside the data roots, which are {roots:?}");
        if self.hidden.iter().any(|hidden| roots.iter().any(|root| holds(root, hidden))) {
            reason += " without the coordinator's store and secret";
        }
        Error::Address { address: address.into(), reason }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[tokio::test]
    async fn nothing_outside_is_read_or_listed() {
        let scratch = tempfile::tempdir().unwrap();
        let at =
            |name: &str| format!("{}/{name}", scratch.path().canonicalize().unwrap().display());
        for name in ["data/set/a", "data/shared/b", "data-private/secret"] {
            std::fs::create_dir_all(Path::new(&at(name)).parent().unwrap()).unwrap();
            std::fs::write(at(name), name).unwrap();
        }
        symlink(at("data/shared/b"), at("data/set/inside")).unwrap();
        symlink(at("data-private/secret"), at("data/set/outside")).unwrap();
        let roots = Roots::new(&[at("data")]).unwrap();
        let is_refused = |error: Error| error.to_string().contains("outside the data roots");

        let set = roots.open(&at("data/set")).unwrap();
        assert_eq!(set.list("").await.unwrap(), ["a", "inside", "outside"]);
        assert_eq!(set.read("inside").await.unwrap(), "data/shared/b");
        assert!(is_refused(set.read("outside").await.unwrap_err()));
        symlink(at("data-private"), at("data/set/folder")).unwrap();
        assert!(is_refused(set.list("").await.unwrap_err()));
        for name in
            ["data-private", "data/../data-private", "data/set/folder", "data-private/secret"]
        {
            assert!(is_refused(roots.open(&at(name)).err().unwrap()), "{name}");
        }
        assert!(is_refused(roots.read_file(&at("data-private/secret")).await.unwrap_err()));
    }

    #[test]
    fn narrowing_keeps_what_both_allow() {
        let roots = |all: &[&str]| Roots {
            below: Some(all.iter().map(|&root| root.into()).collect()),
            hidden: Vec::new(),
        };
        let both =
            roots(&["/a", "s3://b/c/d", "/e"]).narrowed_to(&roots(&["/a/x", "s3://b/c", "/f"]));
        assert_eq!(both, roots(&["s3://b/c/d", "/a/x"]));
        assert_eq!(both.narrowed_to(&Roots::default()), both);
        assert!(!roots(&["/a"]).narrowed_to(&roots(&["/ab"])).allow("/ab"));
        let hiding = roots(&["/a", "/a/store/shown"]).hiding(vec!["/a/store".into()]);
        assert!(
            hiding.allow("/a/data")
                && hiding.allow("/a/store/shown/x")
                && !hiding.allow("/a/store/x")
        );
        assert!(!hiding.narrowed_to(&roots(&["/a/store"])).allow("/a/store/x"));
    }
}
