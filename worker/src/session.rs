//! A worker's connection to its coordinator, made again whenever it breaks.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use tokio::sync::{OnceCell, mpsc};
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Code, Status};
use willis_dataset::CaseCache;
use willis_proto::worker_message::Body;
use willis_proto::{
    Empty, HEARTBEAT_INTERVAL, Hello, LogLine, Offer, PROTOCOL, Welcome, WorkerMessage, explain,
    order, random_number,
};
use willis_store::Folder;

use crate::board::{Board, Duty};
use crate::{Options, Workplace, duty, jobs};

const RETRY_INTERVAL: Duration = Duration::from_millis(300);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// Messages that may wait for the coordinator. More are dropped: the next heartbeat says it all.
const OUTBOX_CAPACITY: usize = 256;

/// Returns why the worker cannot go on.
pub async fn attend(
    options: Arc<Options>,
    board: Arc<Board>,
    workplace: &OnceCell<Arc<Workplace>>,
    mut logs: mpsc::Receiver<LogLine>,
) -> anyhow::Error {
    let (id, mut warned) = (random_number(), None::<Instant>);
    loop {
        let session = async {
            let welcome = options.client().introduce(Empty {}).await?.into_inner();
            ensure!(
                welcome.protocol == PROTOCOL,
                "the coordinator speaks protocol {}, and this build {PROTOCOL}; give both the same release",
                welcome.protocol
            );
            let workplace =
                workplace.get_or_try_init(|| move_in(&options, &board, &welcome)).await?;
            ensure!(
                Folder::open(&welcome.store)?.to_string() == workplace.store.to_string(),
                "the coordinator has moved to the store {}; start this worker again",
                welcome.store
            );
            warned = None;
            serve(workplace, id, &mut logs).await
        };
        let Err(error) = session.await;
        let status = match error.downcast::<Status>() {
            Ok(status) => status,
            Err(error) => return error,
        };
        let reason = explain(&status, &options.coordinator);
        if matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied) {
            return anyhow!(reason);
        }
        if warned.is_none_or(|then| then.elapsed() > WARNING_INTERVAL) {
            tracing::warn!("{reason}; trying again");
            warned = Some(Instant::now());
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// Opens the store and starts the training thread.
async fn move_in(
    options: &Arc<Options>,
    board: &Arc<Board>,
    welcome: &Welcome,
) -> anyhow::Result<Arc<Workplace>> {
    let store = Folder::open(&welcome.store)?;
    if let Some(landmark) = &welcome.landmark {
        store
            .read(landmark)
            .await
            .context("a worker needs the coordinator's store, at the same path or URL")?;
    }
    let listen = match options.listen {
        Some(address) => address,
        None => address_towards(options.coordinator.host_and_port())
            .await
            .context("cannot find this machine's address; give --listen")?,
    };
    let workplace = Arc::new(Workplace {
        options: options.clone(),
        board: board.clone(),
        desk: jobs::Desk::default(),
        fitness: Default::default(),
        cache: CaseCache::new(store.clone(), options.cache_bytes),
        store,
        ring_listener: TcpListener::bind(listen)
            .with_context(|| format!("cannot listen on {listen}"))?,
    });
    duty::start(workplace.clone())?;
    Ok(workplace)
}

/// This machine's end of the route to a host. Connecting a datagram socket sends nothing.
async fn address_towards(host_and_port: &str) -> anyhow::Result<SocketAddr> {
    let route = |peer: SocketAddr| {
        let any = if peer.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let socket = UdpSocket::bind(SocketAddr::new(any, 0)).ok()?;
        socket.connect(peer).ok()?;
        Some(SocketAddr::new(socket.local_addr().ok()?.ip(), 0))
    };
    tokio::net::lookup_host(host_and_port)
        .await?
        .find_map(route)
        .context("there is no route to the coordinator")
}

async fn offer(workplace: &Workplace) -> anyhow::Result<Offer> {
    let (options, mut own) = (&workplace.options, workplace.ring_listener.local_addr()?);
    if own.ip().is_unspecified() && options.advertise.is_none() {
        own.set_ip(address_towards(options.coordinator.host_and_port()).await?.ip());
    }
    Ok(Offer {
        name: options.name.clone(),
        build: options.build.clone(),
        device: options.compute.kind().to_string(),
        model: options.compute.inspect()?.0,
        threads: options.threads as u32,
        precisions: options.compute.precisions().iter().map(|own| own.name().into()).collect(),
        ring_address: options.advertise.clone().unwrap_or_else(|| own.to_string()),
    })
}

/// One call, until it breaks. Its jobs end with it; its run does not.
async fn serve(
    workplace: &Arc<Workplace>,
    id: u64,
    logs: &mut mpsc::Receiver<LogLine>,
) -> anyhow::Result<std::convert::Infallible> {
    let (options, board) = (&workplace.options, &workplace.board);
    let (outbox, messages) = mpsc::channel(OUTBOX_CAPACITY);
    let send = |body| drop(outbox.try_send(WorkerMessage { body: Some(body) }));
    send(Body::Hello(Hello {
        id,
        offer: Some(offer(workplace).await?),
        heartbeat: Some(board.heartbeat(0)),
    }));
    let mut orders = options.client().join(ReceiverStream::new(messages)).await?.into_inner();
    tracing::debug!("joined the coordinator at {}", options.coordinator);

    let (mut pulse, mut posted) = (tokio::time::interval(HEARTBEAT_INTERVAL), 0);
    pulse.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let (courier, mut jobs) = (options.client(), JoinSet::new());
    loop {
        tokio::select! {
            order = orders.message() => {
                let duty = match order?.and_then(|order| order.body) {
                    Some(order::Body::Assign(order)) => Duty::Train(order),
                    Some(order::Body::Release(order)) => Duty::Release { save: order.save },
                    Some(order::Body::DoJob(order)) => {
                        let (workplace, mut courier) = (workplace.clone(), courier.clone());
                        jobs.spawn(async move { courier.deliver(jobs::answer(&workplace, id, order).await).await });
                        continue;
                    }
                    None => return Err(Status::unavailable("the coordinator has closed the call").into()),
                };
                posted += 1;
                board.post(duty);
            }
            Some(delivered) = jobs.join_next() => drop(delivered??),
            Some(line) = logs.recv() => send(Body::Log(line)),
            () = board.changed.notified() => send(Body::Heartbeat(board.heartbeat(posted))),
            _ = pulse.tick() => {
                send(Body::Heartbeat(board.heartbeat(posted)));
                board.take_course().map(Body::Course).into_iter().for_each(send);
                if jobs.is_empty() {
                    workplace.desk.put_model_away();
                }
            }
        }
    }
}
