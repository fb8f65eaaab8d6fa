//! The id that ties the database to the bucket or the data directory that holds its objects.

use super::sql::sql;
use super::{Durability, Result, Store};
use crate::blob::Locations;

impl Store {
    /// Call it before the store is cloned or used.
    pub fn with_storage(self, storage: Locations) -> Self {
        Self { values: storage.values.clone(), storage, ..self }
    }

    pub fn storage(&self) -> &Locations {
        &self.storage
    }

    /// Whether no row names an object or needs the vault key.
    pub async fn is_unused(&self) -> Result<bool> {
        for table in ["sessions", "conversations", "files", "packs", "credentials", "environment_templates", "agents"] {
            if self.row(sql!(format!("SELECT 1 FROM {table} LIMIT 1")), |_| Ok(())).await?.is_some() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub async fn bucket_id(&self) -> Result<Option<String>> {
        self.row(sql!("SELECT id FROM bucket"), |row| row.get("id")).await
    }

    /// On PostgreSQL, records this data directory's id unless there is one. Returns the one that is recorded.
    pub async fn claim_directory(&self, id: &str) -> Result<String> {
        let insert = sql!("INSERT INTO data_directory (one, id) VALUES (1, ?) ON CONFLICT DO NOTHING", id);
        self.writer.write(vec![insert], Durability::Synced).await?;
        Ok(self.row(sql!("SELECT id FROM data_directory"), |row| row.get("id")).await?.unwrap_or_default())
    }

    /// Makes the id if there is none, and returns it.
    pub async fn choose_bucket_id(&self) -> Result<String> {
        let id = uuid::Uuid::new_v4().simple().to_string();
        let insert = sql!("INSERT INTO bucket (one, id) VALUES (1, ?) ON CONFLICT DO NOTHING", id);
        self.writer.write(vec![insert], Durability::Synced).await?;
        Ok(self.bucket_id().await?.unwrap_or(id))
    }
}
