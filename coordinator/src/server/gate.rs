//! Who may call: tokens are checked against the secret and the revocations.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};
use tonic::service::Interceptor;
use tonic::{Request, Status};
use willis_proto::{Claims, Role, Secret, TOKEN_KEY, TOKEN_VARIABLE, TokenInfo};
use willis_store::{Digest, Folder};

use crate::records::read_all;

const SEEN: &str = "cluster/tokens";
const REVOCATIONS: &str = "cluster/revocations";

pub(crate) struct Gate {
    pub secret: Secret,
    /// Without one, nothing is listed or revoked.
    store: Option<Folder>,
    beside_secret: Option<Folder>,
    lists: Mutex<Lists>,
}

#[derive(Default)]
struct Lists {
    /// What the tokens say, which is no use without their signatures.
    seen: BTreeMap<Digest, Claims>,
    revocations: Vec<Revocation>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Revocation {
    pub name: Option<String>,
    pub user: Option<String>,
    /// Tokens that were created later are valid.
    pub until: u64,
}

impl Revocation {
    fn names(&self, claims: &Claims) -> bool {
        self.name.as_ref() == Some(&claims.name) || self.user.as_ref() == Some(&claims.user)
    }
}

impl Lists {
    fn is_revoked(&self, claims: &Claims) -> bool {
        self.revocations.iter().any(|own| own.names(claims) && claims.created <= own.until)
    }

    fn describe(&self, claims: &Claims) -> TokenInfo {
        let Claims { name, user, role, data_roots, created } = claims.clone();
        TokenInfo {
            name,
            user,
            role: role.to_string(),
            data_roots,
            created,
            is_revoked: self.is_revoked(claims),
        }
    }
}

impl Gate {
    pub fn new(secret: Secret) -> Self {
        Self { secret, store: None, beside_secret: None, lists: Mutex::default() }
    }

    /// A damaged revocation is an error, since passing over it would admit a token.
    pub async fn open(
        secret: Secret,
        store: &Folder,
        beside_secret: Option<Folder>,
    ) -> willis_store::Result<Self> {
        let seen = read_all(store, SEEN)
            .await?
            .into_iter()
            .map(|claims| (Digest::of_value(&claims), claims));
        let mut lists =
            Lists { seen: seen.collect(), revocations: read_all(store, REVOCATIONS).await? };
        if let Some(folder) = &beside_secret {
            lists.revocations.extend(read_all::<Revocation>(folder, "").await?);
        }
        Ok(Self { secret, beside_secret, store: Some(store.clone()), lists: lists.into() })
    }

    /// Lets calls pass that have a token of a fitting role, and adds its claims to them.
    pub fn guard(self: &Arc<Self>, admits: fn(Role) -> bool) -> impl Interceptor + Clone + use<> {
        let gate = self.clone();
        move |mut request: Request<()>| {
            let text = request
                .metadata()
                .get(TOKEN_KEY)
                .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
            let text = text.ok_or_else(|| {
                Status::unauthenticated(format!("the call has no token; set {TOKEN_VARIABLE}"))
            })?;
            let claims = text.parse().and_then(|token| gate.secret.verify(&token));
            let claims = claims.map_err(|error| Status::unauthenticated(error.to_string()))?;
            request.extensions_mut().insert(gate.admit(claims, admits)?);
            Ok(request)
        }
    }

    /// Takes claims whose signature is right, unless they are revoked or of a role that does not fit.
    pub fn admit(&self, claims: Claims, admits: fn(Role) -> bool) -> Result<Claims, Status> {
        self.check(&claims)?;
        if !admits(claims.role) {
            return Err(claims.role.refusal());
        }
        self.note(&claims);
        Ok(claims)
    }

    /// Calls that last ask again and again.
    pub fn check(&self, claims: &Claims) -> Result<(), Status> {
        match self.lists().is_revoked(claims) {
            true => Err(Status::unauthenticated(format!("the token {} was revoked", claims.name))),
            false => Ok(()),
        }
    }

    fn note(&self, claims: &Claims) {
        let (digest, claims) = (Digest::of_value(claims), claims.clone());
        // One without a name is made from the secret for a single call.
        let is_new = !claims.name.is_empty()
            && self.lists().seen.insert(digest.clone(), claims.clone()).is_none();
        if let Some(store) = self.store.clone().filter(|_| is_new) {
            // If that fails, the token is listed again after a restart when it is next used.
            tokio::spawn(
                async move { store.commit(&format!("{SEEN}/{digest}.json"), &claims).await },
            );
        }
    }

    pub fn describe(&self, claims: &Claims) -> TokenInfo {
        self.lists().describe(claims)
    }

    pub fn list(&self, is_wanted: impl Fn(&Claims) -> bool) -> Vec<TokenInfo> {
        let lists = self.lists();
        let mut tokens: Vec<_> = lists
            .seen
            .values()
            .filter(|own| is_wanted(own))
            .map(|own| lists.describe(own))
            .collect();
        tokens.sort_by_key(|token| token.created);
        tokens
    }

    /// Returns the listed tokens that it concerns.
    pub async fn revoke(&self, mut revocation: Revocation) -> willis_store::Result<Vec<TokenInfo>> {
        // A token may have been made where the clock is ahead.
        revocation.until = self
            .list(|own| revocation.names(own))
            .iter()
            .map(|own| own.created)
            .fold(revocation.until, u64::max);
        if let Some(store) = &self.store {
            let _ = store
                .commit(
                    &format!("{REVOCATIONS}/{}.json", Digest::of_value(&revocation)),
                    &revocation,
                )
                .await?;
        }
        if let Some(folder) = &self.beside_secret {
            // A secret that is mounted cannot be written beside.
            let _ = folder
                .commit(&format!("{}.json", Digest::of_value(&revocation)), &revocation)
                .await;
        }
        self.lists().revocations.push(revocation.clone());
        Ok(self.list(|own| revocation.names(own)))
    }

    fn lists(&self) -> MutexGuard<'_, Lists> {
        self.lists.lock().expect("no holder of the lock panics")
    }
}

/// Whose call it is.
pub(super) fn caller<T>(request: &Request<T>) -> Claims {
    request.extensions().get::<Claims>().expect("the gate has let it pass").clone()
}
