//! A conversation that a warm agent has opened ahead of its first turn.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use moorage_protocol::place;

use super::TranscriptCursor;
use crate::home::is_agent_record;

/// A home with more entries than this is not looked through.
const MAX_ENTRIES: usize = 256;

/// An agent reads its instructions, its skills and the date when it opens a conversation. So this one is used only if
/// none of them can have changed.
pub struct BlankConversation {
    cursor: TranscriptCursor,
    surroundings: Surroundings,
}

#[derive(PartialEq)]
struct Surroundings {
    day: i32,
    /// The entries of the home that are no agent's record, with their times.
    home: Vec<(PathBuf, SystemTime)>,
}

impl BlankConversation {
    /// Returns None unless the workspace is empty.
    pub fn new(cursor: TranscriptCursor) -> Option<Self> {
        Some(Self { cursor, surroundings: Surroundings::now()? })
    }

    pub fn into_cursor_if_current(self) -> Option<TranscriptCursor> {
        (Surroundings::now()? == self.surroundings).then_some(self.cursor)
    }
}

impl Surroundings {
    fn now() -> Option<Self> {
        if fs::read_dir(place::WORKSPACE).ok()?.next().is_some() {
            return None;
        }
        let (mut home, mut directories) = (Vec::new(), vec![PathBuf::new()]);
        while let Some(directory) = directories.pop() {
            for entry in fs::read_dir(Path::new(place::HOME).join(&directory)).ok()? {
                let entry = entry.ok()?;
                let path = directory.join(entry.file_name());
                if is_agent_record(&path) {
                    continue;
                }
                let metadata = entry.metadata().ok()?;
                // A directory's own time changes with the records in it.
                let time = if metadata.is_dir() { SystemTime::UNIX_EPOCH } else { metadata.modified().ok()? };
                directories.extend(metadata.is_dir().then(|| path.clone()));
                home.push((path, time));
                if home.len() > MAX_ENTRIES {
                    return None;
                }
            }
        }
        home.sort();
        Some(Self { day: local_day()?, home })
    }
}

/// The day of the year in the sandbox's time zone.
#[allow(unsafe_code)]
fn local_day() -> Option<i32> {
    // SAFETY: both pointers are to live locals, and zeros are a valid `tm`.
    unsafe {
        let (now, mut local): (_, libc::tm) = (libc::time(std::ptr::null_mut()), std::mem::zeroed());
        (!libc::localtime_r(&now, &mut local).is_null()).then_some(local.tm_yday)
    }
}
