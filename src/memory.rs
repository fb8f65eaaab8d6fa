//! How much memory there is for sandboxes, and how many sessions that is enough for.

use std::fs;
use std::path::Path;

use procfs::{Current, Meminfo};

/// An agent takes about half of this, and the rest is for its tools.
const BYTES_PER_SESSION: u64 = 512 << 20;
const FEWEST_SESSIONS: u64 = 4;
const MOST_SESSIONS: u64 = 512;
/// A tenth of the memory, up to this size, is kept available.
const MAX_RESERVE_BYTES: u64 = 1 << 30;

/// In bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    pub total: u64,
    /// What is free, and the caches that the kernel would drop.
    pub available: u64,
}

impl Memory {
    pub fn of_machine() -> Option<Self> {
        let info = Meminfo::current().ok()?;
        Some(Self { total: info.mem_total, available: info.mem_available? })
    }

    /// What the cgroup in this directory and those above it leave of it. They may be of either version.
    pub fn within_cgroup(self, cgroup: &Path) -> Self {
        cgroup.ancestors().filter_map(|dir| Self::of_cgroup(dir, self.total)).fold(self, |least, other| Self {
            total: least.total.min(other.total),
            available: least.available.min(other.available),
        })
    }

    /// None unless it has a limit below `machine`.
    fn of_cgroup(dir: &Path, machine: u64) -> Option<Self> {
        let read = |name: &str| fs::read_to_string(dir.join(name)).ok();
        let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"].into_iter();
        let total = limits.filter_map(|name| read(name)?.trim().parse().ok()).filter(|&limit| limit < machine).min()?;
        let stat = read("memory.stat").unwrap_or_default();
        let count =
            |name: &str| stat.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse::<u64>().ok());
        let anonymous = count("total_rss").or_else(|| count("anon")).unwrap_or(0);
        let shared = count("total_shmem").or_else(|| count("shmem")).unwrap_or(0);
        Some(Self { total, available: u64::saturating_sub(total, anonymous + shared) })
    }

    /// How many live sessions it is enough for.
    pub fn sessions(self) -> usize {
        (self.total / BYTES_PER_SESSION).clamp(FEWEST_SESSIONS, MOST_SESSIONS) as usize
    }

    /// About how many sessions must stop for the reserve to be available again.
    pub fn shortage(self) -> usize {
        let reserve = (self.total / 10).min(MAX_RESERVE_BYTES);
        reserve.saturating_sub(self.available).div_ceil(BYTES_PER_SESSION) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn sessions_and_the_reserve_follow_the_size() {
        let of = |total, available| Memory { total, available };
        assert_eq!([GIB, 8 * GIB, 4096 * GIB].map(|total| of(total, total).sessions()), [4, 16, 512]);
        assert_eq!([GIB, GIB - 1, 0].map(|available| of(64 * GIB, available).shortage()), [0, 1, 2]);
        assert_eq!([GIB / 9, GIB / 11].map(|available| of(GIB, available).shortage()), [0, 1]);
    }

    #[test]
    fn the_tightest_cgroup_counts_and_its_file_cache_is_available() {
        let machine = Memory { total: 64 * GIB, available: 60 * GIB };
        let versions = [
            ("memory.max", "max", "anon_thp 5\nanon 600\nfile 9000\nshmem 100\n"),
            ("memory.limit_in_bytes", "9223372036854771712", "rss 0\nshmem 0\ntotal_rss 600\ntotal_shmem 100\n"),
        ];
        for (file, unlimited, stat) in versions {
            let parent = tempfile::tempdir().unwrap();
            let own = parent.path().join("gateway");
            fs::create_dir(&own).unwrap();
            fs::write(own.join(file), unlimited).unwrap();
            assert_eq!(machine.within_cgroup(&own), machine);
            fs::write(parent.path().join(file), "10000\n").unwrap();
            fs::write(parent.path().join("memory.stat"), stat).unwrap();
            assert_eq!(machine.within_cgroup(&own), Memory { total: 10_000, available: 9300 });
        }
    }
}
