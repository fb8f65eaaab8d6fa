//! A turn from its acceptance to its end.

use std::sync::Arc;
use std::time::Duration;

use moorage_protocol::exit::Exit;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::files::FilePath;
use moorage_protocol::id::{TurnId, is_safe_in_url};
use moorage_protocol::place;
use moorage_protocol::turn::{Approval, Event, MAX_OUTPUTS, Outcome, StopReason, Usage};
use moorage_protocol::wire::{Hello, JournalEntry};
use tokio::time::Instant;

use super::state::as_failure;
use super::writes::Commit;
use super::{Effect, Machine, Phase, RETRY_WAIT, Responder, SlotClass, TurnStart, respond};
use crate::config::Config;
use crate::session::request::Delivery;
use crate::session::{errors, profile};
use crate::store::{Turn, TurnState};

/// The most that one turn may put in the runner's journal.
const MAX_TURN_BYTES: usize = 128 << 20;
const MAX_APPROVALS: usize = 64;
/// Each one is also an event for every webhook endpoint of the key.
const MAX_APPROVALS_PER_TURN: usize = 2000;
/// How long a runner has to end an interrupted turn, before it loses its sandbox.
const INTERRUPT_PATIENCE: Duration = Duration::from_secs(8);
/// A turn that has waited this long for a slot or for files tells its client why.
const EXPLAIN_WAIT_AFTER: Duration = Duration::from_secs(5);

pub struct ActiveTurn {
    pub(super) row: Turn,
    delivery: Delivery,
    /// What the runner must be sent, until it has shown that it has the turn.
    start: Option<Arc<TurnStart>>,
    /// Whether the turn may have reached the runner.
    pub(super) is_sent: bool,
    /// Whether the files are ready for it, and the checkpoint that it starts from is recorded.
    pub(super) has_files: bool,
    /// The earlier turn from which it goes on, and the head that it replaces.
    pub(super) rewinds_to: Option<(TurnId, Option<TurnId>)>,
    /// Whether another choice of its request has asked for a slot before it.
    pub(super) follows_sibling: bool,
    /// Whether a message has reached it while it ran.
    pub(super) is_steered: bool,
    /// Whether the messages that have started it wait again after its end.
    pub(super) returns_messages: bool,
    told: Told,
    interruption: Option<Interruption>,
    /// Those who have asked for the interruption, and wait for the end.
    pub(super) interrupters: Vec<Responder<bool>>,
    approvals: Vec<Approval>,
    reply: String,
    usage: Usage,
    /// Whether messages have started it with the results of the client's tools.
    pub(super) has_results: bool,
    outputs: usize,
    approvals_asked: usize,
    journal_bytes: usize,
    accepted_at: Instant,
    has_explained_wait: bool,
    deadline: Instant,
    /// Since when it has been waiting for approvals. That time does not count against `turn_timeout`.
    paused_at: Option<Instant>,
    clients: usize,
    /// When its last client disconnected.
    client_gone_at: Option<Instant>,
}

/// What the runner has been told about the turn over the present link.
#[derive(Clone, Copy, PartialEq)]
enum Told {
    Nothing,
    ToRun,
    ToStop,
}

struct Interruption {
    /// Set if the turn has failed, and was not merely cancelled.
    cause: Option<Failure>,
    since: Instant,
}

impl ActiveTurn {
    /// A turn without a `start` is one that the runner has already.
    pub fn new(row: Turn, delivery: Delivery, start: Option<TurnStart>, config: &Config, now: Instant) -> Self {
        Self {
            is_sent: start.is_none() && row.state == TurnState::Running,
            has_files: start.is_none(),
            rewinds_to: None,
            follows_sibling: false,
            start: start.map(Arc::new),
            row,
            delivery,
            is_steered: false,
            returns_messages: false,
            told: Told::Nothing,
            interruption: None,
            interrupters: Vec::new(),
            approvals: Vec::new(),
            reply: String::new(),
            usage: Usage::default(),
            has_results: false,
            outputs: 0,
            approvals_asked: 0,
            journal_bytes: 0,
            accepted_at: now,
            has_explained_wait: false,
            deadline: now + config.sessions.turn_timeout,
            paused_at: None,
            clients: 1,
            client_gone_at: None,
        }
    }

    /// Takes account of one of the turn's events.
    pub fn apply(&mut self, event: &Event, now: Instant) {
        event.apply_to(&mut self.reply);
        self.approvals_asked += usize::from(matches!(event, Event::Approval(_)));
        match event {
            Event::User { message_id: Some(_), .. } => self.is_steered = true,
            Event::Usage(usage) => self.usage += *usage,
            Event::Output { .. } => self.outputs += 1,
            Event::Approval(approval) if self.approvals.len() < MAX_APPROVALS => {
                self.approvals.push(approval.clone());
                self.paused_at.get_or_insert(now);
            }
            Event::Decision(decision) => {
                self.approvals.retain(|approval| approval.id != decision.id);
                if let Some(since) = self.paused_at.take_if(|_| self.approvals.is_empty()) {
                    self.deadline += now - since;
                }
            }
            _ => {}
        }
    }

    pub(super) fn approvals(&self) -> Vec<Approval> {
        self.approvals.clone()
    }

    pub(super) fn awaits_approval(&self) -> bool {
        !self.approvals.is_empty()
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.interruption.is_some()
    }

    /// The first cause counts.
    pub(super) fn interrupt(&mut self, cause: Option<Failure>, now: Instant) {
        let interruption = self.interruption.get_or_insert(Interruption { cause: None, since: now });
        interruption.cause = interruption.cause.take().or(cause);
    }

    /// The reply, if the client's history goes on from a turn that has ended like this.
    pub(super) fn reply_for_history(&self, outcome: &Outcome) -> Option<&str> {
        let has_reply = match outcome.stop_reason {
            StopReason::Failed => false,
            StopReason::Interrupted => self.delivery != Delivery::Whole && !self.reply.trim().is_empty(),
            _ => true,
        };
        has_reply.then_some(&self.reply)
    }

    /// The time that it has waited does not count against `turn_timeout`.
    pub(super) fn begin_running(&mut self, config: &Config, now: Instant) {
        self.row.state = TurnState::Running;
        self.deadline = now + config.sessions.turn_timeout;
    }

    pub(super) fn take_new_link(&mut self, hello: &Hello) {
        // Otherwise its attachments would be loaded again, and could fail a turn that is running.
        self.start.take_if(|_| self.is_sent && hello.knows(&self.row.id));
        self.told = Told::Nothing;
    }

    /// Whether an earlier gateway may have sent it, and the runner has not confirmed that.
    pub(super) fn is_unconfirmed_adoption(&self) -> bool {
        self.start.is_none() && self.journal_bytes == 0 && self.row.runner_turn_id.is_none()
    }

    /// When it is interrupted for lack of a client.
    fn abandoned_at(&self, config: &Config) -> Option<Instant> {
        let grace = match self.delivery {
            Delivery::Stream => config.sessions.disconnect_grace,
            Delivery::Whole => RETRY_WAIT,
            Delivery::Background => return None,
        };
        Some(self.client_gone_at? + grace)
    }

    /// When it stops waiting for a slot. A background turn waits for as long as a turn may take, and so does a choice
    /// whose sibling may hold the slot.
    fn slot_deadline(&self, config: &Config) -> Option<Instant> {
        let has_deadline = self.delivery != Delivery::Background && !self.follows_sibling;
        has_deadline.then(|| self.accepted_at + config.sessions.queue_timeout)
    }

    fn explanation_due(&self) -> Option<Instant> {
        let is_waiting = self.row.state != TurnState::Running && !self.has_explained_wait;
        is_waiting.then(|| self.accepted_at + EXPLAIN_WAIT_AFTER)
    }
}

impl Machine {
    pub(super) fn count_client(&mut self, id: &TurnId, change: isize) {
        if let Some(turn) = self.turn.as_mut().filter(|turn| turn.row.id == *id) {
            turn.clients = turn.clients.saturating_add_signed(change);
            turn.client_gone_at = (turn.clients == 0).then_some(self.now.instant);
        }
    }

    pub(super) fn request_interrupt(&mut self, id: Option<&TurnId>, responder: Responder<bool>) {
        match self.turn.as_mut().filter(|turn| id.is_none_or(|id| turn.row.id == *id)) {
            Some(turn) => {
                turn.interrupt(None, self.now.instant);
                turn.interrupters.push(responder);
            }
            None => respond(responder, Ok(false)),
        }
    }

    /// The furthest state that a turn can be in now.
    pub(super) fn reachable_turn_state(&self) -> TurnState {
        if !self.slots.is_live() || (self.phase == Phase::Stopping && self.prepared.is_none()) {
            TurnState::Queued
        } else if self.preparation.is_some() {
            TurnState::Preparing
        } else {
            TurnState::Running
        }
    }

    /// Interrupts the turn if there is a reason to, and ends it if the runner will not.
    pub(super) fn check_turn(&mut self) {
        let now = self.now.instant;
        let failure = self.turn_failure();
        let Some(turn) = &mut self.turn else { return };
        let abandoned_at = turn.abandoned_at(&self.config);
        // A client that has gone does not keep the next one waiting.
        let is_abandoned = abandoned_at.is_some_and(|time| time <= now || !self.submissions.is_empty());
        if failure.is_some() || is_abandoned || self.teardown.is_some() {
            turn.interrupt(failure, now);
        }
        let Some(interruption) = &turn.interruption else { return };
        let is_ignored = interruption.since + INTERRUPT_PATIENCE <= now;
        let is_sent = turn.is_sent;
        match self.phase {
            // A stop can take long if it saves files, and a turn that the sandbox never had need not see its end.
            Phase::Stopping if is_sent || !is_ignored => {}
            Phase::Stopped => self.cut_turn_short(),
            _ if !is_sent => self.cut_turn_short(),
            _ if is_ignored => self.stop_sandbox(false),
            _ => {}
        }
    }

    /// Why the turn, if it has not been interrupted already, must fail now.
    fn turn_failure(&mut self) -> Option<Failure> {
        let now = self.now.instant;
        let turn = self.turn.as_ref().filter(|turn| !turn.is_interrupted())?;
        if turn.paused_at.is_none() && turn.deadline <= now {
            let limit = humantime::format_duration(self.config.sessions.turn_timeout);
            return Some(Failure::new(
                Code::TurnTimeout,
                format!("The turn was ended after {limit}, its `turn_timeout`."),
            ));
        }
        if self.is_closing && turn.row.state != TurnState::Running {
            return Some(errors::shutting_down());
        }
        if self.writes.is_overflowing() {
            let message = "The turn was ended because the gateway cannot store it. Its disk may be full.";
            return Some(Failure::new(Code::StorageFull, message));
        }
        if !turn.is_sent
            && (self.phase == Phase::Stopped || self.has_failed_preparation())
            && let Err(failure) = self.check_can_run()
        {
            return Some(failure);
        }
        self.slots.refusal(SlotClass::Live, turn.slot_deadline(&self.config), now)
    }

    /// Moves a turn that is not interrupted towards the runner, and passes an interruption on.
    pub(super) fn advance_turn(&mut self) {
        let reachable = self.reachable_turn_state();
        let Some(turn) = &mut self.turn else { return };
        if turn.row.state != TurnState::Running {
            if turn.is_interrupted() {
                return;
            }
            if reachable == TurnState::Running {
                return self.writes.request_commit(Commit::Run);
            }
            if turn.row.state != reachable {
                turn.row.state = reachable;
                self.state.update_turn(&turn.row);
            }
            if turn.explanation_due().is_some_and(|time| time <= self.now.instant) {
                turn.has_explained_wait = true;
                self.state.record(Some(&turn.row), wait_explanation(reachable), self.now.unix_ms);
            }
            return;
        }
        if self.phase != Phase::Ready || !self.slots.is_live() || !turn.has_files {
            return;
        }
        if turn.told == Told::Nothing {
            turn.told = Told::ToRun;
            turn.is_sent = true;
            self.inbox.offered.clear();
            self.effects.push(Effect::Dispatch { turn: turn.row.runner_id().clone(), start: turn.start.clone() });
        }
        if turn.told == Told::ToRun && turn.is_interrupted() {
            turn.told = Told::ToStop;
            self.effects.push(Effect::Interrupt);
        }
        if turn.told == Told::ToRun {
            self.offer_messages();
        }
    }

    pub(super) fn turn_deadline(&self) -> Option<Instant> {
        let turn = self.turn.as_ref()?;
        if let Some(interruption) = &turn.interruption {
            return (self.phase != Phase::Stopping || !turn.is_sent).then(|| interruption.since + INTERRUPT_PATIENCE);
        }
        let time_limit = turn.paused_at.is_none().then_some(turn.deadline);
        let for_slot = turn.slot_deadline(&self.config).and_then(|until| self.slots.deadline(SlotClass::Live, until));
        [time_limit, for_slot, turn.abandoned_at(&self.config), turn.explanation_due()].into_iter().flatten().min()
    }

    pub(super) fn dispatch_failed(&mut self, id: &TurnId, failure: Failure) {
        if self.turn.as_ref().is_some_and(|turn| turn.row.runner_id() == id) {
            let is_interrupted = failure.code == Code::TurnInterrupted;
            self.end_turn(if is_interrupted {
                Outcome::new(StopReason::Interrupted)
            } else {
                Outcome::failed(failure)
            });
        }
    }

    pub(super) fn read_entry(&mut self, entry: JournalEntry, bytes: usize) {
        let is_of_turn = self.turn.as_ref().is_some_and(|turn| entry.turn.as_ref() == Some(turn.row.runner_id()));
        let status = &mut self.state.session.status;
        status.journal = entry.number as i64;
        if let Event::AgentExit { code, signal, reason } = &entry.event {
            status.exit = Some(Exit { code: *code, signal: *signal, reason: reason.clone() });
        }
        match entry.event {
            event if is_of_turn => self.read_turn_event(event, bytes),
            event @ (Event::System { .. } | Event::Usage(_) | Event::AgentExit { .. }) => {
                self.record_between_turns(event, bytes);
            }
            _ => {}
        }
    }

    fn read_turn_event(&mut self, event: Event, bytes: usize) {
        self.confirm_input();
        let may_ask = || profile::has_approvals(&self.config, &self.state.session);
        let Some(turn) = &mut self.turn else { return };
        turn.start = None;
        turn.journal_bytes += bytes;
        match event {
            Event::User { message_id: Some(id), .. } => self.record_steering(&id),
            // The gateway vouches for a turn's input and its approvals, whatever the sandbox says.
            Event::User { .. } | Event::Unknown => {}
            Event::Approval(approval) if !may_ask() || !is_safe_in_url(&approval.id) => {}
            Event::Approval(_) if turn.approvals_asked == MAX_APPROVALS_PER_TURN => {
                let message = "The turn was ended because it asked for more than 2,000 approvals.";
                turn.interrupt(Some(Failure::new(Code::OutputTooLarge, message)), self.now.instant);
            }
            // The files of a session that is deleted after its turn cannot be fetched.
            Event::Output { path, .. }
                if !is_output(&path) || turn.outputs == MAX_OUTPUTS || self.state.session.one_shot => {}
            Event::Result(outcome) => self.end_turn(outcome),
            _ if turn.journal_bytes > MAX_TURN_BYTES => {
                let message = "The turn was ended because its events came to more than 128 MiB.";
                turn.interrupt(Some(Failure::new(Code::OutputTooLarge, message)), self.now.instant);
            }
            Event::Text { text } | Event::Reasoning { text } if text.is_empty() => {}
            event => {
                turn.apply(&event, self.now.instant);
                self.state.record(Some(&turn.row), event, self.now.unix_ms);
                self.writes.count_pending(bytes);
            }
        }
    }

    pub(super) fn record_observed(&mut self, event: Event) {
        self.state.record(self.turn.as_ref().map(|turn| &turn.row), event, self.now.unix_ms);
    }

    /// Ends an interrupted turn without word from the runner. If it was sent, a tool may have run.
    fn cut_turn_short(&mut self) {
        if let Some(turn) = &self.turn {
            self.end_turn(Outcome { acted: turn.is_sent, usage: turn.usage, ..Outcome::new(StopReason::Interrupted) });
        }
    }

    pub(super) fn end_turn(&mut self, mut outcome: Outcome) {
        let Some(turn) = &self.turn else { return };
        // A turn that has finished just as it was interrupted keeps its result, unless part of that was dropped.
        if (outcome.stop_reason == StopReason::Interrupted || turn.journal_bytes > MAX_TURN_BYTES)
            && let Some(cause) = turn.interruption.as_ref().and_then(|interruption| interruption.cause.clone())
        {
            outcome = as_failure(outcome, cause);
        }
        if outcome.stop_reason == StopReason::Failed && outcome.error.is_none() {
            let message = "The turn ended for a reason that this version of the gateway does not know.";
            outcome = as_failure(outcome, Failure::new(Code::Unknown, message));
        }
        if outcome.duration_ms == 0 {
            outcome.duration_ms = (self.now.unix_ms - turn.row.created_at).max(0).unsigned_abs();
        }
        self.judge_messages(&mut outcome);
        self.writes.request_commit(Commit::End(Box::new(outcome)));
    }
}

fn wait_explanation(state: TurnState) -> Event {
    let text = match state {
        TurnState::Queued => "Waiting for another session to become idle",
        _ => "Preparing the session's files",
    };
    Event::System { subtype: Event::WAITING.into(), text: text.into() }
}

fn is_output(path: &str) -> bool {
    FilePath::parse(path).is_ok_and(|parsed| parsed.as_str() == path)
        && path.split_once('/').is_some_and(|(directory, _)| directory == place::OUTPUTS)
}
