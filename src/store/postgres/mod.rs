//! The store on PostgreSQL, which several gateways can share.

mod coordination;
mod import;
mod reader;
mod retry;
mod statement;
mod text;
mod words;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
pub(super) use reader::integer;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool};
pub(super) use text::unescape;

use self::retry::{CONNECT_TIMEOUT, Retries, is_transient, within};
use super::open::{DATABASE_ID_FILE, explain_migration_error, migrator, read_id};
use super::sql::Sql;
use super::{Coordination, DATABASE_FILE, Readers, Store};
use crate::config::Database;

const MIGRATIONS: &[(&str, &str)] = &[
    ("schema", include_str!("../../../migrations/postgres/0001_schema.sql")),
    ("replicas", include_str!("../../../migrations/postgres/0002_replicas.sql")),
    ("limits", include_str!("../../../migrations/postgres/0003_limits.sql")),
];

const READERS: u32 = 8;

const SETTINGS: [(&str, &str); 6] = [
    // Each statement of a write must see what was committed while the write waited for its lock.
    ("default_transaction_isolation", "read committed"),
    // Nearly every statement is meant for an index, and a plan that was made for a small table is kept as it grows.
    ("enable_seqscan", "off"),
    ("random_page_cost", "1.1"),
    ("jit", "off"),
    // Without workers, the parts of a UNION ALL come in their order.
    ("max_parallel_workers_per_gather", "0"),
    ("client_min_messages", "warning"),
];

#[derive(Clone)]
pub(super) struct Postgres {
    pool: PgPool,
    /// Once this is set, each write first runs it, and fails unless it finds a row.
    guard: Arc<parking_lot::Mutex<Option<Arc<Sql>>>>,
}

/// The pool's own would show the password.
impl std::fmt::Debug for Postgres {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Postgres")
    }
}

impl Postgres {
    pub fn coordination(&self) -> Arc<dyn Coordination> {
        Arc::new(coordination::Coordinator::new(self))
    }

    pub async fn close(&self) {
        self.pool.close().await;
    }
}

impl Store {
    pub(super) async fn open_postgres(database: &Database, data_dir: &Path) -> anyhow::Result<Self> {
        let opened = async {
            let options = options(database)?;
            let mut connection = wait_for_connection(&options).await?;
            migrate(&mut connection).await?;
            claim_data_dir(&mut connection, data_dir).await?;
            Self::on_postgres(options, connection, data_dir)
        };
        opened.await.with_context(|| format!("cannot open {database}"))
    }

    fn on_postgres(options: PgConnectOptions, connection: PgConnection, data_dir: &Path) -> anyhow::Result<Self> {
        // A statement on a connection that has broken is tried again, so none is tested first.
        let pool = PgPoolOptions::new()
            .max_connections(READERS)
            .idle_timeout(Duration::from_mins(3))
            .test_before_acquire(false)
            .acquire_timeout(CONNECT_TIMEOUT)
            .connect_lazy_with(options.clone());
        let postgres = Postgres { pool, guard: Arc::default() };
        let writer = writer::spawn(&postgres, options, connection);
        Self::new(writer, Readers::Postgres(postgres), data_dir)
    }

    /// Checks the database for use with `data_dir`, and changes nothing. Returns the server's version, and whether
    /// the connection is encrypted.
    pub async fn try_postgres(database: &Database, data_dir: &Path) -> anyhow::Result<(String, bool)> {
        let tried = async {
            let mut connection =
                within(CONNECT_TIMEOUT, options(database)?.connect()).await.map_err(explain_refusal)?;
            check_server(&mut connection).await?;
            check_data_dir(data_dir, installation_id(&mut connection).await.ok().as_deref())?;
            let select = "SELECT current_setting('server_version'), ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
            let found = sqlx::query_as(select).fetch_one(&mut connection).await?;
            connection.close().await?;
            anyhow::Ok(found)
        };
        tried.await.with_context(|| format!("cannot use {database}"))
    }
}

fn options(database: &Database) -> anyhow::Result<PgConnectOptions> {
    let options: PgConnectOptions = database.expose_url().parse()?;
    let name = options.get_application_name().unwrap_or("moorage").to_owned();
    Ok(options.application_name(&name).options(SETTINGS).disable_statement_logging())
}

/// The database may be starting at the same time as the gateway.
async fn wait_for_connection(options: &PgConnectOptions) -> anyhow::Result<PgConnection> {
    let mut retries = Retries::new();
    loop {
        match within(CONNECT_TIMEOUT, options.connect()).await {
            Err(error) if is_transient(&error) && retries.has_time() => retries.pause_after(&error).await,
            connected => return connected.map_err(explain_refusal),
        }
    }
}

/// The driver's own text has its cause twice, and a line of the server's source code.
fn explain_refusal(error: sqlx::Error) -> anyhow::Error {
    match error.as_database_error() {
        Some(cause) if cause.code().as_deref() == Some("3D000") => anyhow!("{}; `createdb` makes it", cause.message()),
        Some(cause) => anyhow!("{}", cause.message()),
        None => anyhow!("{error}"),
    }
}

async fn check_server(connection: &mut PgConnection) -> anyhow::Result<()> {
    let select = "SELECT current_setting('server_version_num')::INTEGER, current_setting('server_encoding')";
    let (version, encoding): (i32, String) = sqlx::query_as(select).fetch_one(connection).await?;
    ensure!(version >= 140_000, "the server has version {}, and moorage needs 14 or later", version / 10_000);
    ensure!(encoding == "UTF8", "its encoding is {encoding}; create it with ENCODING 'UTF8'");
    Ok(())
}

/// The migrator holds a lock, so replicas that start together take turns.
async fn migrate(connection: &mut PgConnection) -> anyhow::Result<()> {
    check_server(connection).await?;
    migrator(MIGRATIONS).run_direct(None, &mut *connection, false).await.map_err(explain_migration_error)?;
    sqlx::query("DELETE FROM writers WHERE written_at < now() - INTERVAL '7 days'").execute(connection).await?;
    Ok(())
}

async fn installation_id(connection: &mut PgConnection) -> sqlx::Result<String> {
    sqlx::query_scalar("SELECT id FROM installation").fetch_one(connection).await
}

async fn claim_data_dir(connection: &mut PgConnection, data_dir: &Path) -> anyhow::Result<()> {
    let id = installation_id(connection).await?;
    check_data_dir(data_dir, Some(&id))?;
    if Store::is_on_postgres(data_dir)? { Ok(()) } else { write_id(data_dir, DATABASE_ID_FILE, &id) }
}

/// A database that no gateway has opened has no id.
fn check_data_dir(data_dir: &Path, id: Option<&str>) -> anyhow::Result<()> {
    let shown = data_dir.display();
    match read_id(data_dir, DATABASE_ID_FILE)? {
        Some(known) => ensure!(
            Some(known.as_str()) == id,
            "{shown} has been used with another database; name that one, or pass another --data-dir"
        ),
        None => ensure!(
            !data_dir.join(DATABASE_FILE).exists(),
            "{shown} has a database of its own; move its data with `moorage migrate`, or pass another --data-dir"
        ),
    }
    Ok(())
}

fn write_id(data_dir: &Path, name: &str, id: &str) -> anyhow::Result<()> {
    crate::kept_file::replace(data_dir, name, format!("{id}\n").as_bytes())
}
