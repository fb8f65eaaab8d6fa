//! Moving a data directory's objects, keys and sessions' files to a bucket.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail};
use futures::{StreamExt, TryStreamExt};
use tokio_util::io::ReaderStream;

use super::{DATABASE_ID, TAKEN, attach_directory, create, keys, plainly, read};
use crate::backup::files_below;
use crate::blob::{Blobs, Locations};
use crate::checkpoint::{Checkpoints, Save};
use crate::config::{Config, Environment};
use crate::id::{KeyId, SessionId};
use crate::sandbox::{self, Backend, Spec};
use crate::store::Store;

/// In the bucket until all files are there.
const UNFINISHED: &str = "migrating";
const BLOBS_AT_ONCE: usize = 8;
const SESSIONS_AT_ONCE: usize = 4;

/// `target` has the data directory's rows already, and the bucket as its storage. The caller holds the directory's
/// lock. Returns the number of sessions whose files were saved, or `None` if the bucket had them already.
///
/// Nothing is removed from the directory. No gateway starts on `target` before this has finished, and after a failure
/// it can be run again.
pub async fn migrate(config: &Config, data_dir: &Path, target: &Store) -> anyhow::Result<Option<u64>> {
    let bucket = target.storage().bucket().context("set `storage` to the bucket that is to have the files")?;
    match (read(bucket, DATABASE_ID).await?, target.bucket_id().await?) {
        (None, None) => {}
        (None, Some(_)) if read(bucket, UNFINISHED).await?.is_some() => {}
        (None, Some(_)) => bail!("this database keeps its files in another bucket or prefix; correct `storage`"),
        (Some(of_bucket), Some(id)) if of_bucket == id => return Ok(None),
        (Some(_), _) => bail!(TAKEN),
    }
    // From any other directory, every session would be saved with no files.
    attach_directory(target, data_dir).await?;
    target.check_all_stopped().await?;
    let backend = sandbox::open(&config.sandbox, data_dir).await?;
    // These are warm ones that a crash has left, and the helpers of an earlier try.
    for (_, sandbox) in backend.adopt_all().await? {
        sandbox.stop().await?;
    }
    keys::upload(bucket, data_dir).await?;
    for directory in Locations::DIRECTORIES {
        let paths = files_below(data_dir, directory).map_err(anyhow::Error::from);
        let copy = |path: std::path::PathBuf| async move {
            let copied = copy_blob(data_dir, &path, bucket).await;
            copied.with_context(|| format!("cannot copy {}", data_dir.join(&path).display()))
        };
        paths.try_for_each_concurrent(BLOBS_AT_ONCE, copy).await?;
    }

    // From here on the database names objects that only the bucket has.
    create(bucket, UNFINISHED, "moorage migrate".into()).await?;
    let id = target.choose_bucket_id().await?;
    let mover = Mover { config, data_dir, backend, checkpoints: Checkpoints::new(target.clone()) };
    let mut saved = 0;
    let mut page = target.session_rows(None, None).await?;
    while let Some(last) = page.last().map(|rows| rows.id.clone()) {
        let saves = futures::stream::iter(page).map(|rows| mover.save(rows.id, rows.key_id));
        // Each runs to its end, so that a failure leaves no sandbox behind.
        for has_files in saves.buffer_unordered(SESSIONS_AT_ONCE).collect::<Vec<_>>().await {
            saved += u64::from(has_files?);
        }
        page = target.session_rows(None, Some(&last)).await?;
    }
    for (template, ..) in target.all_templates().await? {
        if !mover.save(template.clone(), KeyId::admin()).await? {
            target.forget_template(&template).await?;
        }
    }
    create(bucket, DATABASE_ID, id.into()).await?;
    bucket.delete(UNFINISHED).await.map_err(plainly)?;
    Ok(Some(saved))
}

async fn copy_blob(data_dir: &Path, path: &Path, bucket: &Blobs) -> anyhow::Result<()> {
    // A name with `#` is what a crash has left of a write.
    let Some(key) = path.to_str().filter(|key| !key.contains('#')) else { return Ok(()) };
    let mut chunks = ReaderStream::with_capacity(tokio::fs::File::open(data_dir.join(path)).await?, 1 << 20);
    let mut writer = bucket.writer(key);
    while let Some(chunk) = chunks.try_next().await? {
        writer.put(chunk).await.map_err(plainly)?;
    }
    writer.finish().await.map_err(plainly)
}

struct Mover<'a> {
    config: &'a Config,
    data_dir: &'a Path,
    backend: Arc<dyn Backend>,
    checkpoints: Checkpoints,
}

impl Mover<'_> {
    /// An agent has written the files, so they are read in a sandbox. Returns false if there are none.
    async fn save(&self, id: SessionId, key: KeyId) -> anyhow::Result<bool> {
        if self.backend.has_local_directories() && !sandbox::session_directory(self.data_dir, &id).exists() {
            return Ok(false);
        }
        // The config may no longer have the session's own profile, and any image will do.
        let shell = self.config.profiles.get(Environment::PROFILE).context("there is no profile `shell`")?;
        let (objects, spec) = (self.checkpoints.of(&key), Spec::helper(&id, shell).without_disk_limit());
        let save = Save { id: &id, with_workspace: true, working_copy: None };
        let saved = sandbox::run_helper(&*self.backend, &spec, |link| async move { objects.save(&link, save).await });
        Box::pin(saved).await.with_context(|| format!("cannot save the files of {id}"))?;
        Ok(true)
    }
}
