//! Turns a session's events into the turns, items and events of the Agents API. There is no I/O here.
//!
//! The result depends only on the events since the turn began. So a stream and a list agree, and each thing has the
//! same [`Position`] whenever it is read.

mod action;
mod item;
mod output;
#[cfg(test)]
mod tests;
mod turn;

use std::collections::HashMap;

pub use action::{RequiredAction, SessionStatus};
pub use item::{Item, Position, output_text};
use item::{ItemStatus, Kind, input_content, server_and_tool};
use moorage_protocol::delegation::{DelegationAction, DelegationEvent};
use moorage_protocol::failure::Code;
use moorage_protocol::id::TurnId;
use moorage_protocol::turn::{Approval, Event, Outcome, Part, StopReason};
use output::Output;
use serde_json::{Value, json};
pub use turn::{AgentTurn, StoredTurn, TurnStatus};

use crate::id::SessionId;
use crate::store::EventRecord;

/// A session keeps track of no more.
const MAX_APPROVALS: usize = 64;
/// The tools of a coordinator that have items of their own, which are made from what the gateway has recorded.
const SUBAGENT_TOOLS: [&str; 5] = ["start", "send", "wait", "interrupt", "stop"];

/// Whose turns these are: a session's own, or those of one of its subagents.
#[derive(Clone)]
pub struct Thread {
    /// The session that the client has asked for.
    pub root: SessionId,
    /// The session that has the events.
    pub session: SessionId,
    pub agent_id: String,
}

/// One event of a stream. The first two kinds lack their snapshots, which are not in the log.
pub enum Update {
    Status(SessionStatus, Vec<RequiredAction>),
    /// The event's type, and the subagent's id.
    Subagent(&'static str, String),
    ItemAdded(Item),
    ItemDone(Item),
    /// The event's type, and its fields.
    Other(&'static str, Value),
}

pub struct Transcript {
    thread: Thread,
    turn: Option<OpenTurn>,
}

struct OpenTurn {
    view: AgentTurn,
    output: Output,
    /// The ids of the function calls that it has last waited for.
    calls: Vec<String>,
    approvals: Vec<Approval>,
    /// Calls of [`SUBAGENT_TOOLS`]. One is shown only if it is refused, since then nothing else tells of it.
    unshown: HashMap<String, Kind>,
}

impl Transcript {
    /// It must be given a turn's events from that turn's start.
    pub fn new(thread: Thread) -> Self {
        Self { thread, turn: None }
    }

    /// `parts` are those of the message that the event stands for, if it has more than text.
    pub fn apply(&mut self, record: EventRecord, parts: Option<Vec<Part>>) -> Vec<Update> {
        let about_session = session_update(&record.event);
        let Some(id) = record.turn_id.as_ref().filter(|_| !record.is_deleted()) else {
            return Vec::from_iter(about_session);
        };
        let turn = self.turn.get_or_insert_with(|| OpenTurn::new(&self.thread, id, record.created_at));
        turn.output.move_to(record.number);
        if turn.view.status == TurnStatus::Waiting && record.event == Event::calls_given_up() {
            turn.end(&Outcome::new(StopReason::Interrupted), record.created_at);
        } else {
            turn.run();
            turn.apply(&self.thread, record.event, parts, record.created_at);
        }
        let mut updates = std::mem::take(&mut turn.output.updates);
        updates.extend(about_session);
        self.turn.take_if(|turn| turn.view.is_over());
        updates
    }

    /// The items whose text has grown since they were added.
    pub fn growing(&self) -> impl Iterator<Item = Item> {
        self.turn.iter().flat_map(|turn| turn.output.growing())
    }
}

/// These can also come between turns.
fn session_update(event: &Event) -> Option<Update> {
    match event {
        Event::Budget { percent, cap } => {
            let spend_control = json!({"currency": "usd", "limit": cap.cents()});
            let fields = json!({"threshold_percentage": percent, "spend_control": spend_control});
            Some(Update::Other("agent.session.budget_consumed_percentage", fields))
        }
        Event::Delegation(DelegationEvent { action, delegates, .. }) => {
            let kind = match action {
                DelegationAction::Started => "agent.session.subagent.created",
                DelegationAction::Resumed => "agent.session.subagent.active",
                DelegationAction::Stopped => "agent.session.subagent.closed",
                _ => return None,
            };
            Some(Update::Subagent(kind, delegates.first()?.clone()))
        }
        _ => None,
    }
}

impl OpenTurn {
    fn new(thread: &Thread, id: &TurnId, now: i64) -> Self {
        let mut turn = Self {
            view: AgentTurn::new(thread, id.clone(), now),
            output: Output::new(thread.session.clone(), id.clone()),
            calls: Vec::new(),
            approvals: Vec::new(),
            unshown: HashMap::new(),
        };
        turn.announce("agent.session.turn.created");
        turn
    }

    fn run(&mut self) {
        let before = self.view.status;
        self.view.run();
        if before != TurnStatus::InProgress {
            self.output.updates.push(Update::Status(SessionStatus::InProgress, Vec::new()));
        }
        if before == TurnStatus::Queued {
            self.announce("agent.session.turn.in_progress");
        }
    }

    fn announce(&mut self, kind: &'static str) {
        let mut fields = json!({"turn_id": self.view.id, "turn": self.view});
        if self.view.is_over() {
            fields["usage"] = json!(self.view.usage);
        }
        self.output.updates.push(Update::Other(kind, fields));
    }

    fn apply(&mut self, thread: &Thread, event: Event, parts: Option<Vec<Part>>, now: i64) {
        match event {
            Event::User { text, .. } => {
                let content = input_content(parts.unwrap_or_else(|| vec![Part::text(text)]));
                self.output.input(Kind::Message { role: "user", content, phase: None }, ItemStatus::Completed);
            }
            Event::Text { text } => self.output.text(&text),
            Event::Reasoning { text } => self.output.reasoning(&text),
            Event::Retract { bytes } => self.output.retract(bytes),
            Event::ToolCall { id, name, input } => match server_and_tool(&name) {
                ("delegates", tool) if SUBAGENT_TOOLS.contains(&tool) => {
                    self.unshown.insert(id, Kind::own_call(&name, input));
                }
                _ => self.output.call(id, Kind::own_call(&name, input), now),
            },
            Event::ToolResult { id, text, is_error } if self.calls.contains(&id) => {
                self.calls.retain(|call| *call != id);
                let (output, error, status) = match parts {
                    _ if is_error => (None, Some(text), ItemStatus::Failed),
                    Some(parts) => (Some(input_content(parts).into()), None, ItemStatus::Completed),
                    None => (Some(text.into()), None, ItemStatus::Completed),
                };
                self.output.input(Kind::FunctionCallOutput { call_id: id, output, error }, status);
            }
            Event::ToolResult { id, text, is_error } => {
                if let Some(refused) = self.unshown.remove(&id).filter(|_| is_error) {
                    self.output.call(id.clone(), refused, now);
                }
                self.output.result(&id, text, is_error, now);
            }
            Event::Approval(approval) if self.approvals.len() < MAX_APPROVALS => {
                self.approvals.push(approval);
                self.show_approvals();
            }
            Event::Decision(decision) if self.approvals.iter().any(|approval| approval.id == decision.id) => {
                self.approvals.retain(|approval| approval.id != decision.id);
                self.show_approvals();
            }
            Event::Delegation(delegation) => self.delegate(thread, delegation, now),
            Event::Result(outcome) => self.end(&outcome, now),
            _ => {}
        }
    }

    fn show_approvals(&mut self) {
        let actions = Vec::from_iter(self.approvals.iter().map(|it| RequiredAction::approval(&self.view.id, it)));
        let status = if actions.is_empty() { SessionStatus::InProgress } else { SessionStatus::RequiresAction };
        self.output.updates.push(Update::Status(status, actions));
    }

    fn delegate(&mut self, thread: &Thread, event: DelegationEvent, now: i64) {
        let DelegationEvent { call, action, delegates, text } = event;
        let sender_agent_id = thread.agent_id.clone();
        let recipient_agent_id = delegates.first().cloned().unwrap_or_default();
        let content = Vec::from_iter(text.as_deref().map(output_text));
        let wait = format!("wait {call}");
        let kind = match action {
            DelegationAction::Started => Kind::CreateSubagentCall { agent_id: sender_agent_id, content },
            DelegationAction::Sent => Kind::SendSubagentInputCall { sender_agent_id, recipient_agent_id, content },
            DelegationAction::Resumed => Kind::ResumeSubagentCall { sender_agent_id, recipient_agent_id },
            DelegationAction::Interrupted => Kind::InterruptSubagentCall { sender_agent_id, recipient_agent_id },
            DelegationAction::Stopped => Kind::CloseSubagentCall { sender_agent_id, recipient_agent_id },
            DelegationAction::Waiting => {
                let kind = Kind::WaitForSubagentsCall { sender_agent_id, recipient_agent_ids: delegates };
                return self.output.call(wait, kind, now);
            }
            DelegationAction::Waited => return self.output.result(&wait, String::new(), false, now),
            DelegationAction::Merged | DelegationAction::Unknown => return,
        };
        self.output.whole_call(kind);
    }

    /// The SDKs' helpers take the answer from the messages that are complete and no commentary. They run a function
    /// when its item is added, and stop at the first `idle` or `budget_reached` after the turn's end.
    fn end(&mut self, outcome: &Outcome, now: i64) {
        self.view.take_outcome(outcome, now);
        self.approvals.clear();
        let (kind, status, phase) = match self.view.status {
            TurnStatus::Waiting => return self.wait_for_calls(outcome),
            TurnStatus::Completed => ("agent.session.turn.completed", ItemStatus::Completed, Some("final_answer")),
            TurnStatus::Cancelled => ("agent.session.turn.cancelled", ItemStatus::Incomplete, None),
            _ => ("agent.session.turn.failed", ItemStatus::Incomplete, None),
        };
        self.output.close(status, phase);
        if let Some(error) = &self.view.error {
            let error = json!({"type": "turn_error", "code": error.code, "message": error.message, "param": null});
            self.output.updates.push(Update::Other("error", json!({"error": error})));
        }
        self.announce(kind);
        let is_capped = outcome.error.as_ref().is_some_and(|error| error.code == Code::SessionBudgetExceeded);
        let status = if is_capped { SessionStatus::BudgetReached } else { SessionStatus::Idle };
        self.output.updates.push(Update::Status(status, Vec::new()));
    }

    fn wait_for_calls(&mut self, outcome: &Outcome) {
        self.output.close(ItemStatus::Completed, Some("commentary"));
        self.calls = outcome.calls.iter().map(|call| call.id.clone()).collect();
        for call in &outcome.calls {
            let (call_id, name) = (call.id.clone(), call.name.clone());
            self.output.whole_call(Kind::FunctionCall { call_id, name, arguments: action::arguments(call) });
        }
        let actions = outcome.calls.iter().map(|call| RequiredAction::call(&self.view.id, call)).collect();
        self.output.updates.push(Update::Status(SessionStatus::RequiresAction, actions));
    }
}
