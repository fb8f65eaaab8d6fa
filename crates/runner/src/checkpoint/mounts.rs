//! Telling what a profile has mounted in the home or the workspace from the session's own files.

use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};

/// The mounts that have been met so far.
#[derive(Default)]
pub struct Mounts(Vec<PathBuf>);

impl Mounts {
    /// Whether a path is a mount, or is in one. It must be asked about a directory before what is in it.
    pub fn covers(&mut self, path: &Path) -> bool {
        if self.0.iter().any(|mount| path.starts_with(mount)) {
            return true;
        }
        let stat = rustix::fs::statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
        let is_mount = stat.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
        self.0.extend(is_mount.then(|| path.to_owned()));
        is_mount
    }
}
