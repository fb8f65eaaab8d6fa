//! Deleting the objects that no session has any more, and rewriting the packs that held them.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use moorage_protocol::failure::Failure;

use super::Checkpoints;
use crate::store::{from_blob, millis, now};

/// An ingest or a pack that is older than this has lost its replica. It is well above their time limits, since the
/// replicas' clocks may differ.
const ABANDONED_AFTER: Duration = Duration::from_hours(2);

/// A name for an ingest or a pack, which tells its age.
pub fn new_name() -> String {
    format!("{}t{}", now(), uuid::Uuid::new_v4().simple())
}

/// A pack's name has its key's id before that. Names from before there were replicas have no time.
fn began_at(name: &str) -> i64 {
    let time = name.rsplit('/').next().and_then(|name| name.split_once('t'));
    time.and_then(|(time, _)| time.parse().ok()).unwrap_or(0)
}

impl Checkpoints {
    /// Lists what a crash has left of unfinished checkpoints as garbage. This gateway may have none under way.
    pub async fn recover(&self) -> Result<(), Failure> {
        if self.store.is_shared() {
            return self.remove_abandoned().await;
        }
        if self.store.has_unfinished_packs().await? {
            self.packs.remove_unfinished(Duration::ZERO);
        }
        self.store.recover_objects().await
    }

    /// The same for only what is too old to be under way anywhere.
    pub async fn remove_abandoned(&self) -> Result<(), Failure> {
        let mut names = self.store.unfinished_writes().await?;
        names.retain(|name| began_at(name) < now() - millis(ABANDONED_AFTER));
        if names.is_empty() {
            return Ok(());
        }
        self.packs.remove_unfinished(ABANDONED_AFTER);
        self.store.abandon_writes(&names).await
    }

    /// Says that a session has been deleted, or that an ingest may have stored something for nothing.
    pub fn collect_garbage_soon(&self) {
        self.has_garbage.notify_one();
    }

    /// While the guard is held, no object is deleted and no pack is rewritten. Only one caller holds it at a time.
    pub async fn pause_collection(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.collection.lock().await
    }

    /// Runs for as long as the gateway does. Only one may run at a time.
    pub async fn collect_garbage(self) {
        loop {
            // What cannot be removed now stays listed, and is tried again after the next deletion.
            self.collect_all()
                .await
                .unwrap_or_else(|failure| tracing::warn!("cannot remove old checkpoints: {failure}"));
            self.has_garbage.notified().await;
        }
    }

    async fn collect_all(&self) -> Result<(), Failure> {
        let _collection = self.collection.lock().await;
        let mut has_deleted = false;
        while self.store.delete_some_garbage().await? {
            has_deleted = true;
        }
        if has_deleted {
            self.store.purge().await?;
        }
        while let Some((name, contents)) = self.store.pack_with_gaps().await? {
            if !contents.is_empty() {
                let key = name.split('/').next().unwrap_or_default();
                let mut pack = self.begin_pack(format!("{key}/{}", new_name())).await?;
                let mut small = self.read_many(contents.iter().map(|(_, content)| content.clone()).collect()).boxed();
                for (_, content) in &contents {
                    let mut chunks = match small.next().await.flatten() {
                        Some(bytes) => futures::stream::iter([Ok(bytes)]).boxed(),
                        None => self.read(content).await.map_err(from_blob)?,
                    };
                    while let Some(chunk) = chunks.try_next().await? {
                        pack.write(chunk).await?;
                    }
                    pack.end_content();
                }
                pack.finish().await?;
                self.store.move_contents(&name, &pack.name, &pack.contents).await?;
            }
            self.packs.delete(&name).await.map_err(from_blob)?;
            self.store.forget_pack(&name).await?;
        }
        Ok(())
    }
}
