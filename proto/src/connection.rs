//! Reaching a coordinator.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint, Uri};
use tonic::{Request, Status};

use crate::secret::{TLS_NAME, trust_anchor};
use crate::{PING_INTERVAL, PING_TIMEOUT, TOKEN_KEY, Token};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Connects when it is used, and sends the token with every call.
pub type Connection = InterceptedService<Channel, Bearer>;

/// Where a coordinator is, and how to prove oneself to it.
#[derive(Clone)]
pub struct Address {
    endpoint: Endpoint,
    bearer: Bearer,
}

#[derive(Clone)]
pub struct Bearer(AsciiMetadataValue);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(TOKEN_KEY, self.0.clone());
        Ok(request)
    }
}

impl Address {
    /// Without a scheme, `url` has TLS unless it is on loopback.
    pub fn new(url: &str, token: &Token) -> anyhow::Result<Self> {
        let uri: Uri = url.trim().parse().with_context(|| format!("{url:?} is not a URL"))?;
        let (Some(authority), Some(host), Some(_)) = (uri.authority(), uri.host(), uri.port())
        else {
            bail!("{url:?} needs a host and a port, like https://HOST:7457");
        };
        let is_loopback = host == "localhost"
            || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
        let scheme = uri.scheme_str().unwrap_or(if is_loopback { "http" } else { "https" });
        ensure!(
            scheme == "https" || scheme == "http" && is_loopback,
            "{url} would send the token unencrypted; off loopback a coordinator is at https://{authority}"
        );
        let mut endpoint = Endpoint::from_shared(format!("{scheme}://{authority}"))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT);
        if scheme == "https" {
            let tls = ClientTlsConfig::new().domain_name(TLS_NAME).timeout(PING_TIMEOUT);
            endpoint =
                endpoint.tls_config(tls.trust_anchor(trust_anchor(&token.coordinator_key)))?;
        }
        let mut bearer: AsciiMetadataValue = format!("Bearer {}", token.reveal()).parse()?;
        bearer.set_sensitive(true);
        Ok(Self { endpoint, bearer: Bearer(bearer) })
    }

    /// A new one.
    pub fn connection(&self) -> Connection {
        InterceptedService::new(self.endpoint.connect_lazy(), self.bearer.clone())
    }

    /// As `HOST:PORT`.
    pub fn host_and_port(&self) -> &str {
        self.endpoint.uri().authority().expect("it was checked").as_str()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.endpoint.uri().to_string().trim_end_matches('/'))
    }
}

/// A failed call in words: the coordinator's own, or those of the deepest cause.
pub fn explain(status: &Status, address: &Address) -> String {
    let causes = std::iter::successors(std::error::Error::source(status), |cause| cause.source());
    let Some(cause) = causes.last().map(ToString::to_string) else {
        return status.message().into();
    };
    let hint = match address.endpoint.uri().scheme_str() {
        _ if cause.contains("certificate") => {
            "; it does not have the secret that the token was made with"
        }
        Some("https") if cause.contains("corrupt message") => {
            "; one that listens on loopback alone is at http://"
        }
        Some("http") if status.code() != tonic::Code::Unavailable => {
            "; if it listens beyond loopback, it is at https://"
        }
        _ => "",
    };
    format!("no answer from a coordinator at {address}: {cause}{hint}")
}
