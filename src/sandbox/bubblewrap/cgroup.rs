//! A cgroup for each bubblewrap sandbox, where the gateway may create one.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use moorage_protocol::confinement::Confinement;
use serde::{Deserialize, Serialize};

use crate::sandbox::files::SandboxDir;
use crate::sandbox::plan::Bind;

const ROOT: &str = "/sys/fs/cgroup";
const PREFIX: &str = "moorage-";
/// The file in a sandbox's directory that names its cgroup.
const RECORD: &str = "cgroup.json";
/// A cgroup that has no process at this age is not one whose sandbox is about to start.
const STALE: Duration = Duration::from_mins(10);

/// One cgroup, by its directories.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Cgroup {
    V1 { memory: PathBuf, pids: PathBuf },
    V2(PathBuf),
}

impl Cgroup {
    /// The cgroup that the gateway is in.
    pub fn own() -> Option<Self> {
        Self::parse(&fs::read_to_string("/proc/self/cgroup").ok()?)
    }

    fn parse(membership: &str) -> Option<Self> {
        let dir = |controller: &str| {
            let mut lines = membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            let (_, path) = lines.find(|(controllers, _)| *controllers == controller)?;
            Some(Path::new(ROOT).join(controller).join(path.trim_start_matches('/')))
        };
        match (dir("memory"), dir("pids")) {
            (Some(memory), Some(pids)) => Some(Self::V1 { memory, pids }),
            _ => dir("").map(Self::V2),
        }
    }

    /// The directory of its memory controller.
    pub fn memory_dir(&self) -> &Path {
        let (Self::V1 { memory: dir, .. } | Self::V2(dir)) = self;
        dir
    }

    /// Drops its file cache, and moves the rest of its memory to swap if there is any. It may take seconds.
    pub fn reclaim(&self) -> io::Result<()> {
        match self {
            Self::V1 { memory, .. } => fs::write(memory.join("memory.force_empty"), "0"),
            Self::V2(dir) => {
                let used = fs::read_to_string(dir.join("memory.current"))?;
                // Version 2 counts swap apart from memory, so a sandbox has none otherwise. What is there can stay.
                let _ = fs::write(dir.join("memory.swap.max"), &used);
                let reclaimed = fs::write(dir.join("memory.reclaim"), &used);
                let _ = fs::write(dir.join("memory.swap.max"), "0");
                // This error says that the kernel has got less than all of it.
                reclaimed.or_else(|error| if error.kind() == io::ErrorKind::WouldBlock { Ok(()) } else { Err(error) })
            }
        }
    }

    /// The cgroup in which a gateway that is in this one can create its sandboxes' cgroups.
    pub fn parent_for_sandboxes(&self) -> Option<Self> {
        let parent = match self {
            Self::V1 { .. } => self.clone(),
            // In version 2, a cgroup that has processes cannot pass controllers on, so the sandboxes go beside it.
            Self::V2(own) => {
                let parent = own.parent().filter(|parent| parent.starts_with(ROOT) && is_delegated(parent))?;
                File::options().write(true).open(parent.join("cgroup.procs")).ok()?;
                fs::write(parent.join("cgroup.subtree_control"), "+memory +pids").ok()?;
                Self::V2(parent.to_owned())
            }
        };
        let trial = parent.new_child();
        let works = trial.dirs().iter().all(|dir| fs::create_dir(dir).is_ok() && dir.join("cgroup.procs").exists());
        trial.dirs().iter().for_each(|dir| drop(fs::remove_dir(dir)));
        works.then_some(parent).inspect(Self::remove_stale_children)
    }

    fn remove_stale_children(&self) {
        for entry in self.dirs().into_iter().filter_map(|dir| fs::read_dir(dir).ok()).flatten().flatten() {
            let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
            if entry.file_name().to_string_lossy().starts_with(PREFIX) && age > Some(STALE) {
                // The kernel refuses this while the cgroup has a process.
                let _ = fs::remove_dir(entry.path());
            }
        }
    }

    fn new_child(&self) -> Self {
        let name = format!("{PREFIX}{}", uuid::Uuid::new_v4().simple());
        match self {
            Self::V1 { memory, pids } => Self::V1 { memory: memory.join(&name), pids: pids.join(&name) },
            Self::V2(dir) => Self::V2(dir.join(name)),
        }
    }

    fn dirs(&self) -> Vec<&Path> {
        match self {
            Self::V1 { memory, pids } => vec![memory, pids],
            Self::V2(dir) => vec![dir],
        }
    }

    /// Creates the cgroup of a sandbox within this one.
    pub fn create_child(&self, confinement: &Confinement, dir: &SandboxDir) -> io::Result<Self> {
        let child = self.new_child();
        dir.write(RECORD, &serde_json::to_string(&child)?)?;
        child.dirs().into_iter().try_for_each(fs::create_dir)?;
        if let Some(bytes) = confinement.memory.map(|limit| limit.max.to_string()) {
            let (memory, swap, no_swap) = match &child {
                Self::V1 { memory, .. } => {
                    (memory.join("memory.limit_in_bytes"), memory.join("memory.memsw.limit_in_bytes"), bytes.as_str())
                }
                Self::V2(dir) => (dir.join("memory.max"), dir.join("memory.swap.max"), "0"),
            };
            fs::write(memory, &bytes)?;
            // The file is missing if the kernel does not count swap.
            let _ = fs::write(swap, no_swap);
        }
        let (Self::V1 { pids, .. } | Self::V2(pids)) = &child;
        if let Some(limit) = confinement.pids {
            fs::write(pids.join("pids.max"), limit.max.min(1 << 22).to_string())?;
        }
        Ok(child)
    }

    pub fn of(dir: &SandboxDir) -> Option<Self> {
        serde_json::from_str(&dir.read(RECORD).ok()?).ok()
    }

    /// Shows it to the sandbox where a container would have it, for the watchdog and for runtimes that size themselves.
    pub fn binds(&self) -> Vec<Bind> {
        let bind = |source: &Path, name: &str| Bind::new(source, format!("{ROOT}{name}"), false);
        match self {
            Self::V1 { memory, pids } => vec![bind(memory, "/memory"), bind(pids, "/pids")],
            Self::V2(dir) => vec![bind(dir, "")],
        }
    }

    /// The files to which a process with one thread writes "0" to join. `tasks` avoids a lock that takes milliseconds.
    pub fn entrances(&self) -> io::Result<Vec<File>> {
        let name = if let Self::V1 { .. } = self { "tasks" } else { "cgroup.procs" };
        self.dirs().into_iter().map(|dir| File::options().write(true).open(dir.join(name))).collect()
    }

    pub fn has_killed_for_memory(&self) -> bool {
        let events = match self {
            Self::V1 { memory, .. } => memory.join("memory.oom_control"),
            Self::V2(dir) => dir.join("memory.events"),
        };
        let events = fs::read_to_string(events).unwrap_or_default();
        events.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0")
    }

    /// Its last process may take a moment to leave. A cgroup that stays is removed by a later gateway.
    pub async fn remove(&self) {
        for dir in self.dirs() {
            for _ in 0..200 {
                match fs::remove_dir(dir) {
                    Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                        tokio::time::sleep(Duration::from_millis(5)).await;
                    }
                    _ => break,
                }
            }
        }
    }
}

/// An ordinary user can write only to a cgroup that was delegated. Root can write to any, and must keep out of systemd's.
fn is_delegated(dir: &Path) -> bool {
    let is_marked = |name: &&str| rustix::fs::getxattr(dir, *name, &mut [0_u8; 8]).is_ok();
    !rustix::process::geteuid().is_root() || ["user.delegate", "trusted.delegate"].iter().any(is_marked)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_that_which_has_the_controllers() {
        let unified = Cgroup::parse("0::/system.slice/moorage.service/gateway\n");
        assert_eq!(unified, Some(Cgroup::V2("/sys/fs/cgroup/system.slice/moorage.service/gateway".into())));
        let hybrid = Cgroup::parse("8:pids:/\n4:memory:/a:b\n0::/\n");
        assert_eq!(
            hybrid,
            Some(Cgroup::V1 { memory: "/sys/fs/cgroup/memory/a:b".into(), pids: "/sys/fs/cgroup/pids".into() })
        );
    }
}
