//! The web dashboard and its JSON API.
//!
//! Each view is one value. Below `/api/v1` it is answered as JSON, and below `/pages` as HTML, which
//! the script of the one real page fetches again and again.

mod access;
mod archive;
mod case;
mod cases;
mod cluster;
mod comparison;
mod run;
mod study;
mod widgets;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{Html, IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router, middleware};
use maud::ToHtml;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tonic::{Code, Status};
use willis_proto::Claims;

use self::access::Access;
use self::archive::Archive;
use super::Studies;
use crate::server::{Gate, apart};

/// Otherwise each look during an outage of the store would hold a thread until its end.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) struct Dashboard {
    studies: Studies,
    access: Access,
    archive: Archive,
    scans: case::Scans,
}

/// A request by someone who may read.
struct Visit {
    dashboard: Arc<Dashboard>,
    caller: Claims,
}

#[derive(Clone, Copy)]
enum Form {
    Json,
    Html,
}

/// The service's answer to a call that it refuses, as HTTP has it.
struct Refusal(Status);

impl Dashboard {
    /// Logs where it is.
    pub fn new(
        studies: Studies,
        gate: Arc<Gate>,
        address: SocketAddr,
        is_behind_tls: bool,
    ) -> Arc<Self> {
        // Nobody has a token for the secret that `train` makes.
        let has_codes = matches!(studies, Studies::Single(_));
        let access = Access::new(gate, address, is_behind_tls, has_codes);
        Arc::new(Self { studies, access, archive: Archive::default(), scans: Default::default() })
    }

    pub fn routes(self: Arc<Self>) -> Router {
        let views = Router::new()
            .route("/cluster", view(cluster::view))
            .route("/studies/{study}", view(study::view))
            .route("/studies/{study}/comparison", view(comparison::view))
            .route("/studies/{study}/runs/{model}/{fold}/{seed}", view(run::view))
            .route("/studies/{study}/cases", view(cases::view))
            .route("/studies/{study}/cases/{fold}/{case}", view(case::view))
            .route("/studies/{study}/cases/{fold}/{case}/{plane}/{slice}", view(case::slice));
        let file =
            |kind, text: &'static str| get(move || async move { ([(CONTENT_TYPE, kind)], text) });
        Router::new()
            .route("/", file("text/html; charset=utf-8", include_str!("index.html")))
            .route("/dashboard.js", file("text/javascript", include_str!("dashboard.js")))
            .route("/dashboard.css", file("text/css", include_str!("dashboard.css")))
            .route("/report.css", file("text/css", willis_report::STYLE))
            .route("/session", post(access::sign_in))
            .route("/actions/{study}/{action}", post(act))
            .nest("/api/v1", views.clone().layer(Extension(Form::Json)))
            .nest("/pages", views.layer(Extension(Form::Html)))
            .fallback(async || Refusal(Status::not_found("there is no such page")))
            .layer(middleware::from_fn_with_state(self.clone(), access::guard))
            .with_state(self)
    }
}

/// `make` takes the parts of the path.
fn view<P: DeserializeOwned + Send + 'static, V: ToHtml + Serialize>(
    make: impl AsyncFn(&Visit, P) -> Result<V, Status> + Copy + Send + Sync + 'static,
) -> MethodRouter<Arc<Dashboard>> {
    get(
        move |visit: Visit,
              Extension(form): Extension<Form>,
              path: Result<Path<P>, PathRejection>| {
            apart(async move || {
                let Path(path) =
                    path.map_err(|error| Status::invalid_argument(error.body_text()))?;
                let view = tokio::time::timeout(PATIENCE, make(&visit, path)).await;
                let view = view
                    .map_err(|_| Status::unavailable("the store or the data does not answer"))??;
                Ok::<_, Refusal>(match form {
                    Form::Json => as_json(&view),
                    Form::Html => Html(view.to_html().into_string()).into_response(),
                })
            })
        },
    )
}

async fn act(
    visit: Visit,
    Path((study, action)): Path<(String, String)>,
) -> Result<StatusCode, Refusal> {
    let Visit { dashboard, caller } = visit;
    let acting = apart(async move || {
        let revision = dashboard.studies.to_read(&caller, &study)?;
        match &*action {
            _ if !caller.role.may_write() => Err(caller.role.refusal()),
            "cancel" => revision.cancel(&caller).await,
            "resume" => revision.resume(&caller).await,
            _ => Err(Status::not_found(format!("there is no action {action:?}"))),
        }
    });
    Ok(acting.await.map(|()| StatusCode::NO_CONTENT)?)
}

fn as_json(value: &impl Serialize) -> Response {
    let text = serde_json::to_string(value).expect("it has only text for keys");
    ([(CONTENT_TYPE, "application/json")], text).into_response()
}

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let code = match self.0.code() {
            Code::InvalidArgument => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::CONFLICT,
        };
        (code, as_json(&json!({ "error": self.0.message() }))).into_response()
    }
}
