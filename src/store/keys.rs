//! The rows of API keys.

use std::num::{NonZeroU16, NonZeroU32, NonZeroU64};

use moorage_protocol::money::Usd;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::explain_taken_name;
use super::sql::{Json, Row, sql};
use super::{Durability, Result, Store};
use crate::config::Author;
use crate::id::KeyId;

#[derive(Clone, Debug)]
pub struct KeyRecord {
    pub id: KeyId,
    pub name: String,
    /// BLAKE3 of the key, which is random and long enough to need no salt.
    pub hash: Vec<u8>,
    pub limits: KeyLimits,
    pub budget: KeyBudget,
    pub created_at: i64,
    pub revoked_at: Option<i64>,
}

/// What a key may do. What is left out has no limit, but for `workspace_roots` and `remotes`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct KeyLimits {
    /// The profiles that it may use.
    pub profiles: Option<Vec<String>>,
    /// Its live sessions. Beyond it the longest idle one hibernates.
    #[schema(value_type = Option<u16>, minimum = 1)]
    pub max_sessions: Option<NonZeroU16>,
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub requests_per_minute: Option<NonZeroU32>,
    /// Input and output tokens in one day of UTC.
    #[schema(value_type = Option<u64>, minimum = 1)]
    pub tokens_per_day: Option<NonZeroU64>,
    /// Directories, within the gateway's `workspace_roots`, below which it may name a workspace.
    pub workspace_roots: Option<Vec<String>>,
    /// The names of the gateway's remotes whose repositories it may name.
    pub remotes: Option<Vec<String>>,
    /// The author of its sessions' commits, as `Name <email>`.
    #[schema(value_type = Option<String>)]
    pub author: Option<Author>,
}

/// The dollars that a key may spend in a day and in a calendar month of UTC.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct KeyBudget {
    pub day: Option<Usd>,
    pub month: Option<Usd>,
}

impl KeyRecord {
    fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.parsed("id")?,
            name: row.get("name")?,
            hash: row.get("hash")?,
            limits: row.json("limits")?,
            budget: row.json("budget")?,
            created_at: row.get("created_at")?,
            revoked_at: row.get("revoked_at")?,
        })
    }
}

impl KeyBudget {
    pub fn has_cap(&self) -> bool {
        self.day.is_some() || self.month.is_some()
    }

    pub fn check(&self) -> Result<()> {
        [self.day, self.month].into_iter().flatten().try_for_each(|cap| cap.check_cap("budget").map(drop))
    }
}

impl Store {
    pub async fn insert_key(&self, key: &KeyRecord) -> Result<()> {
        let insert = "INSERT INTO keys (id, name, hash, limits, budget, created_at) VALUES (?, ?, ?, ?, ?, ?)";
        let insert = sql!(insert, key.id, key.name, key.hash, Json(&key.limits), Json(key.budget), key.created_at);
        let taken = || format!("There is already a key named `{}`. Choose another name, or revoke it.", key.name);
        self.writer.write(vec![insert], Durability::Synced).await.map_err(|failure| explain_taken_name(failure, taken))
    }

    /// Every key, revoked or not, oldest first.
    pub async fn keys(&self) -> Result<Vec<KeyRecord>> {
        self.rows(sql!("SELECT * FROM keys ORDER BY seq"), KeyRecord::read).await
    }

    pub async fn key(&self, id: &KeyId) -> Result<Option<KeyRecord>> {
        self.row(sql!("SELECT * FROM keys WHERE id = ?", id), KeyRecord::read).await
    }

    pub async fn key_with_hash(&self, hash: &[u8]) -> Result<Option<KeyRecord>> {
        self.row(sql!("SELECT * FROM keys WHERE hash = ?", hash.to_vec()), KeyRecord::read).await
    }

    pub async fn revoke_key(&self, id: &KeyId, at: i64) -> Result<()> {
        let update = sql!("UPDATE keys SET revoked_at = ? WHERE id = ? AND revoked_at IS NULL", at, id);
        // Only the key itself could list or delete these.
        let tables = ["webhook_endpoints", "vaults", "environment_templates", "agents", "conversations"];
        let deletions = tables.map(|table| sql!(format!("DELETE FROM {table} WHERE key_id = ?"), id));
        let expiry = sql!("UPDATE files SET expires_at = ? WHERE key_id = ?", at, id);
        self.writer.write([update, expiry].into_iter().chain(deletions).collect(), Durability::Purged).await
    }

    pub async fn set_key_limits(&self, id: &KeyId, limits: &KeyLimits, budget: KeyBudget) -> Result<()> {
        let update = sql!("UPDATE keys SET limits = ?, budget = ? WHERE id = ?", Json(limits), Json(budget), id);
        self.writer.write(vec![update], Durability::Synced).await
    }

    pub async fn set_key_hash(&self, id: &KeyId, hash: Vec<u8>) -> Result<()> {
        self.writer.write(vec![sql!("UPDATE keys SET hash = ? WHERE id = ?", hash, id)], Durability::Synced).await
    }
}
