//! Copying a data directory's SQLite database into an empty PostgreSQL database, in one transaction.
//!
//! That transaction gives the database a new id, which is in the directory's file `migrating` before it commits. So a
//! second try can tell its own rows from another's, and no gateway changes the original once there may be a copy.

use std::path::Path;

use anyhow::{Context, ensure};
use futures::TryStreamExt;
use sqlx::sqlite::SqliteRow;
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, PgConnection, Row, SqliteConnection, TypeInfo, ValueRef};

use super::text::escape;
use super::words::tsvector;
use super::{installation_id, migrate, options, wait_for_connection, write_id};
use crate::config::Database;
use crate::store::Store;
use crate::store::open::{MIGRATION_FILE, read_id};

const BYTES_PER_MESSAGE: usize = 1 << 20;

/// The index has its text as words. Its other tables are those of FTS5.
const SEARCH: &str = "search";

impl Store {
    /// Copies this SQLite store, unless an earlier call has, and opens the copy. No gateway opens `data_dir` from then
    /// until [`Self::finish_import`].
    pub async fn import_into(&self, database: &Database, data_dir: &Path) -> anyhow::Result<Self> {
        let imported = async {
            let options = options(database)?;
            let mut connection = wait_for_connection(&options).await?;
            migrate(&mut connection).await?;
            let mut target = connection.begin().await?;
            sqlx::query("SELECT lock_for_writing()").execute(&mut *target).await?;
            if read_id(data_dir, MIGRATION_FILE)? != Some(installation_id(&mut target).await?) {
                check_empty(&mut target).await?;
                copy_tables(&mut self.sqlite_options()?.connect().await?, &mut target).await?;
                sqlx::query("UPDATE installation SET id = gen_random_uuid()").execute(&mut *target).await?;
                write_id(data_dir, MIGRATION_FILE, &installation_id(&mut target).await?)?;
            }
            target.commit().await?;
            Self::on_postgres(options, connection, data_dir)
        };
        imported.await.with_context(|| format!("cannot copy the database to {database}"))
    }
}

/// A running gateway has a row too, among the replicas.
async fn check_empty(target: &mut PgConnection) -> anyhow::Result<()> {
    let select = "SELECT quote_ident(tablename) FROM pg_tables WHERE schemaname = current_schema()
                      AND tablename NOT IN ('_sqlx_migrations', 'installation', 'writers') ORDER BY 1";
    let tables: Vec<String> = sqlx::query_scalar(select).fetch_all(&mut *target).await?;
    for table in tables {
        let any = sqlx::query(AssertSqlSafe(format!("SELECT 1 FROM {table} LIMIT 1")));
        let row = any.fetch_optional(&mut *target).await?;
        ensure!(row.is_none(), "it has other data, in the table `{table}`; name a new database");
    }
    Ok(())
}

async fn copy_tables(source: &mut SqliteConnection, target: &mut PgConnection) -> anyhow::Result<()> {
    // A table is made after those that it refers to.
    let select = "SELECT name FROM sqlite_schema WHERE type = 'table'
                      AND name NOT GLOB 'sqlite_*' AND name NOT GLOB 'search_*' AND name <> '_sqlx_migrations'
                  ORDER BY rowid";
    let tables: Vec<String> = sqlx::query_scalar(select).fetch_all(&mut *source).await?;
    for table in tables {
        copy_table(&table, source, target).await.with_context(|| format!("cannot copy the table `{table}`"))?;
    }
    Ok(())
}

async fn copy_table(table: &str, source: &mut SqliteConnection, target: &mut PgConnection) -> anyhow::Result<()> {
    let select = sqlx::query_scalar("SELECT name FROM pragma_table_info(?)").bind(table);
    let mut columns: Vec<String> = select.fetch_all(&mut *source).await?;
    columns.extend((table == SEARCH).then(|| "rowid".to_owned()));
    let list = format!("\"{}\"", columns.join("\", \""));

    let mut rows = sqlx::query(AssertSqlSafe(format!("SELECT {list} FROM \"{table}\""))).fetch(source);
    let mut copy = target.copy_in_raw(&format!("COPY \"{table}\" ({list}) FROM STDIN")).await?;
    let mut lines = String::new();
    while let Some(row) = rows.try_next().await? {
        let fields = (0..columns.len()).map(|column| field(&row, column, table == SEARCH));
        lines += &fields.collect::<sqlx::Result<Vec<_>>>()?.join("\t");
        lines.push('\n');
        if lines.len() >= BYTES_PER_MESSAGE {
            copy.send(std::mem::take(&mut lines).into_bytes()).await?;
        }
    }
    copy.send(lines.into_bytes()).await?;
    copy.finish().await?;

    if columns.iter().any(|column| column == "seq") {
        let go_on = format!("SELECT setval(pg_get_serial_sequence($1, 'seq'), max(seq)) FROM \"{table}\"");
        sqlx::query(AssertSqlSafe(go_on)).bind(table).execute(&mut *target).await?;
    }
    sqlx::raw_sql(AssertSqlSafe(format!("ANALYZE \"{table}\""))).execute(target).await?;
    Ok(())
}

/// A value in the text format of `COPY`, which takes 0 and 1 for booleans too.
fn field(row: &SqliteRow, column: usize, is_indexed: bool) -> sqlx::Result<String> {
    let value = row.try_get_raw(column)?;
    if value.is_null() {
        return Ok(r"\N".into());
    }
    Ok(match value.type_info().name() {
        "BLOB" => {
            let digits = row.try_get::<&[u8], _>(column)?.iter().flat_map(|byte| [byte >> 4, byte & 15]);
            r"\\x".chars().chain(digits.filter_map(|digit| char::from_digit(digit.into(), 16))).collect()
        }
        "TEXT" if is_indexed => tsvector(row.try_get(column)?),
        "TEXT" => {
            let text = escape(row.try_get(column)?);
            text.replace('\\', r"\\").replace('\t', r"\t").replace('\n', r"\n").replace('\r', r"\r")
        }
        _ => row.try_get::<i64, _>(column)?.to_string(),
    })
}
