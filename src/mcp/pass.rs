//! Proof that a request comes from the gateway's own user. The admin key is not that: it is pasted into chat apps.

use std::path::Path;

use tempfile::NamedTempFile;

const PREFIX: &str = "pass-";

/// A file with a random name in the data directory, which only that user can write in.
pub struct Pass(NamedTempFile);

impl Pass {
    /// None if there is no such directory here, as for a gateway on another machine.
    pub fn make(data_dir: &Path) -> Option<Self> {
        let prefix = format!("{PREFIX}{}", uuid::Uuid::new_v4().simple());
        tempfile::Builder::new().prefix(&prefix).tempfile_in(data_dir).ok().map(Self)
    }

    pub fn name(&self) -> Option<String> {
        Some(self.0.path().file_name()?.to_str()?.to_owned())
    }

    /// Whether there is a pass of this name. It is good once.
    pub fn redeem(data_dir: &Path, name: &str) -> bool {
        let is_plain =
            name.strip_prefix(PREFIX).is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_alphanumeric()));
        is_plain && std::fs::remove_file(data_dir.join(name)).is_ok()
    }
}
