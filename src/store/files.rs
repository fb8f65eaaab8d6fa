//! The rows of the files that clients upload ahead of the requests that use them.

use super::sql::{Row, sql};
use super::{Durability, Result, Store, now};
use crate::id::{FileId, KeyId};

/// The condition that a file can be read. Its parameter is the time.
const IS_AVAILABLE: &str = "size IS NOT NULL AND (expires_at IS NULL OR expires_at > ?)";

#[derive(Clone, Debug)]
pub struct FileRecord {
    pub id: FileId,
    pub key_id: KeyId,
    pub name: String,
    pub purpose: String,
    pub size: i64,
    pub created_at: i64,
    pub expires_at: Option<i64>,
}

/// Which of a key's files to list.
pub struct FileFilter<'a> {
    pub purpose: Option<&'a str>,
    pub after: Option<FileId>,
    pub is_oldest_first: bool,
    pub limit: u32,
}

impl FileRecord {
    fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.parsed("id")?,
            key_id: row.parsed("key_id")?,
            name: row.get("name")?,
            purpose: row.get("purpose")?,
            size: row.get("size")?,
            created_at: row.get("created_at")?,
            expires_at: row.get("expires_at")?,
        })
    }
}

impl Store {
    /// The row comes before the content, so that a crash leaves no content that nothing names.
    pub async fn begin_file(&self, id: &FileId, key: &KeyId) -> Result<()> {
        let insert =
            sql!("INSERT INTO files (id, key_id, name, purpose, created_at) VALUES (?, ?, '', '', ?)", id, key, now());
        self.writer.write(vec![insert], Durability::Synced).await
    }

    pub async fn finish_file(&self, file: &FileRecord) -> Result<()> {
        let update = sql!(
            "UPDATE files SET name = ?, purpose = ?, size = ?, created_at = ?, expires_at = ? WHERE id = ?",
            file.name,
            file.purpose,
            file.size,
            file.created_at,
            file.expires_at,
            file.id
        );
        self.writer.write(vec![update], Durability::Synced).await
    }

    /// Says that its content is about to be removed.
    pub async fn withdraw_file(&self, id: &FileId) -> Result<()> {
        let update = sql!("UPDATE files SET name = '', size = NULL WHERE id = ?", id);
        self.writer.write(vec![update], Durability::Purged).await
    }

    pub async fn forget_file(&self, id: &FileId) -> Result<()> {
        self.writer.write(vec![sql!("DELETE FROM files WHERE id = ?", id)], Durability::Written).await
    }

    pub async fn file(&self, id: &FileId) -> Result<Option<FileRecord>> {
        self.row(sql!(format!("SELECT * FROM files WHERE id = ? AND {IS_AVAILABLE}"), id, now()), FileRecord::read)
            .await
    }

    pub async fn list_files(&self, key: &KeyId, filter: &FileFilter<'_>) -> Result<Vec<FileRecord>> {
        let (beyond, order) = if filter.is_oldest_first { (">", "ASC") } else { ("<", "DESC") };
        let select = format!(
            "SELECT * FROM files WHERE key_id = ? AND {IS_AVAILABLE} AND purpose = coalesce(?, purpose)
                 AND (? IS NULL OR seq {beyond} (SELECT seq FROM files WHERE id = ?))
             ORDER BY seq {order} LIMIT ?"
        );
        self.rows(sql!(select, key, now(), filter.purpose, filter.after, filter.after, filter.limit), FileRecord::read)
            .await
    }

    /// The number of a key's files, and their bytes.
    pub async fn file_totals(&self, key: &KeyId) -> Result<(i64, i64)> {
        let select =
            sql!("SELECT count(*) AS count, CAST(sum(size) AS BIGINT) AS bytes FROM files WHERE key_id = ?", key);
        Ok(self.row(select, |row| Ok((row.get("count")?, row.get("bytes")?))).await?.unwrap_or_default())
    }

    /// The files from before a time whose content is being written or removed.
    pub async fn unfinished_files(&self, created_before: i64) -> Result<Vec<(FileId, KeyId)>> {
        let select = sql!("SELECT id, key_id FROM files WHERE size IS NULL AND created_at < ?", created_before);
        self.rows(select, |row| Ok((row.parsed("id")?, row.parsed("key_id")?))).await
    }

    pub async fn next_file_to_expire(&self) -> Result<Option<FileRecord>> {
        let select =
            "SELECT * FROM files WHERE expires_at IS NOT NULL AND size IS NOT NULL ORDER BY expires_at LIMIT 1";
        self.row(sql!(select), FileRecord::read).await
    }
}
