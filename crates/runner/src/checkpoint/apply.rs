//! Changing files by a stream of [`Frame`]s, to bring them to a checkpoint.
//!
//! A file that is written gets the present time, so that a build tool sees that it has changed.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use moorage_protocol::checkpoint::Frame;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};

use super::at;
use super::mounts::Mounts;

pub fn apply(root: &Path, changes: impl Read) -> io::Result<()> {
    let mut changes = BufReader::new(changes);
    let (mut buffer, mut mounts) = (Vec::new(), Mounts::default());
    while !changes.fill_buf()?.is_empty() {
        let frame = read_frame(&mut changes, &mut buffer)?;
        let (Frame::Remove(path) | Frame::Directory(_, path) | Frame::File(_, path) | Frame::Symlink(path)) = frame
        else {
            return Err(ErrorKind::InvalidData.into());
        };
        let path = root.join(OsStr::from_bytes(path));
        // A save may have a mount point, or files from before the profile had the mount.
        if !mounts.covers(&path) {
            apply_one(frame, &path, &mut changes).map_err(at(&path))?;
        } else if matches!(frame, Frame::File(..) | Frame::Symlink(_)) {
            read_object(&mut changes, &mut io::sink())?;
        }
    }
    Ok(())
}

fn apply_one(frame: Frame, path: &Path, changes: &mut impl Read) -> io::Result<()> {
    let is_directory = fs::symlink_metadata(path).is_ok_and(|it| it.is_dir());
    match frame {
        // A directory stays if it still holds something that no checkpoint has, such as files that git ignores.
        Frame::Remove(_) if is_directory => unless(fs::remove_dir(path), ErrorKind::DirectoryNotEmpty),
        Frame::Remove(_) => unless(fs::remove_file(path), ErrorKind::NotFound),
        Frame::Directory(mode, _) => {
            if !is_directory {
                unless(fs::remove_file(path), ErrorKind::NotFound)?;
                fs::create_dir_all(path)?;
            }
            fs::set_permissions(path, Permissions::from_mode(mode.into()))
        }
        _ => {
            if is_directory {
                fs::remove_dir_all(path)?;
            }
            let parent = path.parent().unwrap_or(path);
            if let Frame::File(mode, _) = frame {
                // It takes its place only once it is whole.
                let mut file = tempfile::NamedTempFile::new_in(parent)?;
                read_object(changes, file.as_file_mut())?;
                File::set_permissions(file.as_file(), Permissions::from_mode(mode.into()))?;
                return file.persist(path).map(drop).map_err(io::Error::from);
            }
            let mut target = Vec::new();
            read_object(changes, &mut target)?;
            unless(fs::remove_file(path), ErrorKind::NotFound)?;
            std::os::unix::fs::symlink(OsStr::from_bytes(&target), path)
        }
    }
}

/// Empties a directory of all but what is mounted in it.
pub fn clear(directory: &Path) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        let path = entry.path();
        let attributes = rustix::fs::statx(CWD, &path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())?.stx_attributes;
        if attributes.contains(StatxAttributes::MOUNT_ROOT) {
            continue;
        }
        if entry.file_type()?.is_dir() {
            fs::set_permissions(&path, Permissions::from_mode(0o755))?;
            clear(&path)?;
            unless(fs::remove_dir(&path), ErrorKind::DirectoryNotEmpty)?;
        } else {
            fs::remove_file(&path)?;
        }
    }
    Ok(())
}

fn unless(result: io::Result<()>, harmless: ErrorKind) -> io::Result<()> {
    result.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}

fn read_object(changes: &mut impl Read, out: &mut impl Write) -> io::Result<()> {
    let mut buffer = Vec::new();
    loop {
        match read_frame(changes, &mut buffer)? {
            Frame::Data(data) => out.write_all(data)?,
            Frame::End => return Ok(()),
            _ => return Err(ErrorKind::InvalidData.into()),
        }
    }
}

fn read_frame<'a>(changes: &mut impl Read, buffer: &'a mut Vec<u8>) -> io::Result<Frame<'a>> {
    let mut length = [0; 4];
    changes.read_exact(&mut length)?;
    buffer.resize((u32::from_be_bytes(length) as usize).min(Frame::MAX_BYTES), 0);
    changes.read_exact(buffer)?;
    Frame::parse(buffer).ok_or_else(|| ErrorKind::InvalidData.into())
}
