//! Writing a session's progress: all of a change, or none of it.

use std::sync::Arc;

use moorage_protocol::id::TurnId;
use moorage_protocol::mcp::McpStatus;
use moorage_protocol::turn::Message;
use serde_json::Value;

use super::error::explain_taken_name;
use super::sql::{Json, Sql, sql};
use super::values::ValueWriter;
use super::{
    Durability, EventRecord, MessageWrite, Result, SessionRecord, SessionSpec, Status, Store, Turn, TurnFiles, TurnKind,
};
use crate::id::SessionId;
use crate::name::Name;
use crate::routing::{Digest, Exchange};

/// What a session has yet to store, beside its status.
#[derive(Clone, Debug, Default)]
pub struct Change {
    /// Set if the session has no row yet.
    pub new_session: Option<Box<SessionRecord>>,
    /// The session's profile and spec, if either has changed.
    pub spec: Option<Box<(String, SessionSpec)>>,
    pub new_turns: Vec<NewTurn>,
    pub changed_turns: Vec<Turn>,
    /// A turn that is being run again, and that further retries must no longer find.
    pub superseded: Option<TurnId>,
    /// Deleted turns whose text no other turn needs.
    pub erased_turns: Vec<TurnId>,
    pub turn_files: Vec<(TurnId, TurnFiles)>,
    pub messages: Vec<MessageWrite>,
    pub events: Vec<EventRecord>,
    /// The keys by which a history finds the turns at which the session can go on, if those have changed.
    pub resume_keys: Option<Vec<(Digest, TurnId)>>,
    /// The last lines of the terminal of a sandbox that has stopped.
    pub logs: Option<Vec<String>>,
    /// The MCP servers of a sandbox that has stopped.
    pub servers: Option<McpStatus>,
    pub durability: Durability,
}

/// A turn with the parts that are written only once.
#[derive(Clone, Debug)]
pub struct NewTurn {
    pub turn: Turn,
    pub messages: Arc<[Message]>,
    /// For a row of the kind `History`, the digests of its exchanges.
    pub exchanges: Option<Vec<Exchange>>,
    /// What a retry looks up, and the digest of the request's body.
    pub request: Option<(Digest, Digest)>,
    pub metadata: Option<Value>,
    pub front_data: Option<Value>,
    /// False keeps its text out of the full-text index.
    pub is_searchable: bool,
}

impl NewTurn {
    pub fn new(turn: Turn, messages: impl Into<Arc<[Message]>>) -> Self {
        Self {
            turn,
            messages: messages.into(),
            exchanges: None,
            request: None,
            metadata: None,
            front_data: None,
            is_searchable: true,
        }
    }
}

impl Change {
    pub fn is_empty(&self) -> bool {
        self.new_session.is_none()
            && self.spec.is_none()
            && self.messages.is_empty()
            && self.new_turns.is_empty()
            && self.changed_turns.is_empty()
            && self.superseded.is_none()
            && self.erased_turns.is_empty()
            && self.turn_files.is_empty()
            && self.events.is_empty()
            && self.resume_keys.is_none()
            && self.logs.is_none()
            && self.servers.is_none()
    }

    fn touches_turns(&self) -> bool {
        !self.new_turns.is_empty() || !self.changed_turns.is_empty()
    }

    /// Joins this change, which could not be written, with one that was made after it.
    pub fn followed_by(mut self, later: Self) -> Self {
        self.new_turns.extend(later.new_turns);
        self.changed_turns.extend(later.changed_turns);
        self.erased_turns.extend(later.erased_turns);
        self.turn_files.extend(later.turn_files);
        self.messages.extend(later.messages);
        self.events.extend(later.events);
        Self {
            spec: later.spec.or(self.spec),
            superseded: later.superseded.or(self.superseded),
            resume_keys: later.resume_keys.or(self.resume_keys),
            logs: later.logs.or(self.logs),
            servers: later.servers.or(self.servers),
            durability: later.durability.max(self.durability),
            ..self
        }
    }

    /// The bytes of the new turns' input and of the messages.
    pub fn input_bytes(&self) -> usize {
        let input = self.new_turns.iter().flat_map(|new| new.messages.iter()).map(Message::size);
        input.chain(self.messages.iter().map(MessageWrite::size)).sum()
    }
}

impl Store {
    pub async fn commit(&self, session: &SessionId, status: &Status, change: &Change) -> Result<()> {
        let mut values = ValueWriter::new(self, session.as_str());
        let written = match statements(session, status, change, &mut values).await {
            Ok(statements) => self.write_with_webhooks(statements, session, change).await,
            Err(failure) => Err(failure),
        };
        let Err(failure) = written else {
            if change.touches_turns() {
                self.indexer.has_work.notify_one();
            }
            self.remove_settled_values(&change.messages).await;
            return Ok(());
        };
        values.discard().await;
        let name = change.new_session.as_ref().and_then(|new| new.name.as_ref()).map_or("", Name::as_str);
        Err(explain_taken_name(failure, || {
            format!("The name `{name}` is taken. Choose another, or delete that session.")
        }))
    }
}

async fn statements(
    session: &SessionId,
    status: &Status,
    change: &Change,
    values: &mut ValueWriter<'_>,
) -> Result<Vec<Sql>> {
    let mut all = Vec::from_iter(change.new_session.as_deref().map(insert_session));
    all.extend(change.new_session.as_deref().into_iter().flat_map(super::usage::join_budget));
    let new_name = change.new_session.as_ref().and_then(|new| new.name.as_ref());
    all.extend(new_name.map(|name| super::search::index_label(session, Some(name), "")));
    for new in &change.new_turns {
        let id = &new.turn.id;
        let messages = values.put(Some(id), &new.messages).await?;
        let front_data = match &new.front_data {
            Some(data) => Some(values.put(Some(id), data).await?),
            None => None,
        };
        all.push(insert_turn(new));
        let insert = "INSERT INTO turn_inputs (turn_id, messages, exchanges, front_data) VALUES (?, ?, ?, ?)";
        all.push(sql!(insert, id, messages, Json(&new.exchanges), front_data));
    }
    for message in &change.messages {
        all.push(message.statement(values).await?);
    }
    if let Some((profile, spec)) = change.spec.as_deref() {
        all.push(sql!("UPDATE sessions SET profile = ?, spec = ? WHERE id = ?", profile, Json(spec), session));
    }
    all.extend(change.changed_turns.iter().map(update_turn));
    all.extend(change.superseded.iter().map(super::turns::supersede));
    all.extend(change.turn_files.iter().map(super::checkpoints::update));
    all.extend(change.erased_turns.iter().flat_map(super::deletion::erase_turn));
    for record in &change.events {
        let event = values.put(record.turn_id.as_ref(), &record.event).await?;
        let insert = "INSERT INTO events (session_id, number, turn_id, created_at, event) VALUES (?, ?, ?, ?, ?)";
        all.push(sql!(insert, session, record.number, record.turn_id, record.created_at, event));
    }
    if let Some(keys) = &change.resume_keys {
        all.push(sql!("DELETE FROM resume_keys WHERE session_id = ?", session));
        let insert = "INSERT INTO resume_keys (digest, session_id, turn_id) VALUES (?, ?, ?)";
        all.extend(keys.iter().map(|(digest, turn)| sql!(insert, digest, session, turn)));
    }
    all.extend(change.logs.iter().map(|it| sql!("UPDATE sessions SET logs = ? WHERE id = ?", Json(it), session)));
    all.extend(change.servers.iter().map(|it| sql!("UPDATE sessions SET servers = ? WHERE id = ?", Json(it), session)));
    all.extend(change.touches_turns().then(|| super::overview::update_last_status(session)));
    all.push(update_status(session, status));
    Ok(all)
}

/// The columns of the status get their values from [`update_status`], in the same transaction.
fn insert_session(session: &SessionRecord) -> Sql {
    sql!(
        "INSERT INTO sessions (id, key_id, name, profile, spec, parent_id, metadata, holder, one_shot, created_at,
             state, used_at, turns, events, journal, files_changed, has_hidden_state, usage)
         VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 'stopped', 0, 0, 0, 0, FALSE, FALSE, '{}')",
        session.id,
        session.key_id,
        session.name,
        session.profile,
        Json(&session.spec),
        session.parent_id,
        Json(&session.metadata),
        session.holder,
        session.one_shot,
        session.created_at,
    )
}

fn update_status(session: &SessionId, status: &Status) -> Sql {
    sql!(
        "UPDATE sessions SET state = ?, model = ?, exit = ?, stopped_by = ?, started_at = ?, used_at = ?, head = ?,
             last = ?, unfinished = ?, turns = ?, events = ?, journal = ?, runner_build = ?, files_changed = ?,
             has_hidden_state = ?, lacks_files = ?, files = ?, retention = ?, usage = ?,
             waiting_messages = ?, calls_given_up = ?, is_frozen = ?
         WHERE id = ?",
        Json(status.state),
        status.model,
        Json(&status.exit),
        status.stopped_by,
        status.started_at,
        status.used_at,
        status.head,
        status.last,
        status.unfinished,
        status.turns,
        status.events,
        status.journal,
        status.runner_build,
        status.files_changed,
        status.has_hidden_state,
        status.lacks_files,
        Json(&status.files),
        Json(status.retention),
        Json(status.usage),
        status.waiting_messages,
        status.calls_given_up,
        status.is_frozen,
        session,
    )
}

fn insert_turn(new: &NewTurn) -> Sql {
    let turn = &new.turn;
    sql!(
        "INSERT INTO turns (id, session_id, kind, number, parent_id, fork_of, runner_turn_id, state, model, created_at,
             scope, history_hash, point, tail, request, body, files_changed, kept, outcome, metadata, opening, indexed_parts)
         VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
        turn.id,
        turn.session_id,
        Json(turn.kind),
        turn.number,
        turn.parent_id,
        turn.parent_id.as_ref().filter(|_| turn.kind == TurnKind::Fork),
        turn.runner_turn_id,
        Json(turn.state),
        turn.model,
        turn.created_at,
        Json(turn.scope),
        Json(turn.hash),
        turn.point(),
        turn.tail(),
        new.request.map(|(request, _)| request),
        new.request.map(|(_, body)| body),
        turn.files_changed,
        turn.kept,
        Json(&turn.outcome),
        Json(&new.metadata),
        super::overview::opening(&new.messages),
        if new.is_searchable { 0 } else { super::search::PARTS },
    )
}

fn update_turn(turn: &Turn) -> Sql {
    sql!(
        "UPDATE turns SET state = ?, history_hash = ?, point = ?, tail = ?, files_changed = ?, kept = ?, outcome = ?
         WHERE id = ?",
        Json(turn.state),
        Json(turn.hash),
        turn.point(),
        turn.tail(),
        turn.files_changed,
        turn.kept,
        Json(&turn.outcome),
        turn.id,
    )
}
