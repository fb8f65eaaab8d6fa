//! Tying a database to the bucket that holds its objects, and moving a data directory's files there.
//!
//! The two hold the same random id. Without it, a wrong `storage` would give sessions empty workspaces, and two
//! databases with one prefix would delete each other's objects as garbage. PostgreSQL without a
//! bucket is tied to one data directory in the same way.

mod keys;
mod migrate;

use std::path::Path;

use anyhow::{anyhow, bail, ensure};
use bytes::Bytes;
pub use migrate::migrate;

use crate::blob::{self, Blobs};
use crate::store::Store;

/// The object that has the id.
const DATABASE_ID: &str = "database.id";
/// In a data directory that has the files of a PostgreSQL database.
const DIRECTORY_ID: &str = "directory.id";
const TAKEN: &str = "`storage` holds the files of another database; choose another prefix";

/// Checks that the database and its storage belong together, and gives the data directory the keys that all replicas
/// share. Several gateways may do this for the first time at once.
pub async fn attach(store: &Store, data_dir: &Path) -> anyhow::Result<()> {
    let Some(bucket) = store.storage().bucket() else {
        ensure!(store.bucket_id().await?.is_none(), "this database keeps its files in an S3 bucket; set `storage`");
        return attach_directory(store, data_dir).await;
    };
    // These are read in the reverse of the order in which a replica that is ahead changes them.
    let is_unused = store.is_unused().await?;
    let of_bucket = read(bucket, DATABASE_ID).await?;
    let id = match store.bucket_id().await? {
        Some(id) => id,
        None if of_bucket.is_some() => bail!(TAKEN),
        None if is_unused => store.choose_bucket_id().await?,
        None => {
            bail!("this database keeps its files in a data directory; move them to `storage` with `moorage migrate`")
        }
    };
    let of_bucket = match of_bucket {
        Some(known) => known,
        None if is_unused => create(bucket, DATABASE_ID, id.clone().into()).await?,
        None => bail!("`storage` does not hold this database's files; correct it, or finish `moorage migrate`"),
    };
    ensure!(of_bucket == id, TAKEN);
    keys::fetch(bucket, data_dir).await
}

/// Checks that this is the data directory that has the database's files. The first one that asks becomes that.
pub async fn attach_directory(store: &Store, data_dir: &Path) -> anyhow::Result<()> {
    if !store.is_shared() {
        return Ok(());
    }
    let own = crate::kept_file::read_or_create_line(data_dir, DIRECTORY_ID, crate::sandbox::new_identity)?;
    ensure!(
        store.claim_directory(&own).await? == own,
        "this database keeps its files in another data directory than {}. Give every replica that directory, or keep the \
         files in an S3 bucket: set `storage`, and move them there with `moorage migrate`",
        data_dir.display()
    );
    Ok(())
}

async fn read(bucket: &Blobs, key: &str) -> anyhow::Result<Option<Bytes>> {
    match bucket.get(key).await {
        Err(blob::Error::NotFound { .. }) => Ok(None),
        read => read.map(Some).map_err(plainly),
    }
}

/// Writes an object unless there is one, and returns what is there then.
async fn create(bucket: &Blobs, key: &str, content: Bytes) -> anyhow::Result<Bytes> {
    bucket.put_if_absent(key, content).await.map_err(plainly)?;
    bucket.get(key).await.map_err(plainly)
}

fn plainly(error: blob::Error) -> anyhow::Error {
    anyhow!("cannot use the storage: {}", blob::describe(&error))
}
