//! The files that clients upload ahead of the requests that use them. They belong to a key, and to no session.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use moorage_protocol::failure::{Code, Failure};
use tokio::sync::Notify;

use crate::blob::{BlobWriter, Blobs};
use crate::capacity::{Capacity, Slot};
use crate::id::{FileId, KeyId};
use crate::store::{FileFilter, FileRecord, Store, from_blob, millis, now};

pub const MAX_NAME_BYTES: usize = 255;
/// OpenAI's limit.
const MAX_FILE_BYTES: i64 = 512 << 20;
const MAX_FILES_PER_KEY: i64 = 10_000;
const MAX_BYTES_PER_KEY: i64 = 16 << 30;
/// Each upload holds up to 10 MiB of memory.
const MAX_UPLOADS_PER_KEY: usize = 8;
/// An upload that is older than this has lost its replica.
const ABANDONED_AFTER: Duration = Duration::from_hours(24);

pub type Content = BoxStream<'static, Result<Bytes, Failure>>;

#[derive(Clone)]
pub struct Files {
    store: Store,
    blobs: Blobs,
    uploads: Capacity,
    has_new_expiry: Arc<Notify>,
}

/// A file whose content is arriving. Unless it is finished, it must be discarded.
pub struct FileUpload {
    files: Files,
    id: FileId,
    key: KeyId,
    writer: BlobWriter,
    size: i64,
    room: i64,
    _slot: Slot,
}

impl Files {
    pub fn new(store: Store) -> Self {
        Self {
            blobs: store.storage().files.clone(),
            store,
            uploads: Capacity::new(2 * MAX_UPLOADS_PER_KEY),
            has_new_expiry: Arc::default(),
        }
    }

    pub async fn begin_upload(&self, key: &KeyId) -> Result<FileUpload, Failure> {
        let slot = self.uploads.acquire(key, MAX_UPLOADS_PER_KEY).await?;
        let (count, bytes) = self.store.file_totals(key).await?;
        if count >= MAX_FILES_PER_KEY {
            return Err(over_quota());
        }
        if self.blobs.is_almost_full() {
            return Err(Failure::new(Code::StorageFull, "The gateway's disk is almost full, so it takes no files."));
        }
        let id = FileId::random();
        self.store.begin_file(&id, key).await?;
        let writer = self.blobs.writer(&blob(key, &id));
        let room = MAX_BYTES_PER_KEY - bytes;
        Ok(FileUpload { files: self.clone(), id, key: key.clone(), writer, size: 0, room, _slot: slot })
    }

    /// A file that has not expired, whoever owns it.
    pub async fn find(&self, id: &FileId) -> Result<Option<FileRecord>, Failure> {
        self.store.file(id).await
    }

    pub async fn list(&self, key: &KeyId, filter: &FileFilter<'_>) -> Result<Vec<FileRecord>, Failure> {
        self.store.list_files(key, filter).await
    }

    pub async fn read(&self, file: &FileRecord) -> Result<Content, Failure> {
        let content = self.blobs.read(&blob(&file.key_id, &file.id), 0..file.size.unsigned_abs()).await;
        Ok(content.map_err(from_blob)?.map_err(from_blob).boxed())
    }

    pub async fn delete(&self, key: &KeyId, id: &FileId) -> Result<(), Failure> {
        self.store.withdraw_file(id).await?;
        self.blobs.delete(&blob(key, id)).await.map_err(from_blob)?;
        self.store.forget_file(id).await
    }

    /// Removes what a crash has left of uploads and deletions. This gateway may have none under way.
    pub async fn recover(&self) -> Result<(), Failure> {
        if self.store.is_shared() {
            return self.remove_abandoned().await;
        }
        self.blobs.remove_unfinished(Duration::ZERO);
        self.remove_unfinished(i64::MAX).await
    }

    /// The same for only what is too old to be under way anywhere.
    pub async fn remove_abandoned(&self) -> Result<(), Failure> {
        self.blobs.remove_unfinished(ABANDONED_AFTER);
        self.remove_unfinished(now() - millis(ABANDONED_AFTER)).await
    }

    async fn remove_unfinished(&self, created_before: i64) -> Result<(), Failure> {
        for (id, key) in self.store.unfinished_files(created_before).await? {
            self.delete(&key, &id).await?;
        }
        Ok(())
    }

    pub fn note_new_expiry(&self) {
        self.has_new_expiry.notify_one();
    }

    /// Deletes files as they expire, and sleeps until the next one does.
    pub async fn expire(self) {
        loop {
            let wait = self.delete_expired().await.unwrap_or_else(|failure| {
                tracing::warn!("cannot delete an expired file: {failure}");
                Duration::from_mins(1)
            });
            let _ = tokio::time::timeout(wait, self.has_new_expiry.notified()).await;
        }
    }

    /// Returns how long it is until the next file expires.
    async fn delete_expired(&self) -> Result<Duration, Failure> {
        while let Some(file) = self.store.next_file_to_expire().await? {
            match file.expires_at.unwrap_or_default() - now() {
                ..=0 => self.delete(&file.key_id, &file.id).await?,
                left => return Ok(Duration::from_millis(left.unsigned_abs())),
            }
        }
        Ok(Duration::MAX)
    }
}

impl FileUpload {
    pub async fn write(&mut self, bytes: Bytes) -> Result<(), Failure> {
        self.size += bytes.len() as i64;
        if self.size > MAX_FILE_BYTES {
            return Err(Failure::new(Code::RequestTooLarge, "A file may have 512 MiB at most.").at("file"));
        }
        if self.size > self.room {
            return Err(over_quota());
        }
        self.writer.put(bytes).await.map_err(from_blob)
    }

    /// When this returns, the file is on disk.
    pub async fn finish(
        &mut self,
        name: String,
        purpose: String,
        life: Option<Duration>,
    ) -> Result<FileRecord, Failure> {
        self.writer.finish().await.map_err(from_blob)?;
        let created_at = now();
        let expires_at = life.map(|life| created_at + millis(life));
        let (id, key_id) = (self.id.clone(), self.key.clone());
        let file = FileRecord { id, key_id, name, purpose, size: self.size, created_at, expires_at };
        self.files.store.finish_file(&file).await?;
        if life.is_some() {
            self.files.note_new_expiry();
        }
        Ok(file)
    }

    pub async fn discard(self) {
        drop(self.writer);
        // What is left is removed when the gateway next starts.
        let _ = self.files.delete(&self.key, &self.id).await;
    }
}

fn blob(key: &KeyId, id: &FileId) -> String {
    format!("{key}/{id}")
}

fn over_quota() -> Failure {
    Failure::new(Code::RequestTooLarge, "A key may keep 10,000 files with 16 GiB in all. Delete some.").at("file")
}
