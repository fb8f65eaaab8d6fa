//! The database: SQLite, and the only SQL in the gateway.

mod agents;
mod backup;
mod change;
mod checkpoints;
mod conversations;
mod delegates;
mod deletion;
mod disk_usage;
mod environments;
mod error;
mod events;
mod files;
mod keys;
mod listing;
mod messages;
mod network_file_system;
mod objects;
mod overview;
mod routing;
mod search;
mod sessions;
mod spans;
mod sql;
mod templates;
mod turns;
mod usage;
mod values;
mod vaults;
mod webhook_events;
mod webhooks;
mod words;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use agents::{AgentRecord, SessionAgent};
use anyhow::Context;
pub use change::{Change, NewTurn};
pub use checkpoints::{Changes, FileState, RepoState, TurnCheckpoints, TurnFiles, Undo};
pub use conversations::{ConversationRecord, ItemEntry};
pub use delegates::{Delegate, Delegation};
pub use disk_usage::SessionRows;
pub use environments::{EnvironmentRecord, EnvironmentTemplateRecord};
pub use error::from_blob;
pub use events::EventRecord;
pub use files::{FileFilter, FileRecord};
pub use keys::{KeyBudget, KeyLimits, KeyRecord};
pub use listing::{Cursor, Filter, Order};
pub use messages::{MessageRecord, MessageState, MessageWrite};
use moorage_protocol::failure::Failure;
pub use objects::{NewDirectory, StoredContent};
pub use overview::{LastTurn, Overview, TurnStatus};
pub use sessions::{Retention, SessionRecord, SessionSpec, State, Status};
pub use spans::{Outputs, TurnSpan};
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::sqlite::{SqliteAutoVacuum, SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions};
use sqlx::{ConnectOptions, SqlSafeStr, SqliteConnection, SqlitePool};
pub use templates::Template;
pub use turns::{EarlierTurn, Turn, TurnKind, TurnRecord, TurnState};
pub use usage::{Budget, CallRecord, KeyUsage, UsageFilter, UsageGroup, UsageRow, UsageSums};
pub use vaults::{CredentialAuth, CredentialRecord, Networking, VaultRecord};
pub use webhook_events::{WebhookEvent, WebhookEventType};
pub use webhooks::{WebhookDelivery, WebhookEndpoint};
pub use words::Search;
pub use writer::Durability;

use self::writer::Writer;
use crate::blob::Blobs;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub const DATABASE_FILE: &str = "moorage.db";

/// The versions count from 1. A migration that has been released is never edited, since its checksum is stored.
const MIGRATIONS: &[(&str, &str)] = &[
    ("sessions", include_str!("../../migrations/0001_sessions.sql")),
    ("pieces", include_str!("../../migrations/0002_pieces.sql")),
    ("session core", include_str!("../../migrations/0003_session_core.sql")),
    ("checkpoints", include_str!("../../migrations/0004_checkpoints.sql")),
    ("templates", include_str!("../../migrations/0005_templates.sql")),
    ("files and conversations", include_str!("../../migrations/0006_files_and_conversations.sql")),
    ("money and webhooks", include_str!("../../migrations/0007_money_and_webhooks.sql")),
    ("messages", include_str!("../../migrations/0008_messages.sql")),
    ("delegates", include_str!("../../migrations/0009_delegates.sql")),
    ("environments", include_str!("../../migrations/0010_environments.sql")),
    ("agents", include_str!("../../migrations/0011_agents.sql")),
    ("search", include_str!("../../migrations/0012_search.sql")),
];

#[derive(Clone, Debug)]
pub struct Store {
    writer: Writer,
    readers: SqlitePool,
    values: Blobs,
    has_queued_webhook: Arc<tokio::sync::Notify>,
    indexer: Arc<search::Indexer>,
}

impl Store {
    /// Opens the database in `data_dir`, and brings it up to date.
    pub async fn open(data_dir: &Path) -> anyhow::Result<Self> {
        Self::open_if(data_dir, true).await
    }

    /// The same for a command. It refuses to change the format under a gateway that is running.
    pub async fn open_beside_gateway(data_dir: &Path) -> anyhow::Result<Self> {
        let lock = std::fs::File::open(data_dir.join("lock"));
        Self::open_if(data_dir, lock.ok().is_none_or(|lock| lock.try_lock_shared().is_ok())).await
    }

    async fn open_if(data_dir: &Path, may_migrate: bool) -> anyhow::Result<Self> {
        network_file_system::refuse(data_dir)?;
        let path = data_dir.join(DATABASE_FILE);
        let options = SqliteConnectOptions::new().filename(&path).disable_statement_logging();
        let for_writing = (options.clone().create_if_missing(true))
            .auto_vacuum(SqliteAutoVacuum::Incremental)
            .journal_mode(SqliteJournalMode::Wal)
            .pragma("secure_delete", "ON")
            .pragma("journal_size_limit", "16777216");
        // Connections stay open: a full disk may not let them open again, and their timers would wake an idle gateway.
        let readers = SqlitePoolOptions::new()
            .max_connections(3)
            .idle_timeout(None)
            .max_lifetime(None)
            .test_before_acquire(false)
            .acquire_timeout(Duration::from_mins(2));
        let opened = async {
            let mut connection = for_writing.connect().await?;
            migrate(&mut connection, may_migrate).await?;
            anyhow::Ok(Self {
                readers: readers.connect_with(options.read_only(true)).await?,
                writer: Writer::spawn(connection),
                values: Blobs::in_directory(&data_dir.join("values"))?,
                has_queued_webhook: Arc::default(),
                indexer: Arc::default(),
            })
        };
        opened.await.with_context(|| format!("cannot open {}", path.display()))
    }

    /// Closes the connections, which moves the write-ahead log into the database file.
    pub async fn close(&self) {
        self.readers.close().await;
        self.writer.close().await;
    }
}

async fn migrate(connection: &mut SqliteConnection, may_migrate: bool) -> anyhow::Result<()> {
    // A new database has no such table.
    let version = sqlx::query_scalar("SELECT max(version) FROM _sqlx_migrations").fetch_one(&mut *connection).await;
    let version: Option<u32> = version.unwrap_or_default();
    let is_outdated = version.is_some_and(|version| (version as usize) < MIGRATIONS.len());
    anyhow::ensure!(may_migrate || !is_outdated, "a gateway of an older version is using it; restart that one first");
    let migrations = (1..).zip(MIGRATIONS).map(|(version, &(name, sql))| {
        Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    match Migrator::with_migrations(migrations.collect()).run_direct(None, connection, false).await {
        Err(MigrateError::VersionMissing(_)) => anyhow::bail!("a newer moorage wrote it; upgrade"),
        result => result?,
    }
    // Before format 3, deleted text was left in the file's free space.
    if version.is_some_and(|version| version < 3)
        && let Err(error) = sqlx::raw_sql("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)").execute(connection).await
    {
        tracing::warn!("cannot clear the database's free space: {error}");
    }
    Ok(())
}

/// The time, in Unix milliseconds.
pub fn now() -> i64 {
    millis(SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

pub fn millis(time: Duration) -> i64 {
    i64::try_from(time.as_millis()).unwrap_or(i64::MAX)
}
