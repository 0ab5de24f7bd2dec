//! The calls that workers make.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status, Streaming};
use willis_dataset::compute;
use willis_proto::worker_message::Body;
use willis_proto::workers_server::Workers;
use willis_proto::{
    Claims, Empty, JobDone, LogLine, Order, PROTOCOL, RunDescription, RunKey, Welcome,
    WorkerMessage, random_number,
};
use willis_store::Folder;

use super::gate::{Gate, caller};
use crate::monitoring::Studies;
use crate::pool::Cluster;

/// How long transfers may take to catch up once the store is back.
const AFTER_OUTAGE: Duration = Duration::from_secs(900);

#[derive(Clone)]
pub(crate) struct Door {
    pub cluster: Cluster,
    pub gate: Arc<Gate>,
    pub store: Folder,
    /// A file by which workers tell that they have that store, unless this process has started them.
    pub landmark: Option<String>,
    pub studies: Studies,
}

#[tonic::async_trait]
impl Workers for Door {
    type JoinStream = UnboundedReceiverStream<Result<Order, Status>>;

    async fn introduce(&self, _: Request<Empty>) -> Result<Response<Welcome>, Status> {
        let landmark = self.landmark.clone();
        Ok(Welcome { protocol: PROTOCOL, store: self.store.to_string(), landmark }.into())
    }

    async fn join(
        &self,
        request: Request<Streaming<WorkerMessage>>,
    ) -> Result<Response<Self::JoinStream>, Status> {
        let (claims, mut messages) = (caller(&request), request.into_inner());
        let Some(WorkerMessage { body: Some(Body::Hello(hello)) }) = messages.message().await?
        else {
            return Err(Status::invalid_argument("a worker opens with Hello"));
        };
        let (id, call, offer) =
            (hello.id, random_number(), hello.offer.clone().unwrap_or_default());
        let is_from_outside = self.landmark.is_some();
        if is_from_outside {
            tracing::info!(
                "{} has joined, with {} and build {}",
                offer.name,
                offer.model,
                offer.build
            );
        }
        if let Studies::Service(service) = &self.studies {
            service.note_device(&offer.device);
        }
        let (orders, stream) = mpsc::unbounded_channel();
        self.cluster.change().join(hello, claims.user.clone(), call, orders, Instant::now());
        let door = self.clone();
        tokio::spawn(async move {
            door.listen(messages, [id, call], &claims, &offer.name).await;
            let mut pool = door.cluster.change();
            if pool.is_connected(id, call) {
                pool.lose(id, "has ended");
            }
            if is_from_outside {
                tracing::info!("{} has left", offer.name);
            }
        });
        Ok(UnboundedReceiverStream::new(stream).into())
    }

    async fn describe(&self, request: Request<RunKey>) -> Result<Response<RunDescription>, Status> {
        let spec = self
            .cluster
            .look()
            .spec(request.get_ref())
            .ok_or_else(|| Status::not_found("no such run is queued"))?;
        Ok(RunDescription {
            run_json: compute(move || serde_json::to_vec(&spec()).expect("runs serialise")).await,
        }
        .into())
    }

    async fn deliver(&self, request: Request<JobDone>) -> Result<Response<Empty>, Status> {
        self.cluster.change().deliver(request.into_inner(), Instant::now());
        Ok(Empty {}.into())
    }
}

impl Door {
    /// Until the call ends, or the pool or the gate has done with it.
    async fn listen(
        &self,
        mut messages: Streaming<WorkerMessage>,
        [id, call]: [u64; 2],
        claims: &Claims,
        name: &str,
    ) {
        while let Ok(Some(WorkerMessage { body })) = messages.message().await
            && self.gate.check(claims).is_ok()
        {
            match body {
                Some(Body::Heartbeat(mut heartbeat)) => {
                    // No other worker would do better, and this one may hold hours of unsaved work.
                    heartbeat.is_overdue &=
                        !(heartbeat.awaits_store && willis_store::had_outage_within(AFTER_OUTAGE));
                    let mut pool = self.cluster.look();
                    if !pool.is_connected(id, call) {
                        return;
                    }
                    if pool.hear(id, heartbeat, Instant::now()) {
                        self.cluster.wake();
                    }
                }
                Some(Body::Course(course)) => self.cluster.look().take_course(id, course),
                Some(Body::Log(line)) => {
                    self.studies.log(LogLine { worker: Some(name.into()), ..line })
                }
                _ => {}
            }
        }
    }
}
