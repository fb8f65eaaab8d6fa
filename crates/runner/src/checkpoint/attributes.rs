//! What a tree of objects does not say of its files: their times, the rest of their modes, and their hard links.
//!
//! Build tools go by the times. If every file had the time at which it was written back, an old result could pass for
//! newer than its source.
//!
//! Each record is a mode, a time in seconds and nanoseconds, a path, a NUL, an earlier path of the same file if there is
//! one, and another NUL. A directory comes before what is in it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use moorage_protocol::checkpoint::MAX_ENTRIES;
use rustix::fs::{AtFlags, CWD, FileType, Mode, StatxAttributes, StatxFlags, Timespec, Timestamps};

use super::mounts::Mounts;

struct Record<'a> {
    mode: u16,
    modified: Timespec,
    path: &'a Path,
    same_file: &'a Path,
}

/// With `open_up`, it also lets the owner read all files from now on. The records have their modes from before.
pub fn read(root: &Path, open_up: bool) -> io::Result<Vec<u8>> {
    let (mut out, mut count, mut first_paths) = (Vec::new(), 0, HashMap::new());
    crate::walk::walk(fs::File::open(root)?, |directory, parent, entries| {
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        entries.retain(|entry| {
            let stat = rustix::fs::statx(directory, &entry.name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::BASIC_STATS);
            let stat = stat.ok().filter(|it| !it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
            // The walk that follows refuses a tree that has more.
            let Some(stat) = stat.filter(|_| count < MAX_ENTRIES) else { return false };
            let needed = match entry.kind {
                FileType::Directory => 0o500,
                FileType::RegularFile => 0o400,
                FileType::Symlink => 0,
                _ => return false,
            };
            if open_up && stat.stx_mode & needed != needed {
                let readable = Mode::from_raw_mode((stat.stx_mode | needed).into());
                let _ = rustix::fs::chmodat(directory, &entry.name, readable, AtFlags::empty());
            }
            count += 1;
            let path = parent.join(&entry.name);
            out.extend(stat.stx_mode.to_be_bytes());
            out.extend(stat.stx_mtime.tv_sec.to_be_bytes());
            out.extend(stat.stx_mtime.tv_nsec.to_be_bytes());
            out.extend(path.as_os_str().as_bytes());
            out.push(0);
            if entry.kind == FileType::RegularFile && stat.stx_nlink > 1 {
                match first_paths.entry(stat.stx_ino) {
                    Entry::Vacant(vacant) => drop(vacant.insert(path)),
                    Entry::Occupied(first) => out.extend(first.get().as_os_str().as_bytes()),
                }
            }
            out.push(0);
            true
        });
    });
    Ok(out)
}

/// What is missing, or cannot be changed, stays as it is.
pub fn apply(root: &Path, mut encoded: &[u8]) -> io::Result<()> {
    let (mut records, mut mounts) = (Vec::new(), Mounts::default());
    while !encoded.is_empty() {
        let record = parse(&mut encoded).ok_or(io::ErrorKind::InvalidData)?;
        if !mounts.covers(&root.join(record.path)) {
            records.push(record);
        }
    }
    for Record { path, same_file, .. } in records.iter().filter(|it| !it.same_file.as_os_str().is_empty()) {
        let (path, same_file) = (root.join(path), root.join(same_file));
        let link = path.with_file_name(format!(".{}", uuid::Uuid::new_v4().simple()));
        if path.is_file() && fs::hard_link(same_file, &link).is_ok() {
            let _ = fs::rename(&link, path);
            // A rename does nothing if the two are one file already.
            let _ = fs::remove_file(link);
        }
    }
    // A directory comes last, since its mode may close it.
    for Record { mode, modified, path, .. } in records.into_iter().rev() {
        let path = root.join(path);
        let times = Timestamps { last_access: modified, last_modification: modified };
        let _ = rustix::fs::utimensat(CWD, &path, &times, AtFlags::SYMLINK_NOFOLLOW);
        if FileType::from_raw_mode(mode.into()) != FileType::Symlink {
            let _ = rustix::fs::chmod(&path, Mode::from_raw_mode(mode.into()));
        }
    }
    Ok(())
}

fn parse<'a>(encoded: &mut &'a [u8]) -> Option<Record<'a>> {
    let (mode, rest) = encoded.split_first_chunk()?;
    let (seconds, rest) = rest.split_first_chunk()?;
    let (nanoseconds, rest) = rest.split_first_chunk()?;
    let mut parts = rest.splitn(3, |&byte| byte == 0);
    let mut next_path = || parts.next().map(|part| Path::new(OsStr::from_bytes(part)));
    let (path, same_file) = (next_path()?, next_path()?);
    *encoded = parts.next()?;
    let modified = Timespec { tv_sec: i64::from_be_bytes(*seconds), tv_nsec: u32::from_be_bytes(*nanoseconds).into() };
    Some(Record { mode: u16::from_be_bytes(*mode), modified, path, same_file })
}
