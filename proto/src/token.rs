//! Tokens. Each says who has it and which coordinator to trust, and is signed with the secret. So
//! one can be made before the coordinator first starts, and nothing stored can stand in for it.

use std::fmt;
use std::str::FromStr;

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde::{Deserialize, Serialize};

const PREFIX: &str = "willis1.";

/// What a token allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// To work.
    Worker,
    /// To see studies, their logs and their results.
    Viewer,
    /// Also to submit studies, and to change one's own.
    Submitter,
    /// Everything.
    Admin,
}

impl Role {
    /// Whether it can submit studies, and change any.
    pub fn may_write(self) -> bool {
        matches!(self, Self::Submitter | Self::Admin)
    }

    /// The answer to a call that it does not allow.
    pub fn refusal(self) -> tonic::Status {
        tonic::Status::permission_denied(format!("a token with the role {self} cannot do that"))
    }
}

impl FromStr for Role {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(serde::de::value::StrDeserializer::new(name))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// What a token says.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claims {
    /// By which it is listed and revoked.
    pub name: String,
    /// Who owns what it submits.
    pub user: String,
    /// What it allows.
    pub role: Role,
    /// Unless empty, its studies may read only below these.
    pub data_roots: Vec<String>,
    /// In milliseconds since 1970.
    pub created: u64,
}

impl Claims {
    /// As of now, under the default name, and for all data.
    pub fn new(user: &str, role: Role) -> Self {
        let (name, created) = (format!("{user}-{role}"), crate::now().as_millis() as u64);
        Self { name, user: user.into(), role, data_roots: Vec::new(), created }
    }
}

/// It has no `Debug` or `Display`, so that it cannot reach a log.
#[derive(Clone)]
pub struct Token {
    pub(crate) claims: Vec<u8>,
    pub(crate) coordinator_key: Vec<u8>,
    pub(crate) signature: Vec<u8>,
}

impl Token {
    /// Its text.
    pub fn reveal(&self) -> String {
        let parts =
            [&self.claims, &self.coordinator_key, &self.signature].map(|part| BASE64.encode(part));
        format!("{PREFIX}{}", parts.join("."))
    }
}

impl FromStr for Token {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let parts = text.trim().strip_prefix(PREFIX).and_then(|rest| {
            let parts: Option<Vec<_>> =
                rest.split('.').map(|part| BASE64.decode(part).ok()).collect();
            <[_; 3]>::try_from(parts?).ok().filter(|parts| parts[2].len() == blake3::OUT_LEN)
        });
        let [claims, coordinator_key, signature] =
            parts.context("the token is not a whole one, as `willis token create` prints it")?;
        Ok(Self { claims, coordinator_key, signature })
    }
}
