//! Where a cluster's secret is kept.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use willis_proto::{SECRET_VARIABLE, Secret, random_name};
use willis_store::{Folder, Roots};

use super::arguments::SecretSource;

fn path(source: &SecretSource) -> anyhow::Result<PathBuf> {
    let configuration = || {
        let named = std::env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty());
        named.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".config")))
    };
    let path = source.secret_file.clone().or_else(|| Some(configuration()?.join("willis/secret")));
    Ok(std::path::absolute(path.context("there is no home folder; give --secret-file")?)?)
}

/// The real path of the secret's file, unless the environment holds the secret.
pub fn file(source: &SecretSource) -> anyhow::Result<Option<String>> {
    let real = || Ok(path(source)?.canonicalize()?.to_string_lossy().into());
    std::env::var_os(SECRET_VARIABLE).is_none().then(real).transpose()
}

pub fn read(source: &SecretSource) -> anyhow::Result<Secret> {
    if let Some(text) = std::env::var_os(SECRET_VARIABLE) {
        return Secret::new(&text.to_string_lossy()).context(SECRET_VARIABLE);
    }
    let path = path(source)?;
    let secret =
        std::fs::read_to_string(&path).map_err(Into::into).and_then(|text| Secret::new(&text));
    let secret = secret.with_context(|| format!("the cluster's secret, {}", path.display()))?;
    if path.metadata()?.permissions().mode() & 0o004 != 0 {
        tracing::warn!("every user of this machine may read {}; chmod 600 it", path.display());
    }
    Ok(secret)
}

pub fn read_or_make(source: &SecretSource, store: Option<&Folder>) -> anyhow::Result<Secret> {
    if std::env::var_os(SECRET_VARIABLE).is_none() {
        let path = path(source)?;
        let folder = path.parent().context("--secret-file names no file")?;
        if let Some(store) = store {
            let is_inside =
                Roots::new(&[store.to_string()])?.open(&folder.to_string_lossy()).is_ok();
            ensure!(
                !is_inside,
                "{} is in the store, which every worker reads; keep the secret elsewhere",
                path.display()
            );
        }
        if !path.exists() {
            make(folder, &path)
                .with_context(|| format!("cannot write a secret to {}", path.display()))?;
            tracing::info!(
                "made a new secret in {}; tokens work only with a coordinator that has it",
                path.display()
            );
        }
    }
    read(source)
}

/// Whole or not at all, and for its owner alone.
fn make(folder: &Path, path: &Path) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{}{}", random_name(), random_name())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != std::io::ErrorKind::AlreadyExists => {
            Err(failure.error)
        }
        _ => Ok(()),
    }
}
