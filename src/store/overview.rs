//! What a list shows of a session beyond its row: its title, its last turn and its place among forks.
//!
//! `sessions.title` is one that a person has given. `turns.opening` is the start of a turn's first message, so an
//! automatic title goes with the turn that it is from.

use std::collections::HashMap;

use moorage_protocol::failure::Failure;
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Message, Outcome, Part, StopReason};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::delegates::IS_NO_DELEGATE;
use super::sql::{Json, Row, Sql, sql};
use super::{Durability, Result, Store, search};
use crate::id::SessionId;
use crate::printable;

const OPENING_CHARS: usize = 200;
const AUTOMATIC_TITLE_CHARS: usize = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum TurnStatus {
    Running,
    Completed,
    Interrupted,
    Failed,
}

/// The turn with the highest number that is not deleted.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LastTurn {
    pub id: TurnId,
    pub number: i64,
    pub status: TurnStatus,
    pub error: Option<Failure>,
}

#[derive(Debug, Default)]
pub struct Overview {
    pub title: Option<String>,
    pub last_turn: Option<LastTurn>,
    pub forks: i64,
    /// For a fork, the number of the turn at which it starts.
    pub fork_turn: Option<i64>,
}

impl TurnStatus {
    pub fn of(outcome: Option<&Outcome>) -> Self {
        match outcome.map(|outcome| outcome.stop_reason) {
            None => Self::Running,
            Some(StopReason::Failed) => Self::Failed,
            Some(StopReason::Interrupted) => Self::Interrupted,
            Some(_) => Self::Completed,
        }
    }
}

impl Overview {
    fn read(row: &Row) -> Result<Self> {
        let text = |column| row.get::<Option<String>>(column);
        let automatic = |column| text(column).map(|opening| opening.and_then(|it| automatic_title(&it)));
        let title = text("title")?.or(automatic("opening")?);
        let mut last_turn = None;
        if let Some(id) = row.parsed("turn_id")? {
            let outcome: Option<Outcome> = row.json("outcome")?;
            let status = TurnStatus::of(outcome.as_ref());
            last_turn =
                Some(LastTurn { id, number: row.get("number")?, status, error: outcome.and_then(|it| it.error) });
        }
        Ok(Self {
            title: title.or(text("parents_title")?).or(automatic("parents_opening")?),
            last_turn,
            forks: row.get("forks")?,
            fork_turn: row.get("fork_turn")?,
        })
    }
}

impl Store {
    pub async fn overviews(&self, sessions: &[SessionId]) -> Result<HashMap<SessionId, Overview>> {
        let select = format!(
            "SELECT s.id, s.title, p.title AS parents_title, t.id AS turn_id, t.number, t.outcome,
                (SELECT opening FROM turns WHERE session_id = s.id AND opening IS NOT NULL ORDER BY seq LIMIT 1) AS opening,
                (SELECT opening FROM turns WHERE session_id = p.id AND opening IS NOT NULL ORDER BY seq LIMIT 1)
                    AS parents_opening,
                (SELECT count(*) FROM sessions WHERE parent_id = s.id AND NOT is_deleted AND {IS_NO_DELEGATE}) AS forks,
                (SELECT point.number FROM turns start CROSS JOIN turns point
                 WHERE point.id = start.fork_of AND start.session_id = s.id AND start.number = 0 LIMIT 1) AS fork_turn
            FROM json_each(?) wanted CROSS JOIN sessions s
                LEFT JOIN sessions p ON p.id = s.parent_id AND s.turns = 0
                LEFT JOIN turns t ON t.seq = (
                    SELECT seq FROM turns WHERE session_id = s.id AND number > 0 AND is_deleted = 0
                    ORDER BY number DESC LIMIT 1)
            WHERE s.id = wanted.value"
        );
        let read = |row: &Row| Ok((row.parsed("id")?, Overview::read(row)?));
        Ok(self.rows(sql!(select, Json(sessions)), read).await?.into_iter().collect())
    }

    /// `None` goes back to the automatic title.
    pub async fn set_title(&self, id: &SessionId, title: Option<&str>) -> Result<()> {
        let name = self.session(id).await?.and_then(|session| session.name);
        let statements = vec![
            sql!("UPDATE sessions SET title = ? WHERE id = ? AND NOT is_deleted", title, id),
            search::remove_label(id),
            search::index_label(id, name.as_ref(), title.unwrap_or_default()),
        ];
        self.writer.write(statements, Durability::Synced).await
    }
}

/// Copies the last turn's [`TurnStatus`] to the session's row, where a filter can use an index.
pub(super) fn update_last_status(session: &SessionId) -> Sql {
    let update = "UPDATE sessions SET last_status = (
                      SELECT CASE WHEN outcome IS NULL THEN 'running'
                          WHEN outcome ->> 'stop_reason' IN ('failed', 'interrupted') THEN outcome ->> 'stop_reason'
                          ELSE 'completed' END
                      FROM turns WHERE session_id = sessions.id AND number > 0 AND is_deleted = 0
                      ORDER BY number DESC LIMIT 1)
                  WHERE id = ?";
    sql!(update, session)
}

/// The start of the first text of a user's.
pub(super) fn opening(messages: &[Message]) -> Option<String> {
    let parts = messages.iter().flat_map(|message| match message {
        Message::User { parts } => parts.as_slice(),
        _ => &[],
    });
    let text = parts.filter_map(Part::as_text).map(str::trim).find(|text| !text.is_empty())?;
    Some(text.chars().take(OPENING_CHARS).collect())
}

fn automatic_title(opening: &str) -> Option<String> {
    let line = printable::label(opening);
    if line.chars().count() <= AUTOMATIC_TITLE_CHARS {
        return Some(line).filter(|line| !line.is_empty());
    }
    let start: String = line.chars().take(AUTOMATIC_TITLE_CHARS - 1).collect();
    let whole_words = start.rsplit_once(' ').map(|(words, _)| words).filter(|words| words.len() > start.len() / 2);
    Some(format!("{}…", whole_words.unwrap_or(&start)))
}
