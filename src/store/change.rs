//! Writing a session's progress: all of a change, or none.

use serde_json::Value;
use sqlx::types::Json;

use super::{EventRecord, Result, Status, Store, Turn, blob};
use crate::conversation::{Digest, Exchange};
use crate::failure::Failure;
use crate::id::{SessionId, TurnId};
use crate::turn::Message;

/// About the 1,000 pages of log at which SQLite folds it by itself.
const LARGE_BYTES: usize = 4 << 20;

/// What a session has yet to store, beside its status.
#[derive(Clone, Debug, Default)]
pub struct Change {
    pub new_turns: Vec<NewTurn>,
    /// Turns that have ended or been amended.
    pub changed_turns: Vec<Turn>,
    pub events: Vec<EventRecord>,
    /// The session's tips, if they have moved.
    pub tips: Option<Vec<(Digest, TurnId)>>,
}

/// A turn with all that is written only once.
#[derive(Clone, Debug)]
pub struct NewTurn {
    pub turn: Turn,
    pub messages: Vec<Message>,
    /// The exchanges of a given history.
    pub trail: Option<Vec<Exchange>>,
    /// What a retry looks up, and the digest of the body.
    pub request: Option<(Digest, Digest)>,
    pub metadata: Option<Value>,
    pub envelope: Option<Value>,
}

impl NewTurn {
    pub fn new(turn: Turn, messages: Vec<Message>) -> Self {
        Self { turn, messages, trail: None, request: None, metadata: None, envelope: None }
    }
}

impl Change {
    pub fn is_empty(&self) -> bool {
        self.new_turns.is_empty() && self.changed_turns.is_empty() && self.events.is_empty() && self.tips.is_none()
    }
}

/// The parts of a change that can be large, as JSON. They are made before the writer is taken.
struct Texts {
    messages: Vec<String>,
    events: Vec<String>,
}

impl Store {
    pub async fn commit(&self, session: &SessionId, status: &Status, change: &Change) -> Result<()> {
        let messages = change.new_turns.iter().map(|new| json(&new.messages)).collect::<Result<_>>()?;
        let events = change.events.iter().map(|record| json(&record.event)).collect::<Result<_>>()?;
        let texts = Texts { messages, events };
        let is_large = texts.messages.iter().chain(&texts.events).map(String::len).sum::<usize>() > LARGE_BYTES;
        let write = self.write(session, status, change, texts);
        if is_large { Box::pin(self.write_large(write)).await } else { write.await }
    }

    /// Folding the log into the database takes several times as long as the write, and SQLite would have the writer do
    /// it. Here it is done beside the writer, and the next large change waits for it, so small ones get in between.
    async fn write_large(&self, write: impl Future<Output = Result<()>>) -> Result<()> {
        let mut folder = self.folder.acquire().await?;
        sqlx::raw_sql("PRAGMA wal_autocheckpoint = 0").execute(&self.writer).await?;
        let written = write.await;
        let folded = sqlx::raw_sql("PRAGMA wal_checkpoint").execute(&mut *folder).await;
        // The log starts over only if what others have added meanwhile is folded too.
        let rest = sqlx::raw_sql("PRAGMA wal_autocheckpoint = 1000; PRAGMA wal_checkpoint").execute(&self.writer).await;
        if let Err(error) = folded.and(rest) {
            tracing::warn!("cannot fold the database's log: {error}");
        }
        written
    }

    async fn write(&self, session: &SessionId, status: &Status, change: &Change, texts: Texts) -> Result<()> {
        let mut tx = self.writer.begin().await?;
        for (new, messages) in change.new_turns.iter().zip(texts.messages) {
            let turn = &new.turn;
            sqlx::query(
                "INSERT INTO turns (id, session_id, number, parent_id, copy_of, model, created_at, scope, trace, point,
                     request, body, touched, outcome, metadata, tail)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)",
            )
            .bind(&turn.id)
            .bind(session)
            .bind(turn.number)
            .bind(&turn.parent_id)
            .bind(&turn.copy_of)
            .bind(&turn.model)
            .bind(turn.created_at)
            .bind(Json(turn.scope))
            .bind(Json(turn.trace))
            .bind(turn.point().map(blob))
            .bind(new.request.map(|(request, _)| blob(request)))
            .bind(new.request.map(|(_, body)| blob(body)))
            .bind(turn.touched)
            .bind(turn.outcome.as_ref().map(Json))
            .bind(&new.metadata)
            .bind(turn.tail().map(blob))
            .execute(&mut *tx)
            .await?;
            sqlx::query("INSERT INTO turn_inputs (turn_id, messages, trail, envelope) VALUES ($1, $2, $3, $4)")
                .bind(&turn.id)
                .bind(messages)
                .bind(new.trail.as_ref().map(Json))
                .bind(&new.envelope)
                .execute(&mut *tx)
                .await?;
        }
        for turn in &change.changed_turns {
            sqlx::query("UPDATE turns SET trace = $2, point = $3, touched = $4, kept = $5, outcome = $6, tail = $7 WHERE id = $1")
                .bind(&turn.id)
                .bind(Json(turn.trace))
                .bind(turn.point().map(blob))
                .bind(turn.touched)
                .bind(turn.kept)
                .bind(turn.outcome.as_ref().map(Json))
                .bind(turn.tail().map(blob))
                .execute(&mut *tx)
                .await?;
        }
        for (record, event) in change.events.iter().zip(texts.events) {
            sqlx::query(
                "INSERT INTO events (session_id, number, turn_id, created_at, event) VALUES ($1, $2, $3, $4, $5)",
            )
            .bind(session)
            .bind(record.number)
            .bind(&record.turn_id)
            .bind(record.created_at)
            .bind(event)
            .execute(&mut *tx)
            .await?;
        }
        if let Some(tips) = &change.tips {
            sqlx::query("DELETE FROM tips WHERE session_id = $1").bind(session).execute(&mut *tx).await?;
            for (digest, turn) in tips {
                let insert = sqlx::query("INSERT INTO tips (digest, session_id, turn_id) VALUES ($1, $2, $3)");
                insert.bind(blob(*digest)).bind(session).bind(turn).execute(&mut *tx).await?;
            }
        }
        sqlx::query(
            "UPDATE sessions SET state = $2, model = $3, exit = $4, stopped_by = $5, started_at = $6, used_at = $7,
                 head = $8, last = $9, turns = $10, events = $11, journal = $12, touched = $13, marked = $14, usage = $15
             WHERE id = $1",
        )
        .bind(session)
        .bind(status.state)
        .bind(&status.model)
        .bind(status.exit.as_ref().map(Json))
        .bind(&status.stopped_by)
        .bind(status.started_at)
        .bind(status.used_at)
        .bind(&status.head)
        .bind(&status.last)
        .bind(status.turns)
        .bind(status.events)
        .bind(status.journal)
        .bind(status.touched)
        .bind(status.marked)
        .bind(Json(status.usage))
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }
}

fn json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(Failure::internal)
}
