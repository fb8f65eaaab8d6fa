//! Trying again while the database restarts or cannot be reached.

use std::time::Duration;

use moorage_protocol::failure::{Code, Failure};
use sqlx::postgres::PgDatabaseError;
use tokio::time::Instant;

/// How long a read or a write waits for the database to come back.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(100);
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A statement with no answer by then may be on a connection that has been cut without notice.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Retries {
    started: Instant,
    has_paused: bool,
}

impl Retries {
    pub fn new() -> Self {
        Self { started: Instant::now(), has_paused: false }
    }

    pub fn has_time(&self) -> bool {
        self.started.elapsed() < PATIENCE
    }

    /// It grows, so that a statement that is only slow is answered in the end.
    pub fn answer_timeout(&self) -> Duration {
        FIRST_ANSWER_TIMEOUT + self.started.elapsed().min(2 * PATIENCE)
    }

    pub async fn pause_after(&mut self, error: &sqlx::Error) {
        if !std::mem::replace(&mut self.has_paused, true) {
            tracing::warn!("waiting for the database: {error}");
        }
        tokio::time::sleep(PAUSE).await;
    }
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    let timed_out = |_| std::io::Error::new(std::io::ErrorKind::TimedOut, "it does not answer");
    tokio::time::timeout(limit, work).await.map_err(timed_out)?
}

/// Whether the connection has ended, so that what was sent on it may or may not have been carried out.
pub fn is_connection_lost(error: &sqlx::Error) -> bool {
    match error {
        sqlx::Error::Io(_) | sqlx::Error::Protocol(_) => true,
        // These classes are "connection exception" and the server's shutdown, crash or start.
        sqlx::Error::Database(cause) => {
            cause.code().is_some_and(|code| code.starts_with("08") || code.starts_with("57P"))
        }
        _ => false,
    }
}

pub fn is_transient(error: &sqlx::Error) -> bool {
    // A deadlock, too many connections, and a former primary that has become read-only.
    let code = error.as_database_error().and_then(|cause| cause.code());
    is_connection_lost(error)
        || matches!(error, sqlx::Error::PoolTimedOut)
        || matches!(code.as_deref(), Some("40P01" | "53300" | "25006"))
        || is_outdated(error)
}

/// A newer replica has added a column, so a `SELECT *` that was prepared before that needs a new connection.
fn is_outdated(error: &sqlx::Error) -> bool {
    let cause = error.as_database_error().and_then(|cause| cause.try_downcast_ref::<PgDatabaseError>());
    cause.is_some_and(|cause| cause.routine() == Some("RevalidateCachedQuery"))
}

pub fn unavailable(error: &sqlx::Error) -> Failure {
    tracing::error!("the database has been out of reach for {} s: {error}", PATIENCE.as_secs());
    Failure::new(Code::ReplicaUnavailable, "The gateway cannot reach its database. Try again later.")
}
