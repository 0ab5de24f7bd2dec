//! From a path or URL to a client.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use object_store::aws::AmazonS3ConfigKey;
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::local::LocalFileSystem;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};

use crate::credentials::s3_from_env;

/// The client's default limits a whole transfer to 30 s, which fails healthy large ones. The
/// limit on silence also covers the time that an upload takes.
const TIMEOUTS: [(ClientConfigKey, &str); 2] =
    [(ClientConfigKey::Timeout, "2h"), (ClientConfigKey::ReadTimeout, "5m")];

/// An address as typed in a file in `base`: URLs and absolute paths stay, `~` is `home`,
/// and other paths start at `base`.
pub fn resolve_address(address: &str, base: &Path, home: Option<&Path>) -> String {
    if address.contains("://") {
        return address.into();
    }
    let path = match (Path::new(address).strip_prefix("~"), home) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => base.join(address),
    };
    path.to_string_lossy().into()
}

/// A client and the folder's place within it.
pub(crate) struct Connection {
    pub client: Arc<dyn ObjectStore>,
    /// What stands before the key in a full address: `s3://bucket`, or nothing for local paths.
    pub origin: String,
    pub key: String,
}

pub(crate) fn connect(address: &str) -> Result<Connection, Box<dyn std::error::Error>> {
    let Some((scheme, rest)) = address.split_once("://") else {
        let path = real_path(&std::path::absolute(address)?)?;
        if path.is_file() {
            return Err("it is a file, not a folder".into());
        }
        return Ok(Connection {
            client: Arc::new(LocalFileSystem::new().with_fsync(true)),
            origin: String::new(),
            key: path.to_str().ok_or("the path is not valid Unicode")?.into(),
        });
    };
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
    let origin = format!("{scheme}://{bucket}");
    macro_rules! client {
        ($builder:expr, $key:ident) => {{
            let retry = RetryConfig { max_retries: 6, ..RetryConfig::default() };
            let mut builder = $builder.with_url(&origin).with_retry(retry);
            for (timeout, value) in TIMEOUTS {
                builder = builder.with_config($key::Client(timeout), value);
            }
            Arc::new(builder.build()?)
        }};
    }
    let client: Arc<dyn ObjectStore> = match scheme {
        "s3" => client!(s3_from_env(&origin)?, AmazonS3ConfigKey),
        "gs" => client!(GoogleCloudStorageBuilder::from_env(), GoogleConfigKey),
        "az" => client!(MicrosoftAzureBuilder::from_env(), AzureConfigKey),
        _ => return Err("give a folder, or an s3://, gs:// or az:// URL".into()),
    };
    Ok(Connection { client, origin, key: key.into() })
}

/// Resolves links and `..` in a path whose last parts need not exist yet.
fn real_path(path: &Path) -> std::io::Result<PathBuf> {
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(error), Some(parent), Some(name)) if error.kind() == std::io::ErrorKind::NotFound => {
            Ok(real_path(parent)?.join(name))
        }
        (outcome, ..) => outcome,
    }
}
