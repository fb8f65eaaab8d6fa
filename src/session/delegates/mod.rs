//! Delegates: the sessions that a coordinator's agent starts with its tools, each on a copy of its files.
//!
//! A delegate is an ordinary session of the coordinator's key. This file has what ties their lives together.

mod calls;
mod files;
mod route;
mod tools;
mod wait;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use moorage_protocol::failure::{Code, Failure};
use moorage_protocol::turn::StopReason;
pub use tools::{check_limit, tools};

use super::Sessions;
use crate::access::Caller;
use crate::id::SessionId;
use crate::store::{Delegate, Turn};

impl Sessions {
    /// The delegates that a session has started, oldest first.
    pub async fn delegates(&self, coordinator: &SessionId) -> Result<Vec<Delegate>, Failure> {
        self.delegates_of(std::slice::from_ref(coordinator)).await
    }

    /// The same for several sessions.
    pub async fn delegates_of(&self, coordinators: &[SessionId]) -> Result<Vec<Delegate>, Failure> {
        self.store().delegates(coordinators).await
    }

    /// A session's delegates, theirs and so on, oldest first.
    pub async fn all_delegates(&self, coordinator: &SessionId) -> Result<Vec<Delegate>, Failure> {
        let (mut all, mut level) = (Vec::new(), vec![coordinator.clone()]);
        while !level.is_empty() {
            let found = self.delegates_of(&level).await?;
            level = found.iter().map(|delegate| delegate.session.id.clone()).collect();
            all.extend(found);
        }
        all.sort_by_key(|delegate| delegate.session.created_at);
        Ok(all)
    }

    /// Held while a coordinator's delegates are started, changed or stopped.
    async fn lock_delegates(&self, coordinator: &SessionId) -> Result<crate::cluster::Lock, Failure> {
        self.cluster().lock(&format!("delegates {coordinator}")).await
    }

    /// The future is boxed because a delegate's interruption comes back here for its own delegates.
    pub(super) fn interrupt_delegates<'a>(&'a self, coordinator: &'a SessionId) -> BoxFuture<'a, Result<(), Failure>> {
        async move {
            let _lock = self.lock_delegates(coordinator).await?;
            let delegates = self.delegates(coordinator).await?;
            let interruptions = delegates.iter().map(|delegate| self.cancel_all(&delegate.session.id));
            join_all(interruptions).await.into_iter().try_for_each(unless_deleted)
        }
        .boxed()
    }

    /// Nobody is left to read the replies of delegates whose coordinator's turn was interrupted or ran out of time.
    pub(super) fn interrupt_delegates_after(&self, turn: &Turn) {
        let is_late = turn.outcome.iter().flat_map(|it| &it.error).any(|error| error.code == Code::TurnTimeout);
        if is_late || turn.stop_reason() == Some(StopReason::Interrupted) {
            let (sessions, id) = (self.clone(), turn.session_id.clone());
            self.services.tasks.spawn(async move {
                let interrupted = sessions.interrupt_delegates(&id).await;
                interrupted
                    .unwrap_or_else(|failure| tracing::warn!("cannot interrupt the delegates of {id}: {failure}"));
            });
        }
    }

    pub(super) fn stop_delegates<'a>(
        &'a self,
        coordinator: &'a SessionId,
        by: &'a Caller,
    ) -> BoxFuture<'a, Result<(), Failure>> {
        async move {
            let _lock = self.lock_delegates(coordinator).await?;
            let delegates = self.delegates(coordinator).await?;
            let stops = delegates.iter().map(|delegate| self.stop_delegate(delegate, by));
            join_all(stops).await.into_iter().try_for_each(unless_deleted)
        }
        .boxed()
    }

    async fn stop_delegate(&self, delegate: &Delegate, by: &Caller) -> Result<(), Failure> {
        self.stop(&delegate.session.id, by).await?;
        if delegate.closed_at.is_none() {
            self.store().close_delegate(&delegate.session.id).await?;
        }
        Ok(())
    }

    /// For a session that is being erased. This must not wait for a call that is under way, which may be waiting for
    /// that session. A delegate that is not stored yet finds no files to copy, and is deleted for that.
    pub(super) async fn delete_delegates(&self, coordinator: &SessionId) -> Result<(), Failure> {
        let delegates = self.delegates(coordinator).await?;
        let deletions = delegates.iter().map(|delegate| self.delete(&delegate.session.id));
        join_all(deletions).await.into_iter().try_for_each(unless_deleted)
    }
}

fn unless_deleted<T>(result: Result<T, Failure>) -> Result<(), Failure> {
    match result {
        Err(failure) if failure.code != Code::SessionNotFound => Err(failure),
        _ => Ok(()),
    }
}
