//! Choosing the database, and making sure that a data directory is used only with its own.
//!
//! A gateway removes the files and sandboxes that have no rows, so with another's database it would remove them all.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, ensure};
use sqlx::SqlSafeStr;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};

use super::{Filter, Store};
use crate::blob::Locations;
use crate::config::Config;

/// In a data directory that has been used with PostgreSQL. It holds that database's id.
pub const DATABASE_ID_FILE: &str = "database.id";
/// The same while `moorage migrate` has not finished.
pub(super) const MIGRATION_FILE: &str = "migrating";

impl Store {
    /// Opens the database that the config names, or else the one in `data_dir`, and brings it up to date.
    pub async fn open_configured(config: &Config, data_dir: &Path) -> anyhow::Result<Self> {
        Self::open_either(config, data_dir, true).await
    }

    /// The same for a command. It refuses to change the format of a SQLite file under a gateway that is running.
    pub async fn open_beside_gateway(config: &Config, data_dir: &Path) -> anyhow::Result<Self> {
        let lock = std::fs::File::open(data_dir.join("lock"));
        Self::open_either(config, data_dir, lock.ok().is_none_or(|lock| lock.try_lock_shared().is_ok())).await
    }

    async fn open_either(config: &Config, data_dir: &Path, may_migrate: bool) -> anyhow::Result<Self> {
        ensure!(
            read_id(data_dir, MIGRATION_FILE)?.is_none(),
            "`moorage migrate` has not finished; run it again, or delete {} to stay with SQLite",
            data_dir.join(MIGRATION_FILE).display()
        );
        let storage = Box::pin(Locations::open(config, data_dir)).await?;
        Ok(Self::open_database(config, data_dir, may_migrate).await?.with_storage(storage))
    }

    async fn open_database(config: &Config, data_dir: &Path, may_migrate: bool) -> anyhow::Result<Self> {
        if let Some(database) = &config.database {
            return Box::pin(Self::open_postgres(database, data_dir)).await;
        }
        ensure!(
            !Self::is_on_postgres(data_dir)?,
            "{} has been used with PostgreSQL; set `database` or MOORAGE_DATABASE, or pass another --data-dir",
            data_dir.display()
        );
        Self::open_sqlite(data_dir, may_migrate).await
    }

    /// Whether the data directory belongs to a PostgreSQL database.
    pub fn is_on_postgres(data_dir: &Path) -> anyhow::Result<bool> {
        Ok(read_id(data_dir, DATABASE_ID_FILE)?.is_some())
    }

    /// A sandbox may hold the end of a turn that no gateway has read, and its files may still change.
    pub async fn check_all_stopped(&self) -> anyhow::Result<()> {
        let live = self.list_sessions(&Filter { live_only: true, limit: 1, ..Filter::default() }).await?;
        let Some(session) = live.first() else { return Ok(()) };
        anyhow::bail!(
            "the session {} has not stopped; start the gateway with its old settings, stop all sessions and any \
             `moorage mcp`, and then stop the gateway",
            session.id
        )
    }

    /// Gives the data directory to the database that [`Self::import_into`] has filled.
    pub fn finish_import(data_dir: &Path) -> anyhow::Result<()> {
        let renamed = std::fs::rename(data_dir.join(MIGRATION_FILE), data_dir.join(DATABASE_ID_FILE));
        let synced = renamed.and_then(|()| std::fs::File::open(data_dir)?.sync_all());
        synced.with_context(|| format!("cannot write in {}", data_dir.display()))
    }

    #[cfg(not(feature = "cluster"))]
    pub async fn import_into(&self, _: &crate::config::Database, _: &Path) -> anyhow::Result<Self> {
        anyhow::bail!(crate::config::Database::NOT_BUILT)
    }

    #[cfg(not(feature = "cluster"))]
    async fn open_postgres(_: &crate::config::Database, _: &Path) -> anyhow::Result<Self> {
        anyhow::bail!(crate::config::Database::NOT_BUILT)
    }
}

pub(super) fn read_id(data_dir: &Path, name: &str) -> anyhow::Result<Option<String>> {
    let path = data_dir.join(name);
    match std::fs::read_to_string(&path) {
        Ok(id) => Ok(Some(id.trim().to_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// The versions count from 1. A migration that has been released is never edited, since its checksum is stored.
pub(super) fn migrator(migrations: &[(&'static str, &'static str)]) -> Migrator {
    let migrations = (1..).zip(migrations).map(|(version, &(name, sql))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    Migrator::with_migrations(migrations.collect())
}

pub(super) fn explain_migration_error(error: MigrateError) -> anyhow::Error {
    match error {
        MigrateError::VersionMissing(_) => anyhow::anyhow!("a newer moorage wrote it; upgrade"),
        error => error.into(),
    }
}
