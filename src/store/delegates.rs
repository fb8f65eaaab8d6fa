//! The sessions that coordinators have started.

use moorage_protocol::checkpoint::Checkpoint;
use moorage_protocol::delegation::CallId;
use moorage_protocol::failure::Failure;
use serde::{Deserialize, Serialize};

use super::sql::{Json, Row, dialects, sql};
use super::{Durability, Result, SessionRecord, Store, now};
use crate::id::SessionId;

/// The session that has started a delegate. SQLite has an index of the expression, and PostgreSQL a generated column.
pub(super) const COORDINATOR: &str = dialects!("spec ->> '$.delegation.coordinators[#-1]'", "coordinator");
pub(super) const IS_NO_DELEGATE: &str = dialects!("spec ->> 'delegation' IS NULL", "coordinator IS NULL");

/// How a delegate has come to be.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delegation {
    /// The sessions above it. The first is nobody's delegate, and the last has started it. There is at least one.
    pub coordinators: Vec<SessionId>,
    /// The call that has started it.
    pub call: CallId,
    pub task: String,
}

#[derive(Clone, Debug)]
pub struct Delegate {
    pub session: SessionRecord,
    pub delegation: Delegation,
    /// When it was stopped by its coordinator or with it, unless it has been started since.
    pub closed_at: Option<i64>,
    /// Its files when its coordinator last took its changes, or else when it began.
    pub base: Option<Checkpoint>,
}

impl Delegation {
    pub fn coordinator(&self) -> &SessionId {
        &self.coordinators[self.coordinators.len() - 1]
    }

    pub fn root(&self) -> &SessionId {
        &self.coordinators[0]
    }
}

impl Delegate {
    /// What its coordinator calls it.
    pub fn name(&self) -> &str {
        self.session.name.as_ref().map_or(self.session.id.as_str(), |name| name.as_str())
    }

    fn read(row: &Row) -> Result<Self> {
        let session = SessionRecord::read(row)?;
        let (closed_at, merged): (Option<i64>, Option<Checkpoint>) = (row.get("closed_at")?, row.json("merged")?);
        Ok(Self {
            delegation: session
                .spec
                .delegation
                .clone()
                .ok_or_else(|| Failure::internal("a delegate has no delegation"))?,
            closed_at: closed_at.filter(|&time| session.status.started_at.is_none_or(|started| started <= time)),
            base: merged.or(session.status.files.origin),
            session,
        })
    }
}

impl Store {
    /// The delegates that these sessions have started. Those of each come oldest first.
    pub async fn delegates(&self, coordinators: &[SessionId]) -> Result<Vec<Delegate>> {
        if coordinators.is_empty() {
            return Ok(Vec::new());
        }
        let select = format!("SELECT * FROM sessions WHERE {COORDINATOR} = ? ORDER BY seq");
        self.rows_of_all(&Vec::from_iter(coordinators.iter().map(|id| sql!(select.clone(), id))), Delegate::read).await
    }

    pub async fn close_delegate(&self, id: &SessionId) -> Result<()> {
        self.writer
            .write(vec![sql!("UPDATE sessions SET closed_at = ? WHERE id = ?", now(), id)], Durability::Synced)
            .await
    }

    pub async fn mark_merged(&self, id: &SessionId, files: Checkpoint) -> Result<()> {
        let update = sql!("UPDATE sessions SET merged = ? WHERE id = ?", Json(files), id);
        self.writer.write(vec![update], Durability::Synced).await
    }
}
