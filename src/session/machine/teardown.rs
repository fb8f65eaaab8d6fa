//! Stopping a session on request, and deleting it. Either ends the turn first, and then the sandbox.

use moorage_protocol::exit::Exit;
use moorage_protocol::failure::{Code, Failure};
use tokio::time::Instant;

use super::files::STOP_PATIENCE;
use super::{Effect, Machine, Phase, RETRY_WAIT, Responder, SlotClass, SubmitError, respond};
use crate::session::errors;
use crate::store::{EventRecord, State};

#[derive(Default)]
pub struct Teardown {
    /// The name of the key that has stopped a live session.
    stopped_by: Option<String>,
    /// Each with the answer that it gets.
    stoppers: Vec<(Responder<bool>, bool)>,
    /// Until when a checkpoint may hold the sandbox up.
    patient_until: Option<Instant>,
    is_deletion: bool,
    deleters: Vec<Responder<()>>,
    /// The end of a turn whose session is discarded. Its client learns of it once the session is gone.
    withheld_events: Vec<EventRecord>,
}

impl Machine {
    pub(super) fn request_stop(&mut self, by: String, responder: Responder<bool>) {
        let was_live = self.public_state(self.turn.as_ref(), &self.state) != State::Stopped;
        let was_alive = was_live && self.state.session.status.exit.is_none();
        let teardown = self.begin_teardown();
        teardown.stoppers.push((responder, was_alive));
        if was_live {
            teardown.stopped_by = Some(by);
        }
    }

    pub(super) fn request_deletion(&mut self, unused_since: Option<i64>, responder: Responder<()>) {
        let is_in_use = self.turn.is_some() || self.sandbox.is_borrowed();
        let status = &mut self.state.session.status;
        if let Some(time) = unused_since.filter(|&time| is_in_use || status.used_at > time) {
            // The next search for unused sessions must not find it again.
            status.used_at = status.used_at.max(time + 1);
            return self.writes.request_flush(responder);
        }
        let teardown = self.begin_teardown();
        teardown.is_deletion = true;
        teardown.deleters.push(responder);
    }

    /// Deletes a session that was made for a request that cannot be served.
    pub(super) fn discard(&mut self) {
        self.is_provisional = false;
        let withheld = std::mem::take(&mut self.state.unpublished);
        let teardown = self.begin_teardown();
        teardown.is_deletion = true;
        teardown.withheld_events = withheld;
    }

    /// Whether a later sandbox of the session may want the files of the present one.
    pub fn needs_files(&self) -> bool {
        let session = &self.state.session;
        let has_had_its_use = session.one_shot && !session.status.lacks_files && self.turn.is_none();
        !has_had_its_use && self.teardown.as_ref().is_none_or(|teardown| !teardown.is_deletion)
    }

    fn begin_teardown(&mut self) -> &mut Teardown {
        self.refuse_borrowers(&Failure::new(Code::SandboxLost, "The session was stopped."));
        self.teardown.get_or_insert_default()
    }

    pub(super) fn check_expiry(&mut self) {
        if self.teardown.is_some() {
            self.expires_at = None;
            return;
        }
        // The first command of a new session has been refused, so it never got a row.
        if self.state.is_new() {
            return self.discard();
        }
        if !self.state.session.one_shot || self.turn.is_some() {
            self.expires_at = None;
        } else if *self.expires_at.get_or_insert(self.now.instant + RETRY_WAIT) <= self.now.instant {
            self.expires_at = None;
            self.begin_teardown().is_deletion = true;
        }
    }

    pub(super) fn tear_down(&mut self) {
        let Some(teardown) = self.teardown.as_mut().filter(|_| self.turn.is_none()) else { return };
        let is_deletion = teardown.is_deletion;
        let is_patient =
            !is_deletion && *teardown.patient_until.get_or_insert(self.now.instant + STOP_PATIENCE) > self.now.instant;
        match self.phase {
            Phase::Stopped if !is_deletion => self.finish_stop(),
            Phase::Stopped if !self.writes.is_in_flight() => {
                self.phase = Phase::Erasing;
                self.slots.release(SlotClass::Live, &mut self.effects);
                self.slots.release(SlotClass::Temporary, &mut self.effects);
                self.effects.push(Effect::Erase);
            }
            Phase::Stopped | Phase::Stopping => {}
            _ if is_patient && self.is_busy_with_files() => {}
            _ => self.stop_sandbox(!is_deletion),
        }
    }

    pub(super) fn teardown_deadline(&self) -> Option<Instant> {
        self.teardown.as_ref()?.patient_until.filter(|_| self.turn.is_none() && self.is_busy_with_files())
    }

    fn finish_stop(&mut self) {
        let Some(teardown) = self.teardown.take() else { return };
        if teardown.stopped_by.is_some() {
            let status = &mut self.state.session.status;
            status.exit.get_or_insert_with(stopped_on_request);
            status.stopped_by = teardown.stopped_by;
        }
        for (responder, was_alive) in teardown.stoppers {
            respond(responder, Ok(was_alive));
        }
        self.take_requests();
    }

    pub(super) fn erased(&mut self, result: Result<(), Failure>) {
        let Some(teardown) = &mut self.teardown else { return };
        teardown.is_deletion = false;
        self.effects.push(Effect::Publish(std::mem::take(&mut teardown.withheld_events)));
        for responder in teardown.deleters.drain(..) {
            respond(responder, result.clone());
        }
        // A session that never got a row cannot go on, whatever is left of its files.
        if result.is_err() && !self.state.is_new() {
            self.phase = Phase::Stopped;
            return;
        }
        self.phase = Phase::Deleted;
        for (responder, was_alive) in teardown.stoppers.drain(..) {
            respond(responder, Ok(was_alive));
        }
        for submission in self.submissions.drain(..) {
            respond(submission.responder, Err(SubmitError::Moved));
        }
        self.refuse_borrowers(&errors::no_session(self.state.session.id.as_str()));
    }
}

pub fn stopped_on_request() -> Exit {
    Exit::because("stopped")
}
