//! Which mark an agent's transcript ends at, for agents that can go on only from its end.

use std::path::PathBuf;
use std::{fs, io};

use super::{piped, state_dir};
use crate::runner::marks::Mark;

fn file() -> PathBuf {
    state_dir().join("head")
}

pub fn is(mark: &Mark) -> bool {
    fs::read(file()).is_ok_and(|head| serde_json::from_slice::<Mark>(&head).is_ok_and(|head| head == *mark))
}

/// To be called before the transcript can change.
pub fn forget() -> io::Result<()> {
    fs::remove_file(file()).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// If this fails, the next process is given the history instead.
pub fn set(mark: &Mark) {
    if let Err(error) = piped::write(&file(), mark.0.to_string()) {
        tracing::warn!("cannot write {}: {error}", file().display());
    }
}
