//! The spans of a session's turns and of the starts of its sandboxes, from what its machine takes in and puts out.

use std::collections::VecDeque;
use std::time::SystemTime;

use moorage_protocol::id::TurnId;

use super::machine::{Effect, Input, Machine};
use crate::id::SessionId;
use crate::telemetry::{self, Kind, Span, TraceContext, TurnSpan};

/// A submission that is refused is never claimed by a turn.
const MAX_SUBMISSIONS: usize = 16;

#[derive(Default)]
pub struct SessionTrace {
    submissions: VecDeque<(TurnId, TraceContext, SystemTime)>,
    /// The request of the newest message, which may start a turn.
    message: Option<TraceContext>,
    turn: Option<(TurnId, TurnSpan)>,
    starting_since: Option<SystemTime>,
    preparing_since: Option<SystemTime>,
}

impl SessionTrace {
    /// `None` if no traces are sent.
    pub fn new_if_enabled() -> Option<Box<Self>> {
        telemetry::is_enabled().then(Box::default)
    }

    pub fn on_input(&mut self, session: &SessionId, input: &Input) {
        let (name, since, has_failed) = match input {
            Input::Submit(submission) => {
                self.submissions.truncate(MAX_SUBMISSIONS - 1);
                let parent = submission.request.trace.clone();
                return self.submissions.push_front((submission.id.clone(), parent, SystemTime::now()));
            }
            Input::Message(message) => {
                self.message = Some(message.trace.clone());
                return;
            }
            Input::Connected(_) => ("start_sandbox", self.starting_since.take(), false),
            Input::Exited(_) => ("start_sandbox", self.starting_since.take(), true),
            Input::Prepared(result) => ("prepare_workspace", self.preparing_since.take(), result.is_err()),
            _ => return,
        };
        // These spans are made at their end, since the turn that waits for one may have come after its start.
        if let Some(since) = since {
            let parent = self.turn.as_ref().map(|(_, turn)| turn.context()).unwrap_or_default();
            let mut span = Span::start(&parent, Kind::Internal, name.to_owned(), since);
            span.set_text("gen_ai.conversation.id", session.as_str());
            if has_failed {
                span.fail("sandbox_unavailable");
            }
        }
    }

    pub fn on_effect(&mut self, effect: &Effect) {
        match effect {
            Effect::StartSandbox { .. } => self.starting_since = Some(SystemTime::now()),
            Effect::Prepare { .. } => self.preparing_since = Some(SystemTime::now()),
            Effect::StopSandbox { .. } => (self.starting_since, self.preparing_since) = (None, None),
            Effect::Publish(records) => {
                if let Some((_, turn)) = &mut self.turn {
                    records.iter().for_each(|record| turn.observe(&record.event));
                }
            }
            Effect::TurnEnded(ended) => {
                if let Some(((_, turn), outcome)) = self.turn.take().zip(ended.outcome.as_ref()) {
                    turn.end(outcome);
                }
            }
            _ => {}
        }
    }

    /// Starts the span of the machine's turn, if that is new.
    pub fn follow(&mut self, machine: &Machine) {
        let Some(turn) = machine.active_turn() else { return };
        if self.turn.as_ref().is_some_and(|(id, _)| *id == turn.id) {
            return;
        }
        self.turn = None;
        let submitted = self.submissions.iter().position(|(id, ..)| *id == turn.id);
        let (parent, time) = match submitted.and_then(|index| self.submissions.remove(index)) {
            Some((_, parent, time)) => (parent, time),
            None => (self.message.take().unwrap_or_default(), SystemTime::now()),
        };
        self.turn = Some((turn.id.clone(), TurnSpan::start(&parent, &machine.state().session, turn, time)));
    }
}
