//! The full-text index of sessions. It is written in the background, so that no turn waits for it.
//!
//! The upper 32 bits of a row's id are its session's `seq`, so a match names the session with no further lookup. The
//! lower bits are 0 for the name and the title. A turn has two *parts*, at twice its `seq` and the id after that: its
//! input, and, once it has ended, its reply with the messages that reached it meanwhile. `turns.indexed_parts` counts
//! those that need no more work.

use std::time::Duration;

use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Event, Message};
use tokio::sync::{Mutex, Notify};

use super::overview::opening;
use super::sql::{Json, Row, Sql, dialects, sql};
use super::words::Words;
use super::{Durability, Result, Store};
use crate::id::SessionId;
use crate::name::Name;

pub(super) const PARTS: u32 = 2;
/// How much of a part is indexed, and about how much one write indexes. Turns' commits wait behind that write.
const MAX_TEXT_BYTES: usize = 32 << 10;
const TURNS_PER_WRITE: u32 = 32;
const ROWS_PER_REMOVAL: usize = 8;
/// After an upgrade much may be left to index, and a search does not wait for all of it.
const WRITES_BEFORE_SEARCH: usize = 4;
/// Lets the turns of this time share a write.
const PAUSE: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct Indexer {
    pub has_work: Notify,
    working: Mutex<()>,
}

struct UnindexedTurn {
    id: TurnId,
    session: SessionId,
    parts: std::ops::Range<u32>,
    is_searchable: bool,
    has_opening: bool,
    /// The column of its messages, if that is short.
    short_input: Option<String>,
}

/// The text of one part of a turn.
struct Part {
    turn: TurnId,
    number: u32,
    text: String,
}

impl UnindexedTurn {
    fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.parsed("id")?,
            session: row.parsed("session_id")?,
            parts: row.get("indexed_parts")?..row.get("ready_parts")?,
            is_searchable: row.get("is_searchable")?,
            has_opening: row.get("has_opening")?,
            short_input: row.get("short_input")?,
        })
    }
}

impl Store {
    /// Indexes turns as they begin and end. It never returns.
    pub async fn keep_indexing(self) {
        loop {
            // A failure has been logged, and the next turn or search tries again.
            while self.index_some().await == Ok(true) {}
            self.indexer.has_work.notified().await;
            tokio::time::sleep(PAUSE).await;
        }
    }

    /// Lets a search find what has just been said. It also works on a full disk, without the newest turns.
    pub(super) async fn index_newest(&self) {
        for _ in 0..WRITES_BEFORE_SEARCH {
            if self.index_some().await != Ok(true) {
                return;
            }
        }
    }

    /// Returns false if there was nothing to do.
    async fn index_some(&self) -> Result<bool> {
        let _working = self.indexer.working.lock().await;
        let select = concat!(
            "SELECT t.id, session_id, indexed_parts, CASE t.state WHEN 'ended' THEN 2 ELSE 1 END AS ready_parts,
                 NOT (t.is_deleted > 0 OR s.is_deleted OR one_shot OR retention = 'short') AS is_searchable,
                 t.opening IS NOT NULL AS has_opening,
                 (SELECT messages FROM turn_inputs WHERE turn_id = t.id AND octet_length(messages) <= 4096) AS short_input
             FROM turns t ",
            dialects!("INDEXED BY turns_to_index", ""),
            " JOIN sessions s ON s.id = session_id WHERE ",
            dialects!(
                "indexed_parts < 1 + (t.state = 'ended')",
                "indexed_parts = 0 OR (indexed_parts = 1 AND t.state = 'ended')"
            ),
            " ORDER BY t.seq DESC LIMIT ?"
        );
        let (mut statements, mut parts, mut done, mut bytes) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for turn in self.rows(sql!(select, TURNS_PER_WRITE), UnindexedTurn::read).await? {
            for number in turn.parts.clone().filter(|_| turn.is_searchable) {
                // A value that cannot be read has been logged, and must not hold up the other turns.
                let text = if number == 0 {
                    let messages = self.input_of(&turn).await.unwrap_or_default();
                    let missing = opening(&messages).filter(|_| !turn.has_opening);
                    statements.extend(missing.map(|opening| fill_opening(&turn.id, &opening)));
                    said_in(&messages)
                } else {
                    self.said_during(&turn).await.unwrap_or_default()
                };
                bytes += text.len();
                parts.extend((!text.trim().is_empty()).then(|| Part { turn: turn.id.clone(), number, text }));
            }
            done.push(turn);
            if bytes >= MAX_TEXT_BYTES {
                break;
            }
        }
        if done.is_empty() {
            return Ok(false);
        }
        statements.extend(insert(&parts));
        statements.extend((1..=PARTS).map(|count| count_as_indexed(&done, count)));
        self.writer.write(statements, Durability::Written).await.map(|()| true)
    }

    async fn input_of(&self, turn: &UnindexedTurn) -> Result<Vec<Message>> {
        match turn.short_input.clone() {
            Some(column) => Ok(self.value(column).await?.0),
            None => self.messages(&turn.id).await,
        }
    }

    async fn said_during(&self, turn: &UnindexedTurn) -> Result<String> {
        let (mut steering, mut reply, mut after) = (String::new(), String::new(), 0);
        let mut has_ended = false;
        while !has_ended && steering.len() + reply.len() < MAX_TEXT_BYTES {
            let page = self.events(&turn.session, Some(&turn.id), after).await?;
            let Some(last) = page.last() else { break };
            after = last.number;
            for record in page {
                match record.event {
                    Event::User { text, message_id: Some(_) } => append(&mut steering, &text),
                    Event::Result(_) => has_ended = true,
                    event => event.apply_to(&mut reply),
                }
            }
        }
        append(&mut steering, &reply);
        Ok(steering)
    }

    /// Takes most of a long session out of the index in small writes, since overwriting words is slow.
    pub(super) async fn shrink_index(&self, session: &SessionId) -> Result<()> {
        let select = sql!(format!("SELECT rowid AS id FROM search WHERE {OF_SESSION}"), session, session);
        let rows: Vec<i64> = self.rows(select, |row| row.get("id")).await?;
        for rows in rows.chunks(ROWS_PER_REMOVAL).skip(1) {
            let statements = rows.iter().map(|row| sql!("DELETE FROM search WHERE rowid = ?", row)).collect();
            self.writer.write(statements, Durability::Written).await?;
        }
        Ok(())
    }
}

/// Both parameters are the session.
const OF_SESSION: &str = "rowid >= (SELECT seq << 32 FROM sessions WHERE id = ?)
                          AND rowid < (SELECT (seq + 1) << 32 FROM sessions WHERE id = ?)";

/// The turn whose id is the parameter, unless it has been deleted since its text was read.
const UNDELETED_TURN: &str =
    "turns t JOIN sessions s ON s.id = t.session_id WHERE t.id = ? AND t.is_deleted = 0 AND NOT s.is_deleted";

fn said_in(messages: &[Message]) -> String {
    let mut said = String::new();
    for message in messages.iter().filter(|message| !matches!(message, Message::Tool { .. })) {
        append(&mut said, &message.text());
    }
    said
}

fn append(said: &mut String, text: &str) {
    if let Some(room) = MAX_TEXT_BYTES.checked_sub(said.len()) {
        said.push_str(&text[..text.floor_char_boundary(room)]);
        said.push('\n');
    }
}

/// FTS5 writes a segment for each statement, and whenever a row's id is below the one before it. So all the parts go
/// in one statement, in order. A turn that has been deleted since its text was read is left out.
fn insert(parts: &[Part]) -> Option<Sql> {
    let mut rows = parts.iter().map(|part| sql!("(?, ?, ?)", part.turn, part.number, Words(&part.text)));
    let mut insert = sql!(
        "INSERT INTO search (rowid, text) SELECT (s.seq << 32) + 2 * t.seq + part.column2, part.column3 FROM (VALUES"
    );
    insert.append(" ", rows.next()?);
    rows.for_each(|row| insert.append(", ", row));
    let rest = ") part CROSS JOIN turns t CROSS JOIN sessions s
                WHERE t.id = part.column1 AND s.id = t.session_id AND t.is_deleted = 0 AND NOT s.is_deleted
                    AND t.indexed_parts <= part.column2
                ORDER BY 1";
    insert.append("", sql!(rest));
    Some(insert)
}

/// Records the progress of those of `turns` that have `count` parts indexed now.
fn count_as_indexed(turns: &[UnindexedTurn], count: u32) -> Sql {
    let ids: Vec<&TurnId> = turns.iter().filter(|turn| turn.parts.end == count).map(|turn| &turn.id).collect();
    let update =
        "UPDATE turns SET indexed_parts = ? WHERE id IN (SELECT value FROM json_each(?)) AND indexed_parts < ?";
    sql!(update, count, Json(ids), count)
}

/// Only turns from before there were titles lack their opening.
fn fill_opening(turn: &TurnId, opening: &str) -> Sql {
    let update =
        format!("UPDATE turns SET opening = ? WHERE opening IS NULL AND seq = (SELECT t.seq FROM {UNDELETED_TURN})");
    sql!(update, opening, turn)
}

/// Indexes the session's name with its title.
pub(super) fn index_label(session: &SessionId, name: Option<&Name>, title: &str) -> Sql {
    let insert = "INSERT INTO search (rowid, text) SELECT seq << 32, ? FROM sessions WHERE id = ? AND NOT is_deleted";
    sql!(insert, Words(&format!("{} {title}", name.map_or("", Name::as_str))), session)
}

pub(super) fn remove_label(session: &SessionId) -> Sql {
    sql!("DELETE FROM search WHERE rowid = (SELECT seq << 32 FROM sessions WHERE id = ?)", session)
}

pub(super) fn remove_session(session: &SessionId) -> Sql {
    sql!(format!("DELETE FROM search WHERE {OF_SESSION}"), session, session)
}

/// Removes a turn and its parent, as far as they are hidden.
pub(super) fn remove_hidden(turn: &TurnId) -> Sql {
    let delete = "DELETE FROM search WHERE rowid IN (
                      SELECT (s.seq << 32) + 2 * t.seq + part.column1
                      FROM turns t JOIN sessions s ON s.id = t.session_id, (VALUES (0), (1)) part
                      WHERE t.id IN (?, (SELECT parent_id FROM turns WHERE id = ?)) AND t.is_deleted > 0)";
    sql!(delete, turn, turn)
}
