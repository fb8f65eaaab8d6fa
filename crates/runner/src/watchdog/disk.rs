//! The limit on disk space.
//!
//! Quotas need root and a file system that is set up for them, so the sandbox's files are measured instead. That is
//! slow, and is done only when the file systems that hold them have grown enough for a limit to be near.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use moorage_protocol::confinement::{Breach, Confinement};
use rustix::fs::{AtFlags, CWD, Statx, StatxAttributes, StatxFlags};

use super::{INTERVAL, processes};
use crate::walk::walk;

/// A sandbox may always write this much, so that one which starts above a limit can run and delete files.
const SLACK_BYTES: u64 = 16 << 20;
/// A tenth of a file system, up to this size, is kept free for the gateway's database and the rest of the machine.
const MAX_RESERVE_BYTES: u64 = 2 << 30;
/// What each file counts for at least, so that empty files cannot use up the inodes.
const MIN_FILE_BYTES: u64 = 4096;
/// A file that has changed within this time is one that the sandbox is writing now.
const RECENT: Duration = Duration::from_secs(5);
/// The checks come often enough for a writer of this many bytes a millisecond.
const FASTEST_WRITER: u64 = 4 << 20;
const MIN_INTERVAL: Duration = Duration::from_millis(20);

pub struct DiskCheck {
    limit: Option<u64>,
    own: Vec<PathBuf>,
    shared: Vec<PathBuf>,
    started: Duration,
    file_systems: Vec<FileSystem>,
    /// The sandbox's bytes at the last measurement. Before the first, only those of the shared mounts are known: none.
    measured: Option<u64>,
    /// How much the file systems have grown since then, by anybody's doing.
    growth: u64,
    /// How much of that was there when the sandbox's own mounts were last measured.
    growth_at_own: u64,
}

struct FileSystem {
    path: PathBuf,
    device: u64,
    used: u64,
}

/// The bytes of a sandbox's files.
#[derive(Default)]
struct Usage {
    counted: u64,
    since_start: u64,
    recent: u64,
}

impl DiskCheck {
    pub fn new(confinement: &Confinement) -> Self {
        let (own, shared) = (confinement.own_mounts.clone(), confinement.shared_mounts.clone());
        let mut file_systems: Vec<FileSystem> = Vec::new();
        for path in own.iter().chain(&shared) {
            if let (Ok(metadata), Some((used, _))) = (fs::metadata(path), space(path))
                && file_systems.iter().all(|known| known.device != metadata.dev())
            {
                file_systems.push(FileSystem { path: path.clone(), device: metadata.dev(), used });
            }
        }
        let limit = confinement.disk;
        Self { limit, own, shared, started: now(), file_systems, measured: None, growth: 0, growth_at_own: 0 }
    }

    /// Gives the time until the next check.
    pub fn check(&mut self) -> Result<Duration, Breach> {
        let Some(limit) = self.limit else { return Ok(Duration::from_hours(1)) };
        let mut spare = u64::MAX;
        for file_system in &mut self.file_systems {
            let Some((used, above_reserve)) = space(&file_system.path) else { continue };
            self.growth += used.saturating_sub(std::mem::replace(&mut file_system.used, used));
            spare = spare.min(above_reserve);
        }
        let began = Instant::now();
        if self.growth >= SLACK_BYTES {
            let judge = |usage: Usage| match usage {
                _ if usage.counted > limit && usage.since_start >= SLACK_BYTES => Err(Breach::Disk),
                _ if spare == 0 && usage.recent >= SLACK_BYTES => Err(Breach::FreeSpace),
                _ => Ok(usage.counted),
            };
            let measured = match self.measured {
                // A warm sandbox is nearly empty until it gets a session's files, and those come with no growth.
                Some(measured) if measured >= SLACK_BYTES || self.growth < self.growth_at_own + SLACK_BYTES => measured,
                earlier => {
                    self.growth_at_own = self.growth;
                    judge(self.measure(&self.own))?.max(earlier.unwrap_or(0))
                }
            };
            self.measured = Some(measured);
            // Others may have freed space meanwhile, so half of what is left is enough to measure again.
            if spare == 0 || self.growth >= limit.saturating_sub(measured) / 2 {
                // The open files alone are quick to measure, and a runaway writer's file is among them.
                judge(self.measure(&[]))?;
                self.measured = Some(judge(self.measure(&[&self.own[..], &self.shared[..]].concat()))?);
                (self.growth, self.growth_at_own) = (0, 0);
            }
        }
        let room = spare.min(limit.saturating_sub(self.measured.unwrap_or(0) + self.growth));
        Ok(Duration::from_millis(room / FASTEST_WRITER).clamp(MIN_INTERVAL, INTERVAL).max(began.elapsed()))
    }

    /// Measures these mounts, and the files that are being written.
    fn measure(&self, mounts: &[PathBuf]) -> Usage {
        let (mut usage, mut seen, recent) = (Usage::default(), HashSet::new(), now().saturating_sub(RECENT));
        let is_watched = |file: &Statx| {
            let device = rustix::fs::makedev(file.stx_dev_major, file.stx_dev_minor);
            self.file_systems.iter().any(|file_system| file_system.device == device)
        };
        let open: Vec<_> = files_open_for_writing().filter(is_watched).collect();
        let id = |file: &Statx| (file.stx_dev_major, file.stx_dev_minor, file.stx_ino);
        let open_ids: HashSet<_> = open.iter().map(id).collect();
        let mut add = |file: &Statx, is_own: bool| {
            let has_hard_links = file.stx_nlink > 1 && u32::from(file.stx_mode) & libc::S_IFMT == libc::S_IFREG;
            if (has_hard_links || open_ids.contains(&id(file))) && !seen.insert(id(file)) {
                return;
            }
            let bytes = (file.stx_blocks * 512).max(MIN_FILE_BYTES);
            let changed = Duration::new(file.stx_ctime.tv_sec.unsigned_abs(), file.stx_ctime.tv_nsec);
            let is_new = changed >= self.started;
            usage.counted += if is_own || is_new { bytes } else { 0 };
            usage.since_start += if is_new { bytes } else { 0 };
            usage.recent += if is_new && changed >= recent { bytes } else { 0 };
        };
        for mount in mounts {
            let is_own = self.own.contains(mount);
            for_each_file(mount, |file| add(file, is_own));
        }
        open.iter().for_each(|file| add(file, false));
        usage
    }
}

/// Visits a mount and all in it, but no other mount.
fn for_each_file(mount: &Path, mut visit: impl FnMut(&Statx)) {
    let (flags, wanted) = (AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BASIC_STATS);
    rustix::fs::statx(CWD, mount, flags, wanted).iter().for_each(&mut visit);
    let opened = rustix::fs::open(mount, rustix::fs::OFlags::PATH | rustix::fs::OFlags::DIRECTORY, 0.into());
    let Ok(top) = opened.map(File::from) else { return };
    walk(top, |dir, _, entries| {
        entries.retain(|entry| {
            let file = rustix::fs::statx(dir, &entry.name, flags, wanted).ok();
            file.filter(|it| !it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)).inspect(&mut visit).is_some()
        });
    });
}

/// These include files that have been deleted and still take space.
fn files_open_for_writing() -> impl Iterator<Item = Statx> {
    let descriptors = processes::all().filter_map(|process| fs::read_dir(process.join("fd")).ok()).flatten().flatten();
    // The mode of the link is that in which the file was opened.
    let written = descriptors.filter(|fd| fd.metadata().is_ok_and(|link| link.mode() & libc::S_IWUSR != 0));
    written.filter_map(|fd| rustix::fs::statx(CWD, fd.path(), AtFlags::empty(), StatxFlags::BASIC_STATS).ok())
}

/// The used bytes of a file system, and its free bytes beyond the reserve.
fn space(path: &Path) -> Option<(u64, u64)> {
    let stat = rustix::fs::statvfs(path).ok()?;
    let files = stat.f_files.saturating_sub(stat.f_ffree);
    let used = stat.f_blocks.saturating_sub(stat.f_bfree) * stat.f_frsize + files.saturating_mul(MIN_FILE_BYTES);
    let reserve = (stat.f_blocks * stat.f_frsize / 10).min(MAX_RESERVE_BYTES);
    let is_short_of_inodes = stat.f_favail < stat.f_files / 100;
    Some((used, if is_short_of_inodes { 0 } else { (stat.f_bavail * stat.f_frsize).saturating_sub(reserve) }))
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}
