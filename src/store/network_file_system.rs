//! Refusing a data directory on which SQLite could corrupt its database.
//!
//! The write-ahead log has an index in shared memory, which does not work over a network (<https://sqlite.org/wal.html>).

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use procfs::process::{MountInfo, Process};
use rustix::fs::{major, minor};

/// As the kernel's table of mounts names them.
const NETWORK_TYPES: &[&str] = &[
    "nfs",
    "nfs4",
    "cifs",
    "smb3",
    "ceph",
    "fuse.ceph-fuse",
    "fuse.gcsfuse",
    "fuse.glusterfs",
    "fuse.rclone",
    "fuse.s3fs",
    "fuse.sshfs",
];

/// A directory whose file system cannot be told passes.
pub fn refuse(data_dir: &Path) -> anyhow::Result<()> {
    let mounts = Process::myself().and_then(|process| process.mountinfo());
    let (Ok(directory), Ok(mounts)) = (data_dir.metadata(), mounts) else { return Ok(()) };
    let Some(mount) = network_mount(&mounts.0, directory.dev()) else { return Ok(()) };
    anyhow::bail!(
        "the data directory {} is on a network file system ({}), where SQLite can corrupt its database. Move it to a \
         local disk or a block volume, or set `database` to use PostgreSQL",
        data_dir.display(),
        mount.fs_type
    )
}

fn network_mount(mounts: &[MountInfo], device: u64) -> Option<&MountInfo> {
    let number = format!("{}:{}", major(device), minor(device));
    mounts.iter().find(|mount| mount.majmin == number && NETWORK_TYPES.contains(&mount.fs_type.as_str()))
}

#[cfg(test)]
mod tests {
    use rustix::fs::makedev;

    use super::*;

    #[test]
    fn only_a_directory_on_the_nfs_mount_is_refused() {
        let lines = [
            "29 1 254:0 / / rw,relatime shared:1 - ext4 /dev/vda rw",
            "812 29 0:57 / /data rw,relatime - nfs4 files.example.com:/export rw,vers=4.1,hard,proto=tcp",
        ];
        let mounts = lines.map(|line| MountInfo::from_line(line).unwrap());
        assert_eq!(network_mount(&mounts, makedev(0, 57)).unwrap().fs_type, "nfs4");
        assert!(network_mount(&mounts, makedev(254, 0)).is_none());
    }
}
