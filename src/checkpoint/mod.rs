//! Checkpoints of sessions' files: storing them, comparing them, and bringing a sandbox's files back to one.
//!
//! The runner hashes its files, and the gateway fetches the objects that it lacks and checks each hash. They are kept
//! outside every sandbox, so an agent can neither change nor delete them.

mod compare;
mod garbage;
mod ingest;
mod merge;
mod merge_lines;
mod pack;
mod patch;
mod renames;
mod restore;
mod saved;
mod summary;

use std::sync::Arc;

use bytes::Bytes;
pub use compare::{Difference, LeftOut};
use futures::stream::BoxStream;
pub use merge::{Conflict, Merge};
use moorage_protocol::checkpoint::{Entry, Item, Kind, ObjectId, decode_directory};
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::files::{FileEntry, FileKind};
pub use saved::Save;
pub use summary::{ChangedFile, FileStatus};
use tokio::sync::{Mutex, Notify};

use crate::blob::Blobs;
use crate::id::KeyId;
use crate::store::{Store, StoredContent, from_blob};

/// The checkpoints of a data directory.
#[derive(Clone)]
pub struct Checkpoints {
    store: Store,
    packs: Blobs,
    has_garbage: Arc<Notify>,
    /// Held while garbage is collected, or must not be.
    collection: Arc<Mutex<()>>,
}

/// The objects of one API key. No key can tell whether another has some content.
#[derive(Clone)]
pub struct Objects {
    all: Checkpoints,
    key: KeyId,
}

impl Checkpoints {
    pub fn new(store: Store) -> Self {
        Self { packs: store.storage().packs.clone(), store, has_garbage: Arc::default(), collection: Arc::default() }
    }

    pub fn of(&self, key: &KeyId) -> Objects {
        Objects { all: self.clone(), key: key.clone() }
    }
}

impl Objects {
    async fn entries(&self, directory: ObjectId) -> Result<Vec<Entry>, Failure> {
        if directory == ObjectId::empty_directory() {
            return Ok(Vec::new());
        }
        let encoded = self.all.store.directory(&self.key, directory).await?.ok_or_else(deleted)?;
        decode_directory(&encoded).ok_or_else(|| Failure::internal("a stored directory is damaged"))
    }

    /// What is at a path below `root`. No link is followed.
    pub async fn find(&self, root: ObjectId, path: &str) -> Result<Option<Item>, Failure> {
        let mut item = Item { kind: Kind::Directory, mode: 0o755, id: root };
        for name in path.split('/').filter(|name| !name.is_empty()) {
            let entries = if item.kind == Kind::Directory { self.entries(item.id).await? } else { Vec::new() };
            match entries.into_iter().find(|entry| entry.name == name.as_bytes() && entry.item.kind != Kind::LeftOut) {
                Some(entry) => item = entry.item,
                None => return Ok(None),
            }
        }
        Ok(Some(item))
    }

    /// The first `limit` entries of a directory whose names sort after `after`. A checkpoint keeps no times.
    pub async fn list(&self, directory: ObjectId, after: &str, limit: usize) -> Result<Vec<FileEntry>, Failure> {
        let entries = self.entries(directory).await?;
        let page: Vec<Entry> = entries
            .into_iter()
            .filter(|entry| entry.name.as_slice() > after.as_bytes() && entry.item.kind != Kind::LeftOut)
            .take(limit)
            .collect();
        let contents =
            self.all.store.contents(&self.key, &Vec::from_iter(page.iter().map(|entry| entry.item.id))).await?;
        let describe = |Entry { name, item }| {
            let (kind, size) = match item.kind {
                Kind::File => (FileKind::File, contents.get(&item.id).map_or(0, |content| content.size)),
                Kind::Symlink => (FileKind::Symlink, 0),
                Kind::Directory | Kind::LeftOut => (FileKind::Directory, 0),
            };
            let executable = item.kind == Kind::File && item.mode & 0o100 != 0;
            FileEntry {
                name: String::from_utf8_lossy(&name).into_owned(),
                kind,
                size,
                executable,
                modified_at: 0,
                target: None,
            }
        };
        Ok(page.into_iter().map(describe).collect())
    }

    /// A content's size and bytes.
    pub async fn read(&self, id: ObjectId) -> Result<(u64, BoxStream<'static, Result<Bytes, Failure>>), Failure> {
        let mut content = self.locate(id).await?;
        loop {
            match self.all.read(&content).await {
                Ok(bytes) => return Ok((content.size, bytes)),
                // Its pack may have been rewritten since it was looked up.
                Err(error) => match self.locate(id).await? {
                    moved if moved.pack != content.pack => content = moved,
                    _ => return Err(from_blob(error)),
                },
            }
        }
    }

    async fn read_whole(&self, id: ObjectId) -> Result<Vec<u8>, Failure> {
        let (_, chunks) = self.read(id).await?;
        futures::TryStreamExt::try_fold(chunks, Vec::new(), async |mut all, chunk| {
            all.extend_from_slice(&chunk);
            Ok(all)
        })
        .await
    }

    async fn locate(&self, id: ObjectId) -> Result<StoredContent, Failure> {
        self.all.store.contents(&self.key, &[id]).await?.remove(&id).ok_or_else(deleted)
    }
}

fn deleted() -> Failure {
    Failure::new(Code::SessionNotFound, "The checkpoint has been deleted with its session.")
}
