//! Measuring what takes the disk. No sandbox starts for it: directories are only listed, and no link is followed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use moorage_protocol::failure::Failure;
use rustix::fs::{AtFlags, Mode, OFlags};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Sessions;
use crate::access::Caller;
use crate::id::{KeyId, SessionId};
use crate::name::Name;
use crate::sandbox::session_directory;
use crate::store::{SessionRows, from_blob};

/// All sizes are in bytes.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct DiskUsage {
    /// Only the admin gets this.
    pub gateway: Option<GatewayDiskUsage>,
    /// The largest comes first.
    pub keys: Vec<KeyDiskUsage>,
    /// The largest comes first.
    pub sessions: Vec<SessionDiskUsage>,
    /// Whether there are smaller sessions. Their keys' sums include them.
    pub has_more: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct GatewayDiskUsage {
    /// It includes most of the keys' `conversations`.
    pub database: u64,
    /// The installed agents, and the runner's program.
    pub programs: u64,
    pub templates: u64,
    /// What is left on the data directory's file system.
    pub free: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct KeyDiskUsage {
    pub id: KeyId,
    pub name: String,
    /// The number of its sessions.
    pub sessions: u64,
    pub workspaces: u64,
    pub homes: u64,
    pub conversations: u64,
    /// Its sessions share them.
    pub checkpoints: u64,
    /// Those of `/v1/files`.
    pub files: u64,
    pub total: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SessionDiskUsage {
    pub id: SessionId,
    pub name: Option<Name>,
    /// The name of its key.
    pub key: String,
    /// It is 0 for a directory of the host, and on Kubernetes, where the session has a volume of its own.
    pub workspace: u64,
    pub home: u64,
    /// Its messages and events.
    pub conversation: u64,
    pub total: u64,
}

impl Sessions {
    /// What the caller may see, with its `limit` largest sessions.
    pub async fn disk_usage(&self, caller: &Caller, limit: usize) -> Result<DiskUsage, Failure> {
        let slot = self.limits.disk_reports.acquire(caller.id(), 1).await?;
        let (sessions, caller) = (self.clone(), caller.clone());
        // A walk cannot be cancelled, so the slot is held to its end even if the client goes away.
        let measure = async move {
            let _slot = slot;
            sessions.measure_all(&caller, limit).await
        };
        tokio::spawn(measure).await.map_err(Failure::internal)?
    }

    async fn measure_all(&self, caller: &Caller, limit: usize) -> Result<DiskUsage, Failure> {
        let mut usage = DiskUsage { gateway: None, keys: Vec::new(), sessions: Vec::new(), has_more: false };
        let mut owners = BTreeMap::from([(caller.id().clone(), self.measure_key(caller.id()).await?)]);
        if caller.is_admin() {
            usage.gateway = Some(self.measure_gateway().await?);
            for key in self.services.keys.list().await? {
                owners.insert(key.id.clone(), self.measure_key(&key.id).await?);
            }
        }
        let only = Some(caller.id()).filter(|_| !caller.is_admin());
        let mut page = self.store().session_rows(only, None).await?;
        while let Some(last) = page.last().map(|rows| rows.id.clone()) {
            for rows in page {
                // Its key may be newer than the list of keys.
                let Some(key) = owners.get_mut(&rows.key_id) else { continue };
                let session = self.measure_session(rows, key.name.clone()).await?;
                key.sessions += 1;
                key.workspaces += session.workspace;
                key.homes += session.home;
                key.conversations += session.conversation;
                // A bucket has a session's files among its key's checkpoints.
                key.total += if self.store().storage().is_bucket() { session.conversation } else { session.total };
                usage.sessions.push(session);
            }
            usage.sessions.sort_by_key(|session| Reverse(session.total));
            usage.has_more |= usage.sessions.len() > limit;
            usage.sessions.truncate(limit);
            page = self.store().session_rows(only, Some(&last)).await?;
        }
        usage.keys = owners.into_values().filter(|key| key.total > 0 || key.id == *caller.id()).collect();
        usage.keys.sort_by_key(|key| Reverse(key.total));
        Ok(usage)
    }

    async fn measure_gateway(&self) -> Result<GatewayDiskUsage, Failure> {
        let data_dir = &self.services.data_dir;
        let mut templates = 0;
        for (id, ..) in self.store().all_templates().await? {
            templates += self.measure_files(&id).await?.iter().sum::<u64>();
        }
        let [agents, runtime] = measure(["agents", "runtime"].map(|name| data_dir.join(name))).await?;
        let disk = rustix::fs::statvfs(data_dir).map_err(Failure::internal)?;
        let (database, free) = (self.store().database_bytes().await?, disk.f_bavail * disk.f_frsize);
        Ok(GatewayDiskUsage { database, programs: agents + runtime, templates, free })
    }

    /// All but its sessions.
    async fn measure_key(&self, id: &KeyId) -> Result<KeyDiskUsage, Failure> {
        let checkpoints = self.measure_blobs("checkpoints", id.as_str()).await?;
        let files = self.measure_blobs("files", id.as_str()).await?;
        Ok(KeyDiskUsage {
            id: id.clone(),
            name: self.services.keys.holder(id).await?.name().to_owned(),
            sessions: 0,
            workspaces: 0,
            homes: 0,
            conversations: 0,
            checkpoints,
            files,
            total: checkpoints + files,
        })
    }

    async fn measure_session(&self, rows: SessionRows, key: String) -> Result<SessionDiskUsage, Failure> {
        let SessionRows { id, name, bytes, .. } = rows;
        let [workspace, home] = self.measure_files(&id).await?;
        let conversation = bytes + self.measure_blobs("values", id.as_str()).await?;
        Ok(SessionDiskUsage { id, name, key, workspace, home, conversation, total: workspace + home + conversation })
    }

    /// The workspace and the home. Those that are not on this machine count as they were last saved.
    async fn measure_files(&self, id: &SessionId) -> Result<[u64; 2], Failure> {
        let own = session_directory(&self.services.data_dir, id);
        if self.services.has_working_copies() && !own.exists() {
            return Ok(self.store().saved_files(id).await?.map_or([0, 0], |it| [it.workspace_bytes, it.home_bytes]));
        }
        measure(["workspace", "home"].map(|name| own.join(name))).await
    }

    async fn measure_blobs(&self, directory: &str, owner: &str) -> Result<u64, Failure> {
        match self.store().storage().bucket() {
            Some(bucket) => bucket.size(&format!("{directory}/{owner}")).await.map_err(from_blob),
            None => Ok(measure([self.services.data_dir.join(directory).join(owner)]).await?[0]),
        }
    }
}

async fn measure<const N: usize>(directories: [PathBuf; N]) -> Result<[u64; N], Failure> {
    tokio::task::spawn_blocking(move || directories.map(|it| bytes_below(&it))).await.map_err(Failure::internal)
}

/// The blocks of all that is in a directory, as `du` counts them. A file with several names counts once.
fn bytes_below(directory: &Path) -> u64 {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let Ok(top) = rustix::fs::open(directory, flags, Mode::empty()) else { return 0 };
    let (mut blocks, mut linked) = (0, HashSet::new());
    moorage_runner::walk::walk(top, |dir, _, entries| {
        for entry in entries.iter() {
            if let Ok(file) = rustix::fs::statat(dir, &entry.name, AtFlags::SYMLINK_NOFOLLOW)
                && (file.st_nlink == 1 || entry.kind.is_dir() || linked.insert(file.st_ino))
            {
                blocks += file.st_blocks.unsigned_abs();
            }
        }
    });
    blocks * 512
}
