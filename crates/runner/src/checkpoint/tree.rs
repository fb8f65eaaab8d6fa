//! What a walk has found, with the stamps that tell the next one what has not changed.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use moorage_protocol::checkpoint::{Item, Kind, ObjectId, encode_directory};
use rustix::fs::{AtFlags, Mode, OFlags, Statx, StatxFlags};
use rustix::io::Errno;

use super::parallel;

const DIRECTORIES_PER_RUN: usize = 16;

#[derive(Default)]
pub struct Directory {
    /// Sorted by name.
    pub children: Vec<Node>,
    /// The other names in it.
    pub left_out: Vec<(Box<[u8]>, Reason)>,
    /// If the directory still has this stamp, it has the same names.
    pub stamp: Option<Stamp>,
    /// The stamps of the files that decide what git ignores from here down.
    pub rules: Option<Vec<Option<Stamp>>>,
    /// `None` until it has been hashed.
    pub id: Option<ObjectId>,
    /// Set by [`Directory::verify`] if nothing directly in it has changed.
    pub is_verified: AtomicBool,
}

/// Why a name has no node.
#[derive(Clone, Copy, PartialEq)]
pub enum Reason {
    Ignored,
    Skipped,
    /// It is a mount or an agent's record, or has just gone. A checkpoint does not even have its name.
    NotOwn,
}

pub struct Node {
    pub name: Box<[u8]>,
    pub mode: u16,
    pub content: Content,
}

pub enum Content {
    File { stamp: Stamp, id: Option<ObjectId> },
    Symlink(Box<[u8]>),
    Directory(Box<Directory>),
}

/// What tells that a file has not changed.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    pub size: u64,
    inode: u64,
    /// The time of its last change of any kind, which no program can set.
    changed: (i64, u32),
    /// Whether that time was in the past already. If not, a second change could have the same time.
    is_settled: bool,
}

impl Stamp {
    pub fn of(stat: &Statx, now: (i64, u32)) -> Self {
        let changed = (stat.stx_ctime.tv_sec, stat.stx_ctime.tv_nsec);
        // Some file systems keep whole seconds only.
        let is_settled = if changed.1 == 0 { changed.0 + 2 < now.0 } else { changed < now };
        Self { size: stat.stx_size, inode: stat.stx_ino, changed, is_settled }
    }

    pub fn proves_unchanged(self, now: Self) -> bool {
        self.is_settled && self == now
    }

    pub fn is_of(self, file: &File) -> bool {
        stat(file.as_fd(), b"")
            .is_ok_and(|stat| Self { is_settled: self.is_settled, ..Self::of(&stat, (0, 0)) } == self)
    }
}

impl Node {
    /// `None` for what has not been hashed.
    pub fn item(&self) -> Option<Item> {
        let (kind, id) = match &self.content {
            Content::File { id, .. } => (Kind::File, (*id)?),
            Content::Symlink(target) => (Kind::Symlink, ObjectId::of_content(target)),
            Content::Directory(directory) => (Kind::Directory, directory.id?),
        };
        Some(Item { kind, mode: self.mode, id })
    }
}

impl Directory {
    /// Finds the directories from here down in which nothing has changed. Nearly all of a walk's system calls are made
    /// here, on all cores.
    pub fn verify(&self, root: BorrowedFd, now: (i64, u32)) {
        let mut all = vec![(b".".to_vec(), self)];
        let mut next = 0;
        while let Some((path, directory)) = all.get(next).cloned() {
            next += 1;
            for node in &directory.children {
                if let Content::Directory(inner) = &node.content {
                    all.push(([&path[..], &node.name].join(&b'/'), inner));
                }
            }
        }
        let _ = parallel::for_each(&all, DIRECTORIES_PER_RUN, |(path, directory)| {
            let is_same =
                open(root, path, OFlags::DIRECTORY).is_ok_and(|handle| directory.is_same(handle.as_fd(), now));
            directory.is_verified.store(is_same, Ordering::Relaxed);
            Ok(())
        });
    }

    /// Whether nothing from here down has changed since it was hashed. Unlike a walk, this lists and reads nothing.
    pub fn is_unchanged(&self, parent: BorrowedFd, name: &[u8], now: (i64, u32)) -> bool {
        let Ok(handle) = open(parent, name, OFlags::DIRECTORY) else { return false };
        let is_unchanged_below = |node: &Node| match &node.content {
            Content::Directory(inner) => inner.is_unchanged(handle.as_fd(), &node.name, now),
            _ => true,
        };
        self.id.is_some() && self.is_same(handle.as_fd(), now) && self.children.iter().all(is_unchanged_below)
    }

    fn is_same(&self, handle: BorrowedFd, now: (i64, u32)) -> bool {
        let has_stamp =
            |name: &[u8], old: Stamp| stat(handle, name).is_ok_and(|it| old.proves_unchanged(Stamp::of(&it, now)));
        let is_unchanged = |node: &Node| match node.content {
            Content::File { stamp, id } => id.is_some() && has_stamp(&node.name, stamp),
            // A link cannot change but by being replaced, and a directory is looked at by itself.
            Content::Symlink(_) | Content::Directory(_) => true,
        };
        let has = |name: &[u8]| {
            self.children.binary_search_by(|it| (*it.name).cmp(name)).is_ok()
                || self.left_out.iter().any(|it| &*it.0 == name)
        };
        let rules = rule_stamps(handle, has, now);
        self.stamp.is_some_and(|stamp| has_stamp(b"", stamp))
            && self.left_out.iter().all(|(_, reason)| *reason != Reason::Skipped)
            && are_settled(&rules)
            && self.rules == Some(rules)
            && self.children.iter().all(is_unchanged)
    }

    pub fn encode(&self) -> Vec<u8> {
        let left_out = self.left_out.iter().filter(|(_, reason)| *reason != Reason::NotOwn);
        let children = self.children.iter().map(|node| (&*node.name, node.item().unwrap_or_else(Item::left_out)));
        let mut entries: Vec<_> = children.chain(left_out.map(|(name, _)| (&**name, Item::left_out()))).collect();
        entries.sort_by_key(|(name, _)| *name);
        encode_directory(entries)
    }
}

/// The stamps of a directory's files that decide what git ignores. `has` says whether it has a name.
pub fn rule_stamps(handle: BorrowedFd, has: impl Fn(&[u8]) -> bool, now: (i64, u32)) -> Vec<Option<Stamp>> {
    let files = [(".gitignore", ".gitignore"), (".git", ".git/index"), (".git", ".git/info/exclude")];
    let present = files.iter().filter(|(name, _)| has(name.as_bytes()));
    present.map(|(_, file)| stat(handle, file.as_bytes()).ok().map(|stat| Stamp::of(&stat, now))).collect()
}

/// The kernel's coarse clock, which file times come from.
pub fn file_time_now() -> (i64, u32) {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
    (now.tv_sec, now.tv_nsec as u32)
}

pub fn are_settled(stamps: &[Option<Stamp>]) -> bool {
    stamps.iter().flatten().all(|stamp| stamp.is_settled)
}

pub fn stat(directory: BorrowedFd, name: &[u8]) -> Result<Statx, Errno> {
    rustix::fs::statx(directory, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS)
}

/// Follows no link at the path's end, and does not wait if a pipe has taken a file's place.
pub fn open(directory: BorrowedFd, name: &[u8], flags: OFlags) -> Result<OwnedFd, Errno> {
    rustix::fs::openat(directory, name, flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
}
