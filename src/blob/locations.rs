//! Where a gateway's blobs are: in its data directory, or in the bucket that `storage` names.

use std::path::Path;

use anyhow::Context;

use super::Blobs;
use crate::config::Config;

#[derive(Clone, Debug)]
pub struct Locations {
    /// Large messages and events.
    pub values: Blobs,
    /// The contents of `/v1/files`.
    pub files: Blobs,
    /// The packs of checkpoints.
    pub packs: Blobs,
    /// All that is below the bucket's prefix.
    bucket: Option<Blobs>,
}

impl Locations {
    /// The names of `values`, `files` and `packs`, in a data directory and in a bucket alike.
    pub const DIRECTORIES: [&str; 3] = ["values", "files", "checkpoints"];

    pub fn local(data_dir: &Path) -> anyhow::Result<Self> {
        let [values, files, packs] = Self::DIRECTORIES.map(|name| {
            let path = data_dir.join(name);
            Blobs::in_directory(&path).with_context(|| format!("cannot use {}", path.display()))
        });
        Ok(Self { values: values?, files: files?, packs: packs?, bucket: None })
    }

    /// It fails unless a bucket can be listed and written.
    pub async fn open(config: &Config, data_dir: &Path) -> anyhow::Result<Self> {
        let Some(settings) = &config.storage else { return Self::local(data_dir) };
        let bucket = connect(settings).await.with_context(|| format!("cannot use the storage {settings}"))?;
        let [values, files, packs] = Self::DIRECTORIES.map(|name| bucket.below(name));
        Ok(Self { values, files, packs, bucket: Some(bucket) })
    }

    pub fn bucket(&self) -> Option<&Blobs> {
        self.bucket.as_ref()
    }

    pub fn is_bucket(&self) -> bool {
        self.bucket.is_some()
    }
}

#[cfg(feature = "cluster")]
use super::s3::connect;

#[cfg(not(feature = "cluster"))]
async fn connect(_: &crate::config::Bucket) -> anyhow::Result<Blobs> {
    anyhow::bail!("this build has no S3 client; use a package, or build with `--features cluster`")
}
