//! SQLite's connections for reading.
//!
//! sqlx's own pool pings a connection after each use, which takes a second trip to that connection's thread, and it
//! uses its connections in turn. Here the one that was used last is taken first, since its cache has the pages.

use parking_lot::Mutex;
use sqlx::sqlite::{SqliteConnectOptions, SqliteRow};
use sqlx::{Connection, SqliteConnection};
use tokio::sync::Semaphore;

use super::connect;
use crate::store::sql::{Sql, query};

const MAX_CONNECTIONS: u32 = 3;

/// Connections stay open, since a full disk may not let them open again.
#[derive(Debug)]
pub struct ReaderPool {
    pub options: SqliteConnectOptions,
    idle: Mutex<Vec<SqliteConnection>>,
    permits: Semaphore,
}

/// Returns its connection to the pool, also when the read is cancelled. The connection's thread ends such a statement
/// before it begins the next.
struct InUse<'a> {
    pool: &'a ReaderPool,
    connection: Option<SqliteConnection>,
}

impl ReaderPool {
    pub async fn open(options: SqliteConnectOptions) -> sqlx::Result<Self> {
        let idle = Mutex::new(vec![connect(&options).await?]);
        Ok(Self { options, idle, permits: Semaphore::new(MAX_CONNECTIONS as usize) })
    }

    pub async fn fetch(&self, statements: &[Sql]) -> sqlx::Result<Vec<SqliteRow>> {
        let _permit = self.permits.acquire().await.map_err(|_| sqlx::Error::PoolClosed)?;
        let mut in_use = InUse { pool: self, connection: self.idle.lock().pop() };
        let connection = match &mut in_use.connection {
            Some(idle) => idle,
            none => none.insert(Box::pin(connect(&self.options)).await?),
        };
        let rows = query(statements).fetch_all(connection).await;
        if matches!(rows, Err(sqlx::Error::WorkerCrashed)) {
            in_use.connection = None;
        }
        rows
    }

    /// Waits for the reads that are under way.
    pub async fn close(&self) {
        let _all = self.permits.acquire_many(MAX_CONNECTIONS).await;
        self.permits.close();
        let connections = std::mem::take(&mut *self.idle.lock());
        for connection in connections {
            let _ = connection.close().await;
        }
    }
}

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        self.pool.idle.lock().extend(self.connection.take());
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use crate::store::Store;
    use crate::store::sql::sql;

    #[tokio::test]
    async fn a_read_that_is_cancelled_leaves_its_connection_fit_for_the_next() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).await.unwrap();
        let long = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000000) SELECT i FROM n";
        for number in 0..10_i64 {
            assert!(store.rows(sql!(long), |_| Ok(())).now_or_never().is_none());
            assert_eq!(store.row(sql!("SELECT ? AS n", number), |row| row.get("n")).await.unwrap(), Some(number));
        }
    }
}
