//! Small files of the data directory that are made once and then kept, such as keys and ids.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::Context;
use tempfile::NamedTempFile;

/// Several replicas and commands may get here at once. All of them get what the first one has made.
pub fn read_or_create(
    data_dir: &Path,
    name: &str,
    generate: impl FnOnce() -> anyhow::Result<Vec<u8>>,
) -> anyhow::Result<Vec<u8>> {
    let path = data_dir.join(name);
    let create = || match temporary_file(data_dir, &generate()?)?.persist_noclobber(&path) {
        Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error.into()),
        _ => anyhow::Ok(File::open(data_dir)?.sync_all()?),
    };
    if !path.exists() {
        create().with_context(|| format!("cannot write {}", path.display()))?;
    }
    std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
}

/// The same for a line of text.
pub fn read_or_create_line(data_dir: &Path, name: &str, generate: fn() -> String) -> anyhow::Result<String> {
    let content = read_or_create(data_dir, name, || Ok(format!("{}\n", generate()).into()))?;
    let text = String::from_utf8(content).with_context(|| format!("cannot read {}", data_dir.join(name).display()))?;
    Ok(text.trim().to_owned())
}

/// A reader or a crash finds either the old content or the new.
pub fn replace(data_dir: &Path, name: &str, content: &[u8]) -> anyhow::Result<()> {
    let path = data_dir.join(name);
    let write = || {
        temporary_file(data_dir, content)?.persist(&path)?;
        File::open(data_dir)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// It has mode 0600, and is on the disk.
fn temporary_file(directory: &Path, content: &[u8]) -> std::io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new_in(directory)?;
    file.write_all(content)?;
    file.as_file().sync_all()?;
    Ok(file)
}
