//! What tells one gateway's sandboxes from another's, where the path of the data directory does not. Every gateway in
//! a pod has the same path, and a restored gateway may have that of its original.

use std::io::ErrorKind;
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
    let identity = crate::kept_file::read_or_create(data_dir, IDENTITY_FILE, || Ok(new_identity().into()))?;
    Ok(String::from_utf8_lossy(&identity).trim().to_owned())
}
