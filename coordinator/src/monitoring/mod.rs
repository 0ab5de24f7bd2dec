//! How studies are followed from outside: the dashboard with its JSON API, Prometheus's metrics, and
//! MLflow. None of it has a say in training, or keeps that waiting.

mod dashboard;
mod metrics;
mod mlflow;
mod studies;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use willis_proto::LogLine;

use self::dashboard::Dashboard;
use self::metrics::Metrics;
pub use self::mlflow::Mlflow;
pub(crate) use self::studies::{Single, Studies};
use crate::records::Superseded;
use crate::server::Gate;

/// What a coordinator shows, and to whom it reports.
pub struct Monitoring {
    /// For the dashboard, its API, `/healthz` and `/metrics`.
    pub http: Option<Http>,
    /// A tracking server.
    pub mlflow: Option<Mlflow>,
    /// This process's log lines that concern a study.
    pub logs: mpsc::Receiver<LogLine>,
}

/// The HTTP server, which has no TLS.
pub struct Http {
    listener: TcpListener,
    /// Whether other hosts may use the dashboard, because a proxy encrypts their traffic.
    pub is_behind_tls: bool,
    /// Whether `/metrics`, which needs no token, names the runs in training.
    pub metrics_by_run: bool,
    /// If given, it goes on after the work has ended, until this is cancelled.
    pub stay: Option<CancellationToken>,
}

impl Http {
    /// It answers once its coordinator has started.
    pub async fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        let listener = TcpListener::bind(address).await;
        let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
        Ok(Self { listener, is_behind_tls: false, metrics_by_run: false, stay: None })
    }

    /// Returns why it cannot go on.
    async fn serve(
        self,
        studies: Studies,
        gate: Arc<Gate>,
        mlflow: Option<&Mlflow>,
    ) -> anyhow::Error {
        let Self { listener, is_behind_tls, metrics_by_run: by_run, .. } = self;
        let serving = async {
            let metrics = Metrics { studies: studies.clone(), by_run, mlflow: mlflow.cloned() };
            let dashboard = Dashboard::new(studies, gate, listener.local_addr()?, is_behind_tls);
            let routes = (dashboard.routes())
                .route("/healthz", get(async || "ok\n"))
                .route("/metrics", get(move || metrics.clone().answer()));
            axum::serve(listener, routes.into_make_service_with_connect_info::<SocketAddr>()).await
        };
        serving.await.map_or_else(Into::into, |()| anyhow!("the HTTP server has stopped"))
    }
}

impl Monitoring {
    /// Shows the studies while `work` sees to them, and then reports how they have ended.
    pub(crate) async fn beside<T>(
        self,
        studies: &Studies,
        gate: Arc<Gate>,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let Self { http, mlflow, mut logs } = self;
        let stay = http.as_ref().and_then(|own| own.stay.clone());
        let [ended, displaced] = [(); 2].map(|()| CancellationToken::new());
        let working = async {
            let outcome = work.await;
            studies.end(outcome.as_ref().err());
            // Its successor reports from here on.
            if outcome.as_ref().is_err_and(|error| error.is::<Superseded>()) {
                displaced.cancel();
            }
            ended.cancel();
            outcome
        };
        let tracking = async {
            if let Some(mlflow) = &mlflow {
                tokio::select! {
                    biased;
                    () = displaced.cancelled() => {}
                    () = mlflow.follow(studies, &ended) => {}
                }
            }
        };
        let whole = async {
            let (outcome, ()) = tokio::join!(working, tracking);
            if let Some(stay) = stay.filter(|own| !own.is_cancelled()) {
                if let Err(error) = &outcome {
                    tracing::error!("{error:#}");
                }
                tracing::info!("the study has ended; the dashboard stays until Ctrl-C");
                stay.cancelled().await;
            }
            outcome
        };
        let serving = async {
            match http {
                Some(http) => http.serve(studies.clone(), gate, mlflow.as_ref()).await,
                None => std::future::pending().await,
            }
        };
        let logging = async {
            while let Some(line) = logs.recv().await {
                studies.log(line);
            }
            std::future::pending().await
        };
        tokio::select! {
            outcome = whole => outcome,
            error = serving => Err(error),
            error = logging => Err(error),
        }
    }
}
