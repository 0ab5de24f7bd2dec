//! A worker: it joins a coordinator and does as it is told, until the coordinator closes the call
//! or disappears. [`predict`] applies a model without any coordinator.

mod checkpoint;
mod jobs;
mod loader;
mod outbox;
pub mod predict;
mod run;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Context;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;
use tonic::transport::Endpoint;
use willis_dataset::CaseCache;
use willis_engine::Compute;
use willis_proto::worker_message::Body;
use willis_proto::workers_client::WorkersClient;
use willis_proto::{self as proto, Order, order};
use willis_store::Folder;

use self::jobs::Desk;
use self::outbox::Outbox;

/// Messages that may wait for the coordinator. Masks are sent in chunks, so this bounds memory.
const OUTBOX_CAPACITY: usize = 16;

/// Who a worker is, and whom it works for.
pub struct Options {
    /// The coordinator's URL.
    pub coordinator: String,
    /// What the coordinator asks of those who join.
    pub token: String,
    /// Shown in messages.
    pub name: String,
    /// The open device.
    pub compute: Compute,
    /// Its name in reports.
    pub device: String,
    /// The threads that it has.
    pub threads: usize,
    /// Makes the allocator hand freed memory back, so that one run's peak is not charged to the next.
    pub release_memory: fn(),
}

/// What all of a worker's tasks share.
struct Workplace {
    compute: Compute,
    release_memory: fn(),
    desk: Desk,
    store: Folder,
    cache: CaseCache,
    ring_listener: TcpListener,
    outbox: Outbox,
}

/// Works until the coordinator closes the call. Once `leave` is cancelled, runs are saved and
/// stopped, which makes the coordinator end the study.
pub async fn work(options: Options, leave: CancellationToken) -> anyhow::Result<()> {
    let ring_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen")?;
    let (sender, receiver) = mpsc::channel(OUTBOX_CAPACITY);
    let outbox = Outbox::new(sender);
    let hello = proto::Hello {
        name: options.name.clone(),
        threads: options.threads as u32,
        device: options.device.clone(),
        ring_address: ring_listener.local_addr()?.to_string(),
    };
    outbox.send(Body::Hello(hello)).await;
    let mut orders = join(&options, receiver)
        .await
        .with_context(|| format!("cannot join the coordinator at {}", options.coordinator))?;

    let Some(order::Body::Welcome(welcome)) = next(&mut orders).await? else { return Ok(()) };
    let store = Folder::open(&welcome.store)?;
    let cache = CaseCache::new(store.clone());
    let workplace = Workplace {
        compute: options.compute,
        release_memory: options.release_memory,
        desk: Desk::default(),
        store,
        cache,
        ring_listener,
        outbox,
    };
    obey(Arc::new(workplace), orders, leave).await
}

async fn join(
    options: &Options,
    messages: mpsc::Receiver<proto::WorkerMessage>,
) -> anyhow::Result<Streaming<Order>> {
    let channel = Endpoint::from_shared(options.coordinator.clone())?
        .http2_keep_alive_interval(proto::PING_INTERVAL)
        .keep_alive_timeout(proto::PING_TIMEOUT)
        .connect()
        .await?;
    let mut request = tonic::Request::new(ReceiverStream::new(messages));
    request.metadata_mut().insert(proto::TOKEN_KEY, proto::bearer(&options.token).parse()?);
    let mut client = WorkersClient::new(channel).max_decoding_message_size(proto::MAX_ORDER_BYTES);
    Ok(client.join(request).await?.into_inner())
}

async fn next(orders: &mut Streaming<Order>) -> anyhow::Result<Option<order::Body>> {
    let order = orders.message().await.map_err(|_| anyhow::anyhow!("lost the coordinator"))?;
    Ok(order.and_then(|order| order.body))
}

async fn obey(
    workplace: Arc<Workplace>,
    mut orders: Streaming<Order>,
    leave: CancellationToken,
) -> anyhow::Result<()> {
    // Of the current run.
    let mut stop = Arc::new(AtomicBool::new(false));
    loop {
        let order = tokio::select! {
            order = next(&mut orders) => order?,
            () = leave.cancelled(), if !stop.load(Ordering::Relaxed) => {
                Some(order::Body::StopRun(proto::StopRun {}))
            }
        };
        let (own, outbox) = (workplace.clone(), &workplace.outbox);
        match order {
            Some(order::Body::DoJob(order)) => {
                outbox.report(tokio::spawn(jobs::carry_out(own, order)))
            }
            Some(order::Body::StartRun(order)) => {
                stop = Arc::default();
                let stop = stop.clone();
                outbox.report(tokio::task::spawn_blocking(move || {
                    run::take_part(&own, &order, stop)
                }));
            }
            Some(order::Body::StopRun(_)) => stop.store(true, Ordering::Relaxed),
            Some(order::Body::Welcome(_)) => anyhow::bail!("the coordinator sent a second welcome"),
            None => return Ok(()),
        }
    }
}
