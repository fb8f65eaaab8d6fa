//! Reads the CLI's transcript file as it grows, and rewinds it to an earlier position.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::launch::config_dir;

/// The polling interval. The transcript is polled only while something is waiting for it.
const POLL: Duration = Duration::from_millis(4);
const MAX_RECORD_BYTES: u64 = 64 << 20;

pub struct Transcript {
    /// The CLI's session id, which is the file's name.
    pub session: String,
    /// The number of bytes that have been read.
    offset: u64,
    /// The last row that [`Self::reaches`] found.
    reached: Option<String>,
    appeared: bool,
}

/// A position in a transcript.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct TranscriptCursor {
    pub session: String,
    /// The id of the last record. None if it is unknown, in which case only the running process can continue from here.
    pub row: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Record<'a> {
    r#type: &'a str,
    uuid: Option<String>,
    parent_uuid: Option<String>,
    #[serde(borrow)]
    message: Option<&'a RawValue>,
}

impl Default for Transcript {
    fn default() -> Self {
        Self::of(uuid::Uuid::new_v4())
    }
}

impl Transcript {
    fn of(session: uuid::Uuid) -> Self {
        Self { session: session.to_string(), offset: 0, reached: None, appeared: false }
    }

    fn directory() -> PathBuf {
        config_dir().join("projects/-workspace")
    }

    fn path(&self) -> PathBuf {
        Self::directory().join(format!("{}.jsonl", self.session))
    }

    pub fn exists(&self) -> bool {
        self.path().is_file()
    }

    /// Deletes the file, if there is one.
    pub fn remove(self) {
        let _ = fs::remove_file(self.path());
    }

    /// Waits until the file has existed once. It does not matter if it is deleted later: the running process still has
    /// its context, and a new process gets the stored history.
    pub async fn appears(&mut self) {
        while !self.has_appeared() {
            tokio::time::sleep(POLL).await;
        }
    }

    pub fn has_appeared(&mut self) -> bool {
        self.appeared = self.appeared || self.exists();
        self.appeared
    }

    /// Reads on until `row` has been written.
    pub async fn reaches(&mut self, row: &str) {
        while self.reached.as_deref() != Some(row) {
            let mut found = false;
            let read = self.read_on(|record, _| {
                found |= record.uuid.as_deref() == Some(row);
                Ok(())
            });
            match read {
                Ok(()) if found => self.reached = Some(row.to_owned()),
                Err(_) if self.appeared => return,
                _ => tokio::time::sleep(POLL).await,
            }
        }
    }

    /// Visits each new record with its line. A line that is half written is left for the next time.
    fn read_on(&mut self, mut visit: impl FnMut(Record, &[u8]) -> io::Result<()>) -> io::Result<()> {
        let mut file = BufReader::new(File::open(self.path())?);
        file.seek(SeekFrom::Start(self.offset))?;
        let mut line = Vec::new();
        while file.by_ref().take(MAX_RECORD_BYTES).read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            match serde_json::from_slice(&line) {
                Ok(record) => visit(record, &line)?,
                Err(_) => tracing::warn!("skipped a broken record at byte {} of the transcript", self.offset),
            }
            self.offset += line.len() as u64;
            line.clear();
        }
        Ok(())
    }
}

impl TranscriptCursor {
    /// Returns a transcript that ends at this position: the original if it has no later messages, and otherwise a
    /// truncated copy. Returns None if this record or one of its ancestors is missing, because the CLI would silently
    /// forget everything before the gap.
    pub fn restore(&self) -> Option<Transcript> {
        let (row, session) = (self.row.as_ref()?, self.session.parse().ok()?);
        let mut transcript = Transcript::of(session);
        let mut known = HashSet::new();
        let (mut has_gap, mut is_found, mut goes_on) = (false, false, false);
        let read = transcript.read_on(|record, _| {
            goes_on |= is_found && record.message.is_some();
            has_gap |= record.parent_uuid.as_ref().is_some_and(|parent| !known.contains(parent));
            is_found |= !has_gap && record.uuid.as_ref() == Some(row);
            known.extend(record.uuid);
            Ok(())
        });
        if read.is_err() || !is_found {
            return None;
        }
        if !goes_on && !has_gap && transcript.path().metadata().ok()?.len() == transcript.offset {
            return Some(transcript);
        }
        // The original is kept, because the marks of later turns refer to it.
        let copy = Transcript::default();
        copy_through(Transcript::of(session), row, BufWriter::new(File::create(copy.path()).ok()?)).ok()?;
        Some(copy)
    }

    /// The transcript's records up to here, and the long tool results that they refer to, each with its path.
    pub fn export(&self) -> io::Result<Vec<(PathBuf, Vec<u8>)>> {
        let original = self.session.parse().ok().map(Transcript::of).filter(Transcript::exists);
        let (Some(original), Some(row)) = (original, &self.row) else { return Ok(Vec::new()) };
        let (path, mut records) = (original.path(), Vec::new());
        if !copy_through(original, row, &mut records)? {
            return Ok(Vec::new());
        }
        let mut files = Vec::new();
        let entries = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
        for result in entries(Transcript::directory()).flat_map(|session| entries(session.path().join("tool-results")))
        {
            if memchr::memmem::find(&records, result.file_name().as_encoded_bytes()).is_some() {
                files.extend(fs::read(result.path()).map(|content| (result.path(), content)));
            }
        }
        files.push((path, records));
        Ok(files)
    }
}

/// Copies the records up to and including `last`. Returns false if there is no such record.
fn copy_through(mut original: Transcript, last: &str, mut copy: impl Write) -> io::Result<bool> {
    let mut is_done = false;
    original.read_on(|record, line| {
        // `last-prompt` records point to an outdated end of the conversation. `api-request` records are large and serve
        // only the CLI's diagnostics.
        if !is_done && record.r#type != "last-prompt" && !record.r#type.starts_with("api-request") {
            copy.write_all(line)?;
        }
        is_done |= record.uuid.as_deref() == Some(last);
        Ok(())
    })?;
    copy.flush().map(|()| is_done)
}
