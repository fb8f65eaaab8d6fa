//! The rows of the messages that are sent to a session, for its running turn or its next one.

use std::sync::Arc;

use moorage_protocol::id::{MessageId, TurnId};
use moorage_protocol::turn::Message;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::sql::{Json, Row, Sql, sql};
use super::values::{MAX_INLINE_BYTES, ValueWriter};
use super::{Result, Store};
use crate::id::SessionId;
use crate::routing::Digest;

/// A message is `starting` while the turn that it has started has not reached the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum MessageState {
    Waiting,
    Starting,
    Delivered,
    Cancelled,
}

/// What one request has sent: the user's messages, results of the client's tools, or both.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MessageRecord {
    pub id: MessageId,
    pub session_id: SessionId,
    pub state: MessageState,
    /// The turn that it has started or reached.
    pub turn_id: Option<TurnId>,
    pub created_at: i64,
    /// Empty once it is cancelled, or has been delivered as a turn's input, which is stored with that turn.
    pub content: Arc<[Message]>,
}

#[derive(Clone, Debug)]
pub enum MessageWrite {
    /// With what a retry looks up, and the digest of its content.
    New(MessageRecord, Option<(Digest, Digest)>),
    /// It has got or lost its turn, and is not delivered yet.
    Moved(MessageRecord),
    /// It is delivered or cancelled. The number is the size of the content that it has had.
    Settled(MessageRecord, usize),
}

impl MessageRecord {
    pub fn size(&self) -> usize {
        self.content.iter().map(Message::size).sum()
    }

    /// The ids of the calls whose results it has.
    pub fn answered_calls(&self) -> impl Iterator<Item = &String> {
        self.content.iter().filter_map(|message| match message {
            Message::Tool { call_id, .. } => Some(call_id),
            _ => None,
        })
    }
}

impl MessageWrite {
    pub(super) fn size(&self) -> usize {
        match self {
            Self::New(record, _) | Self::Settled(record, _) => record.size(),
            Self::Moved(_) => 0,
        }
    }

    /// A large content belongs to its message while that waits, and afterwards to its turn.
    pub(super) async fn statement(&self, values: &mut ValueWriter<'_>) -> Result<Sql> {
        Ok(match self {
            Self::New(record, request) => sql!(
                "INSERT INTO messages (id, session_id, state, created_at, request, body, content)
                 VALUES (?, ?, ?, ?, ?, ?, ?)",
                record.id.as_str(),
                record.session_id,
                Json(record.state),
                record.created_at,
                request.map(|(request, _)| request),
                request.map(|(_, body)| body),
                values.put_for(record.id.as_str(), &record.content).await?,
            ),
            Self::Moved(record) => {
                let update = "UPDATE messages SET state = ?, turn_id = ? WHERE id = ?";
                sql!(update, Json(record.state), record.turn_id, record.id.as_str())
            }
            Self::Settled(record, _) => {
                let mut content = None;
                if !record.content.is_empty() {
                    content = Some(values.put(record.turn_id.as_ref(), &record.content).await?);
                }
                let update = "UPDATE messages SET state = ?, turn_id = ?, content = ? WHERE id = ?";
                sql!(update, Json(record.state), record.turn_id, content, record.id.as_str())
            }
        })
    }
}

impl Store {
    pub async fn message(&self, session: &SessionId, id: &MessageId) -> Result<Option<MessageRecord>> {
        let select = sql!("SELECT * FROM messages WHERE id = ? AND session_id = ?", id.as_str(), session);
        Ok(self.selected_messages(select).await?.pop())
    }

    /// Those that are waiting or starting, oldest first.
    pub async fn undelivered_messages(&self, session: &SessionId) -> Result<Vec<MessageRecord>> {
        let select = "SELECT * FROM messages WHERE session_id = ? AND state IN ('waiting', 'starting') ORDER BY seq";
        self.selected_messages(sql!(select, session)).await
    }

    /// The messages that have reached a turn while it was running.
    pub async fn steering_of(&self, turn: &TurnId) -> Result<Vec<MessageRecord>> {
        let select = "SELECT * FROM messages WHERE turn_id = ? AND state = 'delivered' AND content IS NOT NULL";
        self.selected_messages(sql!(select, turn)).await
    }

    /// The message that was sent as `request`, and whether its content had the digest `body`.
    pub async fn message_for_request(&self, request: Digest, body: Digest) -> Result<Option<(MessageId, bool)>> {
        let select = sql!("SELECT id, body = ? AS is_same_body FROM messages WHERE request = ?", body, request);
        self.row(select, |row| Ok((row.parsed("id")?, row.get("is_same_body")?))).await
    }

    async fn selected_messages(&self, select: Sql) -> Result<Vec<MessageRecord>> {
        let read = |row: &Row| {
            let record = MessageRecord {
                id: row.parsed("id")?,
                session_id: row.parsed("session_id")?,
                state: row.parsed("state")?,
                turn_id: row.parsed("turn_id")?,
                created_at: row.get("created_at")?,
                content: Arc::default(),
            };
            Ok((record, row.get::<Option<String>>("content")?))
        };
        let mut records = Vec::new();
        for (mut record, column) in self.rows(select, read).await? {
            if let Some(column) = column {
                match self.value::<Vec<Message>>(column.clone()).await {
                    Ok((content, _)) => record.content = content.into(),
                    // It has been delivered since its row was read, and its large value has gone.
                    Err(_) if !self.has_content(&record.id, &column).await? => {}
                    Err(failure) => return Err(failure),
                }
            }
            records.push(record);
        }
        Ok(records)
    }

    async fn has_content(&self, id: &MessageId, column: &str) -> Result<bool> {
        let select = sql!("SELECT 1 FROM messages WHERE id = ? AND content = ?", id.as_str(), column);
        Ok(self.row(select, |_| Ok(())).await?.is_some())
    }

    /// Removes the large values of messages that no longer wait. What cannot be removed goes at the next start.
    pub(super) async fn remove_settled_values(&self, writes: &[MessageWrite]) {
        for write in writes {
            // JSON can make a text six times as long.
            if let MessageWrite::Settled(record, size) = write
                && *size > MAX_INLINE_BYTES / 8
            {
                let _ = self.remove_unused_values(&format!("{}/{}", record.session_id, record.id), i64::MAX).await;
            }
        }
    }
}
