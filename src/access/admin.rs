//! The admin key.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::Context;
use secrecy::SecretString;

pub const ADMIN_KEY_FILE: &str = "admin.key";

/// The admin key from `MOORAGE_API_KEY` or the data directory, if there is one.
pub fn read_admin_key(data_dir: &Path) -> anyhow::Result<Option<SecretString>> {
    let path = data_dir.join(ADMIN_KEY_FILE);
    let (text, source) = match std::env::var("MOORAGE_API_KEY").ok().filter(|key| !key.trim().is_empty()) {
        Some(key) => (key, "MOORAGE_API_KEY".to_owned()),
        None => match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => (read.with_context(|| format!("cannot read {}", path.display()))?, path.display().to_string()),
        },
    };
    let key = text.trim_start_matches('\u{feff}').trim();
    let usable = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    anyhow::ensure!(usable, "{source} must hold one key, of ASCII characters without spaces");
    Ok(Some(key.into()))
}

/// The admin key, made now if there is none.
pub fn admin_key(data_dir: &Path) -> anyhow::Result<SecretString> {
    if let Some(key) = read_admin_key(data_dir)? {
        return Ok(key);
    }
    kept_secret(data_dir, ADMIN_KEY_FILE)
}

/// The secret in a file of the data directory, made now if there is none.
pub fn kept_secret(data_dir: &Path, file: &str) -> anyhow::Result<SecretString> {
    Ok(crate::kept_file::read_or_create_line(data_dir, file, super::secret)?.into())
}
