//! The life of one session, as a state machine with no I/O.
//!
//! [`Machine::step`] takes an [`Input`] and returns [`Effect`]s. The session's task carries them out, and passes their
//! results back as further inputs. An input's handler deals with that input alone. [`Machine::advance`] then takes every
//! step that has become possible, so a handler need not know what else is waiting.

mod admission;
mod files;
mod freezing;
mod inbox;
mod messages;
mod preparation;
mod reconfiguration;
mod sandbox;
mod slots;
mod state;
mod teardown;
#[cfg(test)]
mod tests;
mod turn;
mod writes;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub use freezing::FreezerState;
pub use messages::*;
pub use state::SessionState;
use tokio::time::Instant;
pub use turn::ActiveTurn;

use self::files::Files;
use self::inbox::Inbox;
use self::sandbox::{Borrower, SandboxState};
use self::slots::HeldSlots;
use self::teardown::Teardown;
use self::writes::{Commit, Writes};
use crate::config::Config;
use crate::store::State;

/// How long a reply that is not streamed waits for a retry, and a one-shot session with it.
const RETRY_WAIT: Duration = Duration::from_mins(1);

/// Where a session stands with its sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// There is no sandbox.
    Stopped,
    /// A new sandbox's runner has not connected yet.
    Starting,
    /// The runner is connected, and the session is getting its parent's files, or its repositories and setup. Nobody else gets to use it.
    Preparing,
    Ready,
    /// The link has dropped, or the sandbox was adopted from an earlier gateway.
    Reconnecting,
    Stopping,
    /// The session's files and rows are being deleted.
    Erasing,
    Deleted,
}

/// The time of a step, for deadlines and for records.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    pub unix_ms: i64,
}

pub struct Machine {
    config: Arc<Config>,
    /// A reloaded config, which waits for the end of the turn.
    next_config: Option<Arc<Config>>,
    state: SessionState,
    phase: Phase,
    sandbox: SandboxState,
    slots: HeldSlots,
    writes: Writes,
    files: Files,
    turn: Option<ActiveTurn>,
    /// Requests for a turn that wait for an interrupted one to end.
    submissions: VecDeque<Submission>,
    inbox: Inbox,
    reconfigurations: VecDeque<(Reconfiguration, Responder<()>)>,
    borrowers: Vec<Borrower>,
    /// What a new session has yet to be given.
    preparation: Option<Preparation>,
    /// What it has been given, while the sandbox in which that happened is stopping.
    prepared: Option<Box<Prepared>>,
    teardown: Option<Teardown>,
    /// Whether the session was made for one request and nobody has used it yet. If that request cannot be served, the
    /// session is deleted again.
    is_provisional: bool,
    /// When a one-shot session is deleted, if its reply has not been fetched by then.
    expires_at: Option<Instant>,
    is_closing: bool,
    now: Now,
    effects: Vec<Effect>,
}

/// What there is beside the stored state when a machine is made.
pub enum Origin {
    /// The session has no sandbox.
    Stopped,
    /// An earlier gateway left its sandbox running. It holds a slot.
    Adopted,
    /// It is new, and takes a sandbox of the warm pool.
    Warm(Option<Preparation>),
    /// It is new, and needs a preparation.
    Unprepared(Preparation),
}

impl Machine {
    /// `turn` is the turn that an earlier gateway has left unfinished.
    pub fn new(config: Arc<Config>, state: SessionState, turn: Option<ActiveTurn>, origin: Origin, now: Now) -> Self {
        let mut machine = Self {
            config,
            next_config: None,
            phase: Phase::Stopped,
            sandbox: SandboxState::default(),
            slots: HeldSlots::default(),
            writes: Writes::new(&state),
            files: Files::default(),
            turn,
            submissions: VecDeque::new(),
            inbox: Inbox::default(),
            reconfigurations: VecDeque::new(),
            borrowers: Vec::new(),
            preparation: None,
            prepared: None,
            teardown: None,
            is_provisional: state.is_new(),
            expires_at: None,
            is_closing: false,
            state,
            now,
            effects: Vec::new(),
        };
        match origin {
            Origin::Stopped => machine.recover_without_sandbox(),
            Origin::Adopted => machine.adopt_sandbox(),
            Origin::Warm(preparation) => machine.take_warm_sandbox(preparation),
            Origin::Unprepared(preparation) => machine.preparation = Some(preparation),
        }
        machine
    }

    /// While [`Self::is_committing`], only `Written` and `Slot` may be passed.
    pub fn step(&mut self, input: Input, now: Now) -> Vec<Effect> {
        self.now = now;
        match input {
            Input::Create(access, responder) => self.writes.request_commit(Commit::Create(access, responder)),
            Input::Submit(submission) => self.submissions.push_back(*submission),
            Input::Message(message) => self.inbox.incoming.push_back(*message),
            Input::CancelAll(responder) => self.request_cancellation(responder),
            Input::GiveUpCalls(responder) => {
                if self.turn.is_none() && !self.state.open_calls().is_empty() {
                    self.state.give_up_calls(now.unix_ms);
                }
                self.writes.request_flush(responder);
            }
            Input::Reconfigure(change, responder) => self.reconfigurations.push_back((change, responder)),
            Input::ClientJoined(turn) => self.count_client(&turn, 1),
            Input::ClientLeft(turn) => self.count_client(&turn, -1),
            Input::Interrupt(turn, responder) => self.request_interrupt(turn.as_ref(), responder),
            Input::Approvals(responder) => {
                respond(responder, Ok(self.turn.iter().flat_map(ActiveTurn::approvals).collect()))
            }
            Input::Flush(responder) => self.writes.request_flush(responder),
            Input::Borrow(access, responder) => self.borrow(access, responder),
            Input::BorrowIfRunning(access, responder) => self.borrow_if_running(access, responder),
            Input::GuardReleased(id) => self.sandbox.release_guard(id),
            Input::EraseTurns(erasure, responder) => respond(responder, Ok(self.state.erase_turns(*erasure))),
            Input::AwaitFiles(responder) => self.files.add_waiter(responder),
            Input::SavingAttachments(responder) => {
                let status = &mut self.state.session.status;
                (status.files_changed, status.files.is_stale) = (true, true);
                self.writes.request_flush(responder);
            }
            Input::Rewound(rewound, responder) => {
                self.rewound(*rewound);
                self.writes.request_flush(responder);
            }
            Input::Stop { by, responder } => self.request_stop(by, responder),
            Input::Delete { unused_since, responder } => self.request_deletion(unused_since, responder),
            Input::Slot(class, standing) => self.slots.update(class, standing),
            Input::Freezer(state) => self.sandbox.freezer = state,
            Input::Connected(hello) => self.connected(&hello),
            Input::Entry(entry, bytes) => self.read_entry(entry, bytes),
            Input::Observed(event) => self.record_observed(event),
            Input::DispatchFailed(turn, failure) => self.dispatch_failed(&turn, failure),
            Input::Prepared(result) => self.prepared(result),
            Input::FileJobDone(result) => self.file_job_done(result.map(|result| result.map(|done| *done))),
            Input::Exited(exit) => self.exited(exit),
            Input::Stopped(last_output) => self.stopped(last_output),
            Input::Written(result) => self.written(result),
            Input::Erased(result) => self.erased(result),
            Input::Closing => self.is_closing = true,
            Input::Tick => {}
        }
        self.advance();
        std::mem::take(&mut self.effects)
    }

    fn advance(&mut self) {
        if self.writes.is_commit_in_flight() || matches!(self.phase, Phase::Erasing | Phase::Deleted) {
            return;
        }
        // Each of these may ask for a commit, and the later ones then wait for it.
        let stages =
            [Self::check_turn, Self::cancel_messages, Self::take_requests, Self::check_expiry, Self::tear_down];
        for stage in stages {
            if !self.is_committing() {
                stage(self);
            }
        }
        if self.phase == Phase::Erasing {
            return;
        }
        self.advance_sandbox();
        if !self.is_committing() {
            self.advance_turn();
        }
        self.publish();
        self.start_write();
    }

    /// Takes up what has been waiting for the session to be free.
    fn take_requests(&mut self) {
        self.adopt_config();
        let stages = [Self::reconfigure, Self::admit_submissions, Self::accept_messages, Self::start_turn_for_messages];
        for stage in stages {
            if !self.is_committing() {
                stage(self);
            }
        }
    }

    /// When the machine needs a `Tick`.
    pub fn next_deadline(&self) -> Option<Instant> {
        if self.is_committing() || self.phase == Phase::Erasing {
            return None;
        }
        let deadlines = [
            self.turn_deadline(),
            self.borrower_deadline(),
            self.freeze_deadline(),
            self.idle_deadline(),
            self.teardown_deadline(),
            self.writes.deadline(),
            self.inbox.retry_at,
            self.expires_at,
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn active_turn(&self) -> Option<&crate::store::Turn> {
        self.turn.as_ref().map(|turn| &turn.row)
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn state(&self) -> &SessionState {
        &self.state
    }

    /// Whether the session needs no task until its next command: all that it is, is stored.
    pub fn is_at_rest(&self) -> bool {
        self.phase == Phase::Stopped
            && self.turn.is_none()
            && self.submissions.is_empty()
            && self.inbox.is_idle()
            && self.reconfigurations.is_empty()
            && self.borrowers.is_empty()
            && self.teardown.is_none()
            && self.is_stored()
            && ((self.expires_at.is_none() && self.preparation.is_none()) || self.is_closing)
    }

    /// The state that clients see.
    fn public_state(&self, turn: Option<&ActiveTurn>, state: &SessionState) -> State {
        let is_up = match self.phase {
            Phase::Ready | Phase::Reconnecting => true,
            Phase::Stopping => self.sandbox.has_connected,
            _ => false,
        };
        let has_next_turn = self.has_next_turn(state);
        match turn {
            None if !self.slots.is_live() && !has_next_turn => State::Stopped,
            _ if !is_up || !self.slots.is_live() => State::Starting,
            Some(turn) if turn.awaits_approval() => State::Waiting,
            Some(_) => State::Busy,
            None if has_next_turn => State::Busy,
            None if state.awaits_tool_results() => State::Waiting,
            None => State::Idle,
        }
    }
}

/// Whoever asked may have gone, and then nobody needs the answer.
fn respond<T>(responder: tokio::sync::oneshot::Sender<T>, answer: T) {
    let _ = responder.send(answer);
}
