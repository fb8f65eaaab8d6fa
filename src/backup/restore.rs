//! Making a data directory from a backup.
//!
//! A session's archives come from its sandbox, so they are unpacked in a sandbox too. That also gives each file the
//! owner that this back end needs, whichever the backup was made with.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Component, Path};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use axum::body::Body;
use moorage_link::{Error as LinkError, RunnerClient};
use moorage_protocol::checkpoint::Checkpoint;
use moorage_protocol::failure::Code;
use moorage_protocol::files::Tree;
use tokio::io::{AsyncRead, AsyncWriteExt};
use tokio::sync::mpsc;

use super::{DISCARD, Incomplete, Part, Reader, Rollback, Summary};
use crate::blob::Locations;
use crate::checkpoint::{Checkpoints, LeftOut};
use crate::config::{Config, Environment};
use crate::id::SessionId;
use crate::sandbox::{self, Backend, Spec};
use crate::store::{DATABASE_FILE, DATABASE_ID_FILE, Store};

/// In the data directory until a restore is whole.
const MARKER: &str = "restoring";

/// Refuses a data directory whose restore was killed.
pub fn check_not_restoring(data_dir: &Path) -> anyhow::Result<()> {
    let dir = data_dir.display();
    ensure!(
        !data_dir.join(MARKER).exists(),
        "the restore into {dir} was not finished; empty that directory, and restore again"
    );
    Ok(())
}

/// The caller holds the directory's lock. If this fails, or `interrupt` comes first, all that it has made is removed.
pub async fn restore(
    input: impl AsyncRead + Unpin,
    config: &Config,
    data_dir: &Path,
    interrupt: impl Future,
) -> anyhow::Result<Summary> {
    check_unused(data_dir)?;
    let mut restore = Restore { config, data_dir, backend: None, sessions: BTreeSet::new(), unreadable: Vec::new() };
    let restored = tokio::select! {
        restored = Box::pin(restore.run(input)) => restored,
        _ = interrupt => Err(anyhow!("it was interrupted")),
    };
    match restored {
        Ok(summary) => Ok(summary),
        Err(error) => match restore.undo().await {
            Ok(()) => Err(error.context("nothing was restored")),
            Err(left) => Err(error.context(format!("the restore failed, and its files are left ({left:#})"))),
        },
    }
}

/// Whether a name in a data directory holds a gateway's data, and not only what can be made again.
fn is_data(name: &str) -> bool {
    name.starts_with(DATABASE_FILE)
        || is_key_file(name)
        || Locations::DIRECTORIES.contains(&name)
        || ["sessions", "sandboxes", sandbox::IDENTITY_FILE, DATABASE_ID_FILE].contains(&name)
}

fn is_key_file(name: &str) -> bool {
    name.ends_with(".key") && !name.contains('/')
}

fn data_in(data_dir: &Path) -> std::io::Result<Vec<fs::DirEntry>> {
    let mut entries = fs::read_dir(data_dir)?.collect::<Result<Vec<_>, _>>()?;
    entries.retain(|entry| entry.file_name().to_str().is_some_and(is_data));
    Ok(entries)
}

fn check_unused(data_dir: &Path) -> anyhow::Result<()> {
    check_not_restoring(data_dir)?;
    for path in data_in(data_dir)?.iter().map(fs::DirEntry::path) {
        let is_empty = fs::read_dir(&path).is_ok_and(|mut entries| entries.next().is_none());
        ensure!(is_empty, "{} exists, and a restore never overwrites data; pass another --data-dir", path.display());
    }
    let (owner, user) = (fs::metadata(data_dir)?.uid(), rustix::process::geteuid().as_raw());
    ensure!(
        owner == user || owner == 0,
        "{} belongs to the user {owner}, who could not read the restored files; run this command as that user",
        data_dir.display()
    );
    Ok(())
}

struct Restore<'a> {
    config: &'a Config,
    data_dir: &'a Path,
    backend: Option<Arc<dyn Backend>>,
    /// Those that may have got files.
    sessions: BTreeSet<SessionId>,
    /// Those whose sandboxes have written archives that cannot be unpacked.
    unreadable: Vec<Incomplete>,
}

impl Restore<'_> {
    async fn run(&mut self, input: impl AsyncRead + Unpin) -> anyhow::Result<Summary> {
        let mut reader = Reader::open(input).await?;
        File::create_new(self.data_dir.join(MARKER))?;
        File::open(self.data_dir)?.sync_all()?;
        sandbox::create_identity(self.data_dir)?;
        let backend = self.backend.insert(sandbox::open(&self.config.sandbox, self.data_dir).await?).clone();

        while let Some(name) = reader.name().map(str::to_owned) {
            let of_session = name.strip_prefix("sessions/").and_then(|rest| rest.split_once('/'));
            match of_session.map(|(id, rest)| (SessionId::parse(id), rest)) {
                Some((Some(id), DISCARD)) => {
                    self.unreadable.retain(|it| it.session != id);
                    backend.erase(&id).await?;
                    reader.advance().await?;
                }
                Some((Some(id), _)) if part_at(&reader, &id).is_some() => {
                    let unpacked = self.unpack_session(&*backend, &id, &mut reader).await;
                    unpacked.with_context(|| format!("cannot restore the files of {id}"))?;
                }
                _ => self.write_file(&name, &mut reader).await?,
            }
        }
        let mut summary = reader.finish().await?;
        ensure!(self.data_dir.join(DATABASE_FILE).exists(), "the backup has no database");

        let store = Store::open(self.data_dir).await?;
        let settled = self.settle_sessions(&*backend, &store, &mut summary).await;
        store.close().await;
        settled?;
        let directory = File::open(self.data_dir)?;
        rustix::fs::syncfs(&directory)?;
        fs::remove_file(self.data_dir.join(MARKER))?;
        directory.sync_all()?;
        Ok(summary)
    }

    async fn write_file(&self, name: &str, reader: &mut Reader<impl AsyncRead + Unpin>) -> anyhow::Result<()> {
        let is_blob = name.split_once('/').is_some_and(|(top, _)| Locations::DIRECTORIES.contains(&top));
        let is_plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_plain && (is_blob || is_key_file(name) || name == DATABASE_FILE), "a backup cannot have {name:?}");
        let path = self.data_dir.join(name);
        let unwritable = || format!("cannot write {}", path.display());
        let directory = path.parent().unwrap_or(self.data_dir);
        DirBuilder::new().recursive(true).mode(0o700).create(directory).with_context(unwritable)?;
        let file = tokio::fs::File::options().write(true).create_new(true).mode(0o600).open(&path).await;
        let mut file = file.with_context(unwritable)?;
        while let Some(bytes) = reader.read().await? {
            file.write_all(&bytes).await.with_context(unwritable)?;
        }
        file.flush().await.with_context(unwritable)?;
        reader.advance().await
    }

    /// The config may no longer have the session's own profile, and any image will do.
    fn spec(&mut self, id: &SessionId) -> anyhow::Result<Spec> {
        self.sessions.insert(id.clone());
        let shell = self.config.profiles.get(Environment::PROFILE).context("there is no profile `shell`")?;
        Ok(Spec::helper(id, shell).without_disk_limit())
    }

    async fn unpack_session(
        &mut self,
        backend: &dyn Backend,
        id: &SessionId,
        reader: &mut Reader<impl AsyncRead + Unpin>,
    ) -> anyhow::Result<()> {
        let unpack = |link| async move {
            let mut fault = None;
            while let Some(part) = part_at(reader, id) {
                fault = fault.or(unpack_part(&link, id, part, reader).await?);
            }
            anyhow::Ok(fault)
        };
        if let Some(cause) = sandbox::run_helper(backend, &self.spec(id)?, unpack).await? {
            self.unreadable.push(Incomplete { session: id.clone(), cause });
        }
        Ok(())
    }

    /// Makes the sessions' files agree with the database.
    async fn settle_sessions(
        &mut self,
        backend: &dyn Backend,
        store: &Store,
        summary: &mut Summary,
    ) -> anyhow::Result<()> {
        for unreadable in std::mem::take(&mut self.unreadable) {
            let id = &unreadable.session;
            backend.erase(id).await?;
            if let Some(session) = store.session(id).await? {
                let profile = self.config.profiles.get(&session.profile);
                let has_own_workspace =
                    session.spec.workspace.is_none() && profile.is_none_or(|it| it.workspace.is_none());
                let rollback = |checkpoint| Rollback { session: id.clone(), checkpoint, has_own_workspace };
                summary.rollbacks.extend(session.status.files.checkpoint.map(rollback));
                summary.incomplete.push(unreadable);
            }
        }
        let checkpoints = Checkpoints::new(store.clone());
        for rollback in &summary.rollbacks {
            let id = &rollback.session;
            let Err(error) = self.roll_back(backend, store, &checkpoints, rollback).await else { continue };
            // The copy may be too large for a checkpoint, and must not keep all other sessions from being restored.
            backend.erase(id).await?;
            let from_nothing = self.roll_back(backend, store, &checkpoints, rollback).await;
            from_nothing.with_context(|| format!("cannot bring the files of {id} to their checkpoint"))?;
            summary.incomplete.push(Incomplete { session: id.clone(), cause: format!("{error:#}") });
        }
        // A session that was deleted while the backup was made has files in it, and no row.
        for id in &self.sessions {
            if store.session(id).await?.is_none() {
                backend.erase(id).await?;
            }
        }
        Ok(())
    }

    async fn roll_back(
        &mut self,
        backend: &dyn Backend,
        store: &Store,
        checkpoints: &Checkpoints,
        &Rollback { session: ref id, checkpoint, has_own_workspace }: &Rollback,
    ) -> anyhow::Result<()> {
        let Some(session) = store.session(id).await? else { return Ok(()) };
        let objects = checkpoints.of(&session.key_id);
        let roll_back = |link| async move {
            objects.share(checkpoint, id).await?;
            let copied = objects.take(&link, id, has_own_workspace).await?.checkpoint;
            let workspace = if has_own_workspace { checkpoint.workspace } else { copied.workspace };
            anyhow::Ok(objects.restore(&link, copied, Checkpoint { workspace, ..checkpoint }, LeftOut::Replace).await?)
        };
        sandbox::run_helper(backend, &self.spec(id)?, roll_back).await.map(drop)
    }

    async fn undo(self) -> anyhow::Result<()> {
        if !self.data_dir.join(MARKER).exists() {
            return Ok(());
        }
        if let Some(backend) = &self.backend {
            for id in &self.sessions {
                backend.erase(id).await?;
            }
        }
        for entry in data_in(self.data_dir)? {
            if entry.file_type()?.is_dir() { fs::remove_dir_all(entry.path()) } else { fs::remove_file(entry.path()) }?;
        }
        Ok(fs::remove_file(self.data_dir.join(MARKER))?)
    }
}

fn part_at(reader: &Reader<impl AsyncRead + Unpin>, id: &SessionId) -> Option<Part> {
    let name = reader.name()?;
    Part::ALL.into_iter().find(|part| name.starts_with(&part.prefix(id)))
}

/// Streams a part's pieces to the runner. Returns the cause if the archive itself is at fault, since what one sandbox
/// has written must not keep all other sessions from being restored.
async fn unpack_part(
    link: &RunnerClient,
    id: &SessionId,
    part: Part,
    reader: &mut Reader<impl AsyncRead + Unpin>,
) -> anyhow::Result<Option<String>> {
    let (sender, mut chunks) = mpsc::channel::<std::io::Result<_>>(2);
    let body = Body::from_stream(futures::stream::poll_fn(move |cx| chunks.poll_recv(cx)));
    let answered = &tokio_util::sync::CancellationToken::new();
    let feed = async move {
        while part_at(reader, id) == Some(part) {
            while let Some(bytes) = reader.read().await? {
                // A runner that has refused the archive reads no more of it.
                answered.run_until_cancelled(sender.send(Ok(bytes))).await;
            }
            reader.advance().await?;
        }
        drop(sender);
        anyhow::Ok(())
    };
    let unpack = async {
        let tree = if part == Part::Workspace { Tree::Workspace } else { Tree::Home };
        let unpacked = link.write_archive(tree, body).await;
        answered.cancel();
        match unpacked {
            Ok(()) => Ok(None),
            Err(LinkError::Refused(failure)) if failure.code != Code::StorageFull => Ok(Some(failure.message)),
            Err(error) => bail!(error),
        }
    };
    Ok(tokio::try_join!(feed, unpack)?.1)
}
