//! S3 credentials that have to be fetched: a machine's role, or a workload's identity.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey, AwsCredential, AwsCredentialProvider};
use object_store::{ClientConfigKey, CredentialProvider, Error, Result, RetryConfig};

/// For each of two tries. Under the limits of a transfer, a user who has no role would wait for minutes.
const TIMEOUT: &str = "3s";

/// Once this process has had credentials, a failure to renew them is an outage.
static HAS_HAD_ANY: AtomicBool = AtomicBool::new(false);

#[derive(Debug)]
struct Fetched {
    provider: AwsCredentialProvider,
    bucket: String,
}

/// The environment's settings for a bucket's URL.
pub(crate) fn s3_from_env(bucket: &str) -> Result<AmazonS3Builder> {
    let builder = AmazonS3Builder::from_env();
    if builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_some() {
        return Ok(builder);
    }
    let impatient = builder
        .clone()
        .with_url(bucket)
        .with_retry(RetryConfig { max_retries: 1, ..RetryConfig::default() })
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), TIMEOUT);
    let provider = impatient.build()?.credentials().clone();
    Ok(builder.with_credentials(Arc::new(Fetched { provider, bucket: bucket.into() })))
}

#[async_trait::async_trait]
impl CredentialProvider for Fetched {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> Result<Arc<AwsCredential>> {
        match self.provider.get_credential().await {
            Ok(credential) => {
                HAS_HAD_ANY.store(true, Ordering::Relaxed);
                Ok(credential)
            }
            Err(error) if HAS_HAD_ANY.load(Ordering::Relaxed) => Err(error),
            Err(error) => Err(Error::Unauthenticated {
                path: self.bucket.clone(),
                source: format!(
                    "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for \
                     a public bucket; ~/.aws is not read. Asking for a role has failed too: {error}"
                )
                .into(),
            }),
        }
    }
}
