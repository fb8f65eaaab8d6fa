//! When an idle sandbox's processes are frozen.
//!
//! Its runner goes on answering, so the phase stays `Ready`, and no use of the session waits for a thaw to be confirmed.

use std::time::Duration;

use moorage_protocol::wire::Freeze;
use tokio::time::Instant;

use super::{Effect, Machine, Phase};

/// How long a sandbox's processes must have been quiet. That time is the end of `freeze_after`, and half of it at most.
const QUIET_TIME: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum FreezerState {
    #[default]
    Thawed,
    /// The runner waits for the work in the background to end.
    Freezing,
    Frozen,
    /// The runner has refused, or has let go. It is asked again after the next use, or over the next link.
    Failed,
}

impl Machine {
    fn quiet_time(&self) -> Duration {
        QUIET_TIME.min(self.config.sessions.freeze_after / 2)
    }

    /// From when the runner is to be freezing the sandbox.
    fn freeze_time(&self) -> Option<Instant> {
        let idle_since = self.sandbox.idle_since?;
        let can_freeze = self.phase == Phase::Ready && !self.state.session.spec.is_attached;
        can_freeze.then(|| idle_since + (self.config.sessions.freeze_after - self.quiet_time()))
    }

    pub(super) fn freeze_deadline(&self) -> Option<Instant> {
        self.freeze_time().filter(|_| self.sandbox.freezer == FreezerState::Thawed)
    }

    pub(super) fn advance_freezer(&mut self) {
        if self.freeze_time().is_none_or(|time| time > self.now.instant) {
            self.thaw();
        } else if self.sandbox.freezer == FreezerState::Thawed {
            self.sandbox.freezer = FreezerState::Freezing;
            self.effects.push(Effect::Freeze(Freeze {
                quiet_ms: self.quiet_time().as_millis() as u64,
                patience_ms: self.config.sessions.turn_timeout.as_millis() as u64,
            }));
        }
        self.state.session.status.is_frozen = self.sandbox.freezer == FreezerState::Frozen;
    }

    pub(super) fn thaw(&mut self) {
        if std::mem::take(&mut self.sandbox.freezer) != FreezerState::Thawed {
            self.effects.push(Effect::Thaw);
        }
    }
}
