//! The service that a lab shares. All that it knows comes back from the store.

mod export;
mod garbage;
mod journal;
mod life;
mod logbook;
mod studies;
mod submission;

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::bail;
use futures::future::LocalBoxFuture;
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use willis_proto::{Claims, LogLine, Role, Secret};
use willis_store::{Digest, Folder, Roots};
use willis_study::{DeviceKind, Study};

use self::logbook::Logbook;
pub(crate) use self::studies::Record;
use crate::monitoring::{Monitoring, Studies};
use crate::pool::{Cluster, QUIET};
use crate::records::{Superseded, Term, read_all};
use crate::server::{Api, Door, Gate, Server};

const FOLDER: &str = "cluster";
const DRAINED: &str = "cluster/drained";
/// There once a GPU has joined, after which no study goes to a CPU unless it asks.
const GPU_MARK: &str = "cluster/gpu.json";
/// Between writing logs and measuring studies.
const CHORE_INTERVAL: Duration = Duration::from_secs(5);
/// A call's error travels in a header, and those are short.
const MAX_REFUSAL_BYTES: usize = 2500;

/// Compares a study's pretrained weights with its networks, which takes Burn.
pub type MatchPretrained = fn(&mut Study) -> LocalBoxFuture<'_, anyhow::Result<()>>;

/// What a coordinator is started with.
pub struct ServiceOptions {
    /// Holds all of its state.
    pub store: Folder,
    /// What studies may read.
    pub roots: Roots,
    /// For gRPC.
    pub listen: SocketAddr,
    /// Yields its TLS key, and checks its tokens.
    pub secret: Secret,
    /// A second place for revocations, so that they hold for any store that is served with the secret.
    pub beside_secret: Option<Folder>,
    /// See the type.
    pub match_pretrained: MatchPretrained,
    /// How it is followed from outside.
    pub monitoring: Monitoring,
}

pub(crate) struct Service {
    pub cluster: Cluster,
    pub term: Term,
    pub logbook: Logbook,
    store: Folder,
    roots: Roots,
    match_pretrained: MatchPretrained,
    studies: Mutex<BTreeMap<String, Arc<Record>>>,
    /// By study, so that its changes happen one after another.
    turns: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
    has_had_gpu: Arc<AtomicBool>,
    collecting: Arc<RwLock<()>>,
}

/// Serves until `stop` is cancelled, or a newer coordinator claims the store. Gangs train on.
pub async fn serve(options: ServiceOptions, stop: CancellationToken) -> anyhow::Result<()> {
    let ServiceOptions {
        store,
        roots,
        listen,
        secret,
        beside_secret,
        match_pretrained,
        monitoring,
    } = options;
    // First, because a coordinator that cannot listen must not displace one that does.
    let server = Server::bind(listen)?;
    willis_store::wait_out_outages();
    let opening = async {
        let service = Service::open(&store, roots, match_pretrained).await?;
        anyhow::Ok((service, Arc::new(Gate::open(secret, &store, beside_secret).await?)))
    };
    let Some(opened) = stop.run_until_cancelled(opening).await else {
        return Ok(());
    };
    let (service, gate) = opened?;
    tracing::info!("listening on {}, with the store {store}", server.url()?);

    let studies = Studies::Service(service.clone());
    let door = Door {
        cluster: service.cluster.clone(),
        gate: gate.clone(),
        store,
        landmark: Some(service.term.landmark()),
        studies: studies.clone(),
    };
    let api = Api { service: service.clone(), gate: gate.clone() };
    let work = async {
        tokio::select! {
            () = stop.cancelled() => Ok(()),
            () = service.term.superseded() => {
                bail!(Superseded(format!("a newer coordinator has taken over the store {}", service.store)))
            }
            error = server.run(gate.clone(), door, Some(api)) => Err(error),
            never = service.cluster.tend() => match never {},
            never = service.do_chores() => match never {},
        }
    };
    monitoring.beside(&studies, gate.clone(), work).await?;
    // The logs are not worth waiting out an outage.
    let _ = tokio::time::timeout(CHORE_INTERVAL, service.logbook.flush()).await;
    Ok(())
}

/// An error as the answer to a call.
pub(crate) fn refusal(error: impl Into<anyhow::Error>) -> Status {
    let error = error.into();
    let mut message = format!("{error:#}");
    if message.len() > MAX_REFUSAL_BYTES {
        message.truncate(message.floor_char_boundary(MAX_REFUSAL_BYTES));
        message += " …";
    }
    Status::failed_precondition(message)
}

impl Service {
    async fn open(
        store: &Folder,
        roots: Roots,
        match_pretrained: MatchPretrained,
    ) -> anyhow::Result<Arc<Self>> {
        let term = Term::claim(store, FOLDER.into()).await?;
        if term.is_first() {
            tracing::info!("no coordinator has served {store} before, so it has no studies yet");
        }
        let service = Arc::new(Self {
            cluster: Cluster::default(),
            term,
            logbook: Logbook::new(store.clone()),
            store: store.clone(),
            roots,
            match_pretrained,
            studies: Mutex::default(),
            turns: Mutex::default(),
            has_had_gpu: Arc::new(store.manifest::<bool>(GPU_MARK).await?.is_some().into()),
            collecting: Arc::default(),
        });
        let drained = read_all(store, DRAINED).await?;
        service.cluster.change().drained.extend::<Vec<(String, String)>>(drained);
        if service.recover().await? > 0 {
            service.cluster.change().quiet_until = Some(Instant::now() + QUIET);
        }
        Ok(service)
    }

    async fn do_chores(&self) -> std::convert::Infallible {
        loop {
            self.measure_studies().await;
            tokio::time::sleep(CHORE_INTERVAL).await;
            self.logbook.flush().await;
        }
    }

    /// Refuses a change if a newer coordinator would not know of it.
    pub async fn check_term(&self) -> Result<(), Status> {
        match self.term.is_superseded().await {
            true => Err(Status::unavailable("a newer coordinator has taken over; ask that one")),
            false => Ok(()),
        }
    }

    pub fn note_device(&self, device: &str) {
        if device == DeviceKind::Cuda.name() && !self.has_had_gpu.swap(true, Ordering::Relaxed) {
            let store = self.store.clone();
            tokio::spawn(async move {
                store.commit(GPU_MARK, &true).await.inspect_err(|error| tracing::warn!("{error}"))
            });
        }
    }

    pub fn log(&self, line: LogLine) {
        if self.record(&line.study).is_some_and(|record| !record.is_being_deleted()) {
            self.logbook.write(line);
        }
    }

    /// Whoever lends a worker, by the user of its token, may take it back. Returns whether it is free.
    pub async fn drain(&self, caller: &Claims, worker: &str, undo: bool) -> Result<bool, Status> {
        let mut named = self.cluster.look().workers(Instant::now());
        named.retain(|own| own.name == worker);
        let drainer = self.cluster.look().drained.get(worker).cloned();
        if named.is_empty() {
            return Err(Status::not_found(format!(
                "no worker is named {worker:?}; `willis status` lists them"
            )));
        }
        if caller.role != Role::Admin
            && drainer.as_ref() != Some(&caller.user)
            && named.iter().any(|own| own.owner != caller.user)
        {
            return Err(Status::permission_denied(format!(
                "only an admin, or the user of its token, can do that to {worker}"
            )));
        }
        let is_free =
            named.iter().all(|own| own.state == "idle" || own.state.starts_with("drained"));
        if drainer.is_some() != undo {
            return Ok(is_free);
        }
        self.check_term().await?;
        let name = format!("{DRAINED}/{}.json", Digest::of(worker.as_bytes()));
        if undo {
            self.store.delete(&name).await.map_err(refusal)?;
            self.cluster.change().drained.remove(worker);
        } else {
            let _ = self.store.commit(&name, &(worker, &caller.user)).await.map_err(refusal)?;
            self.cluster.change().drained.insert(worker.into(), caller.user.clone());
        }
        tracing::info!(
            "{} has {} {worker}",
            caller.user,
            if undo { "undrained" } else { "drained" }
        );
        Ok(false)
    }
}
