//! A cluster's one secret, from which its TLS key and all of its tokens follow.

use std::time::Duration;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PKCS_ED25519};
use rustls_pki_types::{PrivatePkcs8KeyDer, TrustAnchor};

use crate::{Claims, Token};

/// Whoever has a token can test guesses of the secret without asking anyone.
const MIN_LENGTH: usize = 16;
/// The name in the certificate, whatever the coordinator's host is called.
pub(crate) const TLS_NAME: &str = "willis";
/// In DER, what stands before the 32 bytes of an Ed25519 key (RFC 8410): a private one in PKCS #8,
/// and a public one within its `SubjectPublicKeyInfo`.
const PRIVATE_KEY_START: &[u8] =
    b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
const PUBLIC_KEY_START: &[u8] = b"\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
/// `CN=willis` in DER, within its sequence.
const SUBJECT: &[u8] = b"\x31\x0f\x30\x0d\x06\x03\x55\x04\x03\x0c\x06willis";

/// It has no `Debug`, so that it cannot reach a log.
pub struct Secret {
    signing_key: [u8; 32],
    session_key: [u8; 32],
    tls_key: KeyPair,
}

impl Secret {
    /// Space around the text is ignored, as editors add a line end.
    pub fn new(text: &str) -> anyhow::Result<Self> {
        let text = text.trim().as_bytes();
        ensure!(
            text.len() >= MIN_LENGTH,
            "the secret is too easy to guess; it needs {MIN_LENGTH} or more characters"
        );
        let seed = blake3::derive_key("willis 2027 TLS key", text);
        let der = PrivatePkcs8KeyDer::from([PRIVATE_KEY_START, &seed].concat());
        let tls_key = KeyPair::from_pkcs8_der_and_sign_algo(&der, &PKCS_ED25519)?;
        Ok(Self {
            signing_key: blake3::derive_key("willis 2027 tokens", text),
            session_key: blake3::derive_key("willis 2027 dashboard sessions", text),
            tls_key,
        })
    }

    /// A token that the cluster accepts until it is revoked.
    pub fn issue(&self, claims: &Claims) -> Token {
        let claims = serde_json::to_vec(claims).expect("claims serialise");
        let signature = blake3::keyed_hash(&self.signing_key, &claims).as_bytes().into();
        Token { claims, coordinator_key: self.tls_key.public_key_raw().into(), signature }
    }

    /// What a token of this cluster says.
    pub fn verify(&self, token: &Token) -> anyhow::Result<Claims> {
        // In constant time.
        let is_signed = blake3::keyed_hash(&self.signing_key, &token.claims) == token.signature[..];
        ensure!(is_signed, "the token was not made with this coordinator's secret");
        serde_json::from_slice(&token.claims).context("the token is of a later release")
    }

    /// What a browser keeps instead of a token. It opens the dashboard alone, until `end` since 1970.
    pub fn open_session(&self, claims: &Claims, end: Duration) -> String {
        let json = serde_json::to_vec(&(claims, end.as_secs())).expect("claims serialise");
        format!("{}.{}", BASE64.encode(&json), blake3::keyed_hash(&self.session_key, &json))
    }

    /// What a session of this cluster says, unless it has ended by `now`.
    pub fn verify_session(&self, session: &str, now: Duration) -> Option<Claims> {
        let (json, signature) = session.split_once('.')?;
        let (json, signature) =
            (BASE64.decode(json).ok()?, blake3::Hash::from_hex(signature).ok()?);
        // In constant time.
        (blake3::keyed_hash(&self.session_key, &json) == signature).then_some(())?;
        let (claims, end): (Claims, u64) = serde_json::from_slice(&json).ok()?;
        (now.as_secs() < end).then_some(claims)
    }

    /// The coordinator's certificate and its private key, in PEM.
    pub fn certificate(&self) -> anyhow::Result<[String; 2]> {
        let mut parameters = CertificateParams::new([TLS_NAME.into()])?;
        parameters.distinguished_name = DistinguishedName::new();
        parameters.distinguished_name.push(DnType::CommonName, TLS_NAME);
        Ok([parameters.self_signed(&self.tls_key)?.pem(), self.tls_key.serialize_pem()])
    }
}

/// Trusts the certificate of the coordinator with this public key, and no other.
pub(crate) fn trust_anchor(key: &[u8]) -> TrustAnchor<'static> {
    TrustAnchor {
        subject: SUBJECT.into(),
        subject_public_key_info: [PUBLIC_KEY_START, key].concat().into(),
        name_constraints: None,
    }
}

/// Nobody can guess it.
pub fn random_number() -> u64 {
    getrandom::u64().expect("the system has randomness")
}

/// Likewise, in 32 hexadecimal digits.
pub fn random_name() -> String {
    format!("{:016x}{:016x}", random_number(), random_number())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Role;

    #[test]
    fn a_session_holds_for_one_secret_until_its_end_and_is_no_token() {
        let [ours, other] = [(); 2].map(|()| Secret::new(&random_name()).unwrap());
        let (claims, at) = (Claims::new("viewer", Role::Viewer), Duration::from_secs);
        let session = ours.open_session(&claims, at(100));
        assert_eq!(ours.verify_session(&session, at(99)), Some(claims));
        assert_eq!(ours.verify_session(&session, at(100)), None);
        assert_eq!(other.verify_session(&session, at(99)), None);
        assert!(session.parse::<Token>().is_err());
    }
}
