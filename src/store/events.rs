//! The rows of events.

use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Decision, Event};
use serde::{Deserialize, Serialize};

use super::deletion::deleted_event;
use super::sql::{Row, dialects, sql};
use super::values::MAX_INLINE_BYTES;
use super::{Result, Store};
use crate::id::SessionId;

/// A page of events ends once it holds this many bytes.
const PAGE_BYTES: usize = 4 * MAX_INLINE_BYTES;

/// An event with its number in the session. Numbers count from 1 and have no gaps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventRecord {
    pub number: i64,
    pub turn_id: Option<TurnId>,
    /// The turn's number in its session.
    pub turn: Option<i64>,
    pub created_at: i64,
    pub event: Event,
}

impl EventRecord {
    /// Whether it only stands for an event of a deleted turn.
    pub fn is_deleted(&self) -> bool {
        self.event == deleted_event()
    }
}

/// Selects the events of one `$owner` after a number. The inner query finds how many fit a page without reading them.
macro_rules! select_page {
    ($owner:literal) => {
        concat!(
            "SELECT e.number, e.turn_id, e.created_at, e.event, t.number AS turn, t.is_deleted
             FROM (SELECT place, sum(bytes) OVER (ORDER BY number) - bytes AS bytes_before
                   FROM (SELECT ",
            dialects!("rowid", "ctid"),
            " AS place, number, octet_length(event) AS bytes FROM events WHERE ",
            $owner,
            " = ? AND number > ? ORDER BY number LIMIT 256) sizes) page
             JOIN events e ON ",
            dialects!("e.rowid", "e.ctid"),
            " = page.place LEFT JOIN turns t ON t.id = e.turn_id
             WHERE bytes_before < ? ORDER BY e.number"
        )
    };
}

impl Store {
    /// The next page of a session's events, or of one turn's. It is empty if there are no more.
    pub async fn events(&self, session: &SessionId, turn: Option<&TurnId>, after: i64) -> Result<Vec<EventRecord>> {
        let select = match turn {
            None => sql!(select_page!("session_id"), session, after, PAGE_BYTES as i64),
            Some(turn) => sql!(select_page!("turn_id"), turn, after, PAGE_BYTES as i64),
        };
        let read = |row: &Row| {
            // A later turn's context may still need a deleted turn's events, but the session's log does not show them.
            let is_hidden = turn.is_none() && row.get::<Option<bool>>("is_deleted")? == Some(true);
            let column: Option<String> = if is_hidden { None } else { row.get("event")? };
            Ok((row.get("number")?, row.parsed("turn_id")?, row.get("turn")?, row.get("created_at")?, column))
        };
        let mut page = Vec::new();
        let mut page_bytes = 0;
        for (number, turn_id, turn, created_at, column) in self.rows(select, read).await? {
            let (event, bytes) = match column {
                Some(column) => self.value(column).await?,
                None => (deleted_event(), 0),
            };
            page.push(EventRecord { number, turn_id, turn, created_at, event });
            page_bytes += bytes;
            if page_bytes >= PAGE_BYTES {
                break;
            }
        }
        Ok(page)
    }

    /// Gives each stored event of a turn to `each`.
    pub async fn read_turn(&self, session: &SessionId, turn: &TurnId, mut each: impl FnMut(Event)) -> Result<()> {
        let mut after = 0;
        loop {
            let page = self.events(session, Some(turn), after).await?;
            let Some(last) = page.last() else { return Ok(()) };
            after = last.number;
            page.into_iter().for_each(|record| each(record.event));
        }
    }

    /// What became of an approval, if that is among the session's last 10,000 events.
    pub async fn recent_decision(&self, session: &SessionId, approval: &str) -> Result<Option<Decision>> {
        let select = r#"SELECT event FROM events e JOIN turns t ON t.id = e.turn_id
                        WHERE e.session_id = ? AND e.number > (SELECT events - 10000 FROM sessions WHERE id = ?)
                            AND CASE WHEN event LIKE '{"type":"decision",%' THEN event ->> 'id' END = ? AND t.is_deleted = 0
                        ORDER BY e.number DESC LIMIT 1"#;
        self.row(sql!(select, session, session, approval), |row| row.json("event")).await
    }

    /// A turn's reply, as far as it is stored.
    pub async fn reply(&self, session: &SessionId, turn: &TurnId) -> Result<String> {
        let mut reply = String::new();
        self.read_turn(session, turn, |event| event.apply_to(&mut reply)).await?;
        Ok(reply)
    }
}
