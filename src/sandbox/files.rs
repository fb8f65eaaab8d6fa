//! What sandboxes keep in the data directory.
//!
//! `sessions/ID/{home,workspace,git}` last as long as the session, and `sandboxes/ID` as long as its sandbox.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use tokio::net::UnixListener;

use super::tree;
use crate::id::SessionId;

pub fn session_directory(data_dir: &Path, session: &SessionId) -> PathBuf {
    data_dir.join("sessions").join(session.as_str())
}

/// A data directory, by its real path.
#[derive(Clone, Debug)]
pub struct Files {
    data: PathBuf,
}

impl Files {
    pub fn open(data_dir: &Path) -> anyhow::Result<Self> {
        for name in ["sessions", "sandboxes"] {
            let path = data_dir.join(name);
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&path);
            made.with_context(|| format!("cannot create {}", path.display()))?;
        }
        Ok(Self { data: data_dir.canonicalize()? })
    }

    pub fn data(&self) -> &Path {
        &self.data
    }

    pub fn session(&self, session: &SessionId) -> PathBuf {
        session_directory(&self.data, session)
    }

    pub fn sandbox_path(&self, session: &SessionId) -> PathBuf {
        self.data.join("sandboxes").join(session.as_str())
    }

    /// Makes the directory of a new sandbox. It comes before any process or container, so none is ever without one.
    pub fn create_sandbox_dir(&self, session: &SessionId) -> io::Result<SandboxDir> {
        let path = self.sandbox_path(session);
        fs::create_dir(&path)?;
        SandboxDir::open(path)
    }

    pub fn sandbox_dir(&self, session: &SessionId) -> Option<SandboxDir> {
        SandboxDir::open(self.sandbox_path(session)).ok()
    }

    /// The sessions that have a sandbox, running or not.
    pub fn sessions_with_sandbox_dirs(&self) -> io::Result<Vec<SessionId>> {
        let entries = fs::read_dir(self.data.join("sandboxes"))?.collect::<io::Result<Vec<_>>>()?;
        Ok(entries.iter().filter_map(|entry| SessionId::parse(entry.file_name().to_str()?)).collect())
    }

    pub async fn erase(&self, session: &SessionId) -> anyhow::Result<()> {
        let path = self.session(session);
        tokio::task::spawn_blocking(move || {
            tree::remove(&path).with_context(|| format!("cannot delete {}", path.display()))
        })
        .await?
    }
}

/// The directory of one sandbox. The sandbox can write nowhere in it.
#[derive(Debug)]
pub struct SandboxDir {
    path: PathBuf,
    dir: File,
}

impl SandboxDir {
    fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self { dir: File::open(&path)?, path })
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// The directory that holds the link's socket.
    pub fn link(&self) -> PathBuf {
        self.join("link")
    }

    /// Writes a file that the sandbox's user can read, whoever that is.
    pub fn write(&self, name: &str, content: &str) -> io::Result<PathBuf> {
        let path = self.join(name);
        fs::write(&path, content)?;
        fs::set_permissions(&path, Permissions::from_mode(0o644))?;
        Ok(path)
    }

    /// Reads a file of this very directory, even if a later sandbox of the session has taken its name.
    pub fn read(&self, name: &str) -> io::Result<String> {
        fs::read_to_string(format!("/proc/self/fd/{}/{name}", self.dir.as_raw_fd()))
    }

    /// Listens for the runner, in place of any earlier gateway.
    pub fn listen(&self) -> io::Result<UnixListener> {
        fs::create_dir_all(self.link())?;
        fs::set_permissions(self.link(), Permissions::from_mode(0o755))?;
        // A socket's path has at most 108 bytes, and the data directory's may be longer.
        let socket = format!("/proc/self/fd/{}/link/link.sock", self.dir.as_raw_fd());
        match fs::remove_file(&socket) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
        let listener = UnixListener::bind(&socket)?;
        // `sandboxes` keeps the host's other users out.
        fs::set_permissions(&socket, Permissions::from_mode(0o666))?;
        Ok(listener)
    }

    /// Removes this very directory under its present name, which a handover may have changed.
    pub fn remove(&self) -> io::Result<()> {
        let path = fs::read_link(format!("/proc/self/fd/{}", self.dir.as_raw_fd()))?;
        match fs::metadata(&path) {
            Ok(now) if now.ino() == self.dir.metadata()?.ino() => tree::remove(&path),
            _ => Ok(()),
        }
    }
}
