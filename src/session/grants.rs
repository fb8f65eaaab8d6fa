//! Keeping sessions within what their keys are granted, which can change while they live.

use moorage_protocol::failure::Failure;

use super::machine::Input;
use super::{RunnerAccess, Sessions};
use crate::access::Caller;
use crate::id::KeyId;
use crate::store::{Filter, KeyLimits, SessionRecord};

/// Whether a session may have a sandbox of this profile, by what its owner is granted now.
pub fn check(owner: &Caller, session: &SessionRecord, profile: &str) -> Result<(), Failure> {
    owner.check_profile(profile)?;
    session.spec.workspace.iter().try_for_each(|workspace| owner.check_workspace(&workspace.path))
}

/// Refuses a request for the runner early, and with its own code, if the sandbox's supervisor would refuse it.
pub fn screen(input: Input, owner: &Caller, session: &SessionRecord) -> Input {
    match input {
        Input::Borrow(access, responder) if access != RunnerAccess::Peek => {
            match check(owner, session, &session.profile) {
                Ok(()) => Input::Borrow(access, responder),
                Err(failure) => {
                    let _ = responder.send(Err(failure));
                    Input::Tick
                }
            }
        }
        input => input,
    }
}

impl Sessions {
    /// Stops a key's live sessions that hold something which it has lost since it had the limits `before`.
    pub async fn apply_limits(&self, key: &KeyId, before: &KeyLimits, by: &Caller) -> Result<(), Failure> {
        let (owner, config) = (self.services.keys.holder(key)?, self.config());
        // A sandbox's git proxy keeps the tokens that it was started with.
        let is_lost = |name: &String| before.remotes.iter().flatten().any(|it| it == name) && !owner.has_remote(name);
        let has_lost_remote = |session: &SessionRecord| {
            let mut urls = session.spec.repos.iter().filter_map(|repo| repo.url.as_ref());
            !session.spec.has_profiles_repos && urls.any(|url| config.remotes_of(url).any(|it| is_lost(&it.name)))
        };
        let filter = Filter { key: Some(key.clone()), live_only: true, limit: u32::MAX, ..Filter::default() };
        let mut live = self.store().list_sessions(&filter).await?;
        live.retain(|session| check(&owner, session, &session.profile).is_err() || has_lost_remote(session));
        // One that is deleted meanwhile has stopped too.
        futures::future::join_all(live.iter().map(|session| self.stop(&session.id, by))).await;
        let (capacity, limit) = self.limits.of(super::SlotKind::Live, &owner);
        capacity.set_key_limit(key, limit);
        Ok(())
    }
}
