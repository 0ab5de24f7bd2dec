//! The gRPC service that workers join.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Context;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::transport::server::TcpIncoming;
use tonic::{Request, Response, Status, Streaming};
use willis_proto::worker_message::Body;
use willis_proto::workers_server::{Workers, WorkersServer};
use willis_proto::{self as proto, Hello, Order, WorkerMessage, order};

/// A worker that has joined. Whoever holds it gives the orders, and dropping it dismisses it.
pub(crate) struct Worker {
    pub hello: Hello,
    /// Never long: a worker has one run, or a few cases, at a time.
    orders: mpsc::UnboundedSender<Result<Order, Status>>,
    messages: Streaming<WorkerMessage>,
}

impl Worker {
    /// A worker that is gone shows when its answer is awaited.
    pub fn send(&self, body: order::Body) {
        let _ = self.orders.send(Ok(Order { body: Some(body) }));
    }

    /// The next message; the worker's failure or loss is an error. Safe to cancel.
    pub async fn receive(&mut self) -> anyhow::Result<Body> {
        let name = &self.hello.name;
        match self.messages.message().await {
            Ok(Some(WorkerMessage { body: Some(Body::Failure(failure)) })) => {
                anyhow::bail!("{name}: {}", failure.message)
            }
            Ok(Some(WorkerMessage { body: Some(body) })) => Ok(body),
            _ => anyhow::bail!(
                "{name} ended or stopped answering; run the same command again to resume"
            ),
        }
    }
}

/// Listens on loopback until it is dropped.
pub(crate) struct Server {
    pub address: SocketAddr,
    /// What a worker must present. Other users of the machine can reach the port too.
    pub token: String,
    pub joined: mpsc::Receiver<Worker>,
    _shutdown: DropGuard,
}

impl Server {
    pub fn start() -> anyhow::Result<Self> {
        let incoming =
            TcpIncoming::bind((Ipv4Addr::LOCALHOST, 0).into()).context("cannot listen")?;
        let (address, token) = (incoming.local_addr()?, crate::secret()?);
        let (arrivals, joined) = mpsc::channel(1);
        let door = Door { credentials: blake3::hash(proto::bearer(&token).as_bytes()), arrivals };
        let shutdown = CancellationToken::new();
        let serving = tonic::transport::Server::builder()
            .http2_keepalive_interval(Some(proto::PING_INTERVAL))
            .http2_keepalive_timeout(Some(proto::PING_TIMEOUT))
            .add_service(WorkersServer::new(door))
            .serve_with_incoming_shutdown(
                incoming.with_nodelay(Some(true)),
                shutdown.clone().cancelled_owned(),
            );
        tokio::spawn(serving);
        Ok(Self { address, token, joined, _shutdown: shutdown.drop_guard() })
    }
}

struct Door {
    /// Hashes compare in constant time.
    credentials: blake3::Hash,
    arrivals: mpsc::Sender<Worker>,
}

#[tonic::async_trait]
impl Workers for Door {
    type JoinStream = UnboundedReceiverStream<Result<Order, Status>>;

    async fn join(
        &self,
        request: Request<Streaming<WorkerMessage>>,
    ) -> Result<Response<Self::JoinStream>, Status> {
        let presented =
            request.metadata().get(proto::TOKEN_KEY).map(|value| blake3::hash(value.as_bytes()));
        if presented != Some(self.credentials) {
            return Err(Status::unauthenticated("the token is missing or wrong"));
        }
        let mut messages = request.into_inner();
        let Some(WorkerMessage { body: Some(Body::Hello(hello)) }) = messages.message().await?
        else {
            return Err(Status::invalid_argument("a worker opens with Hello"));
        };
        let (orders, stream) = mpsc::unbounded_channel();
        let arrival = self.arrivals.send(Worker { hello, orders, messages }).await;
        arrival.map_err(|_| Status::unavailable("the study is over"))?;
        Ok(Response::new(UnboundedReceiverStream::new(stream)))
    }
}

#[cfg(test)]
mod tests {
    use willis_proto::workers_client::WorkersClient;

    use super::*;

    #[tokio::test]
    async fn only_the_token_opens_the_door() {
        let mut server = Server::start().unwrap();
        let mut client =
            WorkersClient::connect(format!("http://{}", server.address)).await.unwrap();
        let mut join = async |token: Option<&str>| {
            let hello = WorkerMessage { body: Some(Body::Hello(Hello::default())) };
            let mut request = Request::new(tokio_stream::once(hello));
            if let Some(token) = token {
                request
                    .metadata_mut()
                    .insert(proto::TOKEN_KEY, proto::bearer(token).parse().unwrap());
            }
            client.join(request).await.map(drop).map_err(|status| status.code())
        };
        assert_eq!(join(None).await, Err(tonic::Code::Unauthenticated));
        assert_eq!(join(Some("guess")).await, Err(tonic::Code::Unauthenticated));
        assert!(server.joined.is_empty());
        assert_eq!(join(Some(&server.token)).await, Ok(()));
        assert!(server.joined.recv().await.is_some());
    }
}
