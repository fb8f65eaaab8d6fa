//! Keeping sessions within what their keys are granted, which can change while they live.

use std::time::Duration;

use moorage_protocol::failure::Failure;

use super::machine::{Input, SlotKind};
use super::{RunnerAccess, Sessions};
use crate::access::Caller;
use crate::id::KeyId;
use crate::store::{Filter, KeyLimits, SessionRecord};

/// How soon the sessions of a replica follow a `max_sessions` that another has changed.
const RENEW_LIMITS_EVERY: Duration = Duration::from_millis(500);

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
    /// Makes each key's `max_sessions` count its sessions on all replicas.
    pub(super) fn share_key_limits(&self) {
        if !self.cluster().is_shared() {
            return;
        }
        let (sharing, sessions) = (self.limits.live.share(self.store().clone(), self.cluster().clone()), self.clone());
        let renewing = async move {
            let Sessions { limits, services, .. } = &sessions;
            loop {
                tokio::time::sleep(RENEW_LIMITS_EVERY).await;
                limits
                    .live
                    .renew_key_limits(|key| Some(limits.of(SlotKind::Live, &services.keys.known_holder(key)?).1));
            }
        };
        tokio::spawn(
            self.services.abandoned.clone().run_until_cancelled_owned(futures::future::join(sharing, renewing)),
        );
    }

    /// Stops a key's live sessions that hold something which it has lost since it had the limits `before`.
    pub async fn apply_limits(&self, key: &KeyId, before: &KeyLimits, by: &Caller) -> Result<(), Failure> {
        let (owner, config) = (self.services.keys.holder(key).await?, self.config());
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
        let (capacity, limit) = self.limits.of(SlotKind::Live, &owner);
        capacity.set_key_limit(key, limit);
        Ok(())
    }
}
