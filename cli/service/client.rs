//! Calling a coordinator.

use std::time::Duration;

use anyhow::{Context, anyhow};
use tonic::{Code, Response, Status};
use willis_proto::coordinator_client::CoordinatorClient;
use willis_proto::{Address, Connection, MAX_MESSAGE_BYTES, TOKEN_VARIABLE, Token, explain};

use super::Remote;

pub const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Names a file that holds the token.
pub const TOKEN_FILE_VARIABLE: &str = "WILLIS_TOKEN_FILE";

pub type Calls = CoordinatorClient<Connection>;

pub struct Client {
    address: Address,
    calls: Calls,
}

/// That of the environment. A flag would show it in the list of processes.
pub fn own_token() -> anyhow::Result<Option<Token>> {
    if let Some(text) = std::env::var_os(TOKEN_VARIABLE) {
        return text.to_string_lossy().parse().map(Some).context(TOKEN_VARIABLE);
    }
    let Some(path) = std::env::var_os(TOKEN_FILE_VARIABLE) else { return Ok(None) };
    // Without the path, which may be a token that was put in the wrong variable.
    let text = std::fs::read_to_string(path).context(TOKEN_FILE_VARIABLE)?;
    text.parse().map(Some).context(TOKEN_FILE_VARIABLE)
}

impl Remote {
    pub fn address(&self) -> anyhow::Result<Address> {
        let url = self.url()?;
        let token = own_token()?.with_context(|| {
            format!("set {TOKEN_VARIABLE} to a token from `willis token create`")
        })?;
        Address::new(url, &token)
    }

    pub fn client(&self) -> anyhow::Result<Client> {
        self.address().map(Client::new)
    }

    pub fn client_with(&self, token: &Token) -> anyhow::Result<Client> {
        Address::new(self.url()?, token).map(Client::new)
    }

    pub fn url(&self) -> anyhow::Result<&str> {
        self.coordinator
            .as_deref()
            .filter(|url| !url.is_empty())
            .context("give --coordinator URL, or set WILLIS_COORDINATOR")
    }
}

impl Client {
    fn new(address: Address) -> Self {
        let calls = CoordinatorClient::new(address.connection())
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        Self { address, calls }
    }

    pub async fn call<T>(
        &self,
        call: impl AsyncFnOnce(&mut Calls) -> Result<Response<T>, Status>,
    ) -> anyhow::Result<T> {
        call(&mut self.calls.clone())
            .await
            .map(Response::into_inner)
            .map_err(|status| self.failure(&status))
    }

    /// For one who follows a study, whose coordinator may restart meanwhile.
    pub async fn persist<T>(
        &self,
        call: impl AsyncFn(&mut Calls) -> Result<Response<T>, Status>,
    ) -> anyhow::Result<T> {
        let mut has_warned = false;
        loop {
            let status = match call(&mut self.calls.clone()).await {
                Ok(answer) => return Ok(answer.into_inner()),
                Err(status) => status,
            };
            if !matches!(
                status.code(),
                Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal
            ) {
                return Err(self.failure(&status));
            }
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("{}; trying again", self.failure(&status));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    pub fn failure(&self, status: &Status) -> anyhow::Error {
        anyhow!(explain(status, &self.address))
    }
}
