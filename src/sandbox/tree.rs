//! Changes to a whole directory tree that a sandbox wrote, once that sandbox is gone.
//!
//! No link is followed, and neither descriptors nor the call stack grow with the tree's depth.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, Uid};

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// Removes a directory, if it is there, and all below it.
pub fn remove(path: &Path) -> io::Result<()> {
    let top = match rustix::fs::openat(CWD, path, DIRECTORY, Mode::empty()) {
        Err(rustix::io::Errno::NOENT) => return Ok(()),
        top => top?,
    };
    walk(top, |parent, name, step| match step {
        // Go's module cache, for one, is read-only. If the mode matters and stays, the next step says so.
        Step::Enter => rustix::fs::chmodat(parent, name, Mode::RWXU, AtFlags::empty()).or(Ok(())),
        Step::Leave => rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR),
        Step::Other => rustix::fs::unlinkat(parent, name, AtFlags::empty()),
    })?;
    std::fs::remove_dir(path)
}

/// Gives a directory and all below it to a user. The top changes last, so it shows whether the work was finished.
pub fn give(path: &Path, uid: u32, gid: u32) -> io::Result<()> {
    let owner = (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
    walk(rustix::fs::openat(CWD, path, DIRECTORY, Mode::empty())?, |parent, name, step| match step {
        Step::Enter => Ok(()),
        Step::Leave | Step::Other => rustix::fs::chownat(parent, name, owner.0, owner.1, AtFlags::SYMLINK_NOFOLLOW),
    })?;
    std::os::unix::fs::lchown(path, Some(uid), Some(gid))
}

enum Step {
    /// A directory, before its content.
    Enter,
    /// A directory, after its content.
    Leave,
    Other,
}

fn walk(top: OwnedFd, visit: impl Fn(&OwnedFd, &CStr, Step) -> rustix::io::Result<()>) -> io::Result<()> {
    let directories_in = |dir: &OwnedFd| -> io::Result<Vec<CString>> {
        let mut directories = Vec::new();
        for entry in Dir::read_from(dir)? {
            let entry = entry?;
            let name = entry.file_name();
            let kind = match entry.file_type() {
                FileType::Unknown => {
                    FileType::from_raw_mode(rustix::fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW)?.st_mode)
                }
                kind => kind,
            };
            if kind != FileType::Directory {
                visit(dir, name, Step::Other)?;
            } else if name != c"." && name != c".." {
                directories.push(name.to_owned());
            }
        }
        Ok(directories)
    };
    let mut here = top;
    let mut pending = directories_in(&here)?;
    let mut above = Vec::new();
    loop {
        if let Some(name) = pending.pop() {
            visit(&here, &name, Step::Enter)?;
            here = rustix::fs::openat(&here, &name, DIRECTORY, Mode::empty())?;
            above.push((name, std::mem::replace(&mut pending, directories_in(&here)?)));
        } else if let Some((name, rest)) = above.pop() {
            here = rustix::fs::openat(&here, c"..", DIRECTORY, Mode::empty())?;
            visit(&here, &name, Step::Leave)?;
            pending = rest;
        } else {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn removal_follows_no_link_and_passes_closed_and_deep_directories() {
        let scratch = tempfile::tempdir().unwrap();
        let (top, outside) = (scratch.path().join("top"), scratch.path().join("outside"));
        fs::create_dir_all(top.join("closed/inner")).unwrap();
        fs::create_dir(&outside).unwrap();
        fs::write(outside.join("kept"), "").unwrap();
        symlink(&outside, top.join("closed/link")).unwrap();
        fs::set_permissions(top.join("closed"), fs::Permissions::from_mode(0o000)).unwrap();
        let mut deep = rustix::fs::open(&top, DIRECTORY, Mode::empty()).unwrap();
        for _ in 0..5000 {
            rustix::fs::mkdirat(&deep, "d", Mode::RWXU).unwrap();
            deep = rustix::fs::openat(&deep, "d", DIRECTORY, Mode::empty()).unwrap();
        }
        drop(deep);

        remove(&top).unwrap();

        assert!(!top.exists());
        assert!(outside.join("kept").exists());
        remove(&top).unwrap();
    }
}
