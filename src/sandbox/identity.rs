//! What tells one gateway's sandboxes from another's, where the path of the data directory does not. Every gateway in
//! a pod has the same path, and a restored gateway may have that of its original.

use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::Context;

pub const IDENTITY_FILE: &str = "gateway.id";

pub fn read_identity(data_dir: &Path) -> anyhow::Result<Option<String>> {
    let path = data_dir.join(IDENTITY_FILE);
    match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => Ok(Some(read.with_context(|| format!("cannot read {}", path.display()))?.trim().to_owned())),
    }
}

pub fn new_identity() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

/// The identity of a data directory, made now if it has none.
pub fn create_identity(data_dir: &Path) -> anyhow::Result<String> {
    let path = data_dir.join(IDENTITY_FILE);
    if !path.exists() {
        let mut draft = tempfile::NamedTempFile::new_in(data_dir)?;
        draft.write_all(new_identity().as_bytes())?;
        draft.as_file().sync_all()?;
        // It fails if another command has just made one, and that one serves.
        let _ = draft.persist_noclobber(&path);
    }
    read_identity(data_dir)?.with_context(|| format!("cannot write {}", path.display()))
}
