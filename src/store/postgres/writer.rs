//! Writing to PostgreSQL. Writes that are waiting together are one call of the procedure `write_once`.
//!
//! That call takes a lock which all replicas share, runs the statements and commits. So writes are serial, as they are on
//! SQLite, and each `seq` grows in the order of the commits. The server never waits for a gateway while it holds the
//! lock, so a replica that is paused or cut off holds up no other.
//!
//! Each call has a number, which is stored in its own transaction. If the answer is lost, the call is made again, and
//! does nothing if its number is there.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use sqlx::postgres::PgConnectOptions;
use sqlx::{ConnectOptions, Connection, PgConnection};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::Postgres;
use super::retry::{CONNECT_TIMEOUT, Retries, is_connection_lost, is_transient, unavailable, within};
use super::statement::{Value, translate};
use crate::store::Result;
use crate::store::error::from_database;
use crate::store::sql::Sql;
use crate::store::writer::{QUEUE_LENGTH, Request, Write, Writer};

/// A connection that has been unused for longer is tested first, so that a write on one that has died is not in doubt.
const TRUSTED_PAUSE: Duration = Duration::from_secs(1);

struct PostgresWriter {
    postgres: Postgres,
    options: PgConnectOptions,
    /// With the time of its last use.
    connection: Option<(PgConnection, Instant)>,
    id: String,
    last_number: i64,
}

/// The arguments of a call.
struct Transaction {
    number: i64,
    /// Whether the first statement must find a row.
    is_guarded: bool,
    statements: Vec<String>,
    /// A JSON list for each statement, which reads it as `$1`.
    parameters: Vec<String>,
}

enum Unwritten {
    Refused(sqlx::Error),
    Unavailable(sqlx::Error),
}

pub fn spawn(postgres: &Postgres, options: PgConnectOptions, connection: PgConnection) -> Writer {
    let (writer, requests) = Writer::new();
    let (postgres, connection) = (postgres.clone(), Some((connection, Instant::now())));
    let id = uuid::Uuid::new_v4().simple().to_string();
    tokio::spawn(PostgresWriter { postgres, options, connection, id, last_number: 0 }.serve(requests));
    writer
}

impl PostgresWriter {
    async fn serve(mut self, mut requests: mpsc::Receiver<Request>) {
        let (mut received, mut closers) = (Vec::new(), Vec::new());
        while closers.is_empty() && requests.recv_many(&mut received, QUEUE_LENGTH).await > 0 {
            let mut group = Vec::new();
            for request in received.drain(..) {
                match request {
                    Request::Write(write) => group.push(write),
                    Request::Close(done) => closers.push(done),
                }
            }
            let results = self.write_group(&group).await;
            for (write, result) in group.into_iter().zip(results) {
                let _ = write.done.send(result);
            }
        }
        if let Some((connection, _)) = self.connection {
            let _ = connection.close().await;
        }
    }

    async fn write_group(&mut self, group: &[Write]) -> Vec<Result<()>> {
        match self.commit(group).await {
            Ok(()) => return vec![Ok(()); group.len()],
            Err(Unwritten::Unavailable(error)) => return vec![Err(unavailable(&error)); group.len()],
            Err(Unwritten::Refused(error)) if group.len() == 1 => return vec![Err(from_database(error))],
            Err(Unwritten::Refused(_)) => {}
        }
        // Each write is tried alone, so that only the one at fault fails.
        let mut results = Vec::new();
        for write in group {
            match self.commit(std::slice::from_ref(write)).await {
                Ok(()) => results.push(Ok(())),
                Err(Unwritten::Refused(error)) => results.push(Err(from_database(error))),
                Err(Unwritten::Unavailable(error)) => {
                    results.resize(group.len(), Err(unavailable(&error)));
                    break;
                }
            }
        }
        results
    }

    /// A transaction that may have been committed is never given up, since its callers would then undo their part of it.
    async fn commit(&mut self, writes: &[Write]) -> Result<(), Unwritten> {
        if writes.iter().all(|write| write.statements.is_empty()) {
            return Ok(());
        }
        let transaction = self.begin(writes);
        let (mut retries, mut is_in_doubt) = (Retries::new(), false);
        loop {
            let error = match self.take_connection().await {
                Err(error) => error,
                Ok(mut connection) => {
                    match within(retries.answer_timeout(), transaction.send(&self.id, &mut connection)).await {
                        Err(error) if is_transient(&error) => {
                            is_in_doubt |= is_connection_lost(&error);
                            error
                        }
                        answer => {
                            self.connection = Some((connection, Instant::now()));
                            return answer.map_err(Unwritten::Refused);
                        }
                    }
                }
            };
            if !is_in_doubt && !retries.has_time() {
                return Err(Unwritten::Unavailable(error));
            }
            retries.pause_after(&error).await;
        }
    }

    fn begin(&mut self, writes: &[Write]) -> Transaction {
        let guard = self.postgres.guard.lock().clone();
        let statements = guard.as_deref().into_iter().chain(writes.iter().flat_map(|write| &write.statements));
        let (statements, parameters) = statements.map(with_json_parameters).unzip();
        self.last_number += 1;
        Transaction { number: self.last_number, is_guarded: guard.is_some(), statements, parameters }
    }

    async fn take_connection(&mut self) -> sqlx::Result<PgConnection> {
        if let Some((mut connection, used_at)) = self.connection.take()
            && (used_at.elapsed() < TRUSTED_PAUSE || within(CONNECT_TIMEOUT, connection.ping()).await.is_ok())
        {
            return Ok(connection);
        }
        within(CONNECT_TIMEOUT, self.options.connect()).await
    }
}

impl Transaction {
    async fn send(&self, writer: &str, connection: &mut PgConnection) -> sqlx::Result<()> {
        let call =
            sqlx::query("CALL write_once($1, $2, $3, $4, $5)").bind(writer).bind(self.number).bind(self.is_guarded);
        call.bind(&self.statements).bind(&self.parameters).execute(connection).await.map(drop)
    }
}

/// No text is ever part of a statement, so none needs quotes or reaches the server's log with one.
fn with_json_parameters(statement: &Sql) -> (String, String) {
    let mut texts: Vec<serde_json::Value> = Vec::new();
    let mut add = |text: String| {
        texts.push(text.into());
        format!("($1 ->> {})", texts.len() - 1)
    };
    let statement = translate(statement, |value| match value {
        Value::Integer(number) => format!("'{number}'::BIGINT"),
        Value::Text(text) => add(text.into_owned()),
        Value::Bytes(bytes) => format!("decode({}, 'base64')", add(BASE64_STANDARD.encode(bytes))),
    });
    (statement, serde_json::Value::Array(texts).to_string())
}
