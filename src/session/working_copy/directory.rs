//! Telling whether the directory that this gateway has of a session holds that session's newest files.
//!
//! A working copy has a random name, in a file that no sandbox sees, and the session's row names the one that was filled
//! last. Any other directory is stale, since a replica on another machine has run the session.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::time::Duration;

use moorage_protocol::failure::Failure;

use crate::id::SessionId;
use crate::sandbox::session_directory;
use crate::session::Services;
use crate::store::SavedFiles;

/// The name of a working copy in a pod. A session has one pod at most, and all replicas see it.
const IN_POD: &str = "pod";
const NAME_FILE: &str = "working-copy";
/// It has the id of the boot during which the directory was filled, until those files are known to be on the disk.
const UNSYNCED_FILE: &str = "unsynced";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
/// By then Linux has written most files by itself.
const SYNC_DELAY: Duration = Duration::from_secs(35);

impl Services {
    /// The name of the working copy that this gateway has, whether or not that is the newest.
    pub(super) async fn working_copy(&self, id: &SessionId) -> Result<Option<String>, Failure> {
        if !self.has_working_copies() {
            return Ok(None);
        }
        if !self.backend.has_local_directories() {
            return Ok(Some(IN_POD.into()));
        }
        read(self.directory(id).join(NAME_FILE)).await
    }

    /// The name of the working copy in a session's running sandbox, which may be another replica's.
    pub(super) async fn running_working_copy(&self, id: &SessionId) -> Result<Option<String>, Failure> {
        if self.cluster.holds_lease(id) || !self.has_working_copies() {
            return self.working_copy(id).await;
        }
        Ok(self.store.saved_files(id).await?.and_then(|saved| saved.working_copy))
    }

    pub(super) async fn name_working_copy(&self, id: &SessionId) -> anyhow::Result<String> {
        if let Some(name) = self.working_copy(id).await?.filter(|name| !name.is_empty()) {
            return Ok(name);
        }
        let name = uuid::Uuid::new_v4().simple().to_string();
        tokio::fs::create_dir_all(self.directory(id)).await?;
        tokio::fs::write(self.directory(id).join(NAME_FILE), &name).await?;
        Ok(name)
    }

    /// Whether the session's directory here, if it has one, is the one to go on from.
    pub(in crate::session) async fn has_newest_files(&self, id: &SessionId) -> Result<bool, Failure> {
        if !self.has_working_copies() {
            return Ok(true);
        }
        match (self.working_copy(id).await?, self.store.saved_files(id).await?) {
            (Some(name), Some(saved)) => self.is_newest(id, &name, &saved).await,
            (name, _) => Ok(name.is_some()),
        }
    }

    pub(super) async fn is_newest(&self, id: &SessionId, name: &str, saved: &SavedFiles) -> Result<bool, Failure> {
        // After a power cut, files that had just been fetched may be empty. A save would put them in place of whole ones.
        let filled_in = read(self.directory(id).join(UNSYNCED_FILE)).await?;
        let may_be_damaged = filled_in.is_some() && filled_in != Some(boot_id());
        Ok(saved.working_copy.as_deref() == Some(name) && !may_be_damaged)
    }

    /// Call it before the directory is filled.
    pub(super) async fn mark_unsynced(&self, id: &SessionId) -> io::Result<()> {
        let directory = self.directory(id);
        tokio::task::spawn_blocking(move || {
            let mut file = File::create(directory.join(UNSYNCED_FILE))?;
            file.write_all(boot_id().as_bytes())?;
            file.sync_all()?;
            File::open(directory)?.sync_all()
        })
        .await?
    }

    /// Takes that mark away once the files are on the disk. No turn waits for it.
    pub(super) fn sync_soon(&self, id: &SessionId) {
        let mark = self.directory(id).join(UNSYNCED_FILE);
        // The directory may have been erased and filled again by then, and that one has a mark of its own.
        let Ok(file) = File::open(&mark) else { return };
        let sync = move || {
            let is_there = || rustix::fs::fstat(&file).is_ok_and(|status| status.st_nlink > 0);
            if is_there() && rustix::fs::syncfs(&file).is_ok() && is_there() {
                let _ = std::fs::remove_file(mark);
            }
        };
        tokio::spawn(async move {
            tokio::time::sleep(SYNC_DELAY).await;
            tokio::task::spawn_blocking(sync).await
        });
    }

    fn directory(&self, id: &SessionId) -> PathBuf {
        session_directory(&self.data_dir, id)
    }
}

fn boot_id() -> String {
    std::fs::read_to_string(BOOT_ID).unwrap_or_default()
}

async fn read(path: PathBuf) -> Result<Option<String>, Failure> {
    match tokio::fs::read_to_string(path).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(Failure::internal),
    }
}
