//! The files that a build is given.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, ensure};

use super::ignore::Ignore;
use crate::config::Image;

/// The name in the archive of a Dockerfile that is not in the context.
const OUTSIDER: &str = ".moorage.Dockerfile";
const MAX_ENTRIES: usize = 500_000;
const MAX_BYTES: u64 = 8 << 30;

pub struct Context {
    dir: PathBuf,
    /// By their paths below `dir`.
    entries: BTreeMap<PathBuf, Metadata>,
    dockerfile: String,
    /// The Dockerfile's text, unless it is among the entries.
    outsider: Option<Vec<u8>>,
}

impl Context {
    /// The real paths of the context and the Dockerfile. Either may be left to follow from the other.
    pub fn locate(image: &Image) -> anyhow::Result<(PathBuf, PathBuf)> {
        let dockerfile = image.dockerfile.clone().or_else(|| Some(image.context.as_ref()?.join("Dockerfile")));
        let dockerfile = dockerfile.context("an image needs a `name`, a `dockerfile` or a `context`")?;
        let dir = image.context.as_deref().or(dockerfile.parent()).unwrap_or(Path::new("."));
        ensure!(dir.is_dir(), "the build context {dir:?} is not a directory");
        ensure!(dockerfile.is_file(), "there is no Dockerfile at {dockerfile:?}");
        Ok((dir.canonicalize()?, dockerfile.canonicalize()?))
    }

    /// A context of nothing but a Dockerfile.
    pub fn of_text(text: &str) -> Self {
        Self { dir: PathBuf::new(), entries: BTreeMap::new(), dockerfile: OUTSIDER.into(), outsider: Some(text.into()) }
    }

    /// Lists all that `.dockerignore` lets through, but never the data directory.
    pub fn list(image: &Image, data_dir: &Path) -> anyhow::Result<Self> {
        let (dir, dockerfile) = Self::locate(image)?;
        let ignore = match fs::read_to_string(dir.join(".dockerignore")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ignore::default(),
            text => Ignore::parse(&text.context("cannot read .dockerignore")?)?,
        };
        let (mut entries, mut bytes) = (BTreeMap::new(), 0);
        let mut pending = vec![PathBuf::new()];
        while let Some(parent) = pending.pop() {
            for entry in fs::read_dir(dir.join(&parent)).with_context(|| format!("cannot list {parent:?}"))? {
                let entry = entry?;
                let (name, kind) = (parent.join(entry.file_name()), entry.file_type()?);
                if entry.path() == data_dir || !(kind.is_dir() || kind.is_file() || kind.is_symlink()) {
                    continue;
                }
                let excluded = ignore.excludes(&name);
                if kind.is_dir() && (!excluded || ignore.may_admit_below(&name)) {
                    pending.push(name.clone());
                }
                if !excluded {
                    let metadata = entry.metadata()?;
                    bytes += metadata.len();
                    entries.insert(name, metadata);
                }
                ensure!(
                    entries.len() <= MAX_ENTRIES && bytes <= MAX_BYTES,
                    "it has more than 500,000 files or 8 GiB; list what the build does not need in .dockerignore"
                );
            }
        }
        let inside = dockerfile.strip_prefix(&dir).ok().filter(|name| entries.contains_key(*name));
        let (dockerfile, outsider) = match inside.and_then(Path::to_str) {
            Some(name) => (name.to_owned(), None),
            None => (OUTSIDER.to_owned(), Some(fs::read(&dockerfile)?)),
        };
        Ok(Self { dir, entries, dockerfile, outsider })
    }

    /// The Dockerfile's name in the archive.
    pub fn dockerfile(&self) -> &str {
        &self.dockerfile
    }

    /// Changes whenever the content may have, and takes no reading of files.
    pub fn stamp(&self) -> blake3::Hash {
        let mut hash = blake3::Hasher::new();
        for (name, file) in &self.entries {
            hash.update(
                format!("{name:?} {} {} {}.{}\n", file.ino(), file.len(), file.ctime(), file.ctime_nsec()).as_bytes(),
            );
        }
        hash.update(self.outsider.as_deref().unwrap_or_default()).finalize()
    }

    /// Writes a nameless archive in `scratch` and hashes it. Times and owners are left out, so only content counts.
    pub fn pack(&self, scratch: &Path) -> anyhow::Result<(File, blake3::Hasher)> {
        let mut archive = tar::Builder::new(BufWriter::new(tempfile::tempfile_in(scratch)?));
        archive.mode(tar::HeaderMode::Deterministic);
        archive.follow_symlinks(false);
        archive.sparse(false);
        for name in self.entries.keys() {
            archive
                .append_path_with_name(self.dir.join(name), name)
                .with_context(|| format!("cannot read {name:?}"))?;
        }
        if let Some(text) = &self.outsider {
            let mut header = tar::Header::new_gnu();
            header.set_mode(0o644);
            header.set_size(text.len() as u64);
            archive.append_data(&mut header, OUTSIDER, &text[..])?;
        }
        let mut file = archive.into_inner()?.into_inner()?;
        let mut hash = blake3::Hasher::new();
        file.rewind()?;
        hash.update_reader(&file)?;
        file.rewind()?;
        Ok((file, hash))
    }
}
