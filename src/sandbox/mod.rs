//! Sandboxes: one trait, and a back end for each way of making one. Nothing here knows about agents.

mod bubblewrap;
mod docker;
mod files;
mod git;
mod handle;
mod handover;
mod helper;
mod identity;
mod idmap;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod launcher;
mod limits;
mod plan;
mod runtime;
mod tree;
mod user;
mod workspace;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use bubblewrap::Bubblewrap;
use docker::{Containers, Engine};
use files::Files;
pub use files::session_directory;
pub use handle::last_lines;
pub use helper::run_helper;
pub use identity::{IDENTITY_FILE, create_identity, new_identity};
use limits::Machine;
pub use limits::describe as describe_limits;
use moorage_protocol::confinement::Confinement;
use moorage_protocol::exit::Exit;
use runtime::Runtime;
use tokio::io::{AsyncRead, AsyncWrite};
pub use workspace::Workspace;

use crate::config::{self, Image, Limits, Mount, Profile};
use crate::id::SessionId;
use crate::memory::Memory;

/// How long a runner may take to connect and answer.
pub const CONNECT_PATIENCE: Duration = Duration::from_secs(60);
const HOW_TO_INSTALL_BUBBLEWRAP: &str = "install bubblewrap (`apt install bubblewrap`, `dnf install bubblewrap`)";
const HOW_TO_START_AN_ENGINE: &str = "start Docker, or Podman's socket (`systemctl --user start podman.socket`), and \
                                      name it as `socket` under [sandbox] if it is in an unusual place";

/// What a sandbox is made of.
#[derive(Clone, Debug)]
pub struct Spec {
    pub session: SessionId,
    /// None takes the default image.
    pub image: Option<Image>,
    /// A directory of the host that the user named; none gives the session one of its own.
    pub workspace: Option<Workspace>,
    pub read_only_workspace: bool,
    /// Whether the session's own files may end with the sandbox, so that a pod needs no volume claim.
    pub is_ephemeral: bool,
    /// Set for a sandbox that only copies one session's workspace to another. Its `workspace` is then `None`.
    pub cloning: Option<Cloning>,
    /// The host's directory or program to show read-only at [`place::AGENT`](moorage_protocol::place::AGENT).
    pub agent: Option<PathBuf>,
    pub mounts: Vec<Mount>,
    pub limits: Limits,
}

/// The sandbox has the workspace of `to` as its own, and that of `from` read-only at
/// [`place::CLONE_SOURCE`](moorage_protocol::place::CLONE_SOURCE).
#[derive(Clone, Debug)]
pub struct Cloning {
    pub from: SessionId,
    pub to: SessionId,
}

/// A way of making sandboxes.
#[async_trait]
pub trait Backend: Send + Sync {
    /// What it is, for people: "bubblewrap", "Podman 4.3.1 at /run/podman/podman.sock".
    fn describe(&self) -> String;

    /// Refuses what a profile asks for and this back end cannot give. `start` does so too.
    fn check(&self, image: Option<&Image>, limits: &Limits, mounts: &[Mount]) -> anyhow::Result<()>;

    /// The limits that a sandbox gets for those of a profile, with the defaults filled in.
    fn confinement(&self, _limits: &Limits) -> Confinement {
        Confinement::default()
    }

    /// The memory that its sandboxes share at this moment, if they run on one machine.
    fn memory(&self) -> Option<Memory> {
        None
    }

    /// Has the kernel take what memory it can from a session's frozen sandbox, where the back end may ask for that.
    async fn reclaim_memory(&self, _session: &SessionId) {}

    /// Whether all sessions' files are on one machine, so that a sandbox can be started for [`Cloning`], or be
    /// [handed over](Self::hand_over).
    fn has_local_directories(&self) -> bool {
        false
    }

    /// Refuses workspaces that the user names, if sandboxes cannot see the gateway's directories.
    fn check_workspaces(&self) -> anyhow::Result<()> {
        Ok(())
    }

    /// Checks that sandboxes have no network, for a back end that cannot take it away itself.
    /// The gateway listens at `listener` already.
    async fn check_network(&self, _listener: SocketAddr) -> anyhow::Result<()> {
        Ok(())
    }

    /// Starts a sandbox with the runner in it, in place of any that the session still has. Safe to cancel.
    async fn start(&self, spec: &Spec) -> anyhow::Result<Arc<dyn Sandbox>>;

    /// Makes the running, unused sandbox of `from` that of `to`, with the files of `to` in place of its own. Its handle
    /// stays valid, and must be stopped if this fails. Not safe to cancel.
    async fn hand_over(&self, _from: &SessionId, _to: &SessionId) -> anyhow::Result<()> {
        anyhow::bail!("sandboxes on {} cannot change their files", self.describe())
    }

    /// Borrows a running container that someone else started. It has one link and no agent, and is never adopted.
    /// Stopping it ends only the runner and what that started.
    async fn attach(&self, _container: &str) -> anyhow::Result<Arc<dyn Sandbox>> {
        anyhow::bail!("attaching to a container needs Docker or Podman, and sandboxes run on {}", self.describe())
    }

    /// The sessions that have a sandbox, running or ended, or what is left of one.
    async fn list(&self) -> anyhow::Result<Vec<SessionId>>;

    /// Takes over a sandbox that another gateway has started. If only remains of it are there, they are removed.
    async fn adopt(&self, session: &SessionId) -> anyhow::Result<Option<Arc<dyn Sandbox>>>;

    /// Takes over all that an earlier gateway has left.
    async fn adopt_all(&self) -> anyhow::Result<Vec<(SessionId, Arc<dyn Sandbox>)>> {
        let mut adopted = Vec::new();
        for session in self.list().await? {
            let sandbox = self.adopt(&session).await?;
            adopted.extend(sandbox.map(|sandbox| (session, sandbox)));
        }
        Ok(adopted)
    }

    /// Deletes the files of a session that has no sandbox. A workspace that the user named is left alone.
    async fn erase(&self, session: &SessionId) -> anyhow::Result<()>;
}

/// One sandbox. It outlives this handle, and the gateway, unless it is stopped.
#[async_trait]
pub trait Sandbox: Send + Sync {
    /// Waits for the runner's next connection. Safe to cancel.
    async fn accept(&self) -> std::io::Result<Box<dyn Stream>>;

    /// Makes the runner give up its link to a replica that may still be alive. `fence` is that of this one's lease.
    async fn take_over(&self, _fence: i64) {}

    /// Waits, without polling, until the sandbox has ended. Safe to cancel and to repeat.
    async fn exited(&self) -> Exit;

    /// Sends TERM, and KILL after 5 s, then removes all but the session's files. Also needed after `exited`.
    async fn stop(&self) -> anyhow::Result<()>;
}

/// The byte stream of a link.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Refuses a profile whose sandboxes could never start on this back end.
pub fn check_profile(backend: &dyn Backend, profile: &Profile, data_dir: &Path) -> anyhow::Result<()> {
    backend.check(profile.image.as_ref(), &profile.limits, &profile.mounts)?;
    if let Some(workspace) = &profile.workspace {
        backend.check_workspaces()?;
        Workspace::check_fixed(workspace, data_dir)?;
    }
    Ok(())
}

/// Refuses `workspace_roots` that could never hold a workspace on this back end.
pub fn check_workspace_roots(backend: &dyn Backend, roots: &[PathBuf], data_dir: &Path) -> anyhow::Result<()> {
    for root in roots {
        backend.check_workspaces()?;
        Workspace::check_root(root, data_dir)?;
    }
    Ok(())
}

/// Opens the back end that the settings choose. Its sandboxes run this very binary.
pub async fn open(settings: &config::Sandbox, data_dir: &Path) -> anyhow::Result<Arc<dyn Backend>> {
    open_with_runner(settings, data_dir, Path::new("/proc/self/exe")).await
}

/// The same for a program that is not `moorage` itself, and so must say where that is.
pub async fn open_with_runner(
    settings: &config::Sandbox,
    data_dir: &Path,
    runner: &Path,
) -> anyhow::Result<Arc<dyn Backend>> {
    if settings.backend == config::Backend::Kubernetes {
        #[cfg(feature = "kubernetes")]
        return Ok(Arc::new(kubernetes::Cluster::connect(&settings.kubernetes, data_dir).await?));
        #[cfg(not(feature = "kubernetes"))]
        anyhow::bail!("this build has no Kubernetes back end; use a package, or build with `--features kubernetes`");
    }
    let (data_dir, runner) = (data_dir.to_owned(), runner.to_owned());
    let (runtime, files) = tokio::task::spawn_blocking(move || {
        let files = Files::open(&data_dir)?;
        anyhow::Ok((Runtime::keep(&runner, &files)?, files))
    })
    .await??;
    let machine = Machine::measure(files.data())?;
    let no_engine = match settings.backend {
        config::Backend::Bubblewrap => None,
        backend => match Engine::find(settings.socket.as_deref()).await {
            Ok(engine) => return Ok(Arc::new(Containers::new(engine, settings, files, runtime, machine).await?)),
            Err(error) if backend == config::Backend::Docker => anyhow::bail!("{error:#}; {HOW_TO_START_AN_ENGINE}"),
            Err(error) => Some(error),
        },
    };
    let bubblewrap = Bubblewrap::find(files, runtime, machine).with_context(|| match &no_engine {
        Some(error) => format!(
            "there is no way to make a sandbox ({error:#}): {HOW_TO_INSTALL_BUBBLEWRAP}, or {HOW_TO_START_AN_ENGINE}"
        ),
        None => format!("there is no `bwrap` on the PATH: {HOW_TO_INSTALL_BUBBLEWRAP}"),
    })?;
    match no_engine {
        Some(error) if settings.socket.is_some() => tracing::warn!("{error:#}; bubblewrap is used instead"),
        Some(error) => tracing::debug!("{error:#}"),
        None => {}
    }
    Ok(Arc::new(bubblewrap))
}
