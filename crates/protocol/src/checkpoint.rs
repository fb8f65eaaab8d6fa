//! Checkpoints of a session's files, as they cross the link and as they are stored.
//!
//! A checkpoint is a tree of *objects*, each named by its hash. An object is a file's content, a link's target, or a
//! directory's list of entries. A directory that has not changed has the same id, so it is neither sent nor stored again.

use std::fmt;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use crate::id::TurnId;

/// The most files, links and directories in the workspace, and again in the home.
pub const MAX_ENTRIES: usize = 500_000;
/// The most bytes in them.
pub const MAX_BYTES: u64 = 8 << 30;
/// The same for a save, which also has the files that git ignores.
pub const MAX_SAVED_BYTES: u64 = 64 << 30;
pub const MAX_PATH_BYTES: usize = 3800;
/// The most paths that are named as left out.
pub const MAX_SKIPPED: usize = 20;
/// The most data in one [`Frame`].
pub const CHUNK_BYTES: usize = 128 << 10;

/// The BLAKE3 hash of an object.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ObjectId(blake3::Hash);

impl ObjectId {
    pub fn of_content(content: &[u8]) -> Self {
        Self(blake3::hash(content))
    }

    /// Directories are hashed apart from contents, so that no file can pass for one.
    pub fn of_directory(encoded: &[u8]) -> Self {
        Self(blake3::Hasher::new_derive_key("moorage directory").update(encoded).finalize())
    }

    pub fn empty_directory() -> Self {
        Self::of_directory(&[])
    }
}

/// For a content that has been hashed in pieces.
impl From<blake3::Hash> for ObjectId {
    fn from(hash: blake3::Hash) -> Self {
        Self(hash)
    }
}

impl From<ObjectId> for String {
    fn from(id: ObjectId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for ObjectId {
    type Error = blake3::HexError;

    fn try_from(hex: String) -> Result<Self, Self::Error> {
        blake3::Hash::from_hex(hex).map(Self)
    }
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The state of a session's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub workspace: ObjectId,
    pub home: ObjectId,
}

impl Checkpoint {
    pub fn empty() -> Self {
        Self { workspace: ObjectId::empty_directory(), home: ObjectId::empty_directory() }
    }
}

/// What a runner has found in its files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub checkpoint: Checkpoint,
    /// What could not be included, each with the reason.
    pub skipped: Vec<String>,
    /// Whether a copy of the workspace would take long: it has many files, or some that git ignores.
    pub is_large: bool,
    /// Only a save has them.
    #[serde(default)]
    pub sizes: Sizes,
}

/// About how many bytes files take on a disk.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sizes {
    pub workspace: u64,
    pub home: u64,
}

/// Asks a runner for a *save*: what it takes to go on in another sandbox. Each root of its snapshot is a directory of
/// [`part`]s.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SaveRequest {
    /// All files. For the sandbox's last save, the agent and all other processes are ended first.
    Files { with_workspace: bool, is_last: bool },
    /// The agent's own record up to the end of a turn, in the place of the home. It is empty if there is none.
    Conversation(TurnId),
}

/// The names in the root of a save.
pub mod part {
    /// The tree of files.
    pub const FILES: &str = "files";
    /// Their times, whole modes and hard links, which only a runner reads.
    pub const ATTRIBUTES: &str = "attributes";
    /// A tar archive of a conversation, which belongs in the home.
    pub const ARCHIVE: &str = "archive";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Symlink,
    Directory,
    /// Something that git ignores or that could not be read. Without an entry, it would look deleted.
    LeftOut,
}

/// What a name in a directory stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Item {
    pub kind: Kind,
    /// The permission bits.
    pub mode: u16,
    pub id: ObjectId,
}

impl Item {
    /// Its id is one that is never stored or sent.
    pub fn left_out() -> Self {
        Self { kind: Kind::LeftOut, mode: 0, id: ObjectId::empty_directory() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: Vec<u8>,
    pub item: Item,
}

/// Encodes entries that are sorted by name. Each is its kind, its mode, its id, its name and a NUL.
pub fn encode_directory<'a>(entries: impl IntoIterator<Item = (&'a [u8], Item)>) -> Vec<u8> {
    let mut encoded = Vec::new();
    for (name, item) in entries {
        encoded.push(item.kind as u8);
        encoded.extend(item.mode.to_be_bytes());
        encoded.extend(item.id.0.as_bytes());
        encoded.extend(name);
        encoded.push(0);
    }
    encoded
}

/// Returns `None` unless the names are in order, and each is one part of a path.
pub fn decode_directory(mut encoded: &[u8]) -> Option<Vec<Entry>> {
    let mut entries: Vec<Entry> = Vec::new();
    while let Some((&kind, rest)) = encoded.split_first() {
        let kind = *[Kind::File, Kind::Symlink, Kind::Directory, Kind::LeftOut].get(usize::from(kind))?;
        let (mode, rest) = rest.split_first_chunk()?;
        let (id, rest) = rest.split_first_chunk()?;
        let (name, rest) = rest.split_at(memchr::memchr(0, rest)?);
        let is_name = !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && name.len() <= 255;
        if !is_name || entries.last().is_some_and(|last| last.name.as_slice() >= name) {
            return None;
        }
        let item = Item { kind, mode: u16::from_be_bytes(*mode) & 0o777, id: ObjectId(blake3::Hash::from_bytes(*id)) };
        entries.push(Entry { name: name.to_vec(), item: if kind == Kind::LeftOut { Item::left_out() } else { item } });
        encoded = &rest[1..];
    }
    Some(entries)
}

/// A piece of a stream of objects from the runner, or of a stream of changes to it.
///
/// An object is any number of `Data` and then `End` or `Gone`. A `File` or a `Symlink` is followed by its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Data(&'a [u8]),
    End,
    /// The object can no longer be read.
    Gone,
    /// Removes a file, a link, or a directory that is empty.
    Remove(&'a [u8]),
    /// Makes a directory if it is not there, and sets its mode.
    Directory(u16, &'a [u8]),
    File(u16, &'a [u8]),
    Symlink(&'a [u8]),
}

impl<'a> Frame<'a> {
    /// The most that follows a frame's length.
    pub const MAX_BYTES: usize = CHUNK_BYTES + 3;

    /// Writes the length of the rest in four bytes, a tag, a mode, and the data or the path.
    pub fn write(self, mut out: impl Write) -> io::Result<()> {
        let (tag, mode, bytes): (u8, u16, &[u8]) = match self {
            Self::Data(data) => (0, 0, data),
            Self::End => (1, 0, &[]),
            Self::Gone => (2, 0, &[]),
            Self::Remove(path) => (3, 0, path),
            Self::Directory(mode, path) => (4, mode, path),
            Self::File(mode, path) => (5, mode, path),
            Self::Symlink(path) => (6, 0, path),
        };
        out.write_all(&(bytes.len() as u32 + 3).to_be_bytes())?;
        out.write_all(&[tag])?;
        out.write_all(&mode.to_be_bytes())?;
        out.write_all(bytes)
    }

    /// Reads what follows a frame's length.
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let (&[tag, high, low], bytes) = frame.split_first_chunk()?;
        let mode = u16::from_be_bytes([high, low]);
        Some(match tag {
            0 => Self::Data(bytes),
            1 => Self::End,
            2 => Self::Gone,
            3 => Self::Remove(bytes),
            4 => Self::Directory(mode, bytes),
            5 => Self::File(mode, bytes),
            6 => Self::Symlink(bytes),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_read_back_only_if_its_names_are_ordered_and_stay_inside_it() {
        let item = Item { kind: Kind::File, mode: 0o644, id: ObjectId::of_content(b"x") };
        let decode = |names: &[&[u8]]| decode_directory(&encode_directory(names.iter().map(|name| (*name, item))));
        assert_eq!(decode(&[b"a", b"\xff"]).unwrap()[1], Entry { name: vec![0xff], item });
        for names in [&[&b"b"[..], b"a"][..], &[b"a", b"a"], &[b".."], &[b"a/b"], &[b""]] {
            assert_eq!(decode(names), None, "{names:?}");
        }
    }
}
