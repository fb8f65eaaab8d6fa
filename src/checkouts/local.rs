//! Uploaded checkouts in the data directory.
//!
//! Each is a file with no name, so nothing is left of it once it has been used, has expired, or the gateway has ended.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures::TryStreamExt;
use moorage_protocol::failure::{Code, Failure};
use parking_lot::Mutex;
use tokio::fs::File;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use crate::id::KeyId;

pub const LIFETIME: Duration = Duration::from_mins(10);
pub const MAX_PER_KEY: usize = 4;
/// An upload stops before it leaves less room than this for the database.
const RESERVED_BYTES: u64 = 256 << 20;

/// Its owner, and its file once that is whole.
type Upload = (KeyId, Option<File>);

#[derive(Clone, Default)]
pub struct LocalUploads(Arc<Mutex<HashMap<String, Upload>>>);

/// Removes an upload when it is dropped.
struct Entry(LocalUploads, String);

impl Drop for Entry {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

impl LocalUploads {
    /// Keeps a tar archive, and returns its id.
    pub async fn add(&self, owner: &KeyId, directory: &Path, archive: Body) -> Result<String, Failure> {
        let id = new_id();
        {
            let mut all = self.0.lock();
            if all.values().filter(|(key, _)| key == owner).count() >= MAX_PER_KEY {
                return Err(too_many());
            }
            all.insert(id.clone(), (owner.clone(), None));
        }
        let entry = Entry(self.clone(), id.clone());
        let file = save(directory, archive).await.map_err(|error| match error.kind() {
            io::ErrorKind::StorageFull => no_room(),
            _ => Failure::internal(error),
        })?;
        self.0.lock().insert(id.clone(), (owner.clone(), Some(file)));
        tokio::spawn(async move {
            tokio::time::sleep(LIFETIME).await;
            drop(entry);
        });
        Ok(id)
    }

    pub fn take(&self, owner: &KeyId, id: &str) -> Result<Body, Failure> {
        let mut all = self.0.lock();
        let file = all.get_mut(id).filter(|(key, _)| key == owner).and_then(|(_, file)| file.take());
        let file = file.ok_or_else(unknown)?;
        all.remove(id);
        Ok(Body::from_stream(ReaderStream::with_capacity(file, 256 << 10)))
    }
}

pub fn new_id() -> String {
    format!("checkout_{}", uuid::Uuid::new_v4().simple())
}

pub fn too_many() -> Failure {
    Failure::new(
        Code::RateLimitExceeded,
        format!("A key may have {MAX_PER_KEY} checkouts that no session has used yet."),
    )
}

pub fn no_room() -> Failure {
    Failure::new(Code::StorageFull, "The gateway's disk has no room for this checkout.")
}

pub fn unknown() -> Failure {
    Failure::invalid("repos", "There is no such checkout. Each can be used once, within ten minutes.")
}

async fn save(directory: &Path, archive: Body) -> io::Result<File> {
    let mut file = File::from_std(tempfile::tempfile_in(directory)?);
    let mut chunks = archive.into_data_stream();
    while let Some(chunk) = chunks.try_next().await.map_err(io::Error::other)? {
        let room = rustix::fs::fstatvfs(&file)?;
        if room.f_bavail.saturating_mul(room.f_frsize) < RESERVED_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    file.rewind().await?;
    Ok(file)
}
