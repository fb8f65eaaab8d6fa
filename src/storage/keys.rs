//! The secrets that are the same on every replica. They are in the bucket, and so apart from the database whose
//! credentials the vault key encrypts. Each data directory has copies, which the gateway and the commands read.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, ensure};

use super::{create, read};
use crate::authority::Authority;
use crate::blob::Blobs;
use crate::{access, sandbox, vaults};

struct Key {
    file: &'static str,
    /// If this variable is set, the file is not used.
    variable: Option<&'static str>,
    generate: fn() -> anyhow::Result<Vec<u8>>,
}

const KEYS: [Key; 5] = [
    Key { file: access::ADMIN_KEY_FILE, variable: Some("MOORAGE_API_KEY"), generate: secret },
    Key { file: access::LINK_KEY_FILE, variable: None, generate: secret },
    Key { file: vaults::KEY_FILE, variable: Some(vaults::KEY_VARIABLE), generate: secret },
    Key { file: Authority::KEY_FILE, variable: None, generate: Authority::generate_key },
    Key { file: sandbox::IDENTITY_FILE, variable: None, generate: || Ok(sandbox::new_identity().into()) },
];

fn secret() -> anyhow::Result<Vec<u8>> {
    Ok(format!("{}\n", access::secret()).into())
}

impl Key {
    fn object(&self) -> String {
        format!("keys/{}", self.file)
    }

    fn is_needed(&self) -> bool {
        self.variable.and_then(|name| std::env::var(name).ok()).is_none_or(|value| value.trim().is_empty())
    }

    fn read_copy(&self, data_dir: &Path) -> anyhow::Result<Option<Vec<u8>>> {
        let path = data_dir.join(self.file);
        match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
        }
    }
}

/// Copies the bucket's keys into the data directory. Those that it lacks are made first.
pub async fn fetch(bucket: &Blobs, data_dir: &Path) -> anyhow::Result<()> {
    for key in KEYS.iter().filter(|key| key.is_needed()) {
        let shared = match read(bucket, &key.object()).await? {
            Some(shared) => shared,
            None => create(bucket, &key.object(), (key.generate)()?.into()).await?,
        };
        match key.read_copy(data_dir)? {
            Some(copy) if copy == shared => continue,
            // It may be all that can decrypt another database. Replicas that share the directory never find it missing.
            Some(copy) => {
                let aside = format!("{}.{}", key.file, crate::store::now());
                crate::kept_file::read_or_create(data_dir, &aside, || Ok(copy))?;
                tracing::warn!("the bucket has another {}; the data directory's own is now {aside}", key.file);
            }
            None => {}
        }
        crate::kept_file::replace(data_dir, key.file, &shared)?;
    }
    Ok(())
}

/// Puts the data directory's keys into the bucket.
pub async fn upload(bucket: &Blobs, data_dir: &Path) -> anyhow::Result<()> {
    for key in &KEYS {
        let Some(own) = key.read_copy(data_dir)? else { continue };
        let shared = create(bucket, &key.object(), own.clone().into()).await?;
        ensure!(shared == own, "`storage` has another {} already; choose another prefix", key.object());
    }
    Ok(())
}
