//! The limits that a sandbox has if its profile sets none, and how to describe those that it has.

use std::path::Path;

use bytesize::ByteSize;
use moorage_protocol::confinement::{Confinement, Limit};

use crate::config::Limits;
use crate::memory::Memory;

/// Enough for a parallel build, in which each compiler has several threads.
const PIDS_PER_CORE: u64 = 128;
pub const MIN_DEFAULT_PIDS: u64 = 2048;

/// What a machine has, and which of its limits a back end can give to a cgroup.
#[derive(Clone, Copy)]
pub struct Machine {
    pub memory: u64,
    pub has_memory_cgroup: bool,
    pub has_pids_cgroup: bool,
    max_pids: u64,
    cores: u64,
    disk: u64,
}

impl Machine {
    /// This machine, without cgroups.
    pub fn measure(data_dir: &Path) -> anyhow::Result<Self> {
        let kernel = ["pid_max", "threads-max"].map(|name| read_number(format!("/proc/sys/kernel/{name}")));
        let disk = rustix::fs::statvfs(data_dir)?;
        Ok(Self {
            // systemd's `ProcSubset=pid` hides these files.
            memory: Memory::of_machine().map_or(8 << 30, |memory| memory.total),
            max_pids: kernel.into_iter().flatten().min().unwrap_or(32_768),
            cores: std::thread::available_parallelism().map_or(1, |cores| cores.get() as u64),
            // Some network file systems report no size.
            disk: Some(disk.f_blocks.saturating_mul(disk.f_frsize)).filter(|bytes| *bytes > 0).unwrap_or(256 << 30),
            has_memory_cgroup: false,
            has_pids_cgroup: false,
        })
    }

    /// A profile's limits. Each that it leaves out is a share of the machine that leaves most of it to the others.
    pub fn confinement(&self, limits: &Limits) -> Confinement {
        let usual_pids = (self.cores * PIDS_PER_CORE).max(MIN_DEFAULT_PIDS).min(self.max_pids / 4);
        Confinement {
            memory: Some(Limit { max: limits.memory.unwrap_or(self.memory / 2), has_cgroup: self.has_memory_cgroup }),
            pids: Some(Limit { max: limits.pids.map_or(usual_pids, u64::from), has_cgroup: self.has_pids_cgroup }),
            disk: Some(limits.disk.unwrap_or(self.disk / 4)),
            ..Confinement::default()
        }
    }
}

fn read_number(path: impl AsRef<Path>) -> Option<u64> {
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// For each limit, the profile's key, and its size with what enforces it.
pub fn describe(confinement: &Confinement) -> Vec<(&'static str, String)> {
    const WATCHDOG: &str = "the sandbox's watchdog";
    let means = |limit: Limit| match limit.has_cgroup {
        true => "a cgroup".to_owned(),
        false => format!("{WATCHDOG}, which measures five times a second, as there is no cgroup for it"),
    };
    let memory = confinement.memory.map(|it| ("memory", format!("{}, enforced by {}", ByteSize(it.max), means(it))));
    let pids = confinement.pids.map(|it| ("pids", format!("{}, enforced by {}", it.max, means(it))));
    let disk = confinement.disk.map(|max| ("disk", format!("{}, enforced by {WATCHDOG}", ByteSize(max))));
    [memory, pids, disk].into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_defaults_follow_the_machine_and_a_profile_overrides_them() {
        let measured = Machine::measure(Path::new("/")).unwrap();
        let small = Machine { memory: 2 << 30, max_pids: 4000, cores: 1, disk: 20 << 30, ..measured };
        let sizes = |it: Confinement| (it.memory.unwrap().max, it.pids.unwrap().max, it.disk.unwrap());
        assert_eq!(sizes(small.confinement(&Limits::default())), (1 << 30, 1000, 5 << 30));
        let large = Machine { max_pids: 4 << 20, cores: 64, ..small };
        assert_eq!(sizes(large.confinement(&Limits { disk: Some(7), ..Limits::default() })), (1 << 30, 8192, 7));
    }
}
