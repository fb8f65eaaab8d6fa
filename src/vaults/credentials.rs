//! A vault's credentials, and the secrets that the proxy makes of them.

use std::collections::BTreeSet;

use moorage_protocol::failure::{Code, Failure};
use reqwest::Url;
use secrecy::ExposeSecret;

use super::{Metadata, Vaults, checked_name, not_found};
use crate::config::{Host, Network, Secret};
use crate::id::{CredentialId, KeyId};
use crate::store::{CredentialAuth, CredentialRecord, Networking, now};

const MAX_PER_VAULT: usize = 32;
const MAX_HOSTS: usize = 16;
const MAX_URL_BYTES: usize = 2048;
/// The ports on which OpenAI's API promises to put in a variable's value.
const HTTPS_PORTS: [u16; 2] = [443, 8443];

pub struct CredentialUpdate {
    pub metadata: Option<Metadata>,
    pub rotation: Option<Rotation>,
}

pub struct Rotation {
    /// The `type` that the client takes the credential to have.
    pub kind: &'static str,
    pub value: Option<String>,
    /// For OAuth. `None` keeps the time of expiry, and `Some(None)` removes it.
    pub expires_at: Option<Option<String>>,
}

impl Vaults {
    pub async fn add_credential(
        &self,
        key: &KeyId,
        vault: &str,
        (name, metadata): (String, Metadata),
        auth: CredentialAuth,
        value: &str,
    ) -> Result<CredentialRecord, Failure> {
        let (name, metadata, auth) = (checked_name(&name)?, crate::metadata::checked(metadata)?, checked_auth(auth)?);
        let _lock = self.lock(key).await?;
        let vault_id = self.find(key, vault).await?.id;
        let others = self.store.credentials(key, std::slice::from_ref(&vault_id)).await?;
        if others.len() >= MAX_PER_VAULT {
            let message = format!("A vault may have {MAX_PER_VAULT} credentials. Delete one first.");
            return Err(Failure::new(Code::InvalidRequest, message));
        }
        if let Some(variable) = auth.variable().filter(|own| others.iter().any(|it| it.auth.variable() == Some(own))) {
            let message = format!("This vault has a credential for {variable} already. Rotate or delete that one.");
            return Err(Failure::invalid("auth.secret_name", message));
        }
        let (id, created_at) = (CredentialId::random(), now());
        let secret = self.encrypt_value(&id, value)?;
        let credential =
            CredentialRecord { id, vault_id, name, metadata, auth, secret, created_at, updated_at: created_at };
        self.store.put_credential(&credential).await.map(|()| credential)
    }

    /// Oldest first.
    pub async fn credentials(&self, key: &KeyId, vault: &str) -> Result<Vec<CredentialRecord>, Failure> {
        self.store.credentials(key, &[self.find(key, vault).await?.id]).await
    }

    pub async fn credential(&self, key: &KeyId, vault: &str, id: &str) -> Result<CredentialRecord, Failure> {
        let found = self.credentials(key, vault).await?.into_iter().find(|credential| credential.id.as_str() == id);
        found.ok_or_else(|| not_found("credential", id))
    }

    pub async fn update_credential(
        &self,
        key: &KeyId,
        vault: &str,
        id: &str,
        update: CredentialUpdate,
    ) -> Result<CredentialRecord, Failure> {
        let _lock = self.lock(key).await?;
        let mut credential = self.credential(key, vault, id).await?;
        if let Some(metadata) = update.metadata {
            credential.metadata = crate::metadata::checked(metadata)?;
        }
        if let Some(Rotation { kind, value, expires_at: new_expiry }) = update.rotation {
            if kind != credential.auth.kind() {
                let message =
                    format!("This credential has the type `{}`, which cannot change.", credential.auth.kind());
                return Err(Failure::invalid("auth.type", message));
            }
            if let CredentialAuth::McpOauth { expires_at, .. } = &mut credential.auth {
                // The old token's expiry says nothing about a new one.
                *expires_at = new_expiry.unwrap_or_else(|| expires_at.take().filter(|_| value.is_none()));
            }
            credential.auth = checked_auth(credential.auth)?;
            if let Some(value) = value {
                credential.secret = self.encrypt_value(&credential.id, &value)?;
            }
        }
        credential.updated_at = now();
        self.store.put_credential(&credential).await.map(|()| credential)
    }

    pub async fn delete_credential(&self, key: &KeyId, vault: &str, id: &str) -> Result<CredentialId, Failure> {
        let _lock = self.lock(key).await?;
        let credential = self.credential(key, vault, id).await?;
        self.store.delete_credential(&credential.id).await.map(|()| credential.id)
    }

    /// The credential as the proxy uses it. `network` is the session's own. Gives `None` for a variable that takes
    /// its hosts from there, if that is no list of hosts.
    pub fn secret(&self, credential: &CredentialRecord, network: Option<&Network>) -> Result<Option<Secret>, Failure> {
        let id = credential.id.as_str();
        let value = self.cipher.decrypt(id, &credential.secret)?;
        let value = value.expose_secret();
        let (name, hosts) = match &credential.auth {
            CredentialAuth::McpOauth { mcp_server_url, .. } | CredentialAuth::StaticBearer { mcp_server_url } => {
                return secret_for_server(id, mcp_server_url, value).map(Some);
            }
            CredentialAuth::EnvironmentVariable { secret_name, networking: Networking::Limited { allowed_hosts } } => {
                let hosts = allowed_hosts.iter().flat_map(|host| HTTPS_PORTS.map(|port| format!("{host}:{port}")));
                (secret_name, hosts.collect())
            }
            CredentialAuth::EnvironmentVariable { secret_name, networking: Networking::Unrestricted {} } => {
                let Some(hosts) = network.and_then(Network::named_hosts) else { return Ok(None) };
                (secret_name, hosts)
            }
        };
        Secret::new(name, value, &hosts).map(Some).map_err(Failure::internal)
    }

    fn encrypt_value(&self, id: &CredentialId, value: &str) -> Result<String, Failure> {
        let value =
            Secret::checked_value(value).map_err(|rule| Failure::invalid("auth", format!("A secret {rule}.")))?;
        self.cipher.encrypt(id.as_str(), value)
    }
}

/// The name of an MCP server's secret. No variable has it, but the placeholder follows from it.
pub fn server_secret_name(owner: &str) -> String {
    format!("MCP_{}", &blake3::hash(owner.as_bytes()).to_hex()[..32])
}

/// A secret for the host and port of an MCP server's URL.
pub fn secret_for_server(owner: &str, url: &str, value: &str) -> Result<Secret, Failure> {
    let url = Url::parse(url).map_err(Failure::internal)?;
    let host = format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
    Secret::new(&server_secret_name(owner), value, &[host]).map_err(Failure::internal)
}

fn checked_auth(mut auth: CredentialAuth) -> Result<CredentialAuth, Failure> {
    let is_https = |text: &str| {
        let url = Url::parse(text).ok().filter(|url| url.scheme() == "https" && url.port() != Some(0));
        let url = url.filter(|url| url.username().is_empty() && url.password().is_none());
        text.len() <= MAX_URL_BYTES && url.is_some_and(|url| url.host_str().and_then(Host::parse).is_some())
    };
    if auth.server_url().is_some_and(|url| !is_https(url)) {
        let message = "`mcp_server_url` must be an https:// URL of up to 2,048 bytes, with no user or password.";
        return Err(Failure::invalid("auth.mcp_server_url", message));
    }
    match &mut auth {
        CredentialAuth::McpOauth { expires_at: Some(time), .. } if !is_timestamp(time) => {
            let message = "`expires_at` must be a time such as 2030-01-31T12:00:00Z.";
            return Err(Failure::invalid("auth.expires_at", message));
        }
        CredentialAuth::EnvironmentVariable { secret_name, networking } => {
            Secret::check_name(secret_name)
                .map_err(|cause| Failure::invalid("auth.secret_name", format!("In `secret_name`, {cause:.300}.")))?;
            if let Networking::Limited { allowed_hosts } = networking {
                *allowed_hosts = checked_hosts(allowed_hosts)?;
            }
        }
        _ => {}
    }
    Ok(auth)
}

fn checked_hosts(written: &[String]) -> Result<Vec<String>, Failure> {
    let hosts: Option<Vec<_>> = written.iter().map(|host| Some(Host::parse(host)?.to_string())).collect();
    let hosts = hosts.filter(|hosts| (1..=MAX_HOSTS).contains(&hosts.len()));
    hosts.filter(|hosts| BTreeSet::from_iter(hosts).len() == hosts.len()).ok_or_else(|| {
        let message = format!(
            "`allowed_hosts` must have 1 to {MAX_HOSTS} different names or addresses, with no scheme, port, path or `*`."
        );
        Failure::invalid("auth.networking.allowed_hosts", message)
    })
}

/// `humantime` reads RFC 3339 only in UTC, so any other offset is set aside first.
fn is_timestamp(text: &str) -> bool {
    let parts = text.len().checked_sub(6).and_then(|start| text.split_at_checked(start));
    let local = parts.filter(|(_, offset)| {
        matches!(offset.as_bytes(), [b'+' | b'-', b'0'..=b'2', b'0'..=b'9', b':', b'0'..=b'5', b'0'..=b'9'])
    });
    let utc = local.map_or_else(|| text.to_owned(), |(time, _)| format!("{time}Z"));
    text.len() <= 40 && humantime::parse_rfc3339(&utc).is_ok()
}
