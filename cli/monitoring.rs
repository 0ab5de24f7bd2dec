//! The flags for the dashboard, the metrics and MLflow.

use std::net::SocketAddr;

use anyhow::Context;
use clap::Args;
use willis_coordinator::{Http, Mlflow};

/// The variable that MLflow's own client reads.
const URI_VARIABLE: &str = "MLFLOW_TRACKING_URI";

#[derive(Args)]
#[command(next_help_heading = "Monitoring")]
pub struct Web {
    /// Serve the dashboard, its API, /metrics and /healthz here, over plain HTTP [default for train: any port on loopback]
    #[arg(long, value_name = "ADDR", value_parser = crate::service::socket)]
    pub http: Option<SocketAddr>,
    /// Let other hosts use the dashboard, because they come through a proxy with TLS
    #[arg(long, requires = "http")]
    pub http_behind_tls: bool,
    /// Have /metrics, which needs no token, name each run in training and give its curves
    #[arg(long, requires = "http")]
    pub metrics_by_run: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Monitoring")]
pub struct Tracking {
    /// Track studies on this MLflow server [default: MLFLOW_TRACKING_URI]
    #[arg(long, value_name = "URL")]
    pub mlflow: Option<String>,
}

impl Web {
    pub async fn bind(&self, address: SocketAddr) -> anyhow::Result<Http> {
        let mut http = Http::bind(address).await.context("--http")?;
        (http.is_behind_tls, http.metrics_by_run) = (self.http_behind_tls, self.metrics_by_run);
        Ok(http)
    }
}

impl Tracking {
    pub fn server(&self) -> anyhow::Result<Option<Mlflow>> {
        if let Some(uri) = &self.mlflow {
            return Mlflow::new(uri).map(Some).context("--mlflow");
        }
        // It may be meant for other programs, which also take folders and databases.
        let uri = std::env::var(URI_VARIABLE).ok().filter(|uri| !uri.is_empty());
        let warn = |error: &_| tracing::warn!("{URI_VARIABLE} is ignored: {error:#}");
        Ok(uri.and_then(|uri| Mlflow::new(&uri).inspect_err(warn).ok()))
    }
}
