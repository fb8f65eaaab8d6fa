//! The admin key.

use std::io::{ErrorKind, Write};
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
    create_secret(data_dir, ADMIN_KEY_FILE)?;
    read_admin_key(data_dir)?.context("the admin key has been deleted")
}

/// The secret in a file of the data directory, made now if there is none.
pub fn kept_secret(data_dir: &Path, file: &str) -> anyhow::Result<SecretString> {
    let path = data_dir.join(file);
    if !path.exists() {
        create_secret(data_dir, file)?;
    }
    Ok(std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?.into())
}

/// Makes a secret in a file of the data directory, unless another replica there has just done so.
fn create_secret(data_dir: &Path, file: &str) -> anyhow::Result<()> {
    let (key, path) = (super::secret(), data_dir.join(file));
    let write = || {
        // A temporary file has mode 0600.
        let mut file = tempfile::NamedTempFile::new_in(data_dir)?;
        writeln!(file, "{key}")?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(&path) {
            Err(taken) if taken.error.kind() == ErrorKind::AlreadyExists => {}
            persisted => drop(persisted?),
        }
        anyhow::Ok(std::fs::File::open(data_dir)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
