//! Where each turn ended in the agent's own transcript. The file is in the home, so it goes with it into a fork.

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::id::TurnId;

/// Beyond this the older half is forgotten, and those turns are restored from their history.
const MAX_FILE_BYTES: u64 = 2 << 20;

/// A place in an agent's transcript. Only its driver can read it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark(pub serde_json::Value);

pub struct Marks {
    file: PathBuf,
    last: Option<(TurnId, Mark)>,
}

impl Marks {
    pub fn new(file: PathBuf) -> Self {
        Self { file, last: None }
    }

    pub fn find(&self, turn: &TurnId) -> Option<Mark> {
        if let Some((_, mark)) = self.last.as_ref().filter(|(last, _)| last == turn) {
            return Some(mark.clone());
        }
        let lines = fs::read_to_string(&self.file).ok()?;
        let mark = lines.lines().rev().find_map(|line| line.strip_prefix(turn.as_str()))?;
        serde_json::from_str(mark).ok()
    }

    pub fn record(&mut self, turn: TurnId, mark: Mark) {
        if let Err(error) = self.append(&format!("{turn} {}\n", mark.0)) {
            tracing::warn!("cannot write {}: {error}", self.file.display());
        }
        self.last = Some((turn, mark));
    }

    fn append(&self, line: &str) -> io::Result<()> {
        self.file.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = fs::File::options().create(true).append(true).open(&self.file)?;
        file.write_all(line.as_bytes())?;
        if file.metadata()?.len() > MAX_FILE_BYTES {
            let lines = fs::read(&self.file)?;
            fs::write(&self.file, &lines[lines.len() / 2..])?;
        }
        Ok(())
    }
}
