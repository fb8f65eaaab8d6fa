//! Taking over what another gateway has left behind: an earlier run of this one, or a replica that has gone.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use moorage_protocol::failure::Failure;
use tokio::sync::watch;

use super::Sessions;
use super::machine::Input;
use crate::cluster::Lease;
use crate::id::SessionId;
use crate::sandbox::Sandbox;

/// How often a replica looks for sandboxes that no lease accounts for.
const SWEEP_EVERY: Duration = Duration::from_mins(5);

impl Sessions {
    /// Gives a task to each session that has, or had, a sandbox. The tasks do the rest behind the first requests.
    pub(super) async fn adopt_sessions(&self) -> anyhow::Result<()> {
        let services = &self.services;
        if let Some(left_behind) = services.cluster.sessions_to_adopt() {
            services.tasks.spawn(services.closing.clone().run_until_cancelled_owned(self.clone().adopt(left_behind)));
            services.tasks.spawn(services.closing.clone().run_until_cancelled_owned(self.clone().sweep()));
            return Ok(());
        }
        for (id, sandbox) in services.backend.adopt_all().await? {
            if self.store().session(&id).await?.is_some() {
                self.send(&id, Input::Tick, Some(sandbox));
                continue;
            }
            // It may have been writing a template.
            self.store().withdraw_template(&id).await?;
            let sessions = self.clone();
            services.tasks.spawn(async move {
                let removed = sessions.remove_orphan(&id, &*sandbox).await;
                removed
                    .unwrap_or_else(|error| tracing::error!("cannot remove the orphaned sandbox of {id}: {error:#}"));
            });
        }
        self.recover_without_sandboxes().await?;
        for id in self.store().unprepared_sessions().await? {
            self.remove_unprepared(&id).await;
        }
        Ok(())
    }

    async fn recover_without_sandboxes(&self) -> Result<(), Failure> {
        self.store().sessions_to_recover().await?.iter().for_each(|id| self.send(id, Input::Tick, None));
        Ok(())
    }

    /// Every replica tries, and the one that gets a session's lease goes on with [`Self::inherit`].
    async fn adopt(self, mut left_behind: watch::Receiver<Vec<SessionId>>) {
        loop {
            let ids = left_behind.borrow_and_update().clone();
            ids.iter().for_each(|id| self.send(id, Input::Tick, None));
            if left_behind.changed().await.is_err() {
                return;
            }
        }
    }

    /// Finds the sandbox that comes with an inherited lease.
    pub(super) async fn inherit(&self, id: &SessionId, lease: &Lease) -> anyhow::Result<Option<Arc<dyn Sandbox>>> {
        self.services.cluster.in_touch().await;
        let (session, sandbox) = (self.store().session(id).await?, self.services.backend.adopt(id).await?);
        if session.as_ref().is_some_and(|session| session.status.lacks_files)
            && self.store().unprepared_sessions().await?.contains(id)
        {
            let (sessions, id) = (self.clone(), id.clone());
            self.services.tasks.spawn(async move { sessions.remove_unprepared(&id).await });
        }
        let Some(sandbox) = sandbox else { return Ok(None) };
        // A sandbox at another site than the last owner's is one from before that owner.
        if session.is_some() && lease.is_same_site() {
            tracing::info!("adopting the sandbox of another replica");
            sandbox.take_over(lease.fence()).await;
            return Ok(Some(sandbox));
        }
        self.remove_unwanted(id, sandbox).await.map(|()| None)
    }

    /// When a replica dies and one at another site takes its sessions, its sandboxes stay behind.
    async fn sweep(self) {
        loop {
            let swept = async {
                for id in self.services.backend.list().await? {
                    self.remove_if_left_over(&id).await?;
                }
                if self.services.cluster.is_leader() {
                    self.recover_without_sandboxes().await?;
                }
                anyhow::Ok(())
            };
            swept.await.unwrap_or_else(|error| tracing::warn!("cannot look for orphaned sandboxes: {error:#}"));
            tokio::time::sleep(SWEEP_EVERY).await;
        }
    }

    async fn remove_if_left_over(&self, id: &SessionId) -> anyhow::Result<()> {
        // While this is held, the session's own task starts no sandbox here.
        let Some(_unused) = self.services.sandbox_locks.exclusive(id.clone()).now_or_never() else { return Ok(()) };
        if self.services.cluster.runs_at_another_site(id).await? {
            let Some(old) = self.services.backend.adopt(id).await? else { return Ok(()) };
            return old.stop().await;
        }
        let lease = self.services.cluster.try_unheld_lease(id).await?;
        let Some(_lease) = lease.filter(|lease| !lease.is_inherited()) else { return Ok(()) };
        match self.services.backend.adopt(id).await? {
            Some(sandbox) => self.remove_unwanted(id, sandbox).await,
            None => Ok(()),
        }
    }

    async fn remove_unwanted(&self, id: &SessionId, sandbox: Arc<dyn Sandbox>) -> anyhow::Result<()> {
        if let Some(session) = self.store().session(id).await? {
            Box::pin(self.stop_adopted(&session, sandbox)).await;
            return Ok(());
        }
        // It may have been writing a template.
        self.store().withdraw_template(id).await?;
        self.remove_orphan(id, &*sandbox).await
    }

    /// Removes a sandbox that has no session, such as a warm one, with its files.
    async fn remove_orphan(&self, id: &SessionId, sandbox: &dyn Sandbox) -> anyhow::Result<()> {
        sandbox.stop().await.and(self.services.backend.erase(id).await)
    }

    async fn remove_unprepared(&self, id: &SessionId) {
        let deleted = self.delete(id).await;
        deleted.unwrap_or_else(|failure| tracing::error!("cannot remove the unfinished session {id}: {failure}"));
    }
}
