//! The gRPC server.

mod api;
mod door;
mod gate;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use tonic::service::interceptor::InterceptedService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Identity, ServerTlsConfig};
use willis_proto::coordinator_server::CoordinatorServer;
use willis_proto::workers_server::WorkersServer;
use willis_proto::{
    DESCRIPTORS, MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES, PING_INTERVAL, PING_TIMEOUT,
};

pub(crate) use self::api::Api;
pub(crate) use self::door::Door;
pub(crate) use self::gate::Gate;

/// On a thread of its own, so that it keeps no heartbeat waiting, and ends even if its caller hangs up.
pub(crate) async fn apart<T: Send + 'static>(work: impl AsyncFnOnce() -> T + Send + 'static) -> T {
    willis_dataset::compute(move || tokio::runtime::Handle::current().block_on(work())).await
}

/// Has TLS unless it listens on loopback alone.
pub(crate) struct Server(TcpIncoming);

impl Server {
    pub fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        let incoming =
            TcpIncoming::bind(address).with_context(|| format!("cannot listen on {address}"))?;
        Ok(Self(incoming.with_nodelay(Some(true))))
    }

    pub fn url(&self) -> anyhow::Result<String> {
        let address = self.0.local_addr()?;
        Ok(format!("{}://{address}", if address.ip().is_loopback() { "http" } else { "https" }))
    }

    /// Returns why it cannot go on.
    pub async fn run(self, gate: Arc<Gate>, door: Door, api: Option<Api>) -> anyhow::Error {
        let serving = async {
            let mut builder = tonic::transport::Server::builder()
                .http2_keepalive_interval(Some(PING_INTERVAL))
                .http2_keepalive_timeout(Some(PING_TIMEOUT));
            if !self.0.local_addr()?.ip().is_loopback() {
                let [certificate, key] = gate.secret.certificate()?;
                let tls = ServerTlsConfig::new().identity(Identity::from_pem(certificate, key));
                builder = builder.tls_config(tls.timeout(PING_TIMEOUT))?;
            }
            let reflection = || {
                tonic_reflection::server::Builder::configure()
                    .register_encoded_file_descriptor_set(DESCRIPTORS)
                    .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            };
            let api = api.map(|api| {
                CoordinatorServer::new(api).max_decoding_message_size(MAX_REQUEST_BYTES)
            });
            let workers = WorkersServer::new(door).max_decoding_message_size(MAX_MESSAGE_BYTES);
            builder
                .add_service(tonic_health::server::health_reporter().1)
                .add_service(InterceptedService::new(
                    reflection().build_v1()?,
                    gate.guard(|_| true),
                ))
                .add_service(InterceptedService::new(
                    reflection().build_v1alpha()?,
                    gate.guard(|_| true),
                ))
                .add_service(InterceptedService::new(
                    workers,
                    gate.guard(|role| role == willis_proto::Role::Worker),
                ))
                .add_optional_service(
                    api.map(|api| InterceptedService::new(api, gate.guard(|_| true))),
                )
                .serve_with_incoming(self.0)
                .await?;
            anyhow::Ok(())
        };
        serving.await.err().unwrap_or_else(|| anyhow!("the server has stopped"))
    }
}
