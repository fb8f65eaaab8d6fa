//! Where a replica's sandboxes are. A replica can adopt only the sandboxes of its own site.
//!
//! A site is a Kubernetes cluster, or a data directory. Each replica holds a lock on a file in its data directory, by
//! which a later one there can tell for certain that it has died.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;

const NAME_FILE: &str = "site";

pub(super) struct Site {
    pub name: String,
    directory: PathBuf,
    own_file: PathBuf,
    _alive: File,
}

impl Site {
    pub fn enter(data_dir: &Path, replica: &str, has_remote_sandboxes: bool) -> anyhow::Result<Self> {
        let directory = data_dir.join("replicas");
        let enter = || {
            fs::create_dir_all(&directory)?;
            let _alone = lock_directory(&directory)?;
            let name = if has_remote_sandboxes { "kubernetes".to_owned() } else { name_of(&directory, replica)? };
            let own_file = directory.join(replica);
            let alive = File::create(&own_file)?;
            alive.lock()?;
            io::Result::Ok(Self { name, directory: directory.clone(), own_file, _alive: alive })
        };
        enter().with_context(|| format!("cannot write in {}", directory.display()))
    }

    /// The replicas that have run in this data directory and died without leaving, each with its file.
    pub fn dead_replicas(&self) -> io::Result<Vec<(String, PathBuf)>> {
        let _alone = lock_directory(&self.directory)?;
        let mut dead = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
            if name != NAME_FILE && File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
                dead.push((name.to_string_lossy().into_owned(), path));
            }
        }
        Ok(dead)
    }

    pub fn leave(&self) {
        let _ = fs::remove_file(&self.own_file);
    }
}

/// Keeps others from seeing a replica's file before it is locked.
fn lock_directory(directory: &Path) -> io::Result<File> {
    let file = File::open(directory)?;
    file.lock().map(|()| file)
}

/// A data directory is named after the first replica that has run in it.
fn name_of(directory: &Path, replica: &str) -> io::Result<String> {
    let path = directory.join(NAME_FILE);
    match fs::read_to_string(&path) {
        Ok(name) if !name.is_empty() => Ok(name),
        _ => File::create(path)?.write_all(replica.as_bytes()).map(|()| replica.to_owned()),
    }
}
