//! Giving a running sandbox that nobody has used to a session that has files already.
//!
//! A mount stays with its directory, whatever that is called. So the sandbox's home and workspace move into the
//! session's directory as `home.next` and `workspace.next`, take in the session's top-level entries, and then replace
//! the emptied originals. Each step is one rename, and a journaling file system keeps renames in order. So at any moment
//! each of the session's entries is in one of two directories, and [`undo`] puts it back.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, ensure};
use rustix::fs::{CWD, RenameFlags};

use super::files::Files;
use super::tree;
use crate::id::SessionId;

const TREES: [&str; 2] = ["home", "workspace"];
/// With more entries than this at the top of a tree, a new sandbox is about as quick.
const MAX_ENTRIES: usize = 4096;
/// In a sandbox's directory, the id with which it was started, if that is not its session's.
const FIRST_ID: &str = "first-id";

/// Makes the sandbox of `from` that of `to`, which must have none. What the sandbox has written stays with `from`.
///
/// After a failure the sandbox must be stopped. It may see some of the files of `to`.
pub async fn run(files: &Files, from: &SessionId, to: &SessionId) -> anyhow::Result<()> {
    let (files, from, to) = (files.clone(), from.clone(), to.clone());
    tokio::task::spawn_blocking(move || {
        ensure!(files.sandbox_dir(&to).is_none(), "the session still has a sandbox");
        let dir = files.sandbox_dir(&from).context("the sandbox is gone")?;
        dir.write(FIRST_ID, from.as_str())?;
        let session = files.session(&to);
        fs::create_dir_all(&session)?;
        undo(&session)?;
        for (source, target) in plan(&files.session(&from), &session)? {
            rename(&source, &target).with_context(|| format!("cannot move {source:?}"))?;
        }
        // This comes last, so that no gateway adopts the sandbox with only a part of its files.
        Ok(rename(&files.sandbox_path(&from), &files.sandbox_path(&to))?)
    })
    .await?
}

/// The id with which the session's sandbox was started. A container's name and labels have that one.
pub fn first_id(files: &Files, session: &SessionId) -> SessionId {
    let written = files.sandbox_dir(session).and_then(|dir| dir.read(FIRST_ID).ok());
    written.and_then(|id| SessionId::parse(&id)).unwrap_or_else(|| session.clone())
}

/// Whether the sandbox that was started with this id is another session's now.
pub fn was_handed_over(files: &Files, id: &SessionId) -> io::Result<bool> {
    Ok(files.sessions_with_sandbox_dirs()?.iter().any(|session| session != id && first_id(files, session) == *id))
}

/// Takes back a handover that was cut short, if the session's directory shows one.
pub fn undo(session: &Path) -> io::Result<()> {
    for name in TREES {
        let (own, next) = (session.join(name), next(session, name));
        let entries = match names_in(&next, usize::MAX) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            entries => entries?,
        };
        for entry in entries {
            match rename(&next.join(&entry), &own.join(&entry)) {
                // The session's entry has not been moved, and the sandbox has made one of that name.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                moved => moved?,
            }
        }
        tree::remove(&next)?;
    }
    Ok(())
}

/// Prepares both directories, and returns the renames.
fn plan(unused: &Path, session: &Path) -> anyhow::Result<Vec<(PathBuf, PathBuf)>> {
    ensure!(names_in(unused, MAX_ENTRIES)?.len() == TREES.len(), "the sandbox has further directories");
    let mut renames = Vec::new();
    for name in TREES {
        let (mounted, own, next) = (unused.join(name), session.join(name), next(session, name));
        let discarded = mounted.with_extension("old");
        fs::create_dir(&discarded)?;
        let moves = |from: &Path, to: &Path| -> io::Result<Vec<_>> {
            Ok(names_in(from, MAX_ENTRIES)?.iter().map(|entry| (from.join(entry), to.join(entry))).collect())
        };
        renames.extend(moves(&mounted, &discarded)?);
        if !own.try_exists()? {
            renames.push((mounted, own));
            continue;
        }
        let (old, new) = (own.metadata()?, mounted.metadata()?);
        ensure!((old.uid(), old.gid()) == (new.uid(), new.gid()), "the session's files belong to another user");
        fs::set_permissions(&mounted, old.permissions())?;
        renames.push((mounted, next.clone()));
        renames.extend(moves(&own, &next)?);
        renames.push((next, own));
    }
    Ok(renames)
}

fn next(session: &Path, tree: &str) -> PathBuf {
    session.join(tree).with_extension("next")
}

/// Follows no link, and replaces nothing but an empty directory beside the source.
fn rename(source: &Path, target: &Path) -> io::Result<()> {
    let is_beside = source.parent() == target.parent();
    let flags = if is_beside { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
    Ok(rustix::fs::renameat_with(CWD, source, CWD, target, flags)?)
}

fn names_in(dir: &Path, limit: usize) -> io::Result<Vec<OsString>> {
    let entries = fs::read_dir(dir)?.take(limit.saturating_add(1));
    let names = entries.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    if names.len() > limit { Err(io::Error::other(format!("{dir:?} has over {limit} entries"))) } else { Ok(names) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OWN: [&str; 4] = ["home/.agent/record", "home/notes", "workspace/a", "workspace/src/b"];

    fn write(path: &Path, content: &str) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    #[test]
    fn a_handover_that_stops_after_any_step_leaves_the_session_its_own_files() {
        for steps in 0.. {
            let scratch = tempfile::tempdir().unwrap();
            let [unused, session, outside] = ["unused", "session", "outside"].map(|name| scratch.path().join(name));
            write(&unused.join("home/.agent/record"), "unused");
            write(&outside.join("kept"), "");
            fs::create_dir(unused.join("workspace")).unwrap();
            OWN.iter().for_each(|path| write(&session.join(path), path));
            std::os::unix::fs::symlink(&outside, session.join("workspace/link")).unwrap();
            let inodes = |dir: &Path| TREES.map(|name| dir.join(name).metadata().unwrap().ino());
            let mounted = inodes(&unused);

            let renames = plan(&unused, &session).unwrap();
            renames[..steps].iter().for_each(|(source, target)| rename(source, target).unwrap());
            if session.join("home.next").exists() && session.join("home/.agent").exists() {
                write(&session.join("home.next/.agent/record"), "the agent still runs");
            }
            undo(&session).unwrap();

            for path in OWN {
                assert_eq!(fs::read_to_string(session.join(path)).unwrap(), path, "after {steps} steps");
            }
            assert!(session.join("workspace/link").is_symlink() && outside.join("kept").exists());
            let counts = [".", "home", "workspace"].map(|dir| names_in(&session.join(dir), 9).unwrap().len());
            assert_eq!(counts, [2, 2, 3]);
            if steps == renames.len() {
                assert_eq!(inodes(&session), mounted);
                break;
            }
        }
    }
}
