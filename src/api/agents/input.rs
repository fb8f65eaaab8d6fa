//! The events that a client sends to a session.

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use moorage_protocol::failure::Failure;
use moorage_protocol::turn::{Decision, Message, Part};
use serde::Deserialize;
use utoipa::ToSchema;

use super::sessions::thread_of;
use super::transcript::StoredTurn;
use super::turns;
use crate::access::Caller;
use crate::api::openai::request::{ContentPart, list, parts, quote, unsupported};
use crate::api::sessions::{InPath, Session};
use crate::api::{ApiError, AppState, ErrorBody, Json};
use crate::id::SessionId;
use crate::session::SendOptions;

/// The limit on each list here: of events, of messages and of parts.
pub const MAX_ENTRIES: usize = 512;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct InputEvents {
    #[serde(deserialize_with = "list::only::<_, _, MAX_ENTRIES>")]
    events: Vec<InputEvent>,
}

/// The fields of all types are in one struct, so that a fault in one is reported with its place.
#[derive(Deserialize, ToSchema)]
pub struct InputEvent {
    /// `agent.session.input.` and then `message`, `cancel`, `tool_result` or `mcp_approval_request_result`.
    #[serde(rename = "type")]
    kind: String,
    #[serde(default, deserialize_with = "list::or_text::<_, _, MAX_ENTRIES>")]
    input: Vec<InputMessage>,
    turn_id: Option<String>,
    call_id: Option<String>,
    success: Option<bool>,
    #[serde(default, deserialize_with = "list::or_text::<_, _, MAX_ENTRIES>")]
    #[schema(schema_with = list::or_text_schema::<ContentPart>)]
    output: Vec<ContentPart>,
    error: Option<String>,
    request_id: Option<String>,
    #[schema(inline)]
    response: Option<ApprovalResponse>,
}

#[derive(Deserialize, ToSchema)]
pub struct InputMessage {
    /// Always `user`.
    role: String,
    #[serde(deserialize_with = "list::or_text::<_, _, MAX_ENTRIES>")]
    #[schema(schema_with = list::or_text_schema::<ContentPart>)]
    content: Vec<ContentPart>,
}

#[derive(Deserialize, ToSchema)]
struct ApprovalResponse {
    /// `approve`, `deny` or `cancel`.
    decision: Option<String>,
}

enum Action {
    /// Messages and results that follow one another are sent together, so that one turn has them all.
    Send(Vec<Message>),
    Cancel,
    Decide(Decision),
}

/// A request's events, all of them well formed.
#[derive(Default)]
pub struct Input {
    actions: Vec<Action>,
    /// The turn and the call that each result names.
    answered: Vec<(String, String)>,
}

impl From<String> for InputMessage {
    fn from(text: String) -> Self {
        Self { role: "user".into(), content: vec![text.into()] }
    }
}

/// Reads the user's messages in the field `at`.
pub fn messages(input: Vec<InputMessage>, at: &str) -> Result<Vec<Message>, Failure> {
    let read = |(index, message): (usize, InputMessage)| {
        let at = format!("{at}[{index}]");
        if message.role != "user" {
            return Err(Failure::invalid(format!("{at}.role"), "A session takes only the messages of a `user`."));
        }
        let parts = parts(message.content, &|field| format!("{at}.content{field}"))?;
        if parts.iter().all(|part| part.as_text().is_some_and(|text| text.trim().is_empty())) {
            return Err(Failure::invalid(format!("{at}.content"), "The message is empty."));
        }
        Ok(Message::User { parts })
    };
    input.into_iter().enumerate().map(read).collect()
}

impl Input {
    pub fn read(events: Vec<InputEvent>, caller: &Caller) -> Result<Self, Failure> {
        let mut input = Self::default();
        for (index, event) in events.into_iter().enumerate() {
            input.add(event, &format!("events[{index}]"), caller)?;
        }
        Ok(input)
    }

    fn add(&mut self, event: InputEvent, at: &str, caller: &Caller) -> Result<(), Failure> {
        let missing = |field: &str| Failure::invalid(format!("{at}.{field}"), format!("`{at}.{field}` is missing."));
        match event.kind.strip_prefix("agent.session.input.") {
            Some("message") if event.input.is_empty() => return Err(missing("input")),
            Some("message") => self.send(messages(event.input, &format!("{at}.input"))?),
            Some("cancel") => self.actions.push(Action::Cancel),
            Some("tool_result") => {
                let call_id = event.call_id.ok_or_else(|| missing("call_id"))?;
                let is_error = !event.success.ok_or_else(|| missing("success"))?;
                self.answered.push((event.turn_id.ok_or_else(|| missing("turn_id"))?, call_id.clone()));
                let mut parts = parts(event.output, &|field| format!("{at}.output{field}"))?;
                parts.extend(event.error.map(Part::text));
                self.send(vec![Message::Tool { call_id, parts, is_error }]);
            }
            Some("mcp_approval_request_result") => {
                let id = event.request_id.ok_or_else(|| missing("request_id"))?;
                let (allow, reason) = match event.response.and_then(|response| response.decision).as_deref() {
                    Some("approve") => (true, None),
                    Some("deny") => (false, None),
                    Some("cancel") => (false, Some("The request was dismissed without a decision.".into())),
                    _ => {
                        let message = "The decision must be `approve`, `deny` or `cancel`.";
                        return Err(Failure::invalid(format!("{at}.response.decision"), message));
                    }
                };
                self.actions.push(Action::Decide(Decision { id, allow, reason, by: Some(caller.name().to_owned()) }));
            }
            _ => {
                let served = "`message`, `cancel`, `tool_result` and `mcp_approval_request_result`";
                let message = format!("Events of type {} are not supported, only {served}.", quote(&event.kind));
                return Err(unsupported(format!("{at}.type"), message));
            }
        }
        Ok(())
    }

    fn send(&mut self, messages: Vec<Message>) {
        match self.actions.last_mut() {
            Some(Action::Send(earlier)) => earlier.extend(messages),
            _ => self.actions.push(Action::Send(messages)),
        }
    }

    /// For a new session, which has nothing to answer or cancel.
    pub fn into_first_messages(mut self) -> Result<Vec<Message>, Failure> {
        match self.actions.pop() {
            None => Ok(Vec::new()),
            Some(Action::Send(messages)) if self.actions.is_empty() && self.answered.is_empty() => Ok(messages),
            Some(_) => Err(Failure::invalid("events", "A new session's events can only be messages.")),
        }
    }

    /// Whether a call is still open is for the session to say, since it knows a repeated request by its key.
    fn check_calls(&self, turns: &[StoredTurn]) -> Result<(), Failure> {
        for (turn_id, call_id) in &self.answered {
            let spans = turns.iter().filter(|turn| turn.view.id.as_str() == turn_id).flat_map(|turn| &turn.spans);
            if !spans.flat_map(|span| span.turn.open_calls()).any(|call| call.id == *call_id) {
                let message = format!("The turn {} has made no call {}.", quote(turn_id), quote(call_id));
                return Err(Failure::invalid("events", message));
            }
        }
        Ok(())
    }

    async fn deliver(
        self,
        state: AppState,
        caller: Caller,
        id: SessionId,
        key: Option<blake3::Hash>,
    ) -> Result<(), Failure> {
        let _lock = state.lock_for_update(id.as_str()).await?;
        let sessions = &state.sessions;
        let session = sessions.get(&id).await?;
        let turns = turns::stored(&state, &thread_of(&state, &session).await?).await?;
        self.check_calls(&turns)?;
        // A turn that another front has started, or that outlived a gateway, may have failed on the results of calls.
        // The session then waits for those again, but this client does not.
        let last = turns.last().filter(|turn| turn.view.is_over()).and_then(|turn| turn.spans.last());
        if self.answered.is_empty()
            && last.is_some_and(|last| last.turn.number == session.status.turns)
            && !sessions.open_calls(&session).await?.is_empty()
        {
            sessions.give_up_calls(&session.id).await?;
        }
        let key_of = |index: usize| key.map(|key| format!("{key} {index}"));
        // A repeated request must not cancel the turn that its own message has started.
        let mut done = 0;
        for (index, action) in self.actions.iter().enumerate().skip(1) {
            if let (Action::Send(_), Some(key)) = (action, key_of(index))
                && sessions.has_message(&session.id, &key).await?
            {
                done = index;
            }
        }
        for (index, action) in self.actions.into_iter().enumerate().skip(done) {
            match action {
                Action::Send(messages) => {
                    let options = SendOptions { idempotency_key: key_of(index) };
                    sessions.send_message(&caller, &session, messages, options).await?;
                }
                Action::Cancel => _ = sessions.cancel_all(&session.id).await?,
                Action::Decide(decision) => sessions.decide(&session.id, &decision).await?,
            }
        }
        Ok(())
    }
}

/// Send a session messages, the results of functions, decisions or a cancellation
///
/// The answer comes once they are stored. They take effect in order, up to the first that fails.
#[utoipa::path(post, path = "/v1/agents/sessions/{id}/events", tag = "Agents", request_body = InputEvents,
    params(InPath, ("Idempotency-Key" = Option<String>, Header, description = "Keeps a repeated request from sending a message or a result twice")),
    responses((status = 202), (status = "default", body = ErrorBody)))]
pub async fn send_agent_events(
    State(state): State<AppState>,
    caller: Caller,
    Session(session): Session,
    headers: HeaderMap,
    Json(InputEvents { events }): Json<InputEvents>,
) -> Result<StatusCode, ApiError> {
    if events.is_empty() {
        return Err(Failure::invalid("events", "`events` is empty.").into());
    }
    let key = headers.get("idempotency-key").filter(|key| !key.is_empty()).map(|key| blake3::hash(key.as_bytes()));
    let input = Input::read(events, &caller)?;
    state.sessions.run_to_end(input.deliver(state.clone(), caller, session.id, key)).await?;
    Ok(StatusCode::ACCEPTED)
}
