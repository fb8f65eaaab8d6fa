//! The back end with no daemon and no image: namespaces around the host's `/usr`, made by `bwrap`.

mod arguments;
mod cgroup;
mod process;
mod unprivileged;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use async_trait::async_trait;
use cgroup::Cgroup;
use moorage_protocol::confinement::Confinement;
use process::Bwrap;
use unprivileged::DropRoot;

use super::files::{Files, SandboxDir};
use super::handle::{Handle, remove_leftovers};
use super::launcher::Launcher;
use super::limits::Machine;
use super::runtime::Runtime;
use super::{Backend, Sandbox, Spec, handover, plan, user};
use crate::config::{Image, Limits, Mount};
use crate::id::SessionId;
use crate::memory::Memory;

#[derive(Clone)]
pub struct Bubblewrap {
    program: PathBuf,
    files: Files,
    runtime: Runtime,
    launcher: Launcher,
    machine: Machine,
    /// Where the sandboxes' cgroups are created, if they can be.
    cgroups: Option<Cgroup>,
    /// The cgroup that all sandboxes are in or below.
    shared_cgroup: Option<Cgroup>,
}

impl Bubblewrap {
    /// None if `bwrap` is not on the path.
    pub fn find(files: Files, runtime: Runtime, mut machine: Machine) -> Option<Self> {
        let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
        let mut programs = std::env::split_paths(&path).map(|dir| dir.join("bwrap"));
        let program = programs.find(|program| program.is_absolute() && program.is_file())?;
        let own = Cgroup::own();
        let cgroups = own.as_ref().and_then(Cgroup::parent_for_sandboxes);
        let shared_cgroup = cgroups.clone().or(own);
        if let Some(cgroup) = &shared_cgroup {
            machine.memory = Memory { total: machine.memory, available: 0 }.within_cgroup(cgroup.memory_dir()).total;
        }
        (machine.has_memory_cgroup, machine.has_pids_cgroup) = (cgroups.is_some(), cgroups.is_some());
        Some(Self { program, files, runtime, launcher: Launcher::default(), machine, cgroups, shared_cgroup })
    }

    async fn launch(self, spec: Spec) -> anyhow::Result<Arc<dyn Sandbox>> {
        let dir = self.files.create_sandbox_dir(&spec.session).context("cannot create the sandbox's directory")?;
        let listener = dir.listen().context("cannot listen for the runner")?;
        let (dir, command, drop_root) = tokio::task::spawn_blocking(move || {
            let other_user = user::is_host_root().then(|| user::for_shared_files(&spec));
            let owner = other_user.unwrap_or_else(user::current);
            let mut plan =
                plan::prepare(&spec, &self.files, &dir, &self.runtime, owner, self.confinement(&spec.limits))?;
            if let Some(parent) = &self.cgroups {
                let cgroup = parent.create_child(&plan.confinement, &dir).context("cannot create a cgroup")?;
                plan.binds.extend(cgroup.binds());
            }
            let drop_root = other_user.map(|user| DropRoot::prepare(user, &mut plan.binds)).transpose()?;
            let command = arguments::build(self.program, plan, &dir, &self.files)?;
            anyhow::Ok((dir, command, drop_root))
        })
        .await??;
        let process = Bwrap::spawn(command, drop_root, &dir).await?;
        Ok(Arc::new(Handle::new(process, dir, listener)))
    }
}

/// Whether this back end made the sandbox.
pub fn made(dir: &SandboxDir) -> bool {
    dir.join(process::STATUS).exists()
}

/// Takes over a sandbox. This needs no `bwrap`, so a gateway that has since moved to containers can do it too.
pub async fn adopt(dir: SandboxDir) -> anyhow::Result<Arc<dyn Sandbox>> {
    Handle::adopt(Bwrap::find(&dir).await?, dir)
}

/// Stops the sandbox that a session has, if any, and removes its directory.
pub async fn clear(files: &Files, session: &SessionId) -> anyhow::Result<()> {
    match files.sandbox_dir(session) {
        Some(dir) if made(&dir) => adopt(dir).await?.stop().await,
        Some(dir) => {
            if let Some(cgroup) = Cgroup::of(&dir) {
                cgroup.remove().await;
            }
            Ok(remove_leftovers(dir).await?)
        }
        None => Ok(()),
    }
}

#[async_trait]
impl Backend for Bubblewrap {
    fn describe(&self) -> String {
        "bubblewrap".into()
    }

    fn check(&self, image: Option<&Image>, limits: &Limits, mounts: &[Mount]) -> anyhow::Result<()> {
        for (key, asked) in [("image", image.is_some()), ("cpus", limits.cpus.is_some())] {
            ensure!(!asked, "bubblewrap cannot honour `{key}`; remove that key, or use Docker or Podman");
        }
        plan::check(mounts, &self.files)
    }

    fn confinement(&self, limits: &Limits) -> Confinement {
        Confinement { has_own_user_namespace: true, ..self.machine.confinement(limits) }
    }

    fn memory(&self) -> Option<Memory> {
        let machine = Memory::of_machine()?;
        Some(self.shared_cgroup.as_ref().map_or(machine, |cgroup| machine.within_cgroup(cgroup.memory_dir())))
    }

    async fn reclaim_memory(&self, session: &SessionId) {
        let Some(cgroup) = self.files.sandbox_dir(session).and_then(|dir| Cgroup::of(&dir)) else { return };
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || cgroup.reclaim()).await {
            tracing::debug!("cannot reclaim a sandbox's memory: {error}");
        }
    }

    fn has_local_directories(&self) -> bool {
        true
    }

    async fn start(&self, spec: &Spec) -> anyhow::Result<Arc<dyn Sandbox>> {
        self.check(spec.image.as_ref(), &spec.limits, &spec.mounts)?;
        let (this, owned) = (self.clone(), spec.clone());
        let start = async move {
            let (files, session) = (this.files.clone(), owned.session.clone());
            clear(&files, &session).await?;
            let started = this.launch(owned).await;
            if started.is_err() {
                clear(&files, &session).await?;
            }
            started
        };
        self.launcher.run(&spec.session, start).await
    }

    async fn hand_over(&self, from: &SessionId, to: &SessionId) -> anyhow::Result<()> {
        let _turn = self.launcher.lock(to).await;
        handover::run(&self.files, from, to).await
    }

    async fn list(&self) -> anyhow::Result<Vec<SessionId>> {
        Ok(self.files.sessions_with_sandbox_dirs()?)
    }

    async fn adopt(&self, session: &SessionId) -> anyhow::Result<Option<Arc<dyn Sandbox>>> {
        match self.files.sandbox_dir(session) {
            Some(dir) if made(&dir) => adopt(dir).await.map(Some),
            _ => clear(&self.files, session).await.map(|()| None),
        }
    }

    async fn erase(&self, session: &SessionId) -> anyhow::Result<()> {
        let _turn = self.launcher.lock(session).await;
        clear(&self.files, session).await?;
        self.files.erase(session).await
    }
}
