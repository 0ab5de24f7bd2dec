//! Who may use the dashboard, and from where.
//!
//! It sets no cookie. Every request proves itself by a header, which no other site can make a browser
//! send, and which goes to no other port of the same host.

use std::io::{IsTerminal, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{ConnectInfo, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, HeaderValue, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::json;
use tempfile::NamedTempFile;
use tonic::Status;
use willis_proto::{Claims, Role, Token, now, random_name};
use willis_store::Digest;

use super::{Dashboard, Refusal, Visit, as_json};
use crate::server::Gate;

const SESSION_LENGTH: Duration = Duration::from_hours(12);
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, POLICY),
    // Scans must not stay in a browser's or a proxy's cache.
    (header::CACHE_CONTROL, "no-store"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
];

pub struct Access {
    gate: Arc<Gate>,
    url: String,
    is_behind_tls: bool,
    link: Mutex<Option<Link>>,
}

/// The latest one.
struct Link {
    /// Comparing digests takes a time that tells nothing.
    code: Digest,
    /// Removed with it.
    _file: Option<NamedTempFile>,
}

impl Access {
    pub fn new(
        gate: Arc<Gate>,
        mut address: SocketAddr,
        is_behind_tls: bool,
        has_codes: bool,
    ) -> Self {
        match address.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
            _ => {}
        }
        let url = format!("http://{address}/");
        let link = has_codes.then(|| Link::announce(&url, "the dashboard is at"));
        if !has_codes {
            tracing::info!("the dashboard is at {url}");
        }
        Self { gate, url, is_behind_tls, link: link.into() }
    }

    /// Uses the code up, if it is the right one.
    fn redeem(&self, offered: &str) -> Option<Claims> {
        let mut link = self.link.lock().expect("no holder of the lock panics");
        link.take_if(|own| own.code == Digest::of(offered.as_bytes()))?;
        *link = Some(Link::announce(&self.url, "the dashboard's link was used; the next is"));
        Some(Claims::new("local", Role::Admin))
    }

    fn admit(&self, claims: Claims) -> Result<Claims, Status> {
        self.gate.admit(claims, |role| role != Role::Worker)
    }

    fn verify(&self, token: &Token) -> Result<Claims, Status> {
        self.gate.secret.verify(token).map_err(|error| Status::unauthenticated(error.to_string()))
    }
}

impl Link {
    /// Browsers keep what follows `#` to themselves, so the code reaches no proxy's log. Nor does it reach
    /// a file that stderr goes to, which others on a shared host can often read.
    fn announce(url: &str, words: &str) -> Self {
        let code = random_name();
        let (link, code) = (format!("{url}#code={code}"), Digest::of(code.as_bytes()));
        if std::io::stderr().is_terminal() {
            tracing::info!("{words} {link}");
            return Self { code, _file: None };
        }
        let file = NamedTempFile::with_prefix("willis-link-")
            .and_then(|mut file| writeln!(file, "{link}").map(|()| file));
        match &file {
            Ok(file) => tracing::info!("{words} {url}, with the link in {}", file.path().display()),
            Err(error) => {
                tracing::warn!("the dashboard has no link, as TMPDIR takes no file: {error}")
            }
        }
        Self { code, _file: file.ok() }
    }
}

fn bearer(headers: &HeaderMap) -> Result<&str, Status> {
    let text = headers
        .get(header::AUTHORIZATION)
        .and_then(|own| own.to_str().ok()?.strip_prefix("Bearer "));
    text.ok_or_else(|| Status::unauthenticated("send a token, as `Authorization: Bearer TOKEN`"))
}

/// Trades a token or a link's code for a session.
pub async fn sign_in(
    State(dashboard): State<Arc<Dashboard>>,
    headers: HeaderMap,
) -> Result<Response, Refusal> {
    let (access, offered) = (&dashboard.access, bearer(&headers)?);
    let claims = match offered.parse() {
        Ok(token) => access.verify(&token)?,
        Err(_) => access.redeem(offered).ok_or_else(|| {
            Status::unauthenticated(
                "that is neither a whole token nor the code of a link that is still unused",
            )
        })?,
    };
    let claims = access.admit(claims)?;
    let session = access.gate.secret.open_session(&claims, now() + SESSION_LENGTH);
    Ok(as_json(&json!({ "session": session, "user": claims.user, "role": claims.role })))
}

impl FromRequestParts<Arc<Dashboard>> for Visit {
    type Rejection = Refusal;

    async fn from_request_parts(
        parts: &mut Parts,
        dashboard: &Arc<Dashboard>,
    ) -> Result<Self, Refusal> {
        let (access, offered) = (&dashboard.access, bearer(&parts.headers)?);
        let claims = match offered.parse() {
            Ok(token) => access.verify(&token)?,
            Err(_) => (access.gate.secret.verify_session(offered, now())).ok_or_else(|| {
                Status::unauthenticated("the session has ended, or the token is not whole")
            })?,
        };
        Ok(Self { caller: access.admit(claims)?, dashboard: dashboard.clone() })
    }
}

/// Stands before every route.
pub async fn guard(
    State(dashboard): State<Arc<Dashboard>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let mut response = match check_origin(&request, peer.ip(), dashboard.access.is_behind_tls) {
        Ok(()) => next.run(request).await,
        Err(why) => Refusal(Status::permission_denied(why)).into_response(),
    };
    response
        .headers_mut()
        .extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn check_origin(request: &Request, peer: IpAddr, is_behind_tls: bool) -> Result<(), &'static str> {
    let site = request.headers().get("sec-fetch-site");
    if !peer.to_canonical().is_loopback() && !is_behind_tls {
        Err("tokens and scans would travel unencrypted; reach the dashboard through `ssh -L` or \
             `kubectl port-forward`, or put a proxy with TLS before it and give --http-behind-tls")
    } else if !request.method().is_safe() && site.is_some_and(|site| site != "same-origin") {
        Err("another site cannot do that")
    } else {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_hosts_need_tls_and_other_sites_cannot_act() {
        for (method, site, peer, is_behind_tls, is_let_in) in [
            ("GET", "none", "127.0.0.1", false, true),
            ("GET", "cross-site", "::ffff:127.0.0.1", false, true),
            ("GET", "none", "192.0.2.1", false, false),
            ("POST", "same-origin", "192.0.2.1", true, true),
            ("POST", "same-site", "127.0.0.1", false, false),
            ("POST", "cross-site", "192.0.2.1", true, false),
        ] {
            let request = Request::builder().method(method).header("sec-fetch-site", site);
            let request = request.body(Default::default()).unwrap();
            let outcome = check_origin(&request, peer.parse().unwrap(), is_behind_tls);
            assert_eq!(outcome.is_ok(), is_let_in, "{method} from {site} at {peer}");
        }
    }
}
