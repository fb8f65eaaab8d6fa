//! When a session has a sandbox, and who gets to use it.

use std::time::Duration;

use moorage_protocol::exit::Exit;
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::turn::{Event, Outcome};
use moorage_protocol::wire::Hello;
use tokio::time::Instant;

use super::teardown::stopped_on_request;
use super::{
    Effect, FreezerState, GuardId, LastOutput, Machine, Phase, Preparation, Responder, SlotClass, SlotKind, respond,
};
use crate::capacity::{SlotUse, Standing};
use crate::session::guard::{RunnerAccess, RunnerGuard};
use crate::session::{build_id, errors, profile};
use crate::store::{Durability, Retention, State, TurnState};

/// The most that is stored of what one sandbox reports between turns.
const MAX_BYTES_BETWEEN_TURNS: usize = 16 << 20;
/// A `moorage mcp` command always has a request open, so a session that has had none for this long has lost its command.
const COMMAND_GONE_AFTER: Duration = Duration::from_secs(5);
/// A delegate waits only briefly for a slot, because its coordinator may be holding the last one.
const DELEGATE_PATIENCE: Duration = Duration::from_secs(3);

/// What the machine knows of the present sandbox.
#[derive(Default)]
pub struct SandboxState {
    /// Tells the guards of this sandbox from those of earlier ones.
    generation: u64,
    /// What each guard that is out is held for.
    guards: Vec<RunnerAccess>,
    pub has_connected: bool,
    pub has_begun_preparation: bool,
    /// Whether the session's status says that this sandbox has made it live.
    is_announced: bool,
    /// Whether its runner is another build than this gateway. It is replaced as soon as it is idle.
    is_outdated: bool,
    /// Whether its profile has changed. It is replaced when it is idle, and at the latest before the next turn.
    pub has_old_profile: bool,
    bytes_between_turns: usize,
    pub idle_since: Option<Instant>,
    /// What that was before the gateway's own work, such as a backup, which is no use of the session.
    idle_before_maintenance: Option<Instant>,
    pub freezer: FreezerState,
}

/// Someone who waits for the runner's link.
pub struct Borrower {
    access: RunnerAccess,
    responder: Responder<Option<RunnerGuard>>,
    /// When it stops waiting for a slot.
    deadline: Instant,
}

impl SandboxState {
    pub fn release_guard(&mut self, id: GuardId) {
        if let Some(index) = self.guards.iter().position(|&held| held == id.access && id.generation == self.generation)
        {
            self.guards.swap_remove(index);
        }
    }

    pub fn has_writers(&self) -> bool {
        self.guards.iter().any(|access| access.may_change_files())
    }

    pub fn is_held_exclusively(&self) -> bool {
        self.guards.iter().any(|access| access.is_exclusive())
    }

    pub fn is_borrowed(&self) -> bool {
        !self.guards.is_empty()
    }
}

impl Borrower {
    fn slot_class(&self) -> Option<SlotClass> {
        self.access.slot().map(SlotKind::class)
    }

    fn refuse(self, failure: &Failure) {
        respond(self.responder, if self.access == RunnerAccess::Peek { Ok(None) } else { Err(failure.clone()) });
    }
}

impl Machine {
    pub(super) fn adopt_sandbox(&mut self) {
        self.phase = Phase::Reconnecting;
        self.slots.update(SlotClass::Live, Standing::Granted);
        self.sandbox.has_connected = true;
        self.sandbox.is_announced = true;
        self.sandbox.is_outdated = self.state.session.status.runner_build.as_deref() != Some(build_id());
        self.fail_turn_that_never_ran();
    }

    pub(super) fn take_warm_sandbox(&mut self, preparation: Option<Preparation>) {
        self.phase = if preparation.is_some() { Phase::Preparing } else { Phase::Ready };
        self.preparation = preparation;
        self.sandbox.has_connected = true;
        self.state.session.status.runner_build = Some(build_id().to_owned());
    }

    /// Squares the stored state with the fact that there is no sandbox.
    pub(super) fn recover_without_sandbox(&mut self) {
        self.fail_turn_that_never_ran();
        let status = &mut self.state.session.status;
        status.journal = 0;
        if let Some(undone) = status.files.undone.take()
            && let Some(turn) = self.turn.as_mut().filter(|turn| turn.row.id == undone)
        {
            // The agent must not remember work that the files do not have.
            (turn.is_sent, turn.is_steered) = (false, false);
            turn.interrupt(Some(undone_by_restore()), self.now.instant);
        }
        if status.state != State::Stopped && self.turn.as_ref().is_none_or(|turn| !turn.is_interrupted()) {
            let exit = Exit::because("it could not be taken over after its gateway had ended");
            if let Some(turn) = &mut self.turn {
                turn.interrupt(Some(sandbox_lost(&exit)), self.now.instant);
            }
            status.exit = Some(exit);
        }
    }

    fn fail_turn_that_never_ran(&mut self) {
        if let Some(turn) = self.turn.as_mut().filter(|turn| turn.row.state != TurnState::Running) {
            turn.interrupt(Some(never_ran()), self.now.instant);
        }
    }

    pub(super) fn borrow(&mut self, access: RunnerAccess, responder: Responder<Option<RunnerGuard>>) {
        if access == RunnerAccess::Peek {
            if !matches!(self.phase, Phase::Ready | Phase::Reconnecting) {
                return respond(responder, Ok(None));
            }
        } else if self.is_closing {
            return respond(responder, Err(errors::shutting_down()));
        }
        if access.is_exclusive() && (self.turn.is_some() || self.is_reserved()) {
            return respond(responder, Err(errors::busy()));
        }
        let queue_timeout = self.config.sessions.queue_timeout;
        let patience = match access.slot() {
            Some(SlotKind::Live) if self.state.session.spec.delegation.is_some() => {
                queue_timeout.min(DELEGATE_PATIENCE)
            }
            Some(SlotKind::Live) | None => queue_timeout,
            Some(SlotKind::Transfer) => Duration::from_secs(10),
            Some(SlotKind::ForkSource | SlotKind::ForkTarget) => Duration::from_mins(10),
        };
        self.borrowers.push(Borrower { access, responder, deadline: self.now.instant + patience });
    }

    pub(super) fn borrow_if_running(&mut self, access: RunnerAccess, responder: Responder<Option<RunnerGuard>>) {
        if matches!(self.phase, Phase::Ready | Phase::Reconnecting) && self.teardown.is_none() {
            self.borrow(access, responder);
        } else {
            respond(responder, Ok(None));
        }
    }

    /// Whether a rewind or a push is under way, or waits for the sandbox.
    pub(super) fn is_reserved(&self) -> bool {
        self.sandbox.is_held_exclusively() || self.borrowers.iter().any(|borrower| borrower.access.is_exclusive())
    }

    pub(super) fn refuse_borrowers(&mut self, failure: &Failure) {
        self.borrowers.drain(..).for_each(|borrower| borrower.refuse(failure));
    }

    pub(super) fn borrower_deadline(&self) -> Option<Instant> {
        self.borrowers.iter().filter_map(|it| self.slots.deadline(it.slot_class()?, it.deadline)).min()
    }

    pub(super) fn idle_deadline(&self) -> Option<Instant> {
        let idle = self.config.sessions.idle;
        let idle = if self.state.session.spec.ends_with_command { idle.min(COMMAND_GONE_AFTER) } else { idle };
        Some(self.sandbox.idle_since? + idle)
    }

    pub(super) fn advance_sandbox(&mut self) {
        self.drop_hopeless_borrowers();
        self.update_slots();
        self.start_if_needed();
        self.advance_preparation();
        self.advance_files();
        self.serve_borrowers();
        self.stop_if_idle();
        self.advance_freezer();
    }

    fn drop_hopeless_borrowers(&mut self) {
        if self.borrowers.is_empty() {
            return;
        }
        let cannot_run = match self.phase {
            Phase::Stopped if self.is_closing => Some(errors::shutting_down()),
            _ if self.phase == Phase::Stopped || self.has_failed_preparation() => self.check_can_run().err(),
            _ => None,
        };
        for borrower in std::mem::take(&mut self.borrowers) {
            let no_slot = || self.slots.refusal(borrower.slot_class()?, Some(borrower.deadline), self.now.instant);
            match cannot_run.clone().or_else(no_slot) {
                Some(failure) => borrower.refuse(&failure),
                None if borrower.responder.is_closed() => {}
                None => self.borrowers.push(borrower),
            }
        }
    }

    fn needs_live_slot(&self) -> bool {
        let has_turn = self.turn.as_ref().is_some_and(|turn| !turn.is_interrupted()) || self.writes.is_beginning_turn();
        let has_borrower = self.borrowers.iter().any(|borrower| borrower.access.slot() == Some(SlotKind::Live));
        (has_turn || has_borrower) && self.teardown.is_none()
    }

    fn needed_temporary_slot(&self) -> Option<SlotKind> {
        let mut kinds = self.borrowers.iter().filter_map(|borrower| borrower.access.slot());
        kinds.find(|kind| *kind != SlotKind::Live).filter(|_| self.teardown.is_none())
    }

    fn update_slots(&mut self) {
        if self.phase == Phase::Stopping {
            return;
        }
        let has_sandbox = self.phase != Phase::Stopped;
        if self.needs_live_slot() {
            self.slots.request(SlotKind::Live, &mut self.effects);
        } else if !has_sandbox || !self.slots.is_live() {
            self.slots.release(SlotClass::Live, &mut self.effects);
        }
        match self.needed_temporary_slot() {
            _ if self.slots.is_evicted() => {}
            _ if self.slots.is_live() => self.slots.release(SlotClass::Temporary, &mut self.effects),
            _ if has_sandbox => {}
            Some(kind) => self.slots.request(kind, &mut self.effects),
            None => self.slots.release(SlotClass::Temporary, &mut self.effects),
        }
    }

    fn start_if_needed(&mut self) {
        let has_slot = self.slots.is_live() || self.slots.is_held(SlotClass::Temporary);
        // A new runner counts from 1. After a crash, the stored position of an earlier one would skip its entries.
        if self.phase == Phase::Stopped
            && has_slot
            && self.writes.has_reset_journal()
            && !self.is_changing_profile()
            && let Ok(profile) = self.check_can_run()
        {
            self.phase = Phase::Starting;
            self.state.session.status.runner_build = Some(build_id().to_owned());
            // A sandbox that only serves files has no use for an agent. And a warm one would count the files that have
            // broken the disk limit of the last as its own writes, since they are newer than it is.
            let was_killed = self.state.session.status.exit.as_ref().is_some_and(|exit| *exit != stopped_on_request());
            let may_be_warm = self.slots.is_live() && !was_killed;
            self.effects.push(Effect::StartSandbox { profile, may_be_warm });
        }
        let is_running = !matches!(self.phase, Phase::Stopped | Phase::Stopping);
        if is_running && self.slots.is_live() && !self.sandbox.is_announced {
            self.sandbox.is_announced = true;
            let status = &mut self.state.session.status;
            status.started_at = Some(self.now.unix_ms);
            status.exit = None;
            status.stopped_by = None;
        }
    }

    fn serve_borrowers(&mut self) {
        if self.phase != Phase::Ready || self.teardown.is_some() {
            return;
        }
        let is_live = self.slots.is_live();
        let are_files_in_use = self.is_busy_with_files() || self.sandbox.is_held_exclusively();
        let can_be_served = |borrower: &mut Borrower| {
            let waits_for_files = are_files_in_use
                && !matches!(borrower.access, RunnerAccess::Peek | RunnerAccess::Read | RunnerAccess::Wake);
            !waits_for_files && (is_live || borrower.access.slot() != Some(SlotKind::Live))
        };
        for Borrower { access, responder, .. } in self.borrowers.extract_if(.., can_be_served).collect::<Vec<_>>() {
            if access.may_change_files() {
                self.note_outside_change();
            }
            // A look at the logs is no use of the session, and does not keep it awake.
            let id = (access != RunnerAccess::Peek).then_some(GuardId { generation: self.sandbox.generation, access });
            self.sandbox.guards.extend(id.map(|id| id.access));
            self.is_provisional = false;
            self.effects.push(Effect::Lend { id, responder });
        }
    }

    /// Records that an upload or a command is about to change files in a way that no history shows.
    fn note_outside_change(&mut self) {
        let status = &mut self.state.session.status;
        if !status.has_hidden_state {
            self.state.pending.durability = self.state.pending.durability.max(Durability::Synced);
        }
        status.files_changed = true;
        status.files.is_stale = true;
        status.has_hidden_state = true;
        status.used_at = self.now.unix_ms;
        if status.retention == Retention::Short {
            status.retention = Retention::Usual;
        }
        // An edit of the next turn forks at the head, and must find what was put there for that turn.
        if let Some(mut head) = self.state.head.clone().filter(|head| !head.files_changed && self.turn.is_none()) {
            head.files_changed = true;
            self.state.update_turn(&head);
        }
    }

    fn stop_if_idle(&mut self) {
        if matches!(self.phase, Phase::Stopped | Phase::Stopping) {
            return;
        }
        // A terminal or a command would keep the rights of a profile that the config no longer has.
        let is_between_turns = self.turn.is_none() && !self.is_committing();
        if self.sandbox.has_old_profile && is_between_turns && profile::of(&self.config, &self.state.session).is_err() {
            self.give_up_sandbox();
            return;
        }
        let is_in_use = self.turn.is_some()
            || self.is_committing()
            || self.is_busy_with_files()
            || self.sandbox.guards.iter().any(|&access| access.slot() != Some(SlotKind::Transfer))
            || !self.borrowers.is_empty()
            || self.phase == Phase::Preparing;
        let idle_since = self.sandbox.idle_since.take().or(self.sandbox.idle_before_maintenance.take());
        if is_in_use {
            let mut accesses = self.borrowers.iter().map(|it| &it.access).chain(&self.sandbox.guards);
            let is_maintenance = self.turn.is_none() && accesses.all(|&access| access == RunnerAccess::Maintain);
            self.sandbox.idle_before_maintenance = idle_since.filter(|_| is_maintenance);
            return self.slots.set_use(SlotUse::Busy, &mut self.effects);
        }
        if self.sandbox.is_borrowed() {
            return self.yield_slot_during_transfer();
        }
        self.sandbox.idle_since = idle_since.or(Some(self.now.instant));
        let must_stop = !self.slots.is_live()
            || self.slots.is_evicted()
            || ((self.sandbox.is_outdated || self.sandbox.has_old_profile) && self.phase == Phase::Ready)
            || self.is_closing
            || self.state.session.one_shot
            || self.idle_deadline().is_some_and(|deadline| deadline <= self.now.instant);
        if must_stop {
            self.stop_sandbox(true);
        } else {
            self.slots.set_use(SlotUse::Idle, &mut self.effects);
        }
    }

    /// A slow upload or download must not keep another session from its turn. If the live slot is needed, the transfer
    /// goes on with a slot of its own kind, or is cut off if its key has none left.
    fn yield_slot_during_transfer(&mut self) {
        if !self.slots.is_evicted() {
            return self.slots.set_use(SlotUse::Idle, &mut self.effects);
        }
        self.slots.request(SlotKind::Transfer, &mut self.effects);
        if self.slots.is_held(SlotClass::Temporary) {
            self.slots.release(SlotClass::Live, &mut self.effects);
            self.sandbox.is_announced = false;
        } else if self.slots.refusal(SlotClass::Temporary, Some(self.now.instant), self.now.instant).is_some() {
            self.stop_sandbox(true);
        }
    }

    pub(super) fn stop_sandbox(&mut self, keep_logs: bool) {
        // Half a copy must not pass for a whole one, so it is not taken up again.
        if self.phase == Phase::Preparing {
            self.preparation = None;
        }
        self.phase = Phase::Stopping;
        self.files.cancel_job();
        self.sandbox.idle_since = None;
        self.slots.set_use(SlotUse::Leaving, &mut self.effects);
        let keep_logs = keep_logs && self.slots.is_live() && !self.state.session.one_shot;
        self.effects.push(Effect::StopSandbox { keep_logs });
    }

    pub(super) fn connected(&mut self, hello: &Hello) {
        if !matches!(self.phase, Phase::Starting | Phase::Reconnecting | Phase::Ready) {
            return;
        }
        // A freeze lasts no longer than its link.
        self.thaw();
        self.sandbox.has_connected = true;
        self.sandbox.is_outdated |= hello.version != moorage_protocol::VERSION;
        self.phase = if self.preparation.is_some() { Phase::Preparing } else { Phase::Ready };
        let Some(turn) = &mut self.turn else { return };
        turn.take_new_link(hello);
        // The runner may be holding a model call back for this news, which can have been lost with the last link.
        if self.state.session.status.journal > 0 {
            self.effects.push(self.writes.stored());
        }
        if turn.is_unconfirmed_adoption() && !hello.knows(&turn.row.id) {
            self.end_turn(Outcome::failed(never_ran()));
        }
    }

    /// The link has dropped. This makes no step possible, so it has no effects.
    pub fn note_link_down(&mut self) {
        if self.phase == Phase::Ready {
            self.phase = Phase::Reconnecting;
        }
    }

    pub(super) fn exited(&mut self, exit: Exit) {
        if matches!(self.phase, Phase::Stopped | Phase::Stopping) {
            return;
        }
        // A turn that has come just as the sandbox died has not been harmed, and gets a new one.
        let has_unharmed_turn = self.sandbox.has_connected
            && self.phase != Phase::Preparing
            && self.turn.as_ref().is_some_and(|turn| !turn.is_sent);
        if !has_unharmed_turn {
            self.fail_users(&if self.sandbox.has_connected { sandbox_lost(&exit) } else { could_not_start(&exit) });
            self.state.session.status.exit = Some(exit);
        }
        self.stop_sandbox(false);
    }

    pub(super) fn fail_users(&mut self, failure: &Failure) {
        self.refuse_borrowers(failure);
        if let Some(turn) = &mut self.turn {
            turn.interrupt(Some(failure.clone()), self.now.instant);
        }
    }

    pub(super) fn stopped(&mut self, last_output: LastOutput) {
        self.phase = Phase::Stopped;
        self.sandbox = SandboxState { generation: self.sandbox.generation + 1, ..SandboxState::default() };
        match self.prepared.take() {
            // The next sandbox takes over the slot.
            Some(prepared) => self.finish_preparation(*prepared),
            None => {
                self.slots.release(SlotClass::Live, &mut self.effects);
                self.slots.release(SlotClass::Temporary, &mut self.effects);
            }
        }
        self.state.session.status.journal = 0;
        self.state.pending.logs = last_output.logs.or(self.state.pending.logs.take());
        self.state.pending.servers = last_output.servers;
        for peeker in self.borrowers.extract_if(.., |borrower| borrower.access == RunnerAccess::Peek) {
            respond(peeker.responder, Ok(None));
        }
    }

    pub(super) fn record_between_turns(&mut self, event: Event, bytes: usize) {
        let had_room = self.sandbox.bytes_between_turns <= MAX_BYTES_BETWEEN_TURNS;
        self.sandbox.bytes_between_turns += bytes;
        if self.sandbox.bytes_between_turns <= MAX_BYTES_BETWEEN_TURNS {
            self.state.record(None, event, self.now.unix_ms);
            self.writes.count_pending(bytes);
        } else if had_room {
            let text =
                "This sandbox has reported 16 MiB between turns. What more it reports there is not stored.".into();
            self.state.record(None, Event::System { subtype: "events_dropped".into(), text }, self.now.unix_ms);
        }
    }
}

fn sandbox_lost(exit: &Exit) -> Failure {
    let message = format!("The session's sandbox ended: {}. Its next turn starts a new one.", exit.reason);
    Failure::new(Code::SandboxLost, message)
}

fn could_not_start(exit: &Exit) -> Failure {
    Failure::new(Code::SandboxUnavailable, format!("The sandbox could not start: {}", exit.reason))
}

fn never_ran() -> Failure {
    Failure::new(
        Code::ShuttingDown,
        "The gateway stopped before this turn reached the agent. Nothing ran; send it again.",
    )
}

fn undone_by_restore() -> Failure {
    let message = "The gateway was restored from a backup that was made during this turn. The session's files are as \
                   they were before the turn; send it again.";
    Failure::new(Code::SandboxLost, message)
}
