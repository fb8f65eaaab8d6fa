//! Local checkouts that have been uploaded for a session that is about to be made.
//!
//! With a bucket or a shared database they are blobs, since another replica may make the session.

mod local;

use std::path::Path;
use std::time::Duration;

use axum::body::Body;
use futures::{StreamExt, TryStreamExt};
use moorage_protocol::failure::{Code, Failure};

use self::local::{LIFETIME, LocalUploads, MAX_PER_KEY, new_id, no_room, too_many, unknown};
use crate::blob::{self, Blobs};
use crate::id::KeyId;
use crate::store::{Store, from_blob, millis, now};

/// A bucket never runs out of room, so the limit is that of a session's files.
const MAX_BYTES: u64 = moorage_protocol::checkpoint::MAX_BYTES;
/// How long one that has expired is kept, for a session that has begun to read it.
const READING_TIME: Duration = Duration::from_mins(30);

#[derive(Clone)]
pub enum Uploads {
    Local(LocalUploads),
    Shared(Blobs),
}

impl Uploads {
    pub fn new(store: &Store, data_dir: &Path) -> anyhow::Result<Self> {
        Ok(match store.storage().bucket() {
            Some(bucket) => Self::Shared(bucket.below("checkouts")),
            None if store.is_shared() => Self::Shared(Blobs::in_directory(&data_dir.join("checkouts"))?),
            None => Self::Local(LocalUploads::default()),
        })
    }

    /// Keeps a tar archive, and returns its id.
    pub async fn add(&self, owner: &KeyId, data_dir: &Path, archive: Body) -> Result<String, Failure> {
        let blobs = match self {
            Self::Local(local) => return local.add(owner, data_dir, archive).await,
            Self::Shared(blobs) => blobs,
        };
        let waiting = blobs.list(owner.as_str()).await.map_err(from_blob)?;
        if waiting.iter().filter(|(_, written_at)| !is_older(*written_at, LIFETIME)).count() >= MAX_PER_KEY {
            return Err(too_many());
        }
        let id = new_id();
        let mut writer = blobs.writer(&format!("{owner}/{id}"));
        let (mut chunks, mut size) = (archive.into_data_stream(), 0);
        while let Some(chunk) = chunks.try_next().await.map_err(Failure::internal)? {
            size += chunk.len() as u64;
            if size > MAX_BYTES {
                return Err(Failure::new(Code::RequestTooLarge, "A checkout may have 8 GiB at most."));
            }
            if blobs.is_almost_full() {
                return Err(no_room());
            }
            writer.put(chunk).await.map_err(from_blob)?;
        }
        writer.finish().await.map_err(from_blob)?;
        Ok(id)
    }

    pub async fn take(&self, owner: &KeyId, id: &str) -> Result<Body, Failure> {
        let blobs = match self {
            Self::Local(local) => return local.take(owner, id),
            Self::Shared(blobs) => blobs.clone(),
        };
        if id.len() > 64 || !id.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return Err(unknown());
        }
        let key = format!("{owner}/{id}");
        let chunks = match blobs.open(&key).await {
            Ok((written_at, chunks)) if !is_older(written_at, LIFETIME) => chunks,
            Ok(_) | Err(blob::Error::NotFound { .. }) => return Err(unknown()),
            Err(error) => return Err(from_blob(error)),
        };
        let removal = futures::stream::once(async move { blobs.delete(&key).await.map(|()| bytes::Bytes::new()) });
        Ok(Body::from_stream(chunks.chain(removal).map_err(from_blob)))
    }

    pub async fn remove_expired(&self) -> Result<(), Failure> {
        let Self::Shared(blobs) = self else { return Ok(()) };
        blobs.remove_unfinished(LIFETIME + READING_TIME);
        for (key, written_at) in blobs.list("").await.map_err(from_blob)? {
            if is_older(written_at, LIFETIME + READING_TIME) {
                blobs.delete(&key).await.map_err(from_blob)?;
            }
        }
        Ok(())
    }
}

fn is_older(written_at: i64, age: Duration) -> bool {
    written_at < now() - millis(age)
}
