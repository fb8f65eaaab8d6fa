//! The runner as sandboxes see it: this build's binary with the host's loader and libraries, which runs in any image
//! and stays in place when the gateway is upgraded.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, ensure};

use super::files::{Berth, Files};

/// Where sandboxes see it.
pub const PLACE: &str = "/opt/moorage/runtime";
/// The file in which a sandbox's directory names the build that it runs.
const HELD: &str = "build";
const STATIC: bool = cfg!(target_feature = "crt-static");

/// One build, kept in `runtime/BUILD`.
#[derive(Clone, Debug)]
pub struct Runtime {
    build: String,
    dir: PathBuf,
    /// A shared lock, by which a command of another build, such as `doctor`, sees that a gateway needs this one.
    _in_use: Arc<File>,
}

impl Runtime {
    /// Keeps `binary`, and drops the other builds that no sandbox runs and no process has open.
    pub fn keep(binary: &Path, files: &Files) -> anyhow::Result<Self> {
        let file = fs::metadata(binary).with_context(|| format!("cannot read {}", binary.display()))?;
        let build = format!("{:x}-{:x}-{:x}.{:x}", file.ino(), file.size(), file.mtime(), file.mtime_nsec());
        let all = files.data().join("runtime");
        let dir = all.join(&build);
        fs::create_dir_all(&all).with_context(|| format!("cannot create {}", all.display()))?;
        let alone = File::open(&all)?;
        alone.lock()?;
        if !dir.exists() {
            fill(binary, &all, &dir).with_context(|| format!("cannot put the runner in {}", all.display()))?;
        }
        let in_use = File::open(&dir)?;
        in_use.lock_shared()?;

        let berths = files.berthed()?.into_iter().filter_map(|session| files.berth(&session));
        let held = berths.filter_map(|berth| fs::read_to_string(berth.join(HELD)).ok());
        let held: HashSet<OsString> = held.chain([build.clone()]).map(OsString::from).collect();
        for entry in fs::read_dir(&all)? {
            let entry = entry?;
            if !held.contains(&entry.file_name())
                && File::open(entry.path()).is_ok_and(|other| other.try_lock().is_ok())
                && let Err(error) = fs::remove_dir_all(entry.path())
            {
                tracing::warn!("cannot remove the old runner in {}: {error}", entry.path().display());
            }
        }
        Ok(Self { build, dir, _in_use: Arc::new(in_use) })
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Keeps later gateways from dropping this build while the sandbox is there.
    pub fn hold(&self, berth: &Berth) -> io::Result<()> {
        fs::write(berth.join(HELD), &self.build)
    }
}

/// The command line of a sandbox's first process.
pub fn runner() -> Vec<String> {
    let mut command = launcher(PLACE);
    command.push("runner".into());
    command
}

/// How to run the binary that is kept in `dir`.
pub fn launcher(dir: &str) -> Vec<String> {
    let mut command = vec![format!("{dir}/ld.so"), "--library-path".into(), dir.into(), format!("{dir}/moorage")];
    command.split_off(if STATIC { 3 } else { 0 })
}

/// Makes `dir`, which is in `all`, whole or not at all.
pub fn fill(binary: &Path, all: &Path, dir: &Path) -> anyhow::Result<()> {
    let draft = tempfile::tempdir_in(all)?;
    let kept = draft.path().join("moorage");
    // A debug build is large, and Cargo never writes into one. An installed binary may be overwritten in place.
    if !(cfg!(debug_assertions) && binary.canonicalize().and_then(|real| fs::hard_link(real, &kept)).is_ok()) {
        fs::copy(binary, &kept)?;
        File::open(&kept)?.sync_all()?;
    }
    for (name, path) in libraries(binary)? {
        let copy = draft.path().join(name);
        fs::copy(&path, &copy).with_context(|| format!("cannot copy {path}"))?;
    }
    fs::write(draft.path().join("run"), format!("#!/bin/sh\nexec {} \"$@\"\n", launcher(PLACE).join(" ")))?;
    for entry in fs::read_dir(draft.path())? {
        fs::set_permissions(entry?.path(), Permissions::from_mode(0o755))?;
    }
    fs::set_permissions(draft.path(), Permissions::from_mode(0o755))?;
    Ok(fs::rename(draft.path(), dir)?)
}

/// The name and path of the loader and of each library, as `ldd` finds them.
fn libraries(binary: &Path) -> anyhow::Result<Vec<(String, String)>> {
    if STATIC {
        return Ok(Vec::new());
    }
    let listing = Command::new(binary).arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1").output()?.stdout;
    let listing = String::from_utf8_lossy(&listing);
    let entries = listing.lines().filter_map(|line| {
        let (entry, _address) = line.trim().rsplit_once(" (")?;
        let (name, path) = entry.split_once(" => ").unwrap_or((entry, entry));
        // Only the loader is asked for by its path, and only the kernel's vDSO has none.
        let name = if name.starts_with('/') { "ld.so" } else { name };
        path.starts_with('/').then(|| (name.to_owned(), path.to_owned()))
    });
    let entries: Vec<_> = entries.collect();
    ensure!(entries.iter().any(|(name, _)| name == "ld.so"), "its loader is not glibc's; build moorage statically");
    Ok(entries)
}
