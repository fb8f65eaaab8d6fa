//! What a client is told when storage fails. The cause goes to the log.

use std::io::ErrorKind;

use moorage_protocol::failure::{Code, Failure};

pub fn from_database(error: sqlx::Error) -> Failure {
    match error.as_database_error() {
        // SQLITE_FULL, and SQLITE_IOERR_WRITE and _SHMSIZE, which a quota or a full disk also give.
        Some(cause) if matches!(cause.code().as_deref(), Some("13" | "778" | "4874")) => disk_full(&error),
        Some(cause) if cause.code().as_deref() == Some("53100") => {
            tracing::error!("cannot write in the database: {error}");
            Failure::new(Code::StorageFull, "The database's disk is full. Free some space there and try again.")
        }
        // The procedure `write_once` gives this when its guard finds no row.
        Some(cause) if cause.code().as_deref() == Some("MO001") => {
            Failure::new(Code::ShuttingDown, "This gateway has lost its place among the replicas. Try again.")
        }
        // The only unique columns whose values a client chooses are the names of sessions and keys.
        Some(cause) if cause.is_unique_violation() && is_about_name(cause) => {
            Failure::new(Code::NameTaken, "The name is taken.").at("name")
        }
        Some(cause) if cause.is_foreign_key_violation() => {
            Failure::new(Code::SessionNotFound, "The session has been deleted.")
        }
        _ => Failure::internal(format_args!("the database failed: {error}")),
    }
}

/// PostgreSQL names the index, and SQLite the column.
fn is_about_name(cause: &dyn sqlx::error::DatabaseError) -> bool {
    cause.constraint().map_or_else(|| cause.message().contains(".name"), |index| index.ends_with("_by_name"))
}

pub fn from_blob(error: crate::blob::Error) -> Failure {
    let description = crate::blob::describe(&error);
    let error = anyhow::Error::from(error);
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    if causes.any(|cause| matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)) {
        return disk_full(&error);
    }
    let message = "The gateway cannot use the storage that has its files. Its log has the cause.".into();
    Failure { message, ..Failure::internal(description) }
}

/// Gives a failure that a taken name has caused a message that names it.
pub fn explain_taken_name(failure: Failure, message: impl FnOnce() -> String) -> Failure {
    if failure.code == Code::NameTaken { Failure { message: message(), ..failure } } else { failure }
}

fn disk_full(cause: &impl std::fmt::Display) -> Failure {
    tracing::error!("cannot write in the data directory: {cause}");
    Failure::new(Code::StorageFull, "The gateway's disk is full. Free some space in its data directory and try again.")
}
