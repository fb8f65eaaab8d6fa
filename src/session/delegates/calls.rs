//! Carrying out a call of a coordinator's tools. The answer is the text that its model reads.
//!
//! A coordinator holds a slot while it waits, so a delegate that queued for one could wait for ever. A delegate is
//! therefore given a turn only while it is live, and the call fails if it gets no slot.

use std::sync::Arc;

use moorage_protocol::delegation::{CallId, DelegationAction, DelegationCall, DelegationEvent};
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::turn::{Event, Message};

use super::tools::{self, Action};
use super::unless_deleted;
use crate::access::Caller;
use crate::config::Profile;
use crate::id::SessionId;
use crate::session::machine::{ForkPlan, Input, Preparation};
use crate::session::task::UnstoredSession;
use crate::session::{RunnerAccess, SendOptions, Sessions, profile};
use crate::store::{Delegate, Delegation, SessionRecord, SessionSpec};

/// The most delegates below one session, at any depth and in any state. Each has a copy of the workspace.
const MAX_IN_ALL: usize = 100;

/// One call, and the coordinator that has made it.
pub(super) struct Call {
    pub sessions: Sessions,
    pub id: CallId,
    pub coordinator: SessionRecord,
    pub profile: Arc<Profile>,
    pub owner: Caller,
    /// The only sessions that it can name.
    pub delegates: Vec<Delegate>,
}

impl Sessions {
    pub(super) async fn call_delegation(&self, id: &SessionId, call: DelegationCall) -> Result<String, Failure> {
        let action = Action::parse(&call)?;
        if matches!(action, Action::Wait { .. } | Action::List {}) {
            return Call::new(self, id, call.id).await?.run(action).await;
        }
        let (sessions, id) = (self.clone(), id.clone());
        self.run_to_end(async move {
            let _lock = sessions.lock_delegates(&id).await?;
            Call::new(&sessions, &id, call.id).await?.run(action).await
        })
        .await
    }
}

impl Call {
    async fn new(sessions: &Sessions, coordinator: &SessionId, id: CallId) -> Result<Self, Failure> {
        let delegates = sessions.delegates(coordinator).await?;
        let coordinator = sessions.get(coordinator).await?;
        let profile = profile::of(&sessions.config(), &coordinator)?;
        let owner = sessions.services.keys.holder(&coordinator.key_id).await?;
        let call = Self { sessions: sessions.clone(), id, coordinator, profile, owner, delegates };
        if call.limit() == 0 {
            return Err(Failure::new(Code::PermissionDenied, "This session may have no delegates."));
        }
        Ok(call)
    }

    async fn run(self, action: Action) -> Result<String, Failure> {
        match action {
            Action::Start { profile, task } => self.start(&profile, task).await,
            Action::Send { name, message } => self.send(self.find(&name)?, message).await,
            Action::Wait { names, any, seconds } => {
                let seconds = seconds.unwrap_or(tools::LONGEST_WAIT_SECONDS);
                self.wait(&names.unwrap_or_default(), any.unwrap_or_default(), seconds).await
            }
            Action::Merge { name, mark_conflicts } => {
                self.merge(self.find(&name)?, mark_conflicts.unwrap_or_default()).await
            }
            Action::Interrupt { name } => {
                let id = &self.find(&name)?.session.id;
                let was_working = self.sessions.cancel_all(id).await?;
                self.record(DelegationAction::Interrupted, &[id], None).await?;
                Ok(format!("{name} {}.", if was_working { "was interrupted" } else { "was not working" }))
            }
            Action::Stop { name } => {
                let delegate = self.find(&name)?;
                self.sessions.stop_delegate(delegate, &self.owner).await?;
                self.record(DelegationAction::Stopped, &[&delegate.session.id], None).await?;
                Ok(format!("{name} is stopped."))
            }
            Action::List {} => self.list().await,
        }
    }

    pub fn find(&self, name: &str) -> Result<&Delegate, Failure> {
        self.delegates.iter().find(|delegate| delegate.name() == name).ok_or_else(|| {
            let names = Vec::from_iter(self.delegates.iter().map(Delegate::name)).join(", ");
            Failure::new(Code::NotFound, format!("You have no delegate `{name:.140}`. Yours are: [{names}]."))
        })
    }

    pub async fn record(
        &self,
        action: DelegationAction,
        delegates: &[&SessionId],
        text: Option<String>,
    ) -> Result<(), Failure> {
        let delegates = delegates.iter().map(ToString::to_string).collect();
        let event = Event::Delegation(DelegationEvent { call: self.id.to_string(), action, delegates, text });
        self.sessions.send(&self.coordinator.id, Input::Observed(event), None);
        self.sessions.call(&self.coordinator.id, Input::Flush).await
    }

    fn limit(&self) -> usize {
        tools::limit(&self.sessions.config(), &self.coordinator.spec, &self.profile)
    }

    /// Checks that one more delegate may work.
    async fn check_room(&self) -> Result<(), Failure> {
        self.sessions.services.keys.check_quota(&self.owner).await?;
        let mut working = 0;
        for delegate in &self.delegates {
            working += usize::from(self.is_working(&delegate.session).await?);
        }
        if working >= self.limit() {
            let message = format!("{working} of your delegates are working, and no more may. Wait for one.");
            return Err(Failure::new(Code::TooManySessions, message));
        }
        Ok(())
    }

    async fn start(&self, profile: &str, task: String) -> Result<String, Failure> {
        let earlier = self.delegates.iter().find(|delegate| delegate.delegation.call == self.id);
        let session = match earlier {
            Some(earlier) if earlier.session.status.turns > 0 => earlier.session.clone(),
            Some(unfinished) => {
                unless_deleted(self.sessions.delete(&unfinished.session.id).await)?;
                self.create(profile, &task).await?
            }
            None => self.create(profile, &task).await?,
        };
        self.record(DelegationAction::Started, &[&session.id], Some(task)).await?;
        Ok(format!("Started {}.", session.name.map_or_else(|| session.id.to_string(), |name| name.to_string())))
    }

    async fn create(&self, profile: &str, task: &str) -> Result<SessionRecord, Failure> {
        let Self { sessions, coordinator, owner, .. } = self;
        if !self.profile.delegates.iter().any(|allowed| allowed == profile) {
            let choices = self.profile.delegates.join(", ");
            let message = format!("`{profile:.100}` is not a profile that you may start. You may start: {choices}.");
            return Err(Failure::new(Code::PermissionDenied, message));
        }
        let choice = sessions.choice(owner, Some(profile), None)?;
        if choice.profile.workspace.is_some() {
            let message =
                format!("The profile `{profile}` has a `workspace`, and so it cannot work on a copy of yours.");
            return Err(Failure::new(Code::InvalidRequest, message));
        }
        self.check_room().await?;
        let spec = self.delegate_spec(task);
        let root = coordinator.spec.delegation.as_ref().map_or(&coordinator.id, Delegation::root);
        if sessions.all_delegates(root).await?.len() >= MAX_IN_ALL {
            let message =
                format!("A session may have {MAX_IN_ALL} delegates in all. Send the task to one that you have.");
            return Err(Failure::new(Code::TooManySessions, message));
        }
        let source = coordinator.id.clone();
        let plan = ForkPlan { source, point: None, files_of_turn: None, has_files: true, is_shared: false };
        loop {
            let mut record = SessionRecord::new(coordinator.key_id.clone(), profile, spec.clone());
            record.parent_id = Some(coordinator.id.clone());
            record.share_budget_of(coordinator);
            (record.status.files_changed, record.status.lacks_files) = (true, true);
            record.set_name(sessions.free_name(&record, &choice.profile).await?);
            let preparation = Some(Preparation::Fork(plan.clone()));
            let session = UnstoredSession { preparation, ..UnstoredSession::new(record.clone()) };
            let started = async {
                let _live = sessions.store_session(session, owner.clone(), Some(RunnerAccess::Wake)).await?;
                sessions.send_message(owner, &record, vec![Message::user(task)], SendOptions::default()).await.map(drop)
            };
            match started.await {
                // Another request has picked the same name at the same time.
                Err(failure) if failure.code == Code::NameTaken => {}
                started => return sessions.delete_if_failed(&record.id, started).await.map(|()| record),
            }
        }
    }

    /// A delegate has its coordinator's repositories, since it has their clones, and most of its overlay. All else comes
    /// from its own profile.
    fn delegate_spec(&self, task: &str) -> SessionSpec {
        let own = &self.coordinator.spec;
        let mut coordinators = own.delegation.as_ref().map(|it| it.coordinators.clone()).unwrap_or_default();
        coordinators.push(self.coordinator.id.clone());
        SessionSpec {
            delegation: Some(Delegation { coordinators, call: self.id.clone(), task: task.to_owned() }),
            max_delegates: own.max_delegates,
            repos: own.repos.clone(),
            has_profiles_repos: own.has_profiles_repos,
            author: own.author.clone(),
            overlay: own.overlay.as_ref().map(|overlay| overlay.for_delegate().into()),
            issue: own.issue.clone(),
            ..SessionSpec::default()
        }
    }

    async fn send(&self, delegate: &Delegate, message: String) -> Result<String, Failure> {
        let id = &delegate.session.id;
        if !self.is_working(&delegate.session).await? {
            self.check_room().await?;
        }
        let _live = self.sessions.borrow(id, RunnerAccess::Wake).await?;
        let options = SendOptions { idempotency_key: Some(self.id.to_string()) };
        self.sessions.send_message(&self.owner, &delegate.session, vec![Message::user(&message)], options).await?;
        if delegate.closed_at.is_some() {
            self.record(DelegationAction::Resumed, &[id], None).await?;
        }
        self.record(DelegationAction::Sent, &[id], Some(message)).await?;
        Ok(format!("{} has the message.", delegate.name()))
    }
}
