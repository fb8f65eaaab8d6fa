//! The slots that a session holds or awaits. It may have a sandbox only while it holds one.

use std::time::Duration;

use moorage_protocol::failure::{Code, Failure};
use tokio::time::Instant;

use super::{Effect, SlotClass, SlotKind};
use crate::capacity::{Limit, SlotUse, Standing, too_many_waiting};

/// How much longer a request waits for a slot that is being given up. Its holder may be saving files to a bucket.
const HANDOVER_PATIENCE: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct HeldSlots {
    live: SlotState,
    temporary: SlotState,
    live_use: SlotUse,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum SlotState {
    #[default]
    Unwanted,
    /// The request has not been answered yet.
    Requested,
    Known(Standing),
}

impl HeldSlots {
    pub fn update(&mut self, class: SlotClass, standing: Standing) {
        *self.state_mut(class) = SlotState::Known(standing);
    }

    pub fn is_live(&self) -> bool {
        self.is_held(SlotClass::Live)
    }

    pub fn is_held(&self, class: SlotClass) -> bool {
        matches!(self.state(class), SlotState::Known(standing) if standing.is_held())
    }

    pub fn is_evicted(&self) -> bool {
        self.live == SlotState::Known(Standing::Evicted)
    }

    pub fn is_unanswered(&self) -> bool {
        self.live == SlotState::Requested
    }

    /// When someone is refused who would wait for busy holders `until` then. It is `None` if the request does not wait.
    pub fn deadline(&self, class: SlotClass, until: Instant) -> Option<Instant> {
        match self.state(class) {
            SlotState::Known(Standing::Waiting(_)) => Some(until),
            SlotState::Known(Standing::Promised) => Some(until + HANDOVER_PATIENCE),
            _ => None,
        }
    }

    /// Why someone who needs this slot does not get it.
    pub fn refusal(&self, class: SlotClass, until: Option<Instant>, now: Instant) -> Option<Failure> {
        let message = match (self.state(class), class) {
            (SlotState::Known(Standing::Refused), _) => return Some(too_many_waiting()),
            _ if self.deadline(class, until?)? > now => return None,
            (SlotState::Known(Standing::Promised), _) => {
                "The session that is to make room for this one is still saving its files.".to_owned()
            }
            (SlotState::Known(Standing::Waiting(_)), SlotClass::Temporary) => {
                "Too many stopped sessions are having their files read or written.".to_owned()
            }
            (SlotState::Known(Standing::Waiting(Limit::Key(limit))), _) => {
                format!("This key may have {limit} live sessions, and all are busy.")
            }
            (SlotState::Known(Standing::Waiting(Limit::Gateway(limit))), _) => {
                format!("All {limit} sessions that `max_running` allows are busy.")
            }
            _ => return None,
        };
        Some(Failure::new(Code::TooManySessions, message).retry_after(2))
    }

    pub fn request(&mut self, kind: SlotKind, effects: &mut Vec<Effect>) {
        let state = self.state_mut(kind.class());
        if *state == SlotState::Unwanted {
            *state = SlotState::Requested;
            effects.push(Effect::RequestSlot(kind));
        }
    }

    pub fn release(&mut self, class: SlotClass, effects: &mut Vec<Effect>) {
        if std::mem::take(self.state_mut(class)) != SlotState::Unwanted {
            effects.push(Effect::ReleaseSlot(class));
        }
        if class == SlotClass::Live {
            self.live_use = SlotUse::Busy;
        }
    }

    pub fn set_use(&mut self, used: SlotUse, effects: &mut Vec<Effect>) {
        if self.is_live() && self.live_use != used {
            self.live_use = used;
            self.live = SlotState::Known(Standing::Granted);
            effects.push(Effect::UseSlot(used));
        }
    }

    fn state(&self, class: SlotClass) -> SlotState {
        if class == SlotClass::Live { self.live } else { self.temporary }
    }

    fn state_mut(&mut self, class: SlotClass) -> &mut SlotState {
        if class == SlotClass::Live { &mut self.live } else { &mut self.temporary }
    }
}
