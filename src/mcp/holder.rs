//! The directories in which `moorage mcp` commands keep their sandboxes, apart from the gateway's and each other's.
//!
//! `mcp/N` belongs to whoever has locked it. It is used again, so that the runner is copied into it only once.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use moorage_link::RunnerClient;
use moorage_protocol::exit::Exit;
use serde::{Deserialize, Serialize};
use tokio::net::{UnixListener, UnixStream};

use crate::config::{self, Backend};
use crate::id::SessionId;
use crate::sandbox;
use crate::store::Store;

const MAX_HOLDERS: u32 = 256;
const CLAIM: &str = "claim.json";

pub struct HolderDir {
    pub number: u32,
    pub path: PathBuf,
    /// Locked.
    dir: File,
}

/// What the next command needs in order to clean up after one that was killed.
#[derive(Serialize, Deserialize)]
struct Claim {
    session: SessionId,
    bubblewrap: bool,
    socket: Option<PathBuf>,
}

fn path_of(data_dir: &Path, number: u32) -> PathBuf {
    data_dir.join("mcp").join(number.to_string())
}

/// A socket's path has at most 108 bytes, and the data directory's may be longer.
fn socket_in(dir: &File) -> String {
    format!("/proc/self/fd/{}/mcp.sock", dir.as_raw_fd())
}

impl HolderDir {
    fn try_lock(data_dir: &Path, number: u32) -> io::Result<Option<Self>> {
        let path = path_of(data_dir, number);
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        let dir = File::open(&path)?;
        match dir.try_lock() {
            Ok(()) => Ok(Some(Self { number, path, dir })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// Takes the first free one for a session whose sandbox is of these settings.
    pub fn claim(data_dir: &Path, session: &SessionId, settings: &config::Sandbox) -> anyhow::Result<Self> {
        for number in 0..MAX_HOLDERS {
            let holder = Self::try_lock(data_dir, number);
            let holder =
                holder.with_context(|| format!("cannot write in the data directory {}", data_dir.display()))?;
            if let Some(holder) = holder.filter(|holder| !holder.path.join(CLAIM).exists()) {
                let bubblewrap = settings.backend == Backend::Bubblewrap;
                let claim = Claim { session: session.clone(), bubblewrap, socket: settings.socket.clone() };
                let draft = tempfile::NamedTempFile::new_in(&holder.path)?;
                serde_json::to_writer(&draft, &claim)?;
                draft.persist(holder.path.join(CLAIM))?;
                return Ok(holder);
            }
        }
        bail!("{MAX_HOLDERS} `moorage mcp` commands are running already; end some")
    }

    /// Where other processes reach the session's servers, with [`connect_to_holder`].
    pub fn listen(&self) -> io::Result<UnixListener> {
        let _ = fs::remove_file(socket_in(&self.dir));
        UnixListener::bind(socket_in(&self.dir))
    }

    /// Says that nothing is left of the session.
    pub fn release(self) -> io::Result<()> {
        fs::remove_file(self.path.join(CLAIM))
    }

    async fn clear(self, store: &Store) -> anyhow::Result<()> {
        let Ok(claim) = fs::read(self.path.join(CLAIM)) else { return Ok(()) };
        let Claim { session, bubblewrap, socket } = serde_json::from_slice(&claim)?;
        let exit = Exit { code: None, signal: None, reason: "its `moorage mcp` was killed".into() };
        store.release_session(&session, &exit, None).await?;
        if self.path.join("sandboxes").join(session.as_str()).exists()
            || self.path.join("sessions").join(session.as_str()).exists()
        {
            let backend = if bubblewrap { Backend::Bubblewrap } else { Backend::Auto };
            let settings = config::Sandbox { backend, socket, ..Default::default() };
            let backend = sandbox::open(&settings, &self.path).await?;
            for (_, sandbox) in backend.adopt_all().await? {
                sandbox.stop().await?;
            }
            backend.erase(&session).await?;
        }
        Ok(self.release()?)
    }
}

/// Removes what killed commands have left, and records the end of their sessions.
pub async fn clean_up_after_killed_commands(data_dir: &Path, store: &Store) {
    let paths =
        (0..MAX_HOLDERS).map(|number| (number, path_of(data_dir, number))).take_while(|(_, path)| path.exists());
    for (number, path) in paths.filter(|(_, path)| path.join(CLAIM).exists()) {
        if let Ok(Some(holder)) = HolderDir::try_lock(data_dir, number)
            && let Err(error) = holder.clear(store).await
        {
            tracing::warn!("cannot clean up after the `moorage mcp` that used {}: {error:#}", path.display());
        }
    }
}

/// A link to the command that holds `session`. It has the runner's routes for MCP.
pub async fn connect_to_holder(
    data_dir: &Path,
    holder: u32,
    session: &SessionId,
) -> Result<RunnerClient, moorage_link::Error> {
    let path = path_of(data_dir, holder);
    let connect = async {
        let dir = File::open(&path)?;
        let stream = UnixStream::connect(socket_in(&dir)).await?;
        let claim: Claim = serde_json::from_slice(&fs::read(path.join(CLAIM))?)?;
        anyhow::Ok(Some(stream).filter(|_| claim.session == *session))
    };
    let stream = connect.await.ok().flatten().ok_or(moorage_link::Error::Down)?;
    Ok(RunnerClient::new(stream, axum::Router::new()))
}
