//! Walking a directory, with what the last walk has found as a cache.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use moorage_protocol::checkpoint::{MAX_BYTES, MAX_ENTRIES, MAX_PATH_BYTES, MAX_SAVED_BYTES, MAX_SKIPPED, ObjectId};
use rustix::fs::{CWD, FileType, OFlags, StatxAttributes};
use rustix::io::Errno;

use super::ignored::Repository;
use super::tree::{Content, Directory, Node, Reason, Stamp, are_settled, file_time_now, open, rule_stamps, stat};

const MAX_DEPTH: usize = 200;

pub struct Walk<'a> {
    root: &'a Path,
    /// Says which paths below the root are no part of a checkpoint.
    is_excluded: fn(&Path) -> bool,
    /// Whether the files that git ignores are included.
    is_whole: bool,
    started: (i64, u32),
    pub entries: usize,
    pub bytes: u64,
    pub has_ignored: bool,
    pub skipped: Vec<String>,
    /// This goes on counting when `skipped` is full.
    skips: usize,
}

impl<'a> Walk<'a> {
    pub fn new(root: &'a Path, is_excluded: fn(&Path) -> bool) -> Self {
        let started = file_time_now();
        Self {
            root,
            is_excluded,
            is_whole: false,
            started,
            entries: 0,
            bytes: 0,
            has_ignored: false,
            skipped: Vec::new(),
            skips: 0,
        }
    }

    pub fn whole(root: &'a Path) -> Self {
        Self { is_whole: true, ..Self::new(root, |_| false) }
    }

    /// Brings `cache` up to date, and returns the root's id. Nothing is read until the limits are known to hold.
    pub fn run(&mut self, cache: &mut Directory) -> io::Result<ObjectId> {
        let root = open(CWD, self.root.as_os_str().as_bytes(), OFlags::DIRECTORY)?;
        let mut tree = std::mem::take(cache);
        tree.verify(root.as_fd(), self.started);
        self.scan(root.as_fd(), &mut PathBuf::new(), &mut tree, None, false)?;
        let id = self.hash(root.as_fd(), &mut PathBuf::new(), &mut tree);
        *cache = tree;
        Ok(id)
    }

    /// Compares a directory with its cached state, and clears the ids of what has changed.
    fn scan(
        &mut self,
        handle: BorrowedFd,
        path: &mut PathBuf,
        directory: &mut Directory,
        repository: Option<&Repository>,
        have_rules_changed: bool,
    ) -> io::Result<()> {
        if std::mem::take(directory.is_verified.get_mut()) && !have_rules_changed {
            return self.scan_below(handle, path, directory, repository);
        }
        let stamp = Stamp::of(&stat(handle, b"")?, self.started);
        let known = directory.children.iter().map(|node| &node.name).chain(directory.left_out.iter().map(|it| &it.0));
        let mut names = match directory.stamp {
            Some(old) if old.proves_unchanged(stamp) => known.cloned().collect(),
            _ => list(handle)?,
        };
        names.sort_unstable();
        let has = |name: &[u8]| names.binary_search_by(|it| (**it).cmp(name)).is_ok();
        let own_repository = (has(b".git") && !self.is_whole).then(|| Repository::new(self.root.join(&*path)));
        let rules = rule_stamps(handle, has, self.started);
        let have_rules_changed = have_rules_changed || !are_settled(&rules) || directory.rules.as_ref() != Some(&rules);
        let repository = own_repository.as_ref().or(repository);

        let old_left_out = std::mem::take(&mut directory.left_out);
        let was_ignored: HashSet<_> =
            old_left_out.iter().filter(|it| it.1 == Reason::Ignored).map(|it| &it.0).collect();
        let old_count = directory.children.len();
        let mut old_children = std::mem::take(&mut directory.children).into_iter().peekable();
        let mut has_changed = false;
        for name in names {
            while old_children.next_if(|old| old.name < name).is_some() {}
            let old = old_children.next_if(|old| old.name == name);
            let old_item = old.as_ref().and_then(Node::item);
            path.push(OsStr::from_bytes(&name));
            let is_git_directory = &*name == b".git";
            let is_ignored = match repository.filter(|_| !is_git_directory) {
                Some(_) if !have_rules_changed && (old.is_some() || was_ignored.contains(&name)) => old.is_none(),
                Some(repository) => repository.ignores(&self.root.join(&*path)),
                None => false,
            };
            self.has_ignored |= is_ignored;
            let (mut node, skips) = (None, self.skips);
            if !is_ignored && !(self.is_excluded)(path) {
                node =
                    self.visit(handle, path, &name, old, repository.filter(|_| !is_git_directory), have_rules_changed)?;
            }
            path.pop();
            match node {
                Some(node) => {
                    has_changed |= old_item.is_none() || node.item() != old_item;
                    directory.children.push(node);
                }
                None if is_ignored => directory.left_out.push((name, Reason::Ignored)),
                None if self.skips > skips => directory.left_out.push((name, Reason::Skipped)),
                None => directory.left_out.push((name, Reason::NotOwn)),
            }
        }
        directory.stamp = Some(stamp);
        directory.rules = Some(rules);
        if has_changed || directory.children.len() != old_count || directory.left_out != old_left_out {
            directory.id = None;
        }
        Ok(())
    }

    /// The same for a directory of which only those below it can have changed.
    fn scan_below(
        &mut self,
        handle: BorrowedFd,
        path: &mut PathBuf,
        directory: &mut Directory,
        repository: Option<&Repository>,
    ) -> io::Result<()> {
        let has_git = directory
            .children
            .iter()
            .map(|it| &it.name)
            .chain(directory.left_out.iter().map(|it| &it.0))
            .any(|name| &**name == b".git");
        let own_repository = (has_git && !self.is_whole).then(|| Repository::new(self.root.join(&*path)));
        self.has_ignored |= directory.left_out.iter().any(|(_, reason)| *reason == Reason::Ignored);
        let count = directory.children.len();
        for old in std::mem::replace(&mut directory.children, Vec::with_capacity(count)) {
            if !matches!(old.content, Content::Directory(_)) {
                self.entries += 1;
                self.bytes += if let Content::File { stamp, .. } = old.content { stamp.size } else { 0 };
                directory.children.push(old);
                continue;
            }
            let (name, old_item) = (old.name.clone(), old.item());
            let repository = own_repository.as_ref().or(repository).filter(|_| &*name != b".git");
            path.push(OsStr::from_bytes(&name));
            let node = self.visit(handle, path, &name, Some(old), repository, false)?;
            path.pop();
            if old_item.is_none() || node.as_ref().and_then(Node::item) != old_item {
                directory.id = None;
            }
            match node {
                Some(node) => directory.children.push(node),
                None => {
                    directory.left_out.push((name, Reason::Skipped));
                    directory.stamp = None;
                }
            }
        }
        Ok(())
    }

    /// Returns `None` for what cannot be part of a checkpoint. It fails only if a limit is passed.
    fn visit(
        &mut self,
        parent: BorrowedFd,
        path: &mut PathBuf,
        name: &[u8],
        old: Option<Node>,
        repository: Option<&Repository>,
        have_rules_changed: bool,
    ) -> io::Result<Option<Node>> {
        let Some(stat) = self.or_skip(path, stat(parent, name)) else { return Ok(None) };
        // What the profile mounts here is not the session's own.
        if stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            return Ok(None);
        }
        if path.as_os_str().len() > MAX_PATH_BYTES {
            self.skip(path, "its path is too long");
            return Ok(None);
        }
        let content = match (FileType::from_raw_mode(stat.stx_mode.into()), old.map(|old| old.content)) {
            (FileType::RegularFile, old) => {
                let stamp = Stamp::of(&stat, self.started);
                self.bytes = self.bytes.saturating_add(stamp.size);
                match old {
                    Some(Content::File { stamp: old, id }) if old.proves_unchanged(stamp) => {
                        Content::File { stamp, id }
                    }
                    _ => Content::File { stamp, id: None },
                }
            }
            (FileType::Symlink, _) => match self.or_skip(path, rustix::fs::readlinkat(parent, name, Vec::new())) {
                Some(target) => Content::Symlink(target.into_bytes().into()),
                None => return Ok(None),
            },
            (FileType::Directory, _) if path.components().count() > MAX_DEPTH => {
                self.skip(path, "it is too deep");
                return Ok(None);
            }
            (FileType::Directory, old) => {
                let Some(handle) = self.or_skip(path, open(parent, name, OFlags::DIRECTORY)) else { return Ok(None) };
                let mut directory = if let Some(Content::Directory(old)) = old { old } else { Box::default() };
                match self.scan(handle.as_fd(), path, &mut directory, repository, have_rules_changed) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                    scanned => scanned?,
                }
                Content::Directory(directory)
            }
            _ => {
                self.skip(path, "it is a socket, a pipe or a device");
                return Ok(None);
            }
        };
        self.entries += 1;
        let (max_bytes, which) =
            if self.is_whole { (MAX_SAVED_BYTES, "") } else { (MAX_BYTES, " that git does not ignore") };
        if self.entries > MAX_ENTRIES || self.bytes > max_bytes {
            let (root, gibibytes) = (self.root.display(), max_bytes >> 30);
            let message = format!("{root} has more than {MAX_ENTRIES} files or {gibibytes} GiB{which}");
            return Err(io::Error::other(message));
        }
        Ok(Some(Node { name: name.into(), mode: stat.stx_mode & 0o777, content }))
    }

    /// Gives an id to all that lacks one. What cannot be read keeps none, and so counts as left out.
    fn hash(&mut self, handle: BorrowedFd, path: &mut PathBuf, directory: &mut Directory) -> ObjectId {
        if let Some(id) = directory.id {
            return id;
        }
        for Node { name, content, .. } in directory.children.iter_mut().filter(|node| node.item().is_none()) {
            path.push(OsStr::from_bytes(name));
            match content {
                Content::File { stamp, id } => *id = self.or_skip(path, hash_file(handle, name, stamp.size)),
                Content::Directory(inner) => {
                    if let Some(handle) = self.or_skip(path, open(handle, name, OFlags::DIRECTORY)) {
                        self.hash(handle.as_fd(), path, inner);
                    }
                }
                Content::Symlink(_) => {}
            }
            path.pop();
        }
        *directory.id.insert(ObjectId::of_directory(&directory.encode()))
    }

    /// A file that has gone since it was listed is simply not there. Any other error is reported.
    fn or_skip<T>(&mut self, path: &Path, result: Result<T, Errno>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(Errno::NOENT) => {}
            Err(Errno::ACCESS) => self.skip(path, "it cannot be read"),
            Err(error) => self.skip(path, &error.to_string()),
        }
        None
    }

    fn skip(&mut self, path: &Path, reason: &str) {
        self.skips += 1;
        match self.skipped.len() {
            MAX_SKIPPED => self.skipped.push(format!("more in {}", self.root.display())),
            count if count < MAX_SKIPPED => {
                self.skipped.push(format!("{:.300}: {reason}", self.root.join(path).to_string_lossy()))
            }
            _ => {}
        }
    }
}

fn list(directory: BorrowedFd) -> Result<Vec<Box<[u8]>>, Errno> {
    let mut names: Vec<Box<[u8]>> = Vec::new();
    for entry in rustix::fs::Dir::read_from(directory)? {
        names.push(entry?.file_name().to_bytes().into());
    }
    names.retain(|name| !matches!(&**name, b"." | b".."));
    Ok(names)
}

/// Only the first `size` bytes count, so that a log that keeps growing still has a state.
fn hash_file(directory: BorrowedFd, name: &[u8], size: u64) -> Result<ObjectId, Errno> {
    let file = File::from(open(directory, name, OFlags::empty())?);
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(file.take(size)).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
    Ok(hasher.finalize().into())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_cached_walk_always_equals_a_fresh_one() {
        compare_walks(false);
        compare_walks(true);
    }

    fn compare_walks(is_odd: bool) {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path();
        let walk = |cache: &mut Directory| Walk::new(root, |_| false).run(cache).unwrap();
        let is_unchanged = |cache: &Directory| cache.is_unchanged(CWD, root.as_os_str().as_bytes(), file_time_now());
        let (mut cache, mut seen) = (Directory::default(), HashSet::new());
        let steps: [&dyn Fn() -> io::Result<()>; 7] = [
            &|| fs::create_dir_all(root.join("a/b")),
            &|| fs::write(root.join("a/b/f"), "1"),
            // The same size, and very likely the same time.
            &|| fs::write(root.join("a/b/f"), "2"),
            &|| fs::set_permissions(root.join("a/b/f"), std::os::unix::fs::PermissionsExt::from_mode(0o700)),
            &|| fs::rename(root.join("a/b"), root.join("a/c")),
            &|| std::os::unix::fs::symlink("c", root.join("a/b")),
            &|| fs::remove_file(root.join("a/c/f")),
        ];
        for step in steps {
            // Only a stamp from an earlier tick of the clock proves anything, so half of the steps get such stamps.
            if seen.len() % 2 == usize::from(is_odd) {
                let now = rustix::time::clock_gettime(rustix::time::ClockId::Realtime);
                while file_time_now() <= (now.tv_sec, now.tv_nsec as u32) {}
                walk(&mut cache);
                assert!(is_unchanged(&cache));
            }
            step().unwrap();
            assert!(!is_unchanged(&cache));
            let id = walk(&mut cache);
            assert!(id == walk(&mut Directory::default()) && id == walk(&mut cache) && seen.insert(id));
        }
    }
}
