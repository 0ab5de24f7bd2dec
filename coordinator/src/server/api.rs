//! The calls that users make, and who may make which.

use std::sync::Arc;
use std::time::Instant;

use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};
use willis_proto::coordinator_server::Coordinator;
use willis_proto::revoke_request::Which;
use willis_proto::{
    Claims, DrainRequest, Drained, Empty, FileChunk, GarbageRequest, LogLine, LogsRequest,
    Overview, Reclaimed, RevokeRequest, Role, StudyRequest, StudyStatus, SubmitRequest, TokenInfo,
    Tokens,
};
use willis_study::Origin;

use super::gate::{Gate, Revocation, caller};
use crate::service::{Service, refusal};

type Answer<T> = Result<Response<T>, Status>;

const READERS: &[Role] = &[Role::Viewer, Role::Submitter, Role::Admin];
const WRITERS: &[Role] = &[Role::Submitter, Role::Admin];

pub(crate) struct Api {
    pub service: Arc<Service>,
    pub gate: Arc<Gate>,
}

/// The caller and the message, if the caller has one of these roles.
fn open<T>(request: Request<T>, roles: &[Role]) -> Result<(Claims, T), Status> {
    let claims = caller(&request);
    if !roles.contains(&claims.role) {
        let (role, needed) = (claims.role, roles[0]);
        return Err(Status::permission_denied(format!(
            "a token with the role {role} cannot do that; it takes {needed}"
        )));
    }
    Ok((claims, request.into_inner()))
}

impl Api {
    async fn apart<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(&Arc<Service>) -> Result<T, Status> + Send + 'static,
    ) -> Answer<T> {
        let service = self.service.clone();
        super::apart(async move || work(&service).await).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl Coordinator for Api {
    type GetLogsStream = tokio_stream::Iter<std::vec::IntoIter<Result<LogLine, Status>>>;
    type ExportStream = ReceiverStream<Result<FileChunk, Status>>;

    async fn submit(&self, request: Request<SubmitRequest>) -> Answer<StudyStatus> {
        let (caller, SubmitRequest { toml, base, home }) = open(request, WRITERS)?;
        let origin =
            Origin { text: toml, base: base.into(), home: (!home.is_empty()).then(|| home.into()) };
        self.apart(async move |service| service.submit(&caller, origin).await).await
    }

    async fn get_study(&self, request: Request<StudyRequest>) -> Answer<StudyStatus> {
        let (caller, StudyRequest { study }) = open(request, READERS)?;
        self.apart(async move |service| service.status(&*service.to_read(&caller, &study)?).await)
            .await
    }

    async fn get_overview(&self, request: Request<Empty>) -> Answer<Overview> {
        let (caller, _) = open(request, READERS)?;
        self.apart(async move |service| {
            let studies = service.summaries(&caller);
            Ok(Overview { studies, workers: service.cluster.look().workers(Instant::now()) })
        })
        .await
    }

    async fn get_logs(&self, request: Request<LogsRequest>) -> Answer<Self::GetLogsStream> {
        let (caller, LogsRequest { study, after }) = open(request, READERS)?;
        self.service.to_read(&caller, &study)?;
        let lines = self.service.logbook.read(&study, after).await.map_err(refusal)?;
        Ok(tokio_stream::iter(Vec::from_iter(lines.into_iter().map(Ok))).into())
    }

    async fn cancel(&self, request: Request<StudyRequest>) -> Answer<StudyStatus> {
        let (caller, StudyRequest { study }) = open(request, WRITERS)?;
        self.apart(async move |service| service.cancel(&caller, &study).await).await
    }

    async fn resume(&self, request: Request<StudyRequest>) -> Answer<StudyStatus> {
        let (caller, StudyRequest { study }) = open(request, WRITERS)?;
        self.apart(async move |service| service.resume(&caller, &study).await).await
    }

    async fn export(&self, request: Request<StudyRequest>) -> Answer<Self::ExportStream> {
        let (caller, StudyRequest { study }) = open(request, READERS)?;
        self.service.to_read(&caller, &study)?;
        Ok(ReceiverStream::new(self.service.export(study)).into())
    }

    async fn delete(&self, request: Request<StudyRequest>) -> Answer<Reclaimed> {
        let (caller, StudyRequest { study }) = open(request, WRITERS)?;
        self.apart(async move |service| service.delete(&caller, &study).await).await
    }

    async fn collect_garbage(&self, request: Request<GarbageRequest>) -> Answer<Reclaimed> {
        let (_, GarbageRequest { dry_run }) = open(request, &[Role::Admin])?;
        self.apart(async move |service| service.collect_garbage(dry_run).await).await
    }

    async fn drain(&self, request: Request<DrainRequest>) -> Answer<Drained> {
        let (caller, DrainRequest { worker, undo }) =
            open(request, &[Role::Submitter, Role::Admin, Role::Worker])?;
        self.apart(async move |service| {
            service.drain(&caller, &worker, undo).await.map(|is_free| Drained { is_free })
        })
        .await
    }

    async fn get_token(&self, request: Request<Empty>) -> Answer<TokenInfo> {
        Ok(self.gate.describe(&caller(&request)).into())
    }

    async fn list_tokens(&self, request: Request<Empty>) -> Answer<Tokens> {
        open(request, &[Role::Admin])?;
        Ok(Tokens { tokens: self.gate.list(|_| true) }.into())
    }

    async fn revoke_tokens(&self, request: Request<RevokeRequest>) -> Answer<Tokens> {
        let (name, user) = match open(request, &[Role::Admin])?.1.which {
            Some(Which::Name(name)) => (Some(name), None),
            Some(Which::User(user)) => (None, Some(user)),
            None => return Err(Status::invalid_argument("give a token's name, or a user")),
        };
        let (gate, until) = (self.gate.clone(), willis_proto::now().as_millis() as u64);
        self.apart(async move |service| {
            service.check_term().await?;
            let tokens = gate.revoke(Revocation { name, user, until }).await.map_err(refusal)?;
            // A successor that has started meanwhile may not have read it.
            service.check_term().await.map(|()| Tokens { tokens })
        })
        .await
    }
}
