//! The webhook events that follow from a session's change. They are queued in that change's own transaction.

use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Event, Outcome, StopReason};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::sql::{Json, Sql, sql};
use super::{Change, Result, Store, now};
use crate::id::SessionId;

/// The names are OpenAI's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
pub enum WebhookEventType {
    #[serde(rename = "agent.session.created")]
    SessionCreated,
    #[serde(rename = "agent.session.in_progress")]
    SessionInProgress,
    #[serde(rename = "agent.session.action_required")]
    SessionActionRequired,
    #[serde(rename = "agent.session.idle")]
    SessionIdle,
    #[serde(rename = "agent.session.failed")]
    SessionFailed,
    #[serde(rename = "response.completed")]
    ResponseCompleted,
    #[serde(rename = "response.incomplete")]
    ResponseIncomplete,
    #[serde(rename = "response.failed")]
    ResponseFailed,
    #[serde(rename = "response.cancelled")]
    ResponseCancelled,
}

use WebhookEventType::*;

/// The body of a delivery. It holds ids and codes only, so a deleted session leaves no text in the queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WebhookEvent {
    pub id: String,
    object: String,
    #[serde(rename = "type")]
    kind: WebhookEventType,
    /// In Unix seconds.
    pub created_at: i64,
    data: Value,
}

impl WebhookEventType {
    pub const ALL: [Self; 9] = [
        SessionCreated,
        SessionInProgress,
        SessionActionRequired,
        SessionIdle,
        SessionFailed,
        ResponseCompleted,
        ResponseIncomplete,
        ResponseFailed,
        ResponseCancelled,
    ];

    fn is_of_response(self) -> bool {
        matches!(self, ResponseCompleted | ResponseIncomplete | ResponseFailed | ResponseCancelled)
    }
}

impl WebhookEvent {
    /// An event whose ids name nothing.
    pub fn sample(kind: WebhookEventType) -> Self {
        let event = Self::new(kind, &SessionId::random(), Some(&TurnId::random()));
        if kind == SessionActionRequired {
            event.with("required_action", json!({"type": "function_call"}))
        } else {
            event
        }
    }

    fn new(kind: WebhookEventType, session: &SessionId, turn: Option<&TurnId>) -> Self {
        let data = match turn.filter(|_| kind.is_of_response()) {
            Some(turn) => json!({"id": format!("resp_{}", turn.digits()), "session_id": session}),
            None => json!({"id": session, "environment_type": "openai_hosted", "turn_id": turn}),
        };
        let id = format!("evt_{}", uuid::Uuid::new_v4().simple());
        Self { id, object: "event".into(), kind, created_at: now() / 1000, data }
    }

    fn with(mut self, field: &str, value: impl Serialize) -> Self {
        self.data[field] = json!(value);
        self
    }
}

impl Store {
    /// Writes a change's own statements together with its webhook events.
    pub(super) async fn write_with_webhooks(
        &self,
        mut all: Vec<Sql>,
        session: &SessionId,
        change: &Change,
    ) -> Result<()> {
        let events = queue(session, change);
        let has_events = !events.is_empty();
        all.extend(mark_background_responses(change).chain(events));
        self.writer.write(all, change.durability).await?;
        if has_events {
            self.note_queued_webhook();
        }
        Ok(())
    }
}

/// Queues the change's events for each endpoint of the session's key that wants them.
fn queue(session: &SessionId, change: &Change) -> Vec<Sql> {
    let mut statements = Vec::new();
    let mut add = |event: WebhookEvent, turn: Option<&TurnId>| statements.push(insert(session, turn, &event));
    if change.new_session.is_some() {
        add(WebhookEvent::new(SessionCreated, session, None), None);
    }
    for turn in change.new_turns.iter().map(|new| &new.turn).filter(|turn| turn.is_own()) {
        add(WebhookEvent::new(SessionInProgress, session, Some(&turn.id)), None);
    }
    for record in &change.events {
        let turn = record.turn_id.as_ref();
        let event = |kind| WebhookEvent::new(kind, session, turn);
        match &record.event {
            Event::Approval(approval) => {
                let action = json!({"type": "mcp_approval_request", "approval_id": approval.id});
                add(event(SessionActionRequired).with("required_action", action), None);
            }
            Event::Result(outcome) => {
                let (of_session, of_response) = endings(outcome, event);
                add(of_session, None);
                add(of_response, turn);
            }
            _ => {}
        }
    }
    statements
}

fn endings(outcome: &Outcome, event: impl Fn(WebhookEventType) -> WebhookEvent) -> (WebhookEvent, WebhookEvent) {
    let of_session = match outcome.stop_reason {
        StopReason::Failed => event(SessionFailed).with("error_code", outcome.error.as_ref().map(|error| error.code)),
        StopReason::ToolCalls => event(SessionActionRequired).with("required_action", json!({"type": "function_call"})),
        reason => event(SessionIdle).with("stop_reason", reason),
    };
    let of_response = match outcome.stop_reason {
        StopReason::EndTurn | StopReason::StopSequence | StopReason::ToolCalls => ResponseCompleted,
        StopReason::MaxTokens | StopReason::Refusal => ResponseIncomplete,
        StopReason::Interrupted => ResponseCancelled,
        StopReason::Failed => ResponseFailed,
    };
    (of_session, event(of_response))
}

/// With a `response`, the event is queued only if that turn is a background response, as OpenAI does it.
/// The session of a `moorage mcp` command has no turns, and is written by a process that delivers nothing.
fn insert(session: &SessionId, response: Option<&TurnId>, event: &WebhookEvent) -> Sql {
    sql!(
        "INSERT INTO webhook_deliveries (endpoint_id, event, attempts, due_at)
         SELECT e.id, ?, 0, ? FROM sessions s JOIN webhook_endpoints e ON e.key_id = s.key_id
         WHERE s.id = ? AND s.holder IS NULL AND ? IN (SELECT value FROM json_each(e.event_types))
             AND (? IS NULL OR (SELECT is_background_response FROM turns WHERE id = ?))",
        Json(event),
        now(),
        session,
        Json(event.kind),
        response,
        response,
    )
}

/// Marks the change's new turns that are background responses.
fn mark_background_responses(change: &Change) -> impl Iterator<Item = Sql> {
    let is_background = |data: &Value| data["background"] == true;
    let responses = change.new_turns.iter().filter(move |new| new.front_data.as_ref().is_some_and(is_background));
    responses.map(|new| sql!("UPDATE turns SET is_background_response = TRUE WHERE id = ?", new.turn.id))
}
