//! A session's secrets, which are its profile's and its own, and what its sandbox and its agent are told of them.

use std::path::Path;
use std::sync::Arc;

use futures::FutureExt;
use moorage_protocol::failure::Failure;
use moorage_protocol::mcp::Server;
use moorage_protocol::secrets::SandboxSecrets;
use secrecy::ExposeSecret;

use super::Services;
use crate::authority::Authority;
use crate::config::{Overlay, Profile, Secret, ServerCredential};
use crate::egress::SecretSource;
use crate::id::KeyId;
use crate::store::{SessionRecord, SessionSpec, Store};
use crate::vaults::{Vaults, secret_for_server};

/// Reads the secrets of a session's overlay as they are now.
#[derive(Clone)]
pub struct OwnSecrets {
    store: Store,
    vaults: Vaults,
    key: KeyId,
    overlay: Arc<Overlay>,
    profile: Arc<Profile>,
}

impl OwnSecrets {
    pub fn of(services: &Services, session: &SessionRecord, profile: &Arc<Profile>) -> Option<Self> {
        let overlay = session.spec.overlay.clone().filter(|overlay| overlay.has_secrets())?;
        let (store, vaults) = (services.store.clone(), services.vaults.clone());
        Some(Self { store, vaults, key: session.key_id.clone(), overlay, profile: profile.clone() })
    }

    pub fn into_source(self) -> SecretSource {
        Box::new(move || {
            let own = self.clone();
            async move { own.read().await.map(|(variables, of_servers)| [variables, of_servers].concat()) }.boxed()
        })
    }

    /// Gives the secrets that are variables, and those of MCP servers.
    async fn read(&self) -> Result<(Vec<Arc<Secret>>, Vec<Arc<Secret>>), Failure> {
        let Self { store, vaults, key, overlay, profile } = self;
        let (mut variables, mut of_servers) = (Vec::<Arc<Secret>>::new(), Vec::new());
        for credential in store.credentials(key, &overlay.vault_ids).await? {
            let secret = || vaults.secret(&credential, overlay.network.as_ref());
            match credential.auth.variable() {
                // A credential that was added after the session was made must not take another's place.
                Some(name) if profile.has_variable(name) || variables.iter().any(|earlier| earlier.name == name) => {}
                Some(_) => variables.extend(secret()?.map(Arc::new)),
                None if overlay
                    .mcp_credentials
                    .values()
                    .any(|it| *it == ServerCredential::Vault(credential.id.clone())) =>
                {
                    of_servers.extend(secret()?.map(Arc::new));
                }
                None => {}
            }
        }
        for (name, server) in overlay.mcp.iter() {
            if let (Server::Remote(server), Some(ServerCredential::Encrypted(value))) =
                (server, overlay.mcp_credentials.get(name))
            {
                let owner = ServerCredential::owner_for(name);
                let value = vaults.cipher().decrypt(&owner, value)?;
                of_servers.push(Arc::new(secret_for_server(&owner, &server.url, value.expose_secret())?));
            }
        }
        Ok((variables, of_servers))
    }
}

/// None for a session that has no secrets. A borrowed container has none, because it does not use the proxy.
pub fn authority(
    data_dir: &Path,
    session: &SessionRecord,
    profile: &Profile,
) -> anyhow::Result<Option<Arc<Authority>>> {
    let has_own = session.spec.overlay.as_ref().is_some_and(|overlay| overlay.has_secrets());
    if (profile.secrets.is_empty() && !has_own) || session.spec.is_attached {
        return Ok(None);
    }
    Ok(Some(Arc::new(Authority::open(data_dir, &session.id)?)))
}

pub async fn for_sandbox(
    profile: &Profile,
    own: Option<&OwnSecrets>,
    authority: Option<&Authority>,
) -> Result<Option<SandboxSecrets>, Failure> {
    let Some(authority) = authority else { return Ok(None) };
    let own = match own {
        Some(own) => own.read().await?.0,
        None => Vec::new(),
    };
    let placeholders =
        profile.secrets.iter().chain(&own).map(|secret| (secret.name.clone(), secret.placeholder.clone()));
    Ok(Some(SandboxSecrets { placeholders: placeholders.collect(), authority: authority.pem.clone() }))
}

/// Without this, an agent that looks at a placeholder concludes that it has no credentials.
pub fn system_text(spec: &SessionSpec, profile: &Profile) -> String {
    let own = spec
        .overlay
        .iter()
        .flat_map(|overlay| &overlay.vault_variables)
        .map(|(name, hosts)| format!("${name} ({hosts})"));
    let secrets = profile.secrets.iter().map(|secret| format!("${} ({})", secret.name, secret.host_listing()));
    let secrets: Vec<_> = secrets.chain(own).collect();
    if secrets.is_empty() {
        return String::new();
    }
    format!(
        "These variables hold placeholders for credentials. Use one in an HTTP header or as a password, and the proxy \
         puts in the real value for its hosts: {}",
        secrets.join(", ")
    )
}
