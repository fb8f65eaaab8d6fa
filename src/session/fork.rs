//! Forks: a new session that points at another's turns up to some point, and gets the files of that point.

use moorage_protocol::failure::Failure;

use super::machine::{ForkPlan, Input, Preparation};
use super::task::UnstoredSession;
use super::{RewindTarget, RunnerAccess, Sessions, errors, profile};
use crate::access::Caller;
use crate::config::Choice;
use crate::id::SessionId;
use crate::name::Name;
use crate::store::{SessionRecord, Turn, TurnKind};

/// Whose session is forked.
#[derive(Clone, Copy, PartialEq)]
pub enum ForkOrigin {
    Own,
    /// Perhaps a stranger's, which has had the same history and nothing else.
    Shared,
}

impl Sessions {
    /// Forks a session after one of its turns, or else where it stands. The fork is stopped until its first turn.
    pub async fn fork(
        &self,
        parent: SessionRecord,
        turn: Option<i64>,
        name: Option<Name>,
        profile: Option<&str>,
    ) -> Result<SessionId, Failure> {
        let (point, files_changed) = match (turn, &parent.status.head) {
            (Some(0), _) => {
                let start =
                    if parent.status.turns == 0 { None } else { self.head_for(&parent, RewindTarget::Turn(0)).await? };
                (start, parent.status.files_changed)
            }
            (Some(number), _) => {
                let found = self.store().turn_numbered(&parent.id, number).await?.filter(|turn| turn.outcome.is_some());
                let unfinished = || Failure::invalid("turn", format!("This session has not finished a turn {number}."));
                let point = found.ok_or_else(unfinished)?;
                let files_changed = point.files_changed;
                (Some(point), files_changed)
            }
            (None, Some(head)) => (self.store().turn(head).await?, parent.status.files_changed),
            (None, None) => (None, parent.status.files_changed),
        };
        let mut fork = self.plan_fork(&parent, files_changed, point, ForkOrigin::Own)?;
        if let Some(Preparation::Fork(plan)) = &mut fork.preparation {
            plan.files_of_turn = turn;
            fork.record.status.has_hidden_state |= turn.is_some() && files_changed;
        }
        let owner = self.services.keys.holder(&parent.key_id).await?;
        if let Some(profile) = profile {
            self.set_forks_profile(&mut fork.record, &owner, profile)?;
        }
        if let Some(name) = name {
            fork.record.set_name(name);
        }
        let access = fork.preparation.is_some().then_some(RunnerAccess::ForkTarget);
        let sessions = self.clone();
        self.run_to_end(async move {
            let id = fork.record.id.clone();
            let created = sessions.store_session(fork, owner, access).await;
            sessions.delete_if_failed(&id, created.map(drop)).await?;
            sessions.call(&id, Input::Flush).await.map(|()| id)
        })
        .await
    }

    fn set_forks_profile(&self, fork: &mut SessionRecord, owner: &Caller, name: &str) -> Result<(), Failure> {
        let Choice { profile, model } = self.choice(owner, Some(name), None)?;
        if fork.spec.environment.is_some() || profile::of(&self.config(), fork)?.workspace != profile.workspace {
            return Err(Failure::invalid(
                "profile",
                "A fork can take another profile only if both have an agent and the same `workspace`.",
            ));
        }
        profile::check_overlay(&fork.spec, &profile)?;
        fork.set_profile(&profile.name, model);
        Ok(())
    }

    /// Until a session's files have changed, its conversation is all that there is to it, and only that is copied.
    pub(super) fn plan_fork(
        &self,
        parent: &SessionRecord,
        files_changed: bool,
        point: Option<Turn>,
        origin: ForkOrigin,
    ) -> Result<UnstoredSession, Failure> {
        if parent.spec.is_single_use() {
            return Err(errors::single_use());
        }
        let mut record = SessionRecord::new(parent.key_id.clone(), &parent.profile, parent.spec.clone());
        record.parent_id = Some(parent.id.clone());
        record.spec.delegation = None;
        record.spec.environment_id = None;
        // A fork must not be a way round its parent's cap.
        if parent.budget.cap.is_some() || parent.spec.budget_holder.is_some() {
            record.share_budget_of(parent);
        }
        // Many clients bring the same made-up history, so one that forks at such a history may be anybody.
        let is_by_owner =
            origin == ForkOrigin::Own && point.as_ref().is_none_or(|point| point.kind != TurnKind::History);
        record.spec.root = is_by_owner.then(|| parent.spec.root.as_ref().unwrap_or(&parent.id).clone());
        record.metadata = parent.metadata.clone();
        let has_later_files = files_changed && point.as_ref().map(|point| &point.id) != parent.status.last.as_ref();
        let status = &mut record.status;
        status.model = parent.status.model.clone();
        status.files_changed = files_changed;
        status.lacks_files = files_changed;
        status.has_hidden_state = parent.status.has_hidden_state || has_later_files;

        let has_conversation = self.config().profiles.get(&parent.profile).is_some_and(|it| it.provider.is_some());
        let preparation = (files_changed || (has_conversation && point.is_some())).then(|| {
            Preparation::Fork(ForkPlan {
                files_of_turn: None,
                source: parent.id.clone(),
                point: point.clone().map(Box::new),
                has_files: files_changed,
                is_shared: origin == ForkOrigin::Shared,
            })
        });
        Ok(UnstoredSession { record, point, preparation, warm: None })
    }
}
