//! Where a session's turns and outputs are in its log of events.

use std::collections::HashMap;

use moorage_protocol::id::TurnId;
use moorage_protocol::turn::Event;

use super::sql::{Json, Row, dialects, sql};
use super::{Result, Store, Turn};
use crate::id::SessionId;

/// A turn, with the numbers of its first and its last stored event.
pub struct TurnSpan {
    pub turn: Turn,
    pub first_event: i64,
    pub last_event: i64,
    pub last_event_at: i64,
    /// Whether its last event is [`Event::calls_given_up`].
    pub has_given_up_calls: bool,
}

/// The path and the size of each of a turn's outputs, in the order of their events.
pub type Outputs = HashMap<TurnId, Vec<(String, u64)>>;

impl Store {
    /// The turns that have run in a session and are not deleted, oldest first.
    pub async fn turn_spans(&self, session: &SessionId) -> Result<Vec<TurnSpan>> {
        let select = "SELECT t.*, (SELECT min(number) FROM events WHERE turn_id = t.id) AS first_event,
                          e.number AS last_event, e.created_at AS last_event_at, e.event = ? AS has_given_up_calls
                      FROM turns t CROSS JOIN events e
                      WHERE e.turn_id = t.id AND e.number = (SELECT max(number) FROM events WHERE turn_id = t.id)
                          AND t.session_id = ? AND t.number > 0 AND t.is_deleted = 0 ORDER BY t.number";
        let read = |row: &Row| {
            Ok(TurnSpan {
                turn: Turn::read(row)?,
                first_event: row.get("first_event")?,
                last_event: row.get("last_event")?,
                last_event_at: row.get("last_event_at")?,
                has_given_up_calls: row.get("has_given_up_calls")?,
            })
        };
        self.rows(sql!(select, Json(Event::calls_given_up()), session), read).await
    }

    pub async fn outputs(&self, session: &SessionId) -> Result<Outputs> {
        let select = concat!(
            "SELECT turn_id, event FROM events ",
            dialects!(
                r#"INDEXED BY events_of_outputs WHERE event GLOB '{"type":"output",*'"#,
                r#"WHERE event LIKE '{"type":"output",%'"#
            ),
            " AND session_id = ? ORDER BY number"
        );
        let read = |row: &Row| Ok((row.parsed::<Option<TurnId>>("turn_id")?, row.json::<Event>("event")?));
        let mut outputs = Outputs::new();
        for row in self.rows(sql!(select, session), read).await? {
            if let (Some(turn), Event::Output { path, size, .. }) = row {
                outputs.entry(turn).or_default().push((path, size));
            }
        }
        Ok(outputs)
    }
}
