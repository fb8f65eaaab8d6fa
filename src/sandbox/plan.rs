//! What a sandbox sees of the host, worked out and prepared in the same way for every back end.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, ensure};
use moorage_protocol::confinement::Confinement;
use moorage_protocol::place;
use moorage_protocol::user::User;

use super::files::{Files, SandboxDir};
use super::runtime::Runtime;
use super::{Cloning, Spec, git, handover, tree, user, workspace};
use crate::config::Mount;

/// The directory of [`place::SOCKET`].
pub const LINK: &str = "/run/moorage";
/// The size of `/tmp`, and of `/dev/shm`. Both are memory.
pub const TMP_BYTES: u64 = 1 << 30;
pub const HOST_NAME: &str = "sandbox";

/// A path of the host and its place in the sandbox.
#[derive(Debug)]
pub struct Bind {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
    /// The source as it was when it was checked, for a back end that can mount a descriptor.
    pub opened: Option<OwnedFd>,
    /// Whether the source belongs to the host's root, and the sandbox needs its owner's rights to it.
    pub is_roots: bool,
}

/// All that a back end needs to start a sandbox.
pub struct Plan {
    /// Outermost first.
    pub binds: Vec<Bind>,
    pub confinement: Confinement,
}

impl Bind {
    pub fn new(source: impl Into<PathBuf>, target: impl Into<PathBuf>, writable: bool) -> Self {
        Self { source: source.into(), target: target.into(), writable, opened: None, is_roots: false }
    }

    pub fn opened(self, opened: OwnedFd) -> Self {
        Self { opened: Some(opened), ..self }
    }

    pub fn open_source(&self) -> io::Result<OwnedFd> {
        match &self.opened {
            Some(opened) => opened.try_clone(),
            None => Ok(fs::File::open(&self.source)?.into()),
        }
    }

    fn needs_roots_rights(&self) -> io::Result<bool> {
        let source = match &self.opened {
            Some(opened) => rustix::fs::fstat(opened)?,
            None => rustix::fs::stat(&self.source)?,
        };
        let is_public = source.st_mode & 0o004 != 0;
        // Git refuses a repository of another user, even if it only reads.
        let is_repository = self.target.starts_with(place::WORKSPACE) || self.target.starts_with(git::REPOSITORY);
        Ok(source.st_uid == 0 && (self.writable || !is_public || is_repository))
    }
}

/// Refuses mounts that no back end can make.
pub fn check(mounts: &[Mount], files: &Files) -> anyhow::Result<()> {
    mounts.iter().try_for_each(|mount| bind(mount, files).map(drop))
}

fn bind(mount: &Mount, files: &Files) -> anyhow::Result<Bind> {
    let Mount { source, target, writable } = mount;
    let source = source.canonicalize().with_context(|| format!("cannot mount {source:?}"))?;
    workspace::apart_from_data(&source, files.data()).context("a mount is not allowed")?;
    ensure!(
        target.is_absolute() && !target.components().any(|part| part == Component::ParentDir),
        "the mount target {target:?} must be an absolute path without `..`"
    );
    let own = [LINK, moorage_protocol::place::RUNTIME, place::AGENT, "/proc", "/dev", "/sys"];
    let mut covered = own.iter().chain(&[place::HOME, place::WORKSPACE, "/tmp"]);
    ensure!(
        !own.iter().any(|own| target.starts_with(own)) && !covered.any(|own| Path::new(own).starts_with(target)),
        "the mount target {target:?} is a place that the sandbox needs; choose another, such as one below /mnt"
    );
    Ok(Bind::new(source, target.components().collect::<PathBuf>(), *writable))
}

/// Makes the session's directories for `owner`, a user of the host, and works out what to mount.
pub fn prepare(
    spec: &Spec,
    files: &Files,
    dir: &SandboxDir,
    runtime: &Runtime,
    owner: User,
    limits: Confinement,
) -> anyhow::Result<Plan> {
    let own = |name: &str| -> anyhow::Result<PathBuf> {
        let path = files.session(&spec.session).join(name);
        fs::create_dir_all(&path).with_context(|| format!("cannot create {}", path.display()))?;
        if user::current().uid == 0 && fs::metadata(&path)?.uid() != owner.uid {
            tree::give(&path, owner.uid, owner.gid).with_context(|| format!("cannot hand over {}", path.display()))?;
        }
        Ok(path)
    };
    handover::undo(&files.session(&spec.session)).context("cannot put the session's files back")?;
    runtime.hold(dir)?;
    let mut binds = vec![
        Bind::new(runtime.dir(), moorage_protocol::place::RUNTIME, false),
        Bind::new(dir.link(), LINK, false),
        Bind::new(own("home")?, place::HOME, true),
    ];
    let mut git_records = Vec::new();
    let mut with_git_covered = |bind: Bind| -> anyhow::Result<Vec<Bind>> {
        if !bind.writable {
            return Ok(vec![bind]);
        }
        let (mut binds, record) =
            git::cover(&bind, own).with_context(|| format!("cannot protect the repositories in {:?}", bind.source))?;
        git_records.push(record);
        binds.insert(0, bind);
        Ok(binds)
    };
    let mut worktree_record = None;
    match &spec.workspace {
        Some(workspace) => {
            let (path, opened) = workspace.open(files.data())?;
            let bind = Bind::new(path, place::WORKSPACE, !spec.read_only_workspace).opened(opened);
            let worktree = git::Worktree::find(&bind, files.data());
            binds.extend(with_git_covered(bind)?);
            if let Some(worktree) = worktree {
                worktree_record =
                    worktree.mount(&mut binds, own).context("cannot protect the worktree's repository")?;
            }
        }
        None => match &spec.cloning {
            None => binds.push(Bind::new(own("workspace")?, place::WORKSPACE, !spec.read_only_workspace)),
            Some(Cloning { from, to }) => {
                binds.push(Bind::new(files.session(to).join("workspace"), place::WORKSPACE, true));
                binds.push(Bind::new(files.session(from).join("workspace"), place::CLONE_SOURCE, false));
            }
        },
    }
    if let Some(agent) = &spec.agent {
        let agent = agent.canonicalize().with_context(|| format!("cannot find the agent at {}", agent.display()))?;
        binds.push(Bind::new(agent, place::AGENT, false));
    }
    let mut mounts = spec.mounts.iter().map(|mount| bind(mount, files)).collect::<anyhow::Result<Vec<_>>>()?;
    mounts.sort_by(|a, b| a.target.cmp(&b.target));
    for mount in mounts {
        if let Some(outer) = binds.iter().rfind(|outer| mount.target.starts_with(&outer.target)) {
            make_mount_point(outer, &mount).with_context(|| format!("cannot mount at {:?}", mount.target))?;
        }
        // Other mounts are left alone, since a package cache has many repositories that its tool must be able to delete.
        let is_checkout = mount.source.join(".git").exists();
        binds.extend(if is_checkout { with_git_covered(mount)? } else { vec![mount] });
    }
    git_records.extend(worktree_record);
    git::save(dir, &git_records)?;
    if user::is_host_root() {
        for bind in &mut binds {
            bind.is_roots = bind.needs_roots_rights().with_context(|| format!("cannot mount {:?}", bind.source))?;
        }
    }
    let (own, shared): (Vec<_>, Vec<_>) =
        binds.iter().filter(|bind| bind.writable).partition(|bind| bind.source.starts_with(files.data()));
    let targets = |binds: Vec<&Bind>| binds.iter().filter_map(|bind| Some(bind.target.to_str()?.into())).collect();
    let confinement = Confinement {
        writes_as_root: binds.iter().any(|bind| bind.is_roots && bind.writable),
        own_mounts: targets(own),
        shared_mounts: targets(shared),
        ..limits
    };
    Ok(Plan { binds, confinement })
}

/// An engine would follow a link that an earlier sandbox left there, and would make the missing parts as root.
fn make_mount_point(outer: &Bind, inner: &Bind) -> anyhow::Result<()> {
    let mut here = outer.open_source()?;
    let mut parts = inner.target.strip_prefix(&outer.target)?.iter().peekable();
    while let Some(part) = parts.next() {
        here = workspace::open_or_make(&here, Path::new(part), parts.peek().is_some() || inner.source.is_dir())?;
    }
    Ok(())
}
