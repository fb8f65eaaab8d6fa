//! Making a backup while sessions go on.
//!
//! The database is copied first, and that *snapshot* is the moment that the backup shows. Then each session's files are
//! copied. Those that a turn has changed by then are listed with the checkpoint of that moment, and the restore takes
//! them back to it. The snapshot goes last into the archive, since it is corrected on the way.

use std::path::{Path, PathBuf};

use anyhow::Context;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use moorage_protocol::exit::Exit;
use moorage_protocol::failure::{Code, Failure};
use tracing::Instrument;

use super::Sessions;
use crate::backup::{Summary, Writer, files_below};
use crate::id::{FileId, SessionId};
use crate::store::{DATABASE_FILE, Filter, SessionRecord, Store};

const SESSIONS_PER_PAGE: u32 = 256;

impl Sessions {
    pub fn check_can_back_up(&self) -> Result<(), Failure> {
        if self.store().is_shared() {
            let advice = "This gateway's database is PostgreSQL. Back it up with `pg_dump`, and then copy its bucket or \
                          its data directory.";
            return Err(Failure::new(Code::InvalidRequest, advice));
        }
        Ok(())
    }

    /// The bytes of a backup. If another is being made, this one waits for it.
    pub fn back_up(&self) -> impl Stream<Item = Bytes> + Send + use<> {
        let ((mut archive, bytes), sessions) = (Writer::new(), self.clone());
        let work = async move {
            match Box::pin(sessions.write_backup(&mut archive)).await {
                Ok(summary) => tracing::info!(sessions = summary.sessions, "a backup has been made"),
                Err(error) => {
                    tracing::error!("a backup has failed: {error:#}");
                    archive.fail(format!("{error:#}")).await;
                }
            }
        };
        self.services.tasks.spawn(work.in_current_span());
        bytes
    }

    /// A snapshot that a crash has left would keep what is deleted later.
    pub(super) async fn remove_snapshot(&self) {
        match tokio::fs::remove_dir_all(self.snapshot_dir()).await {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                tracing::warn!("cannot remove {}: {error}", self.snapshot_dir().display());
            }
            _ => {}
        }
    }

    fn snapshot_dir(&self) -> PathBuf {
        self.services.data_dir.join("snapshot")
    }

    async fn write_backup(&self, archive: &mut Writer) -> anyhow::Result<Summary> {
        archive.begin().await?;
        anyhow::ensure!(
            !self.store().storage().is_bucket(),
            "this gateway keeps its files in `storage`; back up the database and the bucket with their own tools"
        );
        let _no_collection = self.checkpoints.pause_collection().await;
        archive.check_client()?;
        self.remove_snapshot().await;
        let written = self.write_contents(archive).await;
        self.remove_snapshot().await;
        let summary = written?;
        archive.finish(&summary).await?;
        Ok(summary)
    }

    async fn write_contents(&self, archive: &mut Writer) -> anyhow::Result<Summary> {
        let directory = self.snapshot_dir();
        self.take_snapshot(&directory).await.context("cannot copy the database")?;
        let snapshot = Store::open(&directory).await?;
        let written = async {
            let summary = self.write_sessions(archive, &snapshot).await?;
            self.write_blobs_and_keys(archive, &snapshot).await?;
            snapshot.purge().await?;
            anyhow::Ok(summary)
        };
        let written = written.await;
        snapshot.close().await;
        let summary = written?;
        let mut values = files_below(&directory, "values");
        while let Some(path) = values.try_next().await? {
            archive.add_file(&directory, path).await?;
        }
        // The purge has moved the write-ahead log into the database, unless it has failed.
        let has_log = directory.join(format!("{DATABASE_FILE}-wal")).metadata().is_ok_and(|log| log.len() > 0);
        anyhow::ensure!(!has_log && archive.add_file(&directory, DATABASE_FILE).await?, "the snapshot is not whole");
        Ok(summary)
    }

    /// Copies the database, and links the large values that it names.
    async fn take_snapshot(&self, directory: &Path) -> anyhow::Result<()> {
        let data_dir = &self.services.data_dir;
        tokio::fs::DirBuilder::new().mode(0o700).create(directory).await?;
        let _no_deletion = self.store().pause_deletion_of_values().await;
        self.store().copy_to(directory).await?;
        let mut values = files_below(data_dir, "values");
        while let Some(path) = values.try_next().await? {
            // A value has `#` in its name while it is being written, and then no row names it yet.
            if path.as_os_str().as_encoded_bytes().contains(&b'#') {
                continue;
            }
            let (from, to) = (data_dir.join(&path), directory.join(&path));
            tokio::fs::create_dir_all(to.parent().unwrap_or(directory)).await?;
            if tokio::fs::hard_link(&from, &to).await.is_err()
                && let Err(error) = tokio::fs::copy(&from, &to).await
                // A `moorage mcp` command deletes the values of its own session whenever it likes.
                && error.kind() != std::io::ErrorKind::NotFound
            {
                return Err(error).with_context(|| format!("cannot copy {}", from.display()));
            }
        }
        Ok(())
    }

    async fn write_sessions(&self, archive: &mut Writer, snapshot: &Store) -> anyhow::Result<Summary> {
        let mut summary = Summary::default();
        let mut pages = Pages::of(snapshot);
        while let Some(session) = pages.next().await? {
            summary.sessions += 1;
            if session.holder.is_some() {
                let exit = Exit::because("its `moorage mcp` was running when the backup was made");
                snapshot.release_session(&session.id, &exit, None).await?;
            } else {
                self.back_up_session(archive, snapshot, session, &mut summary).await?;
            }
        }
        if !summary.rollbacks.is_empty() {
            snapshot.add_later_objects(&self.services.data_dir).await?;
        }
        // The files of a session that has been deleted meanwhile may have gone before they were copied.
        let (mut pages, mut deleted) = (Pages::of(snapshot), Vec::new());
        while let Some(session) = pages.next().await? {
            if self.store().session(&session.id).await?.is_none() {
                deleted.push(session.id);
            }
        }
        for id in &deleted {
            snapshot.delete_session(id).await?;
        }
        summary.sessions -= deleted.len() as u64;
        summary.incomplete.retain(|it| !deleted.contains(&it.session));
        // Templates are a cache, and their files are left out.
        for (id, ..) in snapshot.all_templates().await? {
            snapshot.forget_template(&id).await?;
        }
        Ok(summary)
    }

    async fn write_blobs_and_keys(&self, archive: &mut Writer, snapshot: &Store) -> anyhow::Result<()> {
        let data_dir = &self.services.data_dir;
        let mut paths = snapshot.blob_paths("").await?;
        while let Some(last) = paths.last().cloned() {
            for path in &paths {
                // A pack may not have been written yet, and an uploaded file may have been deleted since.
                if !archive.add_file(data_dir, path).await?
                    && let Some(file) = path.rsplit('/').next().and_then(FileId::parse)
                {
                    snapshot.forget_file(&file).await?;
                }
            }
            paths = snapshot.blob_paths(&last).await?;
        }
        let mut entries = tokio::fs::read_dir(data_dir).await?;
        while let Some(entry) = entries.next_entry().await? {
            if entry.path().extension().is_some_and(|extension| extension == "key") {
                archive.add_file(data_dir, entry.file_name()).await?;
            }
        }
        Ok(())
    }
}

/// All sessions of a snapshot, of which only a page is in memory.
struct Pages<'a> {
    snapshot: &'a Store,
    page: std::vec::IntoIter<SessionRecord>,
    last: Option<SessionId>,
}

impl<'a> Pages<'a> {
    fn of(snapshot: &'a Store) -> Self {
        Self { snapshot, page: Vec::new().into_iter(), last: None }
    }

    async fn next(&mut self) -> anyhow::Result<Option<SessionRecord>> {
        if self.page.as_slice().is_empty() {
            let filter = Filter { after: self.last.take(), limit: SESSIONS_PER_PAGE, ..Filter::default() };
            let page = self.snapshot.list_sessions(&filter).await?;
            self.last = page.last().map(|session| session.id.clone());
            self.page = page.into_iter();
        }
        Ok(self.page.next())
    }
}
