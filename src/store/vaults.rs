//! The rows of vaults and their credentials.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::sql::{Json, Row, dialects, sql};
use super::{Durability, Result, Store};
use crate::id::{CredentialId, KeyId, VaultId};

#[derive(Clone, Debug)]
pub struct VaultRecord {
    pub id: VaultId,
    pub key_id: KeyId,
    pub name: Option<String>,
    pub metadata: BTreeMap<String, String>,
    pub created_at: i64,
}

#[derive(Clone, Debug)]
pub struct CredentialRecord {
    pub id: CredentialId,
    pub vault_id: VaultId,
    pub name: String,
    pub metadata: BTreeMap<String, String>,
    pub auth: CredentialAuth,
    /// Its value, encrypted.
    pub secret: String,
    pub created_at: i64,
    pub updated_at: i64,
}

/// What a credential is for. It has nothing secret.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum CredentialAuth {
    McpOauth { mcp_server_url: String, expires_at: Option<String> },
    StaticBearer { mcp_server_url: String },
    EnvironmentVariable { secret_name: String, networking: Networking },
}

/// The hosts to which a variable's value may go.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
#[schema(as = CredentialNetworking)]
pub enum Networking {
    /// Those that the session's own `network` lists.
    Unrestricted {},
    Limited {
        allowed_hosts: Vec<String>,
    },
}

impl CredentialAuth {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::McpOauth { .. } => "mcp_oauth",
            Self::StaticBearer { .. } => "static_bearer",
            Self::EnvironmentVariable { .. } => "environment_variable",
        }
    }

    pub fn variable(&self) -> Option<&str> {
        if let Self::EnvironmentVariable { secret_name, .. } = self { Some(secret_name) } else { None }
    }

    pub fn server_url(&self) -> Option<&str> {
        match self {
            Self::McpOauth { mcp_server_url, .. } | Self::StaticBearer { mcp_server_url } => Some(mcp_server_url),
            Self::EnvironmentVariable { .. } => None,
        }
    }
}

impl VaultRecord {
    fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.parsed("id")?,
            key_id: row.parsed("key_id")?,
            name: row.get("name")?,
            metadata: row.json("metadata")?,
            created_at: row.get("created_at")?,
        })
    }
}

impl CredentialRecord {
    fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.parsed("id")?,
            vault_id: row.parsed("vault_id")?,
            name: row.get("name")?,
            metadata: row.json("metadata")?,
            auth: row.json("auth")?,
            secret: row.get("secret")?,
            created_at: row.get("created_at")?,
            updated_at: row.get("updated_at")?,
        })
    }
}

impl Store {
    pub async fn put_vault(&self, vault: &VaultRecord) -> Result<()> {
        let upsert = "INSERT INTO vaults (id, key_id, name, metadata, created_at) VALUES (?, ?, ?, ?, ?)
                      ON CONFLICT (id) DO UPDATE SET name = excluded.name, metadata = excluded.metadata";
        let upsert = sql!(upsert, vault.id.as_str(), vault.key_id, vault.name, Json(&vault.metadata), vault.created_at);
        self.writer.write(vec![upsert], Durability::Synced).await
    }

    pub async fn vault(&self, key: &KeyId, id: &str) -> Result<Option<VaultRecord>> {
        self.row(sql!("SELECT * FROM vaults WHERE id = ? AND key_id = ?", id, key), VaultRecord::read).await
    }

    pub async fn vaults(&self, key: &KeyId) -> Result<Vec<VaultRecord>> {
        self.rows(sql!("SELECT * FROM vaults WHERE key_id = ? ORDER BY seq", key), VaultRecord::read).await
    }

    pub async fn count_vaults(&self, key: &KeyId) -> Result<usize> {
        let select = sql!("SELECT count(*) AS count FROM vaults WHERE key_id = ?", key);
        Ok(self.row(select, |row| row.get::<u32>("count")).await?.unwrap_or_default() as usize)
    }

    pub async fn delete_vault(&self, id: &VaultId) -> Result<()> {
        self.writer.write(vec![sql!("DELETE FROM vaults WHERE id = ?", id.as_str())], Durability::Purged).await
    }

    pub async fn put_credential(&self, credential: &CredentialRecord) -> Result<()> {
        let upsert = sql!(
            "INSERT INTO credentials (id, vault_id, name, metadata, auth, secret, created_at, updated_at)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?)
             ON CONFLICT (id) DO UPDATE SET metadata = excluded.metadata, auth = excluded.auth,
                 secret = excluded.secret, updated_at = excluded.updated_at",
            credential.id.as_str(),
            credential.vault_id.as_str(),
            credential.name,
            Json(&credential.metadata),
            Json(&credential.auth),
            credential.secret,
            credential.created_at,
            credential.updated_at,
        );
        self.writer.write(vec![upsert], Durability::Purged).await
    }

    /// The credentials in those of the vaults that the key has, oldest first.
    pub async fn credentials(&self, key: &KeyId, vaults: &[VaultId]) -> Result<Vec<CredentialRecord>> {
        let select = concat!(
            "SELECT c.* FROM credentials c JOIN vaults v ON v.id = c.vault_id WHERE ",
            // The `+` keeps SQLite from reading all of the key's vaults.
            dialects!("+v.key_id", "v.key_id"),
            " = ? AND v.id IN (SELECT value FROM json_each(?)) ORDER BY c.seq"
        );
        self.rows(sql!(select, key, Json(vaults)), CredentialRecord::read).await
    }

    pub async fn delete_credential(&self, id: &CredentialId) -> Result<()> {
        self.writer.write(vec![sql!("DELETE FROM credentials WHERE id = ?", id.as_str())], Durability::Purged).await
    }
}
