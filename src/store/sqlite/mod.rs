//! The store on SQLite: one file in the data directory.

mod readers;

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use sqlx::sqlite::{SqliteAutoVacuum, SqliteConnectOptions, SqliteJournalMode};
use sqlx::{ConnectOptions, SqliteConnection};

pub(super) use self::readers::ReaderPool;
use super::open::{explain_migration_error, migrator};
use super::writer::Writer;
use super::{DATABASE_FILE, Readers, Store, network_file_system};

const MIGRATIONS: &[(&str, &str)] = &[
    ("sessions", include_str!("../../../migrations/0001_sessions.sql")),
    ("pieces", include_str!("../../../migrations/0002_pieces.sql")),
    ("session core", include_str!("../../../migrations/0003_session_core.sql")),
    ("checkpoints", include_str!("../../../migrations/0004_checkpoints.sql")),
    ("templates", include_str!("../../../migrations/0005_templates.sql")),
    ("files and conversations", include_str!("../../../migrations/0006_files_and_conversations.sql")),
    ("money and webhooks", include_str!("../../../migrations/0007_money_and_webhooks.sql")),
    ("messages", include_str!("../../../migrations/0008_messages.sql")),
    ("delegates", include_str!("../../../migrations/0009_delegates.sql")),
    ("environments", include_str!("../../../migrations/0010_environments.sql")),
    ("agents", include_str!("../../../migrations/0011_agents.sql")),
    ("search", include_str!("../../../migrations/0012_search.sql")),
    ("saved files", include_str!("../../../migrations/0013_saved_files.sql")),
];

impl Store {
    /// Opens the database in `data_dir`, and brings it up to date.
    pub async fn open(data_dir: &Path) -> anyhow::Result<Self> {
        Self::open_sqlite(data_dir, true).await
    }

    pub(super) async fn open_sqlite(data_dir: &Path, may_migrate: bool) -> anyhow::Result<Self> {
        network_file_system::refuse(data_dir)?;
        let path = data_dir.join(DATABASE_FILE);
        let options = SqliteConnectOptions::new().filename(&path).disable_statement_logging();
        let for_writing = (options.clone().create_if_missing(true))
            .auto_vacuum(SqliteAutoVacuum::Incremental)
            .journal_mode(SqliteJournalMode::Wal)
            .pragma("secure_delete", "ON")
            .pragma("journal_size_limit", "16777216");
        let opened = async {
            let mut connection = connect(&for_writing).await?;
            migrate(&mut connection, may_migrate).await?;
            let readers = Readers::Sqlite(Arc::new(ReaderPool::open(options.read_only(true)).await?));
            Self::new(Writer::spawn(connection), readers, data_dir)
        };
        opened.await.with_context(|| format!("cannot open {}", path.display()))
    }

    pub(super) fn sqlite_options(&self) -> anyhow::Result<SqliteConnectOptions> {
        match &self.readers {
            Readers::Sqlite(pool) => Ok(pool.options.clone()),
            #[cfg(feature = "cluster")]
            Readers::Postgres(_) => anyhow::bail!("the database is not a SQLite file"),
        }
    }
}

/// Opens a connection whose plans do not depend on the values of parameters (<https://sqlite.org/queryplanner-ng.html#qpstab>).
/// Otherwise SQLite compiles most statements again each time that they run. Neither sqlx nor a pragma has this switch.
#[allow(unsafe_code)]
async fn connect(options: &SqliteConnectOptions) -> sqlx::Result<SqliteConnection> {
    const SQLITE_DBCONFIG_ENABLE_QPSG: c_int = 1007;
    unsafe extern "C" {
        fn sqlite3_db_config(database: *mut c_void, option: c_int, ...) -> c_int;
    }
    let mut connection = options.connect().await?;
    let mut locked = connection.lock_handle().await?;
    let (on, no_report): (c_int, *mut c_int) = (1, std::ptr::null_mut());
    // SAFETY: the lock keeps the connection's thread from using it, and these are the arguments of this option.
    unsafe { sqlite3_db_config(locked.as_raw_handle().as_ptr().cast(), SQLITE_DBCONFIG_ENABLE_QPSG, on, no_report) };
    drop(locked);
    Ok(connection)
}

async fn migrate(connection: &mut SqliteConnection, may_migrate: bool) -> anyhow::Result<()> {
    // A new database has no such table.
    let version = sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations").fetch_one(&mut *connection).await;
    let version: Option<u32> = version.unwrap_or_default();
    let is_outdated = version.is_some_and(|version| (version as usize) < MIGRATIONS.len());
    anyhow::ensure!(may_migrate || !is_outdated, "a gateway of an older version is using it; restart that one first");
    migrator(MIGRATIONS).run_direct(None, &mut *connection, false).await.map_err(explain_migration_error)?;
    // Before format 3, deleted text was left in the file's free space.
    if version.is_some_and(|version| version < 3)
        && let Err(error) = sqlx::raw_sql("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").execute(connection).await
    {
        tracing::warn!("cannot clear the database's free space: {error}");
    }
    Ok(())
}
