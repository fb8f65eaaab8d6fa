//! Tool calls that wait for approval. A call that is not explicitly allowed in time is denied.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use moorage_protocol::turn::{Approval, Decision, Event, ToolCall};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::journal::Journal;
use super::reply::{clip, clip_input};

const MAX_WAITING: usize = 64;
const TURN_OVER: &str = "The turn ended before anyone allowed this call.";

#[derive(Clone, Default)]
pub struct Approvals {
    /// None between turns.
    turn: Arc<Mutex<Option<Turn>>>,
    /// The calls that wait, oldest first, for the live terminal.
    shown: watch::Sender<Vec<Approval>>,
}

struct Turn {
    journal: Journal,
    halt: CancellationToken,
    /// How long a call waits for a decision. None if calls need no approval.
    limit: Option<Duration>,
    waiting: HashMap<String, oneshot::Sender<Decision>>,
    allowed_any: bool,
    /// The calls in the model's last answer that no MCP server has asked about.
    calls: Vec<ToolCall>,
}

impl Approvals {
    pub fn open_turn(&self, journal: Journal, halt: CancellationToken, limit: Option<Duration>) {
        *self.turn.lock() =
            Some(Turn { journal, halt, limit, waiting: HashMap::new(), allowed_any: false, calls: Vec::new() });
    }

    /// Whether a turn is open whose calls need no approval.
    pub fn allows_all(&self) -> bool {
        self.turn.lock().as_ref().is_some_and(|turn| turn.limit.is_none())
    }

    pub fn waiting(&self) -> watch::Receiver<Vec<Approval>> {
        self.shown.subscribe()
    }

    /// Denies the calls that are still waiting. Returns true if the turn required approvals and no call was allowed.
    pub fn close_turn(&self) -> bool {
        let Some(turn) = self.turn.lock().take() else { return false };
        self.shown.send_if_modified(|calls| !std::mem::take(calls).is_empty());
        for id in turn.waiting.into_keys() {
            turn.journal.push(Event::Decision(denial(id, TURN_OVER)));
        }
        turn.limit.is_some() && !turn.allowed_any
    }

    /// Waits for the decision on a call of one of the agent's own tools. The error is the reason to give the agent. The
    /// call is denied if the turn is halted.
    pub async fn ask(&self, call_id: Option<&str>, name: &str, input: Value) -> Result<(), String> {
        let Some(limit) = self.turn.lock().as_ref().ok_or(TURN_OVER)?.limit else { return Ok(()) };
        self.ask_within(call_id, name, input, limit).await
    }

    /// The same for a call that needs approval even if the turn's other calls do not.
    pub async fn ask_within(
        &self,
        call_id: Option<&str>,
        name: &str,
        input: Value,
        limit: Duration,
    ) -> Result<(), String> {
        let id = format!("appr_{}", uuid::Uuid::new_v4().simple());
        let (sender, decided) = oneshot::channel();
        let halt = {
            let mut turn = self.turn.lock();
            let turn = turn.as_mut().ok_or(TURN_OVER)?;
            if turn.waiting.len() == MAX_WAITING {
                return Err("Too many calls wait to be allowed.".into());
            }
            // A person must see the whole input to approve it, so an input that would be truncated is denied.
            let (input, true) = clip_input(input) else {
                return Err("This call's input is too large to be shown for approval. Make it smaller.".into());
            };
            turn.waiting.insert(id.clone(), sender);
            let call = Approval { id: id.clone(), call_id: call_id.map(clip), name: clip(name), input };
            turn.journal.push(Event::Approval(call.clone()));
            self.shown.send_modify(|calls| calls.push(call));
            turn.halt.clone()
        };
        let reason = tokio::select! {
            biased;
            decision = decided => return match decision.map_err(|_| TURN_OVER)? {
                Decision { allow: true, .. } => Ok(()),
                Decision { reason, .. } => Err(reason.unwrap_or_else(|| "The user denied this call.".into())),
            },
            () = halt.cancelled() => TURN_OVER,
            () = tokio::time::sleep(limit) => "Nobody allowed this call in time.",
        };
        self.decide(denial(id, reason));
        Err(reason.into())
    }

    /// Notes the calls that the agent is about to make.
    pub fn expect_calls(&self, calls: Vec<ToolCall>) {
        if let Some(turn) = self.turn.lock().as_mut() {
            turn.calls = calls;
        }
    }

    /// The id of the expected call that has reached an MCP server. MCP has no field for it, and each agent puts its own
    /// prefix and punctuation in a tool's name.
    pub fn claim_call(&self, tool: &str, input: &Value) -> Option<String> {
        let letters = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric(), "");
        let is_same = |call: &ToolCall| {
            letters(&call.name).ends_with(&letters(tool))
                && serde_json::from_str::<Value>(&call.arguments).is_ok_and(|arguments| arguments == *input)
        };
        let mut turn = self.turn.lock();
        let calls = &mut turn.as_mut()?.calls;
        let index = calls.iter().position(is_same)?;
        Some(calls.remove(index).id)
    }

    /// Records that a tool has run. This is for agents that decide for themselves which calls need approval.
    pub fn ran(&self) {
        self.turn.lock().iter_mut().for_each(|turn| turn.allowed_any = true);
    }

    /// Delivers a decision. Returns false if no such approval is waiting.
    pub fn decide(&self, mut decision: Decision) -> bool {
        let mut turn = self.turn.lock();
        let Some((waiter, turn)) = turn.as_mut().and_then(|turn| Some((turn.waiting.remove(&decision.id)?, turn)))
        else {
            return false;
        };
        decision.reason = decision.reason.as_deref().filter(|reason| !reason.trim().is_empty()).map(clip);
        turn.allowed_any |= decision.allow;
        self.shown.send_modify(|calls| calls.retain(|call| call.id != decision.id));
        turn.journal.push(Event::Decision(decision.clone()));
        let _ = waiter.send(decision);
        true
    }
}

fn denial(id: String, reason: &str) -> Decision {
    Decision { id, allow: false, reason: Some(reason.to_owned()), by: None }
}
