//! The rows of turns. They form a tree, which reaches from a fork into its parent.

use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Message, Outcome, StopReason, ToolCall};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::sql::{Row, Sql, sql};
use super::{Changes, Durability, Result, Store};
use crate::id::SessionId;
use crate::routing::{Candidate, ClientCorrection, Digest, HistoryHash, Scope};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TurnKind {
    /// A client asked for it.
    Requested,
    /// Someone typed it at the agent's terminal.
    Typed,
    /// It never ran here. It holds earlier messages that a client brought along.
    History,
    /// It never ran here, and has no messages. It starts a fork, and stands for its parent in another session.
    Fork,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TurnState {
    /// It waits for a place among the live sessions.
    Queued,
    /// It waits for its session's files.
    Preparing,
    /// It may have reached the agent. This is on disk before it does.
    Running,
    Ended,
}

/// A turn without its messages.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Turn {
    pub id: TurnId,
    pub session_id: SessionId,
    pub kind: TurnKind,
    /// From 1 for the turns that ran in the session, and 0 for the other kinds.
    pub number: i64,
    /// The turn before it in the agent's context.
    pub parent_id: Option<TurnId>,
    /// The id by which the runner knows it, if that is another: for the start of a fork, and for a typed turn of format 1 or 2.
    pub runner_turn_id: Option<TurnId>,
    pub state: TurnState,
    pub model: Option<String>,
    pub created_at: i64,
    pub scope: Scope,
    pub hash: HistoryHash,
    /// Whether the workspace may have changed before the next turn began.
    pub files_changed: bool,
    /// Whether a client has been handed its end or, for a background turn, its id.
    pub delivered: bool,
    /// How many characters of the reply the client has, white space aside, if it does not have them all.
    pub kept: Option<i64>,
    pub outcome: Option<Outcome>,
}

/// A turn that a request may be a retry of.
pub struct EarlierTurn {
    pub turn: Turn,
    pub is_same_body: bool,
    /// Whether its session has had no turn since.
    pub is_last: bool,
}

/// A turn with its messages, as the API shows it.
#[derive(Clone, Debug)]
pub struct TurnRecord {
    pub turn: Turn,
    pub input: Vec<Message>,
    pub metadata: Option<Value>,
    pub changes: Option<Changes>,
    pub checkpoint_error: Option<String>,
    /// The numbers of its first and its last stored event.
    pub first_event: Option<i64>,
    pub last_event: Option<i64>,
}

impl Turn {
    /// Whether an agent was asked to run it in this session.
    pub fn is_own(&self) -> bool {
        matches!(self.kind, TurnKind::Requested | TurnKind::Typed)
    }

    /// The id by which the runner knows it.
    pub fn runner_id(&self) -> &TurnId {
        self.runner_turn_id.as_ref().unwrap_or(&self.id)
    }

    pub fn stop_reason(&self) -> Option<StopReason> {
        self.outcome.as_ref().map(|outcome| outcome.stop_reason)
    }

    /// The calls of the client's tools with which it ended.
    pub fn open_calls(&self) -> &[ToolCall] {
        self.outcome.as_ref().map_or(&[], |outcome| &outcome.calls)
    }

    /// Adopts the client's record of this turn.
    pub fn correct(&mut self, correction: ClientCorrection) {
        self.hash.last = correction.exchange;
        self.kept = correction.kept.map(|kept| kept as i64);
    }

    /// The turn as a candidate in a session that the client has named, where nothing is hidden from it.
    pub fn as_candidate(&self) -> Candidate {
        Candidate {
            session: self.session_id.clone(),
            parent: None,
            root: self.session_id.clone(),
            turn: self.id.clone(),
            hash: self.hash,
            is_busy: self.outcome.is_none(),
            has_hidden_state: false,
            files_changed: self.files_changed,
            may_be_cut: !self.delivered
                || matches!(self.stop_reason(), Some(StopReason::Interrupted | StopReason::Failed)),
            details: None,
        }
    }

    /// What a history that ends here looks up. A point that forks share belongs to the session that made it.
    pub(super) fn point(&self) -> Option<Digest> {
        self.is_point().then(|| self.scope.point(&self.hash))
    }

    /// The same for a history that has lost its start.
    pub(super) fn tail(&self) -> Option<Digest> {
        self.is_point().then(|| self.scope.tail(&self.hash))
    }

    fn is_point(&self) -> bool {
        self.runner_turn_id.is_none() && !self.hash.last.is_open()
    }

    pub(super) fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.parsed("id")?,
            session_id: row.parsed("session_id")?,
            kind: row.parsed("kind")?,
            number: row.get("number")?,
            parent_id: row.parsed("parent_id")?,
            runner_turn_id: row.parsed("runner_turn_id")?,
            state: row.parsed("state")?,
            model: row.get("model")?,
            created_at: row.get("created_at")?,
            scope: row.json("scope")?,
            hash: row.json("history_hash")?,
            files_changed: row.get("files_changed")?,
            delivered: row.get("delivered")?,
            kept: row.get("kept")?,
            outcome: row.json("outcome")?,
        })
    }
}

impl Store {
    pub async fn turn(&self, id: &TurnId) -> Result<Option<Turn>> {
        self.row(sql!("SELECT * FROM turns WHERE id = ?", id), Turn::read).await
    }

    pub async fn turn_numbered(&self, session: &SessionId, number: i64) -> Result<Option<Turn>> {
        let select = sql!(
            "SELECT * FROM turns WHERE session_id = ? AND number = ? AND number > 0 AND is_deleted = 0",
            session,
            number
        );
        self.row(select, Turn::read).await
    }

    /// The session's turn after the one with this number, or the one before it, leaving out those that were deleted.
    pub async fn next_turn(&self, session: &SessionId, number: i64, backwards: bool) -> Result<Option<TurnRecord>> {
        let range =
            if backwards { "number BETWEEN 1 AND ? - 1 ORDER BY number DESC" } else { "number > ? ORDER BY number" };
        let select = format!(
            "SELECT *, (SELECT min(number) FROM events WHERE turn_id = turns.id) AS first_event,
                 (SELECT max(number) FROM events WHERE turn_id = turns.id) AS last_event
             FROM turns WHERE session_id = ? AND is_deleted = 0 AND {range} LIMIT 1"
        );
        let read = |row: &Row| {
            Ok(TurnRecord {
                turn: Turn::read(row)?,
                input: Vec::new(),
                metadata: row.json("metadata")?,
                changes: row.json("changes")?,
                checkpoint_error: row.get("checkpoint_error")?,
                first_event: row.get("first_event")?,
                last_event: row.get("last_event")?,
            })
        };
        let Some(record) = self.row(sql!(select, session, number), read).await? else { return Ok(None) };
        Ok(Some(TurnRecord { input: self.messages(&record.turn.id).await?, ..record }))
    }

    /// A session's rows, oldest first, without those that were deleted.
    pub async fn all_turns(&self, session: &SessionId) -> Result<Vec<Turn>> {
        self.rows(sql!("SELECT * FROM turns WHERE session_id = ? AND is_deleted = 0 ORDER BY seq", session), Turn::read)
            .await
    }

    /// A turn and those before it in the agent's context, oldest first. The start of a fork is left out, and the turn
    /// that it points at has its `kept`.
    pub async fn lineage(&self, id: &TurnId) -> Result<Vec<Turn>> {
        let select = "WITH RECURSIVE line AS (
                          SELECT * FROM turns WHERE id = ?
                          UNION ALL SELECT t.* FROM turns t JOIN line ON t.id = line.parent_id)
                      SELECT * FROM line ORDER BY seq";
        let mut lineage: Vec<Turn> = Vec::new();
        for turn in self.rows(sql!(select, id), Turn::read).await? {
            match lineage.last_mut() {
                Some(target) if turn.kind == TurnKind::Fork => target.kept = turn.kept,
                _ => lineage.push(turn),
            }
        }
        Ok(lineage)
    }

    pub async fn messages(&self, id: &TurnId) -> Result<Vec<Message>> {
        let select = sql!("SELECT messages AS value FROM turn_inputs WHERE turn_id = ?", id);
        Ok(self.selected_value(select).await?.unwrap_or_default())
    }

    /// Whether the turn's messages and events are still stored.
    pub async fn has_text(&self, id: &TurnId) -> Result<bool> {
        Ok(self.row(sql!("SELECT 1 FROM turn_inputs WHERE turn_id = ?", id), |_| Ok(())).await?.is_some())
    }

    /// What a front has stored with a turn. Only this makes it a stored response.
    pub async fn front_data(&self, id: &TurnId) -> Result<Option<Value>> {
        self.selected_value(select_front_data(id)).await
    }

    /// A turn, if it has front data.
    pub async fn stored_response(&self, id: &TurnId) -> Result<Option<Turn>> {
        let select = "SELECT t.* FROM turns t JOIN turn_inputs ON turn_id = id WHERE id = ? AND front_data IS NOT NULL";
        self.row(sql!(select, id), Turn::read).await
    }

    /// A turn, unless it was deleted as a response.
    pub async fn undeleted_turn(&self, id: &TurnId) -> Result<Option<Turn>> {
        self.row(sql!("SELECT * FROM turns WHERE id = ? AND is_deleted = 0", id), Turn::read).await
    }

    async fn selected_value<T: serde::de::DeserializeOwned>(&self, select: Sql) -> Result<Option<T>> {
        match self.row(select, |row| row.get("value")).await? {
            Some(column) => Ok(Some(self.value(column).await?.0)),
            None => Ok(None),
        }
    }

    /// The newest turns that were made for `request`.
    pub async fn turns_for_request(&self, request: Digest, body: Digest) -> Result<Vec<EarlierTurn>> {
        let select = "SELECT *, body = ? AS is_same_body,
                 id IS NOT DISTINCT FROM (SELECT last FROM sessions s WHERE s.id = session_id) AS is_last
             FROM turns WHERE request = ? ORDER BY seq DESC LIMIT 256";
        let read = |row: &Row| {
            Ok(EarlierTurn {
                turn: Turn::read(row)?,
                is_same_body: row.get("is_same_body")?,
                is_last: row.get("is_last")?,
            })
        };
        self.rows(sql!(select, body, request), read).await
    }

    pub async fn mark_delivered(&self, id: &TurnId) -> Result<()> {
        self.writer.write(vec![sql!("UPDATE turns SET delivered = TRUE WHERE id = ?", id)], Durability::Written).await
    }

    /// Takes a turn that is being run again elsewhere out of the sight of further retries.
    pub async fn supersede(&self, id: &TurnId) -> Result<()> {
        self.writer.write(vec![supersede(id)], Durability::Written).await
    }
}

pub(super) fn select_front_data(id: &TurnId) -> Sql {
    sql!("SELECT front_data AS value FROM turn_inputs WHERE turn_id = ? AND front_data IS NOT NULL", id)
}

pub(super) fn supersede(id: &TurnId) -> Sql {
    sql!("UPDATE turns SET request = NULL WHERE id = ?", id)
}
