//! Files that the gateway keeps outside the database and outside every sandbox, such as large messages and checkpoints.

mod locations;
#[cfg(feature = "cluster")]
mod s3;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
pub use locations::Locations;
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
pub use object_store::{Error, Result};
use object_store::{GetOptions, ObjectStore, ObjectStoreExt, PutMode};
use tokio::io::AsyncWriteExt;
use tokio::sync::{RwLock, RwLockWriteGuard};

/// The most that a writer holds in memory, twice over. It is also the smallest part that S3 takes.
const BUFFER_BYTES: usize = 5 << 20;

/// A store of immutable blobs, each under a key such as `sess_…/turn_…/1f`.
#[derive(Clone, Debug)]
pub struct Blobs {
    store: Arc<dyn ObjectStore>,
    /// `None` in a bucket.
    directory: Option<PathBuf>,
    /// Shared by deletions.
    deletions: Arc<RwLock<()>>,
}

/// Writes one blob in pieces. It exists only once it is finished.
pub struct BlobWriter(Option<BufWriter>);

impl Blobs {
    pub fn in_directory(directory: &Path) -> anyhow::Result<Self> {
        std::fs::create_dir_all(directory)?;
        let files = LocalFileSystem::new_with_prefix(directory)?.with_fsync(true).with_automatic_cleanup(true);
        Ok(Self { store: Arc::new(files), directory: Some(directory.to_owned()), deletions: Arc::default() })
    }

    /// The blobs whose keys start with this path.
    pub fn below(&self, prefix: &str) -> Self {
        let directory = self.directory.as_ref().map(|directory| directory.join(prefix));
        Self { store: Arc::new(PrefixStore::new(self.store.clone(), prefix)), directory, deletions: Arc::default() }
    }

    /// Checks that blobs can be listed, written and deleted.
    pub async fn probe(&self) -> Result<()> {
        // Some servers make a bucket that is written to, so a mistyped name shows only in a listing.
        self.list("probes").await?;
        let key = format!("probes/{}", uuid::Uuid::new_v4().simple());
        self.put(&key, Bytes::from_static(b"probe")).await?;
        self.delete(&key).await
    }

    /// When this returns, the blob survives a power cut.
    pub async fn put(&self, key: &str, content: Bytes) -> Result<()> {
        self.store.put(&key.into(), content.into()).await.map(drop)
    }

    /// Of several writers at once, one wins.
    pub async fn put_if_absent(&self, key: &str, content: Bytes) -> Result<()> {
        match self.store.put_opts(&key.into(), content.into(), PutMode::Create.into()).await {
            Ok(_) | Err(Error::AlreadyExists { .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// The time at which a blob was written, in Unix milliseconds, and its bytes.
    pub async fn open(&self, key: &str) -> Result<(i64, BoxStream<'static, Result<Bytes>>)> {
        let found = self.store.get(&key.into()).await?;
        Ok((found.meta.last_modified.timestamp_millis(), found.into_stream()))
    }

    pub async fn get_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        if range.is_empty() { Ok(Bytes::new()) } else { self.store.get_range(&key.into(), range).await }
    }

    pub async fn get(&self, key: &str) -> Result<Bytes> {
        self.store.get(&key.into()).await?.bytes().await
    }

    pub fn writer(&self, key: &str) -> BlobWriter {
        BlobWriter(Some(BufWriter::with_capacity(self.store.clone(), key.into(), BUFFER_BYTES).with_max_concurrency(1)))
    }

    pub async fn read(&self, key: &str, range: Range<u64>) -> Result<BoxStream<'static, Result<Bytes>>> {
        if range.is_empty() {
            return Ok(futures::stream::empty().boxed());
        }
        let is_small = range.end - range.start <= 1 << 20;
        let found =
            self.store.get_opts(&key.into(), GetOptions { range: Some(range.into()), ..GetOptions::default() }).await?;
        Ok(if is_small { futures::stream::iter([found.bytes().await]).boxed() } else { found.into_stream() })
    }

    /// Whether less than 2 GiB or a tenth of the disk is free. That much is kept for the database.
    pub fn is_almost_full(&self) -> bool {
        let is_low = |disk: rustix::fs::StatVfs| {
            disk.f_bavail * disk.f_frsize < (disk.f_blocks * disk.f_frsize / 10).min(2 << 30)
        };
        self.directory.as_ref().is_some_and(|directory| rustix::fs::statvfs(directory).is_ok_and(is_low))
    }

    /// Removes the parts of blobs whose writers were killed. No writer may have paused for as long as `age`. A bucket has
    /// its own rules for that.
    pub fn remove_unfinished(&self, age: Duration) {
        let Some(directory) = &self.directory else { return };
        let entries = |directory: &Path| std::fs::read_dir(directory).into_iter().flatten().flatten();
        let age_of = |file: &std::fs::DirEntry| {
            file.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok()).unwrap_or_default()
        };
        for file in entries(directory).flat_map(|prefix| entries(&prefix.path())) {
            // The library writes a blob under its name with `#` and a number, and never lists such a file.
            if file.file_name().as_encoded_bytes().contains(&b'#') && age_of(&file) >= age {
                let _ = std::fs::remove_file(file.path());
            }
        }
    }

    /// Deletions wait for as long as the guard is held.
    pub async fn pause_deletions(&self) -> RwLockWriteGuard<'_, ()> {
        self.deletions.write().await
    }

    /// Succeeds also if there is no such blob.
    pub async fn delete(&self, key: &str) -> Result<()> {
        let _allowed = self.deletions.read().await;
        match self.store.delete(&key.into()).await {
            Err(Error::NotFound { .. }) => Ok(()),
            result => result,
        }
    }

    /// The keys below a prefix, each with the time at which it was written, in Unix milliseconds.
    pub async fn list(&self, prefix: &str) -> Result<Vec<(String, i64)>> {
        let found = self.store.list(Some(&prefix.into()));
        found.map_ok(|blob| (blob.location.to_string(), blob.last_modified.timestamp_millis())).try_collect().await
    }

    /// The bytes of all blobs below a prefix.
    pub async fn size(&self, prefix: &str) -> Result<u64> {
        self.store.list(Some(&prefix.into())).try_fold(0, async |sum, blob| Ok(sum + blob.size)).await
    }
}

impl BlobWriter {
    pub async fn put(&mut self, bytes: Bytes) -> Result<()> {
        self.unfinished()?.write_all(&bytes).await.map_err(io_error)
    }

    /// When this returns, the blob survives a power cut.
    pub async fn finish(&mut self) -> Result<()> {
        self.unfinished()?.shutdown().await.map_err(io_error)?;
        self.0 = None;
        Ok(())
    }

    fn unfinished(&mut self) -> Result<&mut BufWriter> {
        self.0.as_mut().ok_or_else(|| io_error(std::io::Error::other("the blob is finished")))
    }
}

/// S3 keeps the parts of an upload, and charges for them, until it is aborted.
impl Drop for BlobWriter {
    fn drop(&mut self) {
        if let Some((mut writer, runtime)) = self.0.take().zip(tokio::runtime::Handle::try_current().ok()) {
            runtime.spawn(async move { writer.abort().await });
        }
    }
}

/// An error and its causes. Of an S3 server's answer it has only the code, since the rest can quote the credentials.
pub fn describe(error: &Error) -> String {
    let mut text = error.to_string();
    let mut cause = std::error::Error::source(error);
    while let Some(next) = cause {
        if !text.contains(&next.to_string()) {
            text = format!("{text}: {next}");
        }
        cause = next.source();
    }
    let Some((start, answer)) = text.split_once('<') else { return text };
    let code = answer.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<'));
    format!("{start}{}", code.map_or("", |(code, _)| code))
}

fn io_error(error: std::io::Error) -> Error {
    Error::Generic { store: "blobs", source: error.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_does_not_quote_what_the_server_says_of_the_key() {
        let answer = "403: <?xml?><Error><Code>InvalidAccessKeyId</Code><AWSAccessKeyId>AKIA1</AWSAccessKeyId></Error>";
        let error = Error::Generic { store: "S3", source: answer.into() };
        assert_eq!(describe(&error), "Generic S3 error: 403: InvalidAccessKeyId");
    }
}
