//! Sending the objects of the last walk that the gateway lacks.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use moorage_protocol::checkpoint::{CHUNK_BYTES, Frame, ObjectId};
use rustix::fs::{CWD, OFlags};

use super::tree::{Content, Directory, Stamp, open};

enum Source<'a> {
    Unknown,
    Directory(&'a Directory),
    Bytes(&'a [u8]),
    /// The files that have had this content.
    Files(Vec<(PathBuf, Stamp)>),
}

/// Sends the objects in the order of `ids`. A file that has changed since the walk is sent as it is now.
/// `made` are objects that no walk has found.
pub fn send(
    roots: &[(&Path, &Directory)],
    made: &[(ObjectId, Vec<u8>)],
    ids: &[ObjectId],
    mut out: impl Write,
) -> io::Result<()> {
    let mut sources: HashMap<ObjectId, Source> = ids.iter().map(|&id| (id, Source::Unknown)).collect();
    for (path, root) in roots {
        find(path, root, &mut sources);
    }
    sources.extend(made.iter().map(|(id, bytes)| (*id, Source::Bytes(bytes))));
    let mut buffer = vec![0; CHUNK_BYTES];
    for id in ids {
        let is_whole = match &sources[id] {
            Source::Unknown => false,
            Source::Directory(directory) => send_all(&directory.encode()[..], &mut buffer, &mut out)?,
            Source::Bytes(bytes) => send_all(*bytes, &mut buffer, &mut out)?,
            Source::Files(files) => match open_best(files) {
                Some(file) => send_all(file, &mut buffer, &mut out)?,
                None => false,
            },
        };
        if is_whole { Frame::End } else { Frame::Gone }.write(&mut out)?;
    }
    out.flush()
}

fn find<'a>(path: &Path, directory: &'a Directory, sources: &mut HashMap<ObjectId, Source<'a>>) {
    if let Some(source) = directory.id.and_then(|id| sources.get_mut(&id)) {
        *source = Source::Directory(directory);
    }
    for node in &directory.children {
        let own_path = || path.join(OsStr::from_bytes(&node.name));
        match (&node.content, node.item().and_then(|item| sources.get_mut(&item.id))) {
            (Content::Directory(inner), _) => find(&own_path(), inner, sources),
            (_, None) => {}
            (Content::Symlink(target), Some(source)) => *source = Source::Bytes(target),
            (Content::File { stamp, .. }, Some(source)) => match source {
                _ if stamp.size == 0 => *source = Source::Bytes(&[]),
                Source::Unknown => *source = Source::Files(vec![(own_path(), *stamp)]),
                Source::Files(files) => files.push((own_path(), *stamp)),
                _ => {}
            },
        }
    }
}

/// Opens a file that is unchanged. If there was only one, its new content stands for the old. If there were several,
/// no one's new content can stand for the others.
fn open_best(files: &[(PathBuf, Stamp)]) -> Option<io::Take<File>> {
    files.iter().find_map(|(path, stamp)| {
        let file = File::from(open(CWD, path.as_os_str().as_bytes(), OFlags::empty()).ok()?);
        if stamp.is_of(&file) {
            return Some(file.take(stamp.size));
        }
        let now = file.metadata().ok().filter(|now| now.is_file() && files.len() == 1)?;
        Some(file.take(now.len()))
    })
}

/// Returns whether `content` could be read to its end.
fn send_all(mut content: impl Read, buffer: &mut [u8], mut out: impl Write) -> io::Result<bool> {
    loop {
        match content.read(buffer) {
            Ok(0) => return Ok(true),
            Ok(count) => Frame::Data(&buffer[..count]).write(&mut out)?,
            Err(_) => return Ok(false),
        }
    }
}
