//! The one connection that writes. Writes that are waiting together share a transaction, and so one sync of the disk.

use std::time::Duration;

use moorage_protocol::failure::Failure;
use sqlx::{Connection, SqliteConnection};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::Result;
use super::error::from_database;
use super::sql::{Sql, query, sql};

/// The most writes that wait for the connection, and so the most in one transaction.
pub const QUEUE_LENGTH: usize = 256;
/// The connection keeps each text prepared, and short lists of statements recur.
const STATEMENTS_PER_TRIP: usize = 16;

const PURGE_RETRY: Duration = Duration::from_secs(2);

/// What a finished write survives. On PostgreSQL every write is `Synced`, and no more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Durability {
    /// A crash of the gateway. After a power cut it may be missing, until a later write has been synced.
    #[default]
    Written,
    /// A power cut too.
    Synced,
    /// The same, and what the write has deleted is no longer in the write-ahead log either, or will not be as soon as
    /// no other program is reading the database.
    Purged,
}

#[derive(Clone, Debug)]
pub struct Writer(mpsc::Sender<Request>);

pub enum Request {
    Write(Write),
    Close(oneshot::Sender<()>),
}

pub struct Write {
    pub statements: Vec<Sql>,
    durability: Durability,
    pub done: oneshot::Sender<Result<()>>,
}

impl Writer {
    pub fn new() -> (Self, mpsc::Receiver<Request>) {
        let (sender, requests) = mpsc::channel(QUEUE_LENGTH);
        (Self(sender), requests)
    }

    pub fn spawn(connection: SqliteConnection) -> Self {
        let (writer, requests) = Self::new();
        tokio::spawn(serve(connection, requests));
        writer
    }

    /// Runs all of the statements, or none.
    pub async fn write(&self, statements: Vec<Sql>, durability: Durability) -> Result<()> {
        let (done, result) = oneshot::channel();
        let _ = self.0.send(Request::Write(Write { statements, durability, done })).await;
        result.await.map_err(|_| Failure::internal("the database is closed"))?
    }

    pub async fn close(&self) {
        let (done, closed) = oneshot::channel();
        let _ = self.0.send(Request::Close(done)).await;
        let _ = closed.await;
    }
}

async fn serve(mut connection: SqliteConnection, mut requests: mpsc::Receiver<Request>) {
    let mut received = Vec::new();
    let mut closers = Vec::new();
    let mut is_purge_owed = false;
    let mut next_purge = Instant::now();
    while closers.is_empty() {
        tokio::select! {
            count = requests.recv_many(&mut received, QUEUE_LENGTH) => if count == 0 { break },
            () = tokio::time::sleep_until(next_purge), if is_purge_owed => {}
        }
        let mut group = Vec::new();
        for request in received.drain(..) {
            match request {
                Request::Write(write) => group.push(write),
                Request::Close(done) => closers.push(done),
            }
        }
        let wants_purge = group.iter().any(|write| write.durability == Durability::Purged);
        let results = write_group(&mut connection, &group).await;
        if (wants_purge && !is_purge_owed) || (is_purge_owed && next_purge <= Instant::now()) {
            is_purge_owed = !purge(&mut connection).await;
            next_purge = Instant::now() + PURGE_RETRY;
        }
        for (write, result) in group.into_iter().zip(results) {
            let _ = write.done.send(result);
        }
    }
    let _ = connection.close().await;
}

async fn write_group(connection: &mut SqliteConnection, group: &[Write]) -> Vec<Result<()>> {
    if group.len() > 1 && commit(connection, group).await.is_ok() {
        return vec![Ok(()); group.len()];
    }
    // If the group has failed, each write is tried alone, so that only the one at fault fails.
    let mut results = Vec::new();
    for write in group {
        results.push(commit(connection, std::slice::from_ref(write)).await.map_err(from_database));
    }
    results
}

async fn commit(connection: &mut SqliteConnection, writes: &[Write]) -> sqlx::Result<()> {
    let durability = writes.iter().map(|write| write.durability).max().unwrap_or_default();
    let begin = match durability {
        Durability::Written => "PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE",
        Durability::Synced | Durability::Purged => "PRAGMA synchronous = FULL; BEGIN IMMEDIATE",
    };
    let mut trips: Vec<&[Sql]> = writes.iter().flat_map(|write| write.statements.chunks(STATEMENTS_PER_TRIP)).collect();
    let transaction = async {
        // SQLite applies this pragma when it prepares it, so it must not come from the cache of statements.
        sqlx::raw_sql(begin).execute(&mut *connection).await?;
        // The commit goes with the last trip, and does not run if a statement before it fails.
        let last = trips.pop().unwrap_or_default();
        for statements in trips {
            query(statements).execute(&mut *connection).await?;
        }
        let end = query(last.iter().chain([&sql!("COMMIT")]));
        end.execute(&mut *connection).await
    };
    if let Err(error) = transaction.await {
        // After some errors SQLite has rolled back by itself, and this one fails.
        let _ = sqlx::raw_sql("ROLLBACK").execute(connection).await;
        return Err(error);
    }
    Ok(())
}

/// Gives up to 16 MiB of free pages back to the file system, and empties the write-ahead log. Returns false if that must
/// be tried again, as while a backup is reading the database. It does not wait long, since all writes wait with it.
async fn purge(connection: &mut SqliteConnection) -> bool {
    let _ = sqlx::raw_sql("PRAGMA incremental_vacuum(4096); PRAGMA busy_timeout = 50").execute(&mut *connection).await;
    let is_blocked = sqlx::query_scalar::<_, bool>("PRAGMA wal_checkpoint(TRUNCATE)").fetch_one(&mut *connection).await;
    let _ = sqlx::raw_sql("PRAGMA busy_timeout = 5000").execute(connection).await;
    matches!(is_blocked, Ok(false))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Store;

    #[tokio::test]
    async fn a_write_that_fails_is_undone_whole_and_the_others_of_its_group_succeed() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path()).await.unwrap();
        let create = vec![sql!("CREATE TABLE t (n INTEGER UNIQUE, square INTEGER)")];
        store.writer.write(create, Durability::Written).await.unwrap();
        let insert = async |numbers: Vec<i64>| {
            let statements = numbers.iter().map(|n| sql!("INSERT INTO t VALUES (?, ?)", n, n * n)).collect();
            store.writer.write(statements, Durability::Synced).await.is_ok()
        };
        let results = tokio::join!(
            insert((0..40).collect()),
            insert((100..120).chain([2, 120]).collect()),
            insert((40..80).collect())
        );
        assert_eq!(results, (true, false, true));
        let squares: Vec<i64> = store.rows(sql!("SELECT * FROM t ORDER BY n"), |row| row.get("square")).await.unwrap();
        assert_eq!(squares, Vec::from_iter((0..80).map(|n| n * n)));
    }
}
