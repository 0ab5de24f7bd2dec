//! `token`.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, ensure};
use serde_json::json;
use willis_proto::revoke_request::Which;
use willis_proto::{Claims, Empty, RevokeRequest, Role, TOKEN_VARIABLE};
use willis_store::Folder;

use super::arguments::{Administration, CreateToken, RevokeToken, Token};
use super::client::{Client, own_token};
use super::{describe, secret};
use crate::output::Output;

pub async fn run(command: Token, output: Output) -> anyhow::Result<()> {
    let tokens = match command {
        Token::Create(arguments) => return create(arguments, output).await,
        Token::Certificate(source) => {
            let [certificate, _] = secret::read(&source)?.certificate()?;
            return output
                .print(&json!({ "certificate": certificate }), || certificate.trim_end().into());
        }
        Token::List(arguments) => {
            administrator(&arguments)?
                .call(async |calls| calls.list_tokens(Empty {}).await)
                .await?
                .tokens
        }
        Token::Revoke(RevokeToken { name, user, administration }) => {
            let request = RevokeRequest { which: name.map(Which::Name).or(user.map(Which::User)) };
            let revoked = administrator(&administration)?
                .call(async |calls| calls.revoke_tokens(request).await)
                .await?
                .tokens;
            ensure!(
                !revoked.is_empty(),
                "the coordinator has seen no such token; check `willis token list`. If an unused one exists, it is revoked"
            );
            revoked
        }
    };
    output.print(&json!({ "tokens": tokens }), || describe::tokens(&tokens))
}

async fn create(arguments: CreateToken, output: Output) -> anyhow::Result<()> {
    let CreateToken {
        role,
        user,
        name,
        data_root,
        out,
        administration: Administration { remote, secret },
    } = arguments;
    for root in data_root.iter().filter(|root| !root.contains("://") && !Path::new(root).is_dir()) {
        tracing::warn!("{root} is no folder on this machine");
    }
    let data_roots = data_root
        .iter()
        .map(|root| Ok(Folder::open(root)?.to_string()))
        .collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(
        data_roots.is_empty() || matches!(role, Role::Viewer | Role::Submitter),
        "--data-root confines viewers and submitters; the role {role} reaches every study"
    );
    let plain = Claims::new(&user, role);
    let claims = Claims { name: name.unwrap_or(plain.name.clone()), data_roots, ..plain };
    let token = secret::read_or_make(&secret, None)?.issue(&claims);
    if remote.coordinator.is_some() {
        let shown = async {
            remote.client_with(&token)?.call(async |calls| calls.get_token(Empty {}).await).await
        };
        if let Err(error) = shown.await {
            tracing::warn!("{error:#}; the token is listed once it is used");
        }
    }
    if let Some(path) = out {
        write_privately(&path, &token.reveal())
            .with_context(|| format!("cannot write {}", path.display()))?;
        let json = json!({ "out": path, "name": claims.name, "user": user, "role": role });
        return output.print(&json, || format!("Wrote {} to {}", claims.name, path.display()));
    }
    output.print(
        &json!({ "token": token.reveal(), "name": claims.name, "user": user, "role": role }),
        || token.reveal(),
    )
}

/// A temporary file is its owner's alone, whatever the file that it replaces allowed.
fn write_privately(path: &Path, text: &str) -> anyhow::Result<()> {
    let path = std::path::absolute(path)?;
    ensure!(!path.exists() || path.is_file(), "it is not a plain file");
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    writeln!(file, "{text}")?;
    file.persist(path)?;
    Ok(())
}

/// Whoever has the secret needs no token.
fn administrator(Administration { remote, secret }: &Administration) -> anyhow::Result<Client> {
    if let Some(token) = own_token()? {
        return remote.client_with(&token);
    }
    let secret = secret::read(secret).with_context(|| format!("{TOKEN_VARIABLE} is not set"))?;
    remote
        .client_with(&secret.issue(&Claims { name: String::new(), ..Claims::new("", Role::Admin) }))
}
