//! Vaults: credentials that belong to an API key. They are encrypted at rest, and only the proxy gets their values.
//!
//! Nothing is cached. The proxy reads a session's credentials for each request, so a change takes effect at once.

mod cipher;
mod credentials;
mod templates;

use std::path::Path;

pub use cipher::{Cipher, KEY_FILE, KEY_VARIABLE};
pub use credentials::{CredentialUpdate, Rotation, secret_for_server, server_secret_name};
use moorage_protocol::failure::{Code, Failure};
pub use templates::EnvironmentTemplate;

use crate::cluster::{Cluster, Lock};
use crate::id::{KeyId, VaultId};
use crate::store::{Store, VaultRecord, now};

const MAX_VAULTS_PER_KEY: usize = 1000;

pub use crate::metadata::Metadata;

#[derive(Clone)]
pub struct Vaults {
    store: Store,
    cipher: Cipher,
    cluster: Cluster,
}

impl Vaults {
    pub fn new(store: Store, cluster: Cluster, data_dir: &Path) -> Self {
        Self { store, cipher: Cipher::new(data_dir), cluster }
    }

    /// Held while one of a key's rows is read, checked and written.
    async fn lock(&self, key: &KeyId) -> Result<Lock, Failure> {
        self.cluster.lock(&format!("vaults {key}")).await
    }

    pub fn cipher(&self) -> &Cipher {
        &self.cipher
    }

    pub async fn create(&self, key: &KeyId, name: Option<String>, metadata: Metadata) -> Result<VaultRecord, Failure> {
        let (name, metadata) = (name.as_deref().map(checked_name).transpose()?, crate::metadata::checked(metadata)?);
        let _lock = self.lock(key).await?;
        if self.store.count_vaults(key).await? >= MAX_VAULTS_PER_KEY {
            let message = format!("A key may have {MAX_VAULTS_PER_KEY} vaults. Delete one first.");
            return Err(Failure::new(Code::InvalidRequest, message));
        }
        let vault = VaultRecord { id: VaultId::random(), key_id: key.clone(), name, metadata, created_at: now() };
        self.store.put_vault(&vault).await.map(|()| vault)
    }

    /// Another key's vault does not exist, not even for the admin.
    pub async fn find(&self, key: &KeyId, id: &str) -> Result<VaultRecord, Failure> {
        self.store.vault(key, id).await?.ok_or_else(|| not_found("vault", id))
    }

    /// Oldest first.
    pub async fn list(&self, key: &KeyId) -> Result<Vec<VaultRecord>, Failure> {
        self.store.vaults(key).await
    }

    /// `change` may set the name and the metadata.
    pub async fn update(
        &self,
        key: &KeyId,
        id: &str,
        change: impl FnOnce(&mut VaultRecord),
    ) -> Result<VaultRecord, Failure> {
        let _lock = self.lock(key).await?;
        let mut vault = self.find(key, id).await?;
        change(&mut vault);
        let name = vault.name.as_deref().map(checked_name).transpose()?;
        let vault = VaultRecord { name, metadata: crate::metadata::checked(vault.metadata)?, ..vault };
        self.store.put_vault(&vault).await.map(|()| vault)
    }

    /// Its credentials go with it.
    pub async fn delete(&self, key: &KeyId, id: &str) -> Result<VaultId, Failure> {
        let _lock = self.lock(key).await?;
        let vault = self.find(key, id).await?;
        self.store.delete_vault(&vault.id).await.map(|()| vault.id)
    }
}

pub fn checked_name(name: &str) -> Result<String, Failure> {
    let name = Some(name.trim()).filter(|name| (1..=256).contains(&name.len()));
    name.map(str::to_owned).ok_or_else(|| Failure::invalid("name", "`name` must have 1 to 256 bytes."))
}

fn not_found(what: &str, id: &str) -> Failure {
    Failure::new(Code::NotFound, format!("This key has no {what} `{id:.100}`."))
}
